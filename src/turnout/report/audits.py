"""Formatting an audit for the terminal, and as JSON."""

import json
from typing import Any

from rich.console import Console

from turnout._folder import Folder
from turnout.audit.audit import Audit
from turnout.audit.pruning import Pruning
from turnout.record.finding import listed, percent
from turnout.record.layer import short_names
from turnout.report import pruning
from turnout.report.printing import plain_console, printable, table_of
from turnout.report.terminal import (
    convention_rows,
    domain_table,
    expert_table,
    load_legend,
    load_table,
    show_findings,
)

_MOST_EXPERT_ROWS, _MOST_DOMAIN_ROWS = 16, 16
_NOTABLE_TIES = 0.001
_OWN_SCALE = "transformers does not divide it by top-k."


def audit_json(audit: Audit, folder: Folder | None) -> dict[str, Any]:
    """Build an audit's JSON. The record is at the top level, so that the output also loads as a record."""
    return (
        json.loads(audit.record.model_dump_json())
        | audit.judgement.as_json()
        | {"source": json.loads(audit.source.model_dump_json(exclude={"format"}))}
        | {"conventions": [row._asdict() for row in convention_rows(audit.record)]}
        | {"report": folder and str(folder.report.resolve())}
    )


def description(audit: Audit) -> str:
    source, layers = audit.source, audit.record.layers
    shapes = " or ".join(dict.fromkeys(f"{layer.top_k} of {layer.num_experts}" for layer in layers))
    tokens = max(layer.tokens for layer in layers)
    read_as = f", read as {source.values}" if source.values else f" in {source.dtype}"
    subject = "A token takes" if len(layers) == 1 else f"In each of {len(layers)} MoE layers, a token takes"
    subject += " up to" * any(layer.leaves_slots_empty for layer in layers)
    text = f"{tokens:,} {'token' if tokens == 1 else 'tokens'}{read_as}. {subject} {shapes} experts."
    if source.values == "counts":
        text += " The number of tokens is the sum of a layer's counts over k."
    if (tied := source.exact_ties / max(sum(layer.tokens for layer in layers), 1)) >= _NOTABLE_TIES:
        text += (
            f" In {percent(tied)} of the rows the last choice is an exact tie, which goes to the lower "
            "expert. If the log is rounded, that makes the load look more uneven than it was."
        )
    if source.cut_domains:
        cut = listed("domain", list(map(repr, source.cut_domains)))
        text += f" Only the start of {cut} was read: raise --max-tokens to read more."
    return text


def scores_sentence(audit: Audit) -> str:
    """Write the sentences that compare the model's own load-balancing loss with the per-layer loss S."""
    record, loss = audit.record, audit.source.own_loss
    if not record.has_probs:
        return "The load-balancing loss is unknown, as it takes the router's probabilities of all experts."
    layers = [layer for layer in record.layers if layer.tokens]
    if len(layers) > 1:
        worst = max(layers, key=lambda layer: layer.score)
        label = short_names([layer.name for layer in record.layers])[worst.name]
        text = f"Layer by layer, S averages {record.score:.3f} and reaches {worst.score:.3f} in layer {label}"
    else:
        text = f"{'' if loss else 'The load-balancing loss is '}S = {record.score:.6g}"
    if loss:
        reported = f"The model's own load-balancing loss is {loss.value:.2f}"
        text = f"{reported}, where even load gives {loss.even:g}. {_OWN_SCALE} {text}"
    return f"{text}. Even load gives S = 1."


def show_audit(audit: Audit, folder: Folder | None) -> None:
    console, record = plain_console(), audit.record
    console.print(audit.judgement.verdict, style="bold", end="\n\n")
    console.print(printable(f"{audit.source.name}: {description(audit)}"), end="\n\n")
    show_findings(console, record, audit.judgement)
    if len(record.layers) == 1 and record.layers[0].num_experts <= _MOST_EXPERT_ROWS:
        console.print(expert_table(record.layers[0]))
    else:
        console.print(load_legend(record), "", load_table(record), sep="\n")
    if 1 < len(record.domains) <= _MOST_DOMAIN_ROWS:
        console.print()
        console.print(domain_table(record))
    console.print(f"\n{printable(scores_sentence(audit))}")
    if (estimate := audit.source.pruning) and estimate.cuts:
        _show_pruning(console, audit, estimate)
    if folder:
        print(f"\nReport: {printable(str(folder.report.resolve()))}")
    elif audit.sample:
        print("\nPass --out DIR for a report, with each expert's typical tokens.")


def _show_pruning(console: Console, audit: Audit, estimate: Pruning) -> None:
    console.print(f"\nWhat could go. {pruning.INTRODUCTION}\n")
    console.print(table_of(pruning.cut_rows(estimate)), "", sep="\n")
    for text in (" ".join(pruning.domain_sentences(audit)), pruning.next_step(estimate)):
        console.print(printable(text))
    if estimate.command:
        print(f"\n  {printable(estimate.command)}")  # on one line, to be copied
