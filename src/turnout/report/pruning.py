"""The sentences and the table in which an audit says what could go."""

from turnout.audit.audit import Audit
from turnout.audit.pruning import Cut, Pruning
from turnout.record.layer import short_names

_MOST_DOMAINS = 8
INTRODUCTION = (
    "If each layer kept only its most used experts, the tokens of this text would lose this share of their "
    "routed weight (the sum of their gates). In a test on IBM's Granite, perplexity rose by 2.5 times "
    "that share or more."
)


def cut_rows(pruning: Pruning) -> list[list[str]]:
    """Tabulate the cuts, under a header."""
    first = pruning.cuts[0]
    has_size, has_domains = first.size is not None, len(first.lost_by_domain) > 1
    header = ["keep", "experts", *["model size"] * has_size, "weight lost", "worst layer"]
    rows = [header + ["worst domain"] * has_domains]
    for cut in pruning.cuts:
        lost = [cut.lost_weight, cut.lost_in_worst_layer, *[max(cut.lost_by_domain.values())] * has_domains]
        size = [f"{cut.size or 1:.0%}"] * has_size
        rows.append([f"{cut.keep:.0%}", _kept(cut), *size, *(f"{share:.1%}" for share in lost)])
    return rows


def _kept(cut: Cut) -> str:
    fewest, most = min(cut.experts), max(cut.experts)
    return f"{most}" if fewest == most else f"{fewest} to {most}"


def domain_sentences(audit: Audit) -> list[str]:
    """Say how many experts only one domain needs, for the domains that have most at stake."""
    pruning, total = audit.source.pruning, sum(layer.num_experts for layer in audit.record.layers)
    if not (pruning and pruning.domain_experts):
        return ["To see which experts only one kind of text needs, pass several files or folders."]
    ranked = sorted(pruning.domain_experts.items(), key=lambda item: -item[1].weight)
    sentences = []
    for name, own in ranked[:_MOST_DOMAINS]:
        if count := sum(map(len, own.experts.values())):
            sentences.append(
                f"{count:,} of all {total:,} experts {'is' if count == 1 else 'are'} needed only by "
                f"{name!r}, with {own.weight:.1%} of its routed weight."
            )
    if not sentences:
        return ["No expert is needed by only one of these domains."]
    return [*sentences, "Calibrate on every domain that you need, or pruning takes its experts first."]


def domain_rows(audit: Audit) -> list[list[str]]:
    """Tabulate the experts that only one domain needs, under a header. It is empty if there are none."""
    assert audit.source.pruning
    labels = short_names([layer.name for layer in audit.record.layers])
    rows = [
        [name, labels.get(layer, layer), ", ".join(map(str, experts))]
        for name, own in audit.source.pruning.domain_experts.items()
        for layer, experts in own.experts.items()
    ]
    return [["domain", "layer", "experts that only it needs"], *rows] if rows else []


def next_step(pruning: Pruning) -> str:
    if pruning.refusal:
        return f"turnout compress cannot prune this model: {pruning.refusal}."
    return (
        "This command prunes, and measures the loss of quality. With --budget SIZE in place of "
        "--keep-experts, it weighs pruning against quantising, which often costs less."
    )
