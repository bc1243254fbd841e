"""`report.html`: one page that needs no network, drawn from a folder's saved files."""

from turnout._files import write_text
from turnout._folder import Folder
from turnout.audit.audit import Audit
from turnout.audit.patterns import specialisation
from turnout.record.finding import by_topic
from turnout.record.layer import LayerRecord, short_names
from turnout.record.record import Record
from turnout.report import audits, charts, pruning
from turnout.report.drawing import render
from turnout.report.explorer import explorer_data
from turnout.report.printing import printable
from turnout.report.summary import Summary
from turnout.report.terminal import convention_rows

# A browser takes seconds over more charts than these. record.json has everything.
_MOST_LAYERS_IN_DETAIL, _MOST_DOMAINS = 12, 24


def write_report(folder: Folder, audit: Audit | None = None) -> Summary:
    """Write the folder's report.html. Pass an `audit` just saved there, to avoid reading it again."""
    summary = Summary.of_audit(folder, audit) if audit else Summary.read(folder)
    write_text(folder.report, _render(summary))
    return summary


def _render(summary: Summary) -> str:
    record, history = summary.record or Record(layers=[]), summary.history
    layers = record.layers
    most_uneven = sorted(range(len(layers)), key=lambda at: (-layers[at].max_load, -layers[at].score))
    labels = short_names([layer.name for layer in layers])
    names = names_over_time = [labels[layer.name] for layer in layers]
    if history and len(names) != len(history.scores):
        names_over_time = [f"layer {index}" for index in range(len(history.scores))]
    tokens = {name: sum(layer.tokens for layer in domain.layers) for name, domain in record.domains.items()}
    largest = sorted(tokens, key=lambda name: -tokens[name])[:_MOST_DOMAINS]
    domains = {name: domain for name, domain in record.domains.items() if name in largest}

    by_domain, by_chance = specialisation(record) if domains else ([], [])
    most_specialised = sorted(range(len(by_domain)), key=lambda index: -by_domain[index])

    audit, judgement = summary.audit, summary.judgement
    return render(
        "page.html",
        title=printable(audit.source.name if audit else summary.folder.path.resolve().name),
        charts=charts,
        history=history,
        record=record,
        layer_names=names_over_time,
        short_names=names,
        most_uneven=most_uneven[0] if layers else None,
        detailed=sorted(most_uneven[:_MOST_LAYERS_IN_DETAIL]),
        specialisation=(by_domain, by_chance),
        specialised=sorted(most_specialised[:_MOST_LAYERS_IN_DETAIL]),
        audit=audit,
        sentences=audits,
        findings=by_topic(judgement.findings),
        notes=judgement.notes,
        opening=summary.opening(),
        run=summary.run,
        pruning=pruning,
        explorer=audit and audit.sample and explorer_data(record, audit.sample),
        domains=domains,
        routings=list(map(_routing, layers)),
        conventions=convention_rows(record),
    )


def _routing(layer: LayerRecord) -> str:
    mean = f"{layer.experts_per_token:.3g} on average, at most " if layer.leaves_slots_empty else ""
    rule = "" if layer.rule == "unknown" else f" by the rule {layer.rule}"
    return printable(
        f"{layer.tokens:,} tokens chose {mean}{layer.top_k} of {layer.num_experts} experts{rule}"
    )
