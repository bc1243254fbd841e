"""The balancing loss of one micro-batch, from its routings and the sums that its scope pools."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import get_args

import torch
from jaxtyping import Float
from torch import Tensor

from turnout.observe.layers import WatchedLayer
from turnout.observe.masks import sequence_numbers
from turnout.observe.tally import part_of, tokens_of
from turnout.record.conventions import Convention
from turnout.record.record import Scope
from turnout.routing.routing import NO_EXPERT, Routing
from turnout.routing.selection import best_experts
from turnout.routing.sums import score_sum, sum_dtype, sum_probs, sum_z


@dataclass(frozen=True)
class Coefficients:
    coefficient: float
    z_coefficient: float
    importance_coefficient: float
    load_coefficient: float

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 <= value < math.inf:
                raise ValueError(f"{name} must be a finite number of at least 0, got {value}")

    def __bool__(self) -> bool:
        return any(vars(self).values())

    @property
    def has_variations(self) -> bool:
        return bool(self.importance_coefficient or self.load_coefficient)


def check_scope(scope: Scope, weights: Coefficients) -> None:
    if scope not in get_args(Scope):
        raise ValueError(f"unknown scope {scope!r}: choose from {', '.join(get_args(Scope))}")
    if scope == "sequence" and weights.has_variations:
        raise ValueError("the importance and load losses need the scope 'micro_batch' or 'global'")


@dataclass(frozen=True)
class Objective:
    """Every list has an entry for each layer."""

    layers: Sequence[WatchedLayer]
    weights: Coefficients
    convention: Convention
    scope: Scope

    @cached_property
    def _pools(self) -> list[list[int]]:
        pools = self.convention.pools([layer.name for layer in self.layers])
        for pool in pools if self.convention.shares_counts else ():
            if len({(self.layers[i].num_experts, self.layers[i].top_k) for i in pool}) > 1:
                raise ValueError(f"{self.convention.title} pools the layers, so they need the same E and k")
        return pools

    def usages(self, routings: list[list[Routing]], device: torch.device) -> list[Float[Tensor, " twice_e"]]:
        """Each expert's importance, then its smooth load. Empty if no loss needs them."""
        usages = []
        for layer, own in zip(self.layers, routings, strict=True) if self.weights.has_variations else ():
            parts = [self._usage(layer, routing) for routing in own]
            usages.append(
                _total(parts, torch.zeros(2 * layer.num_experts, dtype=sum_dtype(device), device=device))
            )
        return usages

    def _usage(self, layer: WatchedLayer, routing: Routing) -> Tensor:
        gates = routing.gates.masked_fill(routing.experts == NO_EXPERT, 0).to(routing.probs.dtype)
        spread = torch.zeros_like(routing.probs).scatter_add(-1, routing.experts.clamp(min=0), gates)
        importance = sum_probs(spread, None)
        if not self.weights.load_coefficient:
            return torch.cat([importance, torch.zeros_like(importance)])
        if routing.smooth_load is None:
            raise ValueError(
                f"layer {layer.name!r} has no smooth load for load_coefficient: it needs router='noisy_top_k'"
            )
        return torch.cat([importance, sum_probs(routing.smooth_load, routing.mask)])

    def score_sums(
        self, routings: list[list[Routing]], tallies: list[Tensor], sequence_ids: Tensor | None
    ) -> Float[Tensor, " layers"]:
        """S times the number of tokens in `routings`. `tallies` cover all the tokens in the scope."""
        sums: dict[int, Tensor] = {}
        alone = [[index] for index in range(len(self.layers))]
        for pool in self._pools if self.convention.shares_counts else alone:
            counted = self.convention.counted(self.layers[pool[0]].top_k)
            device = tallies[pool[0]].device
            if self.scope == "sequence":
                passes = {index: routings[index] for index in pool}
                terms = _sequence_score_sums(passes, counted, sequence_ids)
            else:
                counts = _total([part_of(tallies[index], counted).to(device) for index in pool])
                terms = {
                    index: [
                        score_sum(counts.to(r.probs.device), sum_probs(r.probs, r.mask))
                        for r in routings[index]
                    ]
                    for index in pool
                }
            sums |= {index: _total(terms[index], tallies[index].new_zeros(())) for index in pool}
        return _stack([sums[index] for index in range(len(self.layers))])

    def loss(
        self,
        routings: list[list[Routing]],
        score_sums: Tensor,
        tallies: list[Tensor],
        usages: tuple[list[Tensor], list[Tensor]],
        ranks: int,
    ) -> Float[Tensor, ""]:
        """`tallies` cover this micro-batch on all `ranks`. `usages` are our sums, and the scope's means."""
        weights, tokens = self.weights, _stack([tokens_of(sums) for sums in tallies])
        # Dividing by the mean rank's tokens makes averaged gradients those of one process.
        per_token = ranks / tokens.clamp(min=1)
        totals = weights.coefficient * score_sums
        if self.convention.times_top_k:
            totals = _stack([total * layer.top_k for total, layer in zip(totals, self.layers, strict=True)])
        if weights.z_coefficient:
            totals = totals + weights.z_coefficient * _layer_sums(routings, tokens, _z_sum)
        means = totals * per_token
        if weights.has_variations:
            means = means + _stack(list(map(self._variations, *usages, tallies, per_token)))
        if len(self._pools) == 1:
            return means.sum() / tokens.count_nonzero().clamp(min=1)
        return _total([means[pool].sum() / tokens[pool].count_nonzero().clamp(min=1) for pool in self._pools])

    def _variations(self, own: Tensor, pooled: Tensor, tally: Tensor, per_token: Tensor) -> Tensor:
        """CV² of the pooled usage. Its gradient reaches our own tokens, as a mean over them."""
        mean_usage = pooled + (own - own.detach()) * per_token.to(own.device)
        variance, mean = torch.var_mean(mean_usage.view(2, -1), dim=-1, correction=0)
        importance, load = variance / mean.square().clamp(min=1e-18) * (tokens_of(tally) > 0)
        return self.weights.importance_coefficient * importance + self.weights.load_coefficient * load


def _sequence_score_sums(
    routings: dict[int, list[Routing]], counted: str, sequence_ids: Tensor | None
) -> dict[int, list[Tensor]]:
    """Each sequence's S, weighted by its real tokens and summed. These layers pool their counts."""
    sums: dict[int, list[Tensor]] = {index: [] for index in routings}
    for number in range(max(map(len, routings.values()))):
        passes = {index: own[number] for index, own in routings.items() if number < len(own)}
        sequences = sequence_numbers(next(iter(passes.values())), sequence_ids).flatten()
        counts = _total([_sequence_counts(routing, counted, sequences) for routing in passes.values()])
        for index, routing in passes.items():
            probs = (
                routing.probs
                if routing.mask is None
                else routing.probs.masked_fill(~routing.mask[..., None], 0)
            )
            probs = probs.reshape(counts.shape).to(counts.device, sum_dtype(counts.device))
            sums[index].append(score_sum(counts[sequences], probs).sum())
    return sums


def _sequence_counts(routing: Routing, counted: str, sequences: Tensor) -> Tensor:
    experts = routing.experts
    if counted != "counts":
        experts = best_experts(routing.logits, 1 if counted == "first_counts" else routing.top_k)
        experts = (
            experts if routing.mask is None else experts.masked_fill(~routing.mask[..., None], NO_EXPERT)
        )
    experts = experts.reshape(-1, experts.shape[-1]).to(sequences.device)
    if len(experts) != len(sequences):
        raise ValueError("layers that pool their counts by sequence must see the same tokens")
    # There are at most as many sequences as tokens. Reading the real number would wait for the device.
    counts = experts.new_zeros(len(experts), routing.num_experts)
    places = (sequences[:, None].expand_as(experts), experts.clamp(min=0))
    return counts.index_put_(places, (experts != NO_EXPERT).long(), accumulate=True)


def _z_sum(routing: Routing) -> Tensor:
    return sum_z(routing.logits, routing.mask)


def _layer_sums(routings: list[list[Routing]], like: Tensor, term: Callable[[Routing], Tensor]) -> Tensor:
    return _stack([_total(list(map(term, own)), like.new_zeros(())) for own in routings])


def _total(terms: Sequence[Tensor], if_none: Tensor | None = None) -> Tensor:
    return if_none if if_none is not None and not terms else sum(terms[1:], terms[0])


def _stack(scalars: Sequence[Tensor]) -> Tensor:
    return torch.stack([scalar.to(scalars[0].device) for scalar in scalars])
