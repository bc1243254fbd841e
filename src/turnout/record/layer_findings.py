"""Find one layer's routing problems. Each must exceed sampling noise, and its size sets its severity."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from turnout.record import noise
from turnout.record.finding import Finding, Kind, Level, listed, percent
from turnout.record.layer import TIE_GAP, LayerRecord

_SERIOUS_LOAD, _STARVED_LOAD = 1.5, 0.25
_NEAR_ONE = 1.1
_SERIOUS_UNROUTED, _CRITICAL_UNROUTED = 0.01, 0.5
_COLLAPSED_CROWDING = 3.8  # under 4, so that noise does not decide for exactly a quarter of the experts
# Rounding to bfloat16 alone ties a quarter of the tokens at 16 of 896. No working router ties nearly all.
_FEWEST_NOTABLE_TIES, _MOST_ORDINARY_TIES = 1 / 3, 0.99


@dataclass(frozen=True)
class JudgedLayer:
    """A non-empty layer record, with thresholds for diagnosing it. `layers` counts the record's layers."""

    record: LayerRecord
    label: str
    layers: int

    @cached_property
    def rate(self) -> float:
        """The share of the tokens that each expert gets at even load."""
        return sum(self.record.counts) / (self.record.tokens * self.record.num_experts)

    @property
    def mean_count(self) -> float:
        return self.rate * self.record.tokens

    @property
    def tests(self) -> int:
        return self.layers * self.record.num_experts

    @property
    def most_by_chance(self) -> int:
        return noise.most_by_chance(self.record.tokens, self.rate, self.tests)

    @property
    def random_load(self) -> float:
        """The highest expert load, as a multiple of the mean, that random routing would plausibly reach."""
        return self.most_by_chance / self.mean_count

    @property
    def serious_load(self) -> float:
        """The max/mean load that triggers a warning: 1.5, or if lower, a quarter of the way from 1 to E/k."""
        return min(_SERIOUS_LOAD, 1 + (1 / self.rate - 1) / 4)

    @cached_property
    def pairs_and_matches(self) -> tuple[int, int]:
        """Count the pairs of tokens, and the experts that those pairs have in common."""
        return math.comb(self.record.tokens, 2), sum(math.comb(count, 2) for count in self.record.counts)

    def crowding(self, pairs: int, matches: int) -> float:
        """Estimate the load's concentration E·Σ fᵢ², without small-sample bias.

        It is 1 at even load, and E / crowding is the effective number of experts in use.
        """
        return matches / (pairs * self.rate**2 * self.record.num_experts) if pairs else 1.0

    def is_more_crowded(self, pairs: int, matches: int, than: float, tests: int = 1) -> bool:
        layer = self.record
        limit = noise.most_matches_by_chance(pairs, layer.num_experts, layer.top_k, than, tests * self.layers)
        return matches > limit

    def finding(
        self, level: Level, kind: Kind, size: float, message: str, experts: Sequence[int] = ()
    ) -> Finding:
        name = self.record.name
        return Finding(level=level, kind=kind, message=message, layer=name, experts=list(experts), size=size)


def layer_findings(layer: JudgedLayer) -> Iterator[Finding]:
    uneven = [*_collapse(layer), *_overloaded(layer), *_unused(layer), *_underused(layer)]
    yield from uneven
    if any(finding.reaches("warning") for finding in uneven):
        yield from _misleading_score(layer)
    yield from _diverged(layer)
    yield from _dropped(layer)
    yield from _near_ties(layer)


def unrouted(record: LayerRecord, label: str, layers: int) -> Iterator[Finding]:
    """Report tokens that the router gave no expert. It takes a bare record, as no expert may have any."""
    choices, is_exact = sum(record.counts), record.unrouted_tokens is not None
    count = record.tokens - choices if record.unrouted_tokens is None else record.unrouted_tokens
    if count <= 0:
        return
    share, mean = count / record.tokens, choices / record.tokens
    level: Level = "warning" if share >= _SERIOUS_UNROUTED else "info"
    is_even = record.num_experts > 1 and len(set(record.counts)) == 1 and mean > record.top_k / 2
    if record.rule == "expert_choice" or is_even:
        # Expert choice leaves tokens out by design: some if the experts choose independently, and most if
        # they all take the same ones. The bar is halfway.
        passed_over = 1 - mean / record.num_experts
        bar = (passed_over**record.num_experts + passed_over) / 2
        if count <= noise.most_by_chance(record.tokens, bar, layers):
            return
    elif share >= _CRITICAL_UNROUTED:
        level = "critical"
    message = (
        f"In layer {label}, {'' if is_exact else 'at least '}{count:,} of {record.tokens:,} tokens "
        f"({percent(share)}) got no expert, or only gates of 0. A token chose {mean:.3g} experts on "
        f"average, where top_k is {record.top_k}."
    )
    yield Finding(level=level, kind="unrouted", message=message, layer=record.name, size=share)


def _busiest_first(layer: LayerRecord) -> list[int]:
    return sorted(range(layer.num_experts), key=lambda expert: -layer.counts[expert])


def _several(experts: Sequence[int], adjective: str) -> str:
    return f"{len(experts)} {adjective} experts" if experts[1:] else f"an {adjective} expert"


def _opening(layer: JudgedLayer, level: Level, experts: Sequence[int], adjective: str) -> str:
    """Open a finding's message. A mild one does not call the experts overloaded or underused."""
    if level == "info":
        return f"In layer {layer.label},"
    return f"Layer {layer.label} has {_several(experts, adjective)}:"


def _collapse(layer: JudgedLayer) -> Iterator[Finding]:
    """Report routing collapse: an expert gets nearly all tokens, or in effect at most a quarter are used."""
    record, order = layer.record, _busiest_first(layer.record)
    nearly_all = max((0.9 + 0.1 * layer.rate) * record.tokens, layer.most_by_chance + 1)
    always_on = [expert for expert in order if record.counts[expert] >= nearly_all]
    crowding = layer.crowding(*layer.pairs_and_matches)
    is_crowded = crowding >= _COLLAPSED_CROWDING and layer.is_more_crowded(*layer.pairs_and_matches, than=2)
    if not (always_on or is_crowded):
        return
    in_effect = record.num_experts / crowding
    is_partial = not is_crowded and in_effect >= 1.25 * record.top_k
    extent = "partly collapsed" if is_partial else "collapsed"
    busiest = [expert for expert in order if record.counts[expert] == record.counts[order[0]]]
    share = record.counts[order[0]] / record.tokens
    who = f"{listed('expert', busiest)} {'each get' if busiest[1:] else 'gets'}"
    tokens = "every token" if share == 1 else f"{percent(share)} of the tokens"
    message = (
        f"Layer {layer.label} has {extent}: {who} {tokens}, where an even share is {percent(layer.rate)}. "
        f"In effect it uses {in_effect:.3g} of its {record.num_experts} experts."
    )
    finding = layer.finding("critical", "collapse", crowding, message, always_on or order[: round(in_effect)])
    yield finding.model_copy(update={"is_partial": is_partial})


def _overloaded(layer: JudgedLayer) -> Iterator[Finding]:
    record, limit = layer.record, layer.most_by_chance
    experts = [expert for expert in _busiest_first(record) if record.counts[expert] > limit]
    if not experts:
        return
    level: Level = "warning" if record.max_load >= layer.serious_load else "info"
    message = (
        f"{_opening(layer, level, experts, 'overloaded')} expert {experts[0]} gets {record.max_load:.2f}× "
        f"the mean load, where random routing would reach {layer.random_load:.2f}×."
    )
    yield layer.finding(level, "overloaded", record.max_load, message, experts)


def _unused(layer: JudgedLayer) -> Iterator[Finding]:
    record = layer.record
    limit = noise.most_unused_by_chance(record.tokens, record.num_experts, layer.rate, layer.layers)
    if record.unused <= limit:
        return
    experts = [expert for expert, count in enumerate(record.counts) if count == 0]
    message = (
        f"Layer {layer.label} has {_several(experts, 'unused')}: none of {record.tokens:,} tokens chose "
        f"{listed('expert', experts)}.{f' Random routing would leave up to {limit}.' if limit else ''}"
    )
    yield layer.finding("warning", "unused", len(experts) / record.num_experts, message, experts)


def _underused(layer: JudgedLayer) -> Iterator[Finding]:
    record = layer.record
    limit = noise.fewest_by_chance(record.tokens, layer.rate, layer.tests)
    experts = [e for e in reversed(_busiest_first(record)) if 0 < record.counts[e] < limit]
    if not experts:
        return
    load = record.counts[experts[0]] / layer.mean_count
    level: Level = "warning" if load <= _STARVED_LOAD else "info"
    message = (
        f"{_opening(layer, level, experts, 'underused')} expert {experts[0]} gets "
        f"{f'{load:.2g}' if load >= 0.001 else 'under 0.001'}× the mean load, where random routing would "
        f"fall to {limit / layer.mean_count:.2f}×."
    )
    yield layer.finding(level, "underused", -load, message, experts)


def _misleading_score(layer: JudgedLayer) -> Iterator[Finding]:
    record = layer.record
    if record.score <= _NEAR_ONE:
        message = (
            f"In layer {layer.label}, the load-balancing loss S = {record.score:.5g} looks balanced but "
            f"hides uneven counts: they run from {min(record.counts):,} to {max(record.counts):,}."
        )
        yield layer.finding("warning", "misleading_score", record.max_load, message)


def _diverged(layer: JudgedLayer) -> Iterator[Finding]:
    if layer.record.prob_sums is not None and not math.isfinite(layer.record.score):
        message = f"In layer {layer.label}, the router's probabilities are NaN, so its choices mean nothing."
        yield layer.finding("critical", "diverged", 0, message)


def _dropped(layer: JudgedLayer) -> Iterator[Finding]:
    record = layer.record
    if not record.dropped:
        return
    share = record.dropped / sum(record.counts)
    lost = [count - kept for count, kept in zip(record.counts, record.kept, strict=True)]
    experts = sorted((expert for expert, count in enumerate(lost) if count), key=lambda expert: -lost[expert])
    # The mean excess of a normal count over its mean, which is what a capacity factor of 1 turns away.
    random_share = noise.variation(record.tokens, layer.rate) / math.sqrt(2 * math.pi)
    cause = "GShard's lottery or a capacity limit" if record.rule == "gshard" else "a capacity limit"
    message = (
        f"In layer {layer.label}, {cause} dropped {record.dropped:,} of {sum(record.counts):,} "
        f"choices ({percent(share)}), most of all at expert {experts[0]}."
    )
    yield layer.finding("warning" if share > random_share else "info", "dropped", share, message, experts)


def _near_ties(layer: JudgedLayer) -> Iterator[Finding]:
    record, detail = layer.record, layer.record.detail
    if detail is None or not detail.near_ties or detail.spread_sum is None:
        return
    spread, share = detail.spread_sum / record.tokens, detail.near_ties / record.tokens
    # Among E random logits, the gap between neighbours is about exponential, with a mean of spread / E or
    # more. Half as much again leaves room for other distributions.
    ordinary = -math.expm1(-1.5 * TIE_GAP / spread) if spread > 0 else 1
    ordinary = min(max(ordinary, _FEWEST_NOTABLE_TIES), _MOST_ORDINARY_TIES)
    if detail.near_ties > noise.most_by_chance(record.tokens, ordinary, layer.layers):
        message = (
            f"In layer {layer.label}, {percent(share)} of the tokens are near-tied between an expert that "
            "they chose and one that they did not, so rounding or a small update can reroute them."
        )
        yield layer.finding("info", "near_ties", share, message)
