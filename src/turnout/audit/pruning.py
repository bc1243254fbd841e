"""What pruning would cost, estimated from the gates that each expert got in an audit."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from turnout._sizes import share_of
from turnout.record.noise import most_by_chance
from turnout.record.record import Record

KEPT_SHARES = (0.9, 0.75, 0.5)
# Only one domain needs an expert if it gives it half an even share, and no other a tenth as much.
_NEEDED_SHARE, _OTHERS_AT_MOST = 0.5, 0.1
_TOLERABLE_LOSS = 0.02

GateSums = Sequence[NDArray[np.float64]]  # for each layer, each expert's |gate| summed over the tokens


class LayerLimits(NamedTuple):
    """How a layer may be pruned: equally in each of its router's `groups`, down to `fewest` experts."""

    groups: int = 1
    fewest: int = 1
    size: float = 0.0  # its experts' share of the model's bytes


class Cut(BaseModel):
    """The cost of keeping the share `keep` of each layer's experts: those with the most routed weight.

    Attributes:
        experts: how many stay in each layer.
        size: the model's bytes afterwards, as a share of what it has. None if it cannot be pruned.
        lost_weight: the share of a layer's gates that went to the other experts, as a mean over the layers.
        lost_in_worst_layer, lost_by_domain: the highest of those shares, and their mean on each domain.
    """

    keep: float
    experts: list[int]
    size: float | None
    lost_weight: float
    lost_in_worst_layer: float
    lost_by_domain: dict[str, float]


class DomainExperts(BaseModel):
    """The experts that only one domain needs, by layer, and their share of that domain's routed weight."""

    experts: dict[str, list[int]]
    weight: float


class Pruning(BaseModel):
    """What could go. `command` prunes the model, or else `refusal` says why Turnout cannot."""

    cuts: list[Cut]
    domain_experts: dict[str, DomainExperts]
    command: str | None = None
    refusal: str | None = None

    @property
    def suggested(self) -> Cut:
        """The deepest cut that loses little on every domain, or else the mildest."""
        mild = [cut for cut in self.cuts if max(cut.lost_by_domain.values()) <= _TOLERABLE_LOSS]
        return mild[-1] if mild else self.cuts[0]


def estimate_pruning(record: Record, gates: Mapping[str, GateSums], limits: Sequence[LayerLimits]) -> Pruning:
    """Estimate the cost of each of `KEPT_SHARES`. `gates` has the sums of each of the record's domains."""
    by_layer = [np.array(sums) for sums in zip(*gates.values(), strict=True)]  # each [domains, experts]
    cuts: list[Cut] = []
    for keep in KEPT_SHARES if all(np.isfinite(sums).all() for sums in by_layer) else ():
        pairs = list(zip(by_layer, limits, strict=True))
        counts = [share_of(sums.shape[1], keep, limit.groups) for sums, limit in pairs]
        earlier = cuts[-1].experts if cuts else [sums.shape[1] for sums in by_layer]
        if counts != earlier and all(n >= limit.fewest for n, limit in zip(counts, limits, strict=True)):
            cuts.append(_cut(keep, counts, list(gates), by_layer, limits))
    return Pruning(cuts=cuts, domain_experts=_domain_experts(record, by_layer) if len(gates) > 1 else {})


def _cut(
    keep: float, counts: list[int], domains: list[str], by_layer: GateSums, limits: Sequence[LayerLimits]
) -> Cut:
    lost, saved = [], 0.0
    for sums, count, limit in zip(by_layer, counts, limits, strict=True):
        grouped = sums.reshape(len(sums), limit.groups, -1)
        gone = np.argsort(-grouped.sum(0), kind="stable")[None, :, count // limit.groups :]
        lost.append(np.take_along_axis(grouped, gone, 2).sum((1, 2)))
        saved += limit.size * (1 - count / sums.shape[1])
    totals = np.array([sums.sum(1) for sums in by_layer])  # [layers, domains]
    pooled = _shares(np.sum(lost, 1), totals.sum(1))
    return Cut(
        keep=keep,
        experts=counts,
        size=1 - saved if saved else None,
        lost_weight=pooled.mean(),
        lost_in_worst_layer=pooled.max(),
        lost_by_domain=dict(zip(domains, _shares(np.array(lost), totals).mean(0), strict=True)),
    )


def _shares(parts: NDArray[np.float64], wholes: NDArray[np.float64]) -> NDArray[np.float64]:
    return parts / np.where(wholes > 0, wholes, 1)


def _domain_experts(record: Record, by_layer: GateSums) -> dict[str, DomainExperts]:
    found = {name: DomainExperts(experts={}, weight=0) for name in record.domains}
    names, tests = list(found), len(found) * sum(layer.num_experts for layer in record.layers)
    for index, (layer, sums) in enumerate(zip(record.layers, by_layer, strict=True)):
        shares = _shares(sums, sums.sum(1, keepdims=True))
        second, first = np.sort(shares, 0)[-2:]
        stands_out = (first >= _NEEDED_SHARE / layer.num_experts) & (second <= _OTHERS_AT_MOST * first)
        for expert in np.flatnonzero(stands_out).tolist():
            part = record.domains[name := names[shares[:, expert].argmax()]].layers[index]
            # In a short text, chance alone leaves some experts to one domain.
            if part.counts[expert] > most_by_chance(layer.counts[expert], part.tokens / layer.tokens, tests):
                found[name].experts.setdefault(layer.name, []).append(expert)
                found[name].weight += float(first[expert]) / len(by_layer)
    return found
