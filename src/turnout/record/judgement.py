"""Diagnose a record's routing: per-layer problems, imbalance hidden by averaging, and too small a sample."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

from turnout.record import noise
from turnout.record.finding import Finding, Level, listed, worst_first
from turnout.record.layer import LayerRecord, short_names
from turnout.record.layer_findings import JudgedLayer, layer_findings, unrouted
from turnout.record.verdict import verdict

_NOTICEABLE_CROWDING, _SERIOUS_CROWDING = 1.1, 1.5


@dataclass(frozen=True)
class Judgement:
    """A record's `verdict` in one sentence, its `findings`, worst first, and `notes` on what was not judged.

    `enough_tokens` says whether an overload that would be a warning can be told from random routing, in
    every layer that saw tokens.
    """

    findings: list[Finding]
    notes: list[str]
    enough_tokens: bool
    verdict: str

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {"findings": [finding.model_dump() for finding in self.findings]}


def judge(records: list[LayerRecord], domains: dict[str, list[LayerRecord]], in_training: bool) -> Judgement:
    """Find the routing problems in a record's layers. `domains` holds the same layers per text domain."""
    labels = short_names([layer.name for layer in records])
    layers = {
        index: JudgedLayer(layer, labels[layer.name], len(records))
        for index, layer in enumerate(records)
        if any(layer.counts)
    }
    findings = list(_pooled_layers(list(layers.values())))
    for record in records:
        findings += unrouted(record, labels[record.name], len(records))
    for index, layer in layers.items():
        findings += layer_findings(layer)
        findings += _pooled_tokens(layer, {name: parts[index] for name, parts in domains.items()})

    notes = []
    if idle := [labels[layer.name] for layer in records if not layer.tokens]:
        notes.append(f"No token reached {listed('layer', idle)}, so there is nothing to judge there.")
    if noisy := [layer for layer in layers.values() if layer.random_load > layer.serious_load]:
        where = "" if len(noisy) == len(layers) else f" {listed('layer', [layer.label for layer in noisy])}"
        worst = max(noisy, key=lambda layer: layer.random_load / layer.serious_load)
        where = " milder imbalance" + (where and f" in{where}") if findings else where
        tokens = worst.record.tokens
        notes.append(
            f"{'1 token is' if tokens == 1 else f'{tokens:,} tokens are'} too few to judge{where}: "
            f"random routing could give an expert {worst.random_load:.2f}× the mean load. "
            f"It takes about {_tokens_needed(worst):,} to show {worst.serious_load:.2f}×."
        )
    enough_tokens = bool(layers) and not noisy
    sentence = verdict(records, findings, enough_tokens=enough_tokens, in_training=in_training)
    return Judgement(worst_first(findings), notes, enough_tokens, sentence)


def _tokens_needed(layer: JudgedLayer) -> int:
    tokens = layer.record.tokens
    while noise.most_by_chance(tokens, layer.rate, layer.tests) > layer.serious_load * layer.rate * tokens:
        tokens += tokens // 16 + 1
    unit = 10 ** max(len(str(tokens)) - 2, 0)
    return (tokens // unit + 1) * unit


def _crowding_bar(pool: JudgedLayer) -> float:
    """The crowding (E·Σ fᵢ²) at which a subset of `pool` is twice as far above even load (1) as `pool`."""
    return 1 + 2 * max(pool.crowding(*pool.pairs_and_matches) - 1, 0)


def _hidden_crowding(part: JudgedLayer, pairs: int, matches: int, bar: float, tests: int = 1) -> float:
    """Return a subset's crowding (E·Σ fᵢ²) if it is at least 1.1 and significantly over `bar`, or else 0."""
    crowding = part.crowding(pairs, matches)
    is_hidden = crowding >= _NOTICEABLE_CROWDING and part.is_more_crowded(pairs, matches, bar, tests)
    return crowding if is_hidden else 0.0


def _level(crowding: float) -> Level:
    """Choose a finding's severity. Only heavy imbalance is a warning, as mild specialisation is wanted."""
    return "warning" if crowding >= _SERIOUS_CROWDING else "info"


def _score(words: str, layer: LayerRecord) -> str:
    """Write a clause such as "S is 1.002 and ", or nothing if S is unknown."""
    return "" if layer.prob_sums is None else f"{words} {layer.score:.3f} and "


def _pooled_layers(layers: Sequence[JudgedLayer]) -> Iterator[Finding]:
    if len(layers) < 2 or len({(layer.record.num_experts, layer.record.top_k) for layer in layers}) > 1:
        return
    nameless = (layer.record.model_copy(update={"name": "", "rule": ""}) for layer in layers)
    pool = JudgedLayer(reduce(add, nameless), "", 1)
    bar = _crowding_bar(pool)
    if not any(_hidden_crowding(layer, *layer.pairs_and_matches, bar) for layer in layers):
        return
    pairs, matches = map(sum, zip(*(layer.pairs_and_matches for layer in layers), strict=True))
    if pool.is_more_crowded(pairs, matches, bar):
        worst = max(layers, key=lambda layer: layer.record.max_load)
        message = (
            "Pooling the layers hides their imbalance. Pooled, as in transformers, "
            f"{_score('the load-balancing loss S is', pool.record)}the busiest expert gets "
            f"{pool.record.max_load:.2f}× the mean. "
            f"Layer {worst.label} alone has {_score('S =', worst.record)}{worst.record.max_load:.2f}×."
        )
        yield Finding(level="warning", kind="pooled_layers", message=message)


def _pooled_tokens(layer: JudgedLayer, domains: Mapping[str, LayerRecord]) -> Iterator[Finding]:
    """Report imbalance within a domain, or within sequences where no domain explains it."""
    bar, record, detail = _crowding_bar(layer), layer.record, layer.record.detail
    parts = {name: JudgedLayer(part, "", layer.layers) for name, part in domains.items() if any(part.counts)}
    hidden = {
        name: _hidden_crowding(part, *part.pairs_and_matches, bar, len(parts)) for name, part in parts.items()
    }
    if any(hidden.values()):
        name = max(hidden, key=lambda name: hidden[name])
        part = domains[name]
        expert = part.counts.index(max(part.counts))
        message = (
            f"In layer {layer.label}, pooling the domains hides their imbalance. Pooled, "
            f"{_score('S is', record)}the busiest expert gets {record.max_load:.2f}× the mean load. "
            f"{name!r} alone has {_score('S =', part)}{part.max_load:.2f}×."
        )
        yield layer.finding(_level(hidden[name]), "pooled_domains", hidden[name], message, [expert])
    elif detail and (crowding := _hidden_crowding(layer, detail.pairs, detail.matches, bar)):
        pooled = max(layer.crowding(*layer.pairs_and_matches), 1)
        total = detail.sequence_score_sum
        within = "" if total is None else f"S is {total / record.tokens:.3f} and "
        message = (
            f"In layer {layer.label}, pooling the sequences hides their imbalance. Pooled, "
            f"{_score('S is', record)}in effect {record.num_experts / pooled:.3g} experts are used. Within a "
            f"sequence, {within}{record.num_experts / crowding:.3g} are."
        )
        yield layer.finding(_level(crowding), "pooled_sequences", crowding, message)
