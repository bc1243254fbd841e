"""Printing the comparison of two records in the terminal."""

import math

from turnout.record.comparison import Change, Comparison
from turnout.record.finding import percent
from turnout.record.layer import short_names
from turnout.report.printing import plain_console, printable, table

_LEGEND = (
    '\n"moved" is the change in S from tokens that went to other experts, and "confidence" that from the '
    "router's probabilities. max/mean is the busiest expert's load, which like S is 1 if the load is even."
)
_CAUSES = {
    "moved_tokens": "moved tokens",
    "confidence": "changed confidence",
    "coefficient": "a changed coefficient",
    "scope": "how the loss pools its tokens and layers",
}


def show_comparison(result: Comparison, a: str, b: str) -> None:
    console = plain_console()
    loads = [max(layer.max_load[side] for layer in result.layers) for side in (0, 1)] if result.layers else []
    if loads:
        busiest = f"The busiest expert gets {loads[0]:.2f}× the mean load in {a}, and {loads[1]:.2f}× in {b}."
        console.print(printable(busiest))
    console.print(_sentence("The layers' mean load-balancing loss S", result.score))
    if result.weighted_loss.a > 0 and result.weighted_loss.b > 0:
        console.print(
            _sentence(
                "The weighted load-balancing loss, which is the coefficient times S,", result.weighted_loss
            )
        )
    if not any(_is_visible(cause, layer.score) for layer in result.layers for cause in _CAUSES):
        console.print("No change in routing shows in any layer's S.")
    if result.changed_routes is not None and result.changed_in_any_layer is not None:
        console.print(
            f"Of {result.compared_tokens:,} tokens, {percent(result.changed_routes)} changed experts "
            f"in the mean layer, and {percent(result.changed_in_any_layer)} in at least one."
        )
    console.print(printable(f"\nA: {a}\nB: {b}\n", keep="\n"))
    rerouted = [] if result.changed_routes is None else ["rerouted"]
    layers = table("layer", "S in A", "S in B", "moved", "confidence", "max/mean", *rerouted)
    labels = short_names([layer.name for layer in result.layers])
    for layer in result.layers:
        score = layer.score
        layers.add_row(
            printable(labels[layer.name]),
            *(_figure(value, ".3f") for value in (score.a, score.b)),
            *(_figure(value, "+z.3f") for value in (score.moved_tokens, score.confidence)),
            "{:.2f} → {:.2f}".format(*layer.max_load),
            *([] if layer.changed_routes is None else [f"{layer.changed_routes:.1%}"]),
        )
    console.print(layers)
    console.print(_LEGEND)
    for warning in result.warnings:
        console.print(printable(f"Warning: {warning}."))


def _figure(value: float, form: str) -> str:
    return "unknown" if math.isnan(value) else format(value, form)


def _is_visible(cause: str, change: Change) -> bool:
    """Whether this cause's part of the change exceeds float64's rounding error."""
    return not abs(getattr(change, cause)) <= 1e-12 * max(change.a, change.b)


def _sentence(what: str, change: Change) -> str:
    if math.isnan(change.change):
        return f"{what} went from {_figure(change.a, '#.5g')} to {_figure(change.b, '#.5g')}."
    causes = [cause for cause in _CAUSES if _is_visible(cause, change)]
    parts = [f"{getattr(change, cause):+.4g} from {_CAUSES[cause]}" for cause in causes]
    if not parts:
        return f"{what} is {change.a:#.5g} in both."
    moved = "" if _is_visible("moved_tokens", change) else ", and nothing from moved tokens"
    return f"{what} went from {change.a:#.5g} to {change.b:#.5g}: {', '.join(parts)}{moved}."
