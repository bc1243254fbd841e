"""Balance that exists only after pooling layers, domains or sequences."""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from operator import add

from turnout.record.finding import Finding, Level
from turnout.record.layer import LayerRecord
from turnout.record.layer_findings import JudgedLayer

_NOTICEABLE_CROWDING, _SERIOUS_CROWDING = 1.1, 1.5


def _bar(pool: JudgedLayer) -> float:
    """The crowding of parts at which pooling hides at least half of their unevenness."""
    return 1 + 2 * max(pool.crowding(*pool.pairs_and_matches) - 1, 0)


def _hidden_crowding(part: JudgedLayer, pairs: int, matches: int, bar: float, tests: int = 1) -> float:
    """0 unless it is both noticeable and over the bar by more than chance."""
    crowding = part.crowding(pairs, matches)
    is_hidden = crowding >= _NOTICEABLE_CROWDING and part.is_more_crowded(pairs, matches, bar, tests)
    return crowding if is_hidden else 0.0


def _level(crowding: float) -> Level:
    """Specialisation is what experts are for. It costs time once a batch crowds onto few of them."""
    return "warning" if crowding >= _SERIOUS_CROWDING else "info"


def pooled_layers(layers: Sequence[JudgedLayer]) -> Iterator[Finding]:
    if len(layers) < 2 or len({(layer.record.num_experts, layer.record.top_k) for layer in layers}) > 1:
        return
    nameless = (layer.record.model_copy(update={"name": "", "rule": ""}) for layer in layers)
    pool = JudgedLayer(reduce(add, nameless), "", 1)
    bar = _bar(pool)
    if not any(_hidden_crowding(layer, *layer.pairs_and_matches, bar) for layer in layers):
        return
    pairs, matches = map(sum, zip(*(layer.pairs_and_matches for layer in layers), strict=True))
    if pool.is_more_crowded(pairs, matches, bar):
        worst = max(layers, key=lambda layer: layer.record.max_load)
        message = (
            f"Pooling the layers hides their imbalance. Pooled, as in transformers' loss, S is "
            f"{pool.record.score:.3f} and the busiest expert gets {pool.record.max_load:.2f}× the mean load. "
            f"Layer {worst.label} alone has S = {worst.record.score:.3f} and {worst.record.max_load:.2f}×."
        )
        yield Finding(level="warning", kind="pooled_layers", message=message)


def pooled_tokens(layer: JudgedLayer, domains: Mapping[str, LayerRecord]) -> Iterator[Finding]:
    """Sequences are reported only where no domain explains it."""
    bar, record = _bar(layer), layer.record
    parts = {name: JudgedLayer(part, "", layer.layers) for name, part in domains.items() if any(part.counts)}
    hidden = {
        name: _hidden_crowding(part, *part.pairs_and_matches, bar, len(parts)) for name, part in parts.items()
    }
    if any(hidden.values()):
        name = max(hidden, key=lambda name: hidden[name])
        part = domains[name]
        expert = part.counts.index(max(part.counts))
        message = (
            f"In layer {layer.label}, pooling the domains hides their imbalance. Pooled, S is "
            f"{record.score:.3f} and the busiest expert gets {record.max_load:.2f}× the mean load. "
            f"{name!r} alone has S = {part.score:.3f} and {part.max_load:.2f}×."
        )
        yield layer.finding(_level(hidden[name]), "pooled_domains", hidden[name], message, [expert])
    elif (detail := record.detail) and (
        crowding := _hidden_crowding(layer, detail.pairs, detail.matches, bar)
    ):
        pooled = max(layer.crowding(*layer.pairs_and_matches), 1)
        message = (
            f"In layer {layer.label}, pooling the sequences hides their imbalance. Pooled, S is "
            f"{record.score:.3f} and in effect {record.num_experts / pooled:.3g} experts are used. Within a "
            f"sequence, S is {detail.sequence_score_sum / record.tokens:.3f} and "
            f"{record.num_experts / crowding:.3g} are."
        )
        yield layer.finding(_level(crowding), "pooled_sequences", crowding, message)
