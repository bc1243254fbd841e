"""Sum up a record's findings in one sentence."""

from collections.abc import Sequence

from turnout.record.finding import Finding
from turnout.record.layer import LayerRecord

# By `Finding.topic`, worst first: what the routing does, and what happens in the layers that have it.
_HARMFUL = {
    "diverged": ("is broken", "the router's probabilities are NaN, so the output cannot be trusted"),
    "unrouted": ("needs attention", "some tokens get no expert, which usually harms the output"),
    "collapse": ("has collapsed", "a few experts take most of the tokens, and the rest do next to nothing"),
    "dropped": ("needs attention", "tokens are dropped, which changes the output"),
}
_UNEVEN = {
    "shared_expert": "an expert takes nearly every token and acts as a shared expert",
    "unused": "some experts get no token",
    "overloaded": "some experts get well over their share of the tokens (up to {busiest:.2f}×)",
    "underused": "some experts get well under their share of the tokens",
}


def verdict(
    layers: Sequence[LayerRecord], findings: Sequence[Finding], *, enough_tokens: bool, in_training: bool
) -> str:
    """Say whether the routing is healthy, and if not, whether that harms the model's user."""
    serious = [finding for finding in findings if finding.reaches("warning")]

    def where(topic: str) -> str | None:
        found = {finding.layer for finding in serious if finding.topic == topic}
        if len(layers) == 1:
            return "" if found else None
        return f"in {len(found)} of {len(layers)} layers, " if found else None

    for topic, (state, problem) in _HARMFUL.items():
        if (place := where(topic)) is not None:
            return f"The routing {state}: {place}{problem}."
    busiest = max((layer.max_load for layer in layers), default=1)
    for topic, problem in _UNEVEN.items():
        if (place := where(topic)) is not None:
            problem = problem.format(busiest=busiest)
            if in_training:
                return f"The routing is unbalanced: {place}{problem}, which trains the experts unevenly."
            return f"The routing is uneven, but harmless for inference on one device: {place}{problem}."
    if not any(any(layer.counts) for layer in layers):
        return "There is no routing to judge: no token reached an expert."
    if not enough_tokens:
        return "There are too few tokens to judge the routing, though nothing serious stands out."
    has_unused = any(layer.unused for layer in layers)
    who = "the busiest expert" if has_unused else "every expert is in use, and the busiest"
    healthy = f"The routing is healthy: {who} gets {busiest:.2f}× the mean load"
    for topic, parts in (("pooled_domains", "domain"), ("pooled_sequences", "sequence")):
        if (place := where(topic)) is not None:
            return f"{healthy}, though {place}the experts have specialised by {parts}."
    if any(finding.kind == "pooled_layers" for finding in serious):
        return f"{healthy}, though a loss that pools the layers would understate that."
    return f"{healthy}."
