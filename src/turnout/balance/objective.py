"""The balancing loss of one micro-batch: its terms, their coefficients, and how the layers combine."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

import torch
from jaxtyping import Float
from torch import Tensor

from turnout.balance.scores import Passes, add_up, pooled_score_sums, sequence_score_sums
from turnout.balance.usage import usage_sums, variations
from turnout.observe.layers import WatchedLayer
from turnout.observe.tally import tokens_of
from turnout.record.conventions import Convention
from turnout.record.record import Scope
from turnout.routing.sums import sum_z

COEFFICIENTS = ("coefficient", "z_coefficient", "importance_coefficient", "load_coefficient")


@dataclass(frozen=True)
class Sums:
    """Over some tokens, with an entry for each layer. There are no usages unless a loss needs them."""

    tallies: list[Tensor]
    usages: list[Tensor]


@dataclass(frozen=True)
class Objective:
    layers: Sequence[WatchedLayer]
    convention: Convention
    scope: Scope
    coefficient: float
    z_coefficient: float
    importance_coefficient: float
    load_coefficient: float

    def __post_init__(self) -> None:
        for name in COEFFICIENTS:
            if not 0 <= getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be a finite number of at least 0, got {getattr(self, name)}")
        if self.scope not in get_args(Scope):
            raise ValueError(f"unknown scope {self.scope!r}: choose from {', '.join(get_args(Scope))}")
        if self.scope == "sequence" and self._needs_usages:
            raise ValueError("the importance and load losses need the scope 'micro_batch' or 'global'")
        for group in self._groups_that_share_counts():
            if len({(self.layers[index].num_experts, self.layers[index].top_k) for index in group}) > 1:
                raise ValueError(f"{self.convention.title} pools the layers, so they need the same E and k")

    @property
    def is_zero(self) -> bool:
        return not any(getattr(self, name) for name in COEFFICIENTS)

    @property
    def _needs_usages(self) -> bool:
        return bool(self.importance_coefficient or self.load_coefficient)

    def usages(self, routings: Passes, device: torch.device) -> list[Tensor]:
        return [
            usage_sums(passes, layer.num_experts, device, with_load=bool(self.load_coefficient))
            for layer, passes in zip(self.layers, routings, strict=True)
            if self._needs_usages
        ]

    def score_sums(
        self, routings: Passes, pooled: Sums, sequence_ids: Tensor | None
    ) -> Float[Tensor, " layers"]:
        """Each layer's S times the number of its tokens in `routings`."""
        sums: dict[int, Tensor] = {}
        for group in self._groups_that_share_counts():
            passes = [routings[i] for i in group]
            counted = self.convention.counted(self.layers[group[0]].top_k)
            if self.scope == "sequence":
                values = sequence_score_sums(passes, counted, sequence_ids, pooled.tallies[0].device)
            else:
                values = pooled_score_sums(passes, counted, [pooled.tallies[i] for i in group])
            sums |= zip(group, values, strict=True)
        return _stack([sums[index] for index in range(len(self.layers))], like=pooled.tallies[0])

    def loss(
        self, routings: Passes, score_sums: Tensor, own: Sums, latest: Sums, pooled: Sums, ranks: int
    ) -> Float[Tensor, ""]:
        """The sums cover this micro-batch on this rank, the same on all `ranks`, and the whole scope."""
        tokens = _stack(list(map(tokens_of, latest.tallies)), like=score_sums)
        # Dividing by the mean rank's tokens makes averaged gradients those of one process.
        per_token = ranks / tokens.clamp(min=1)
        totals = self.coefficient * score_sums
        if self.convention.times_top_k:
            totals = _stack(
                [t * layer.top_k for t, layer in zip(totals, self.layers, strict=True)], like=totals
            )
        if self.z_coefficient:
            z_sums = (
                [sum_z(one.logits, one.mask) for one in passes] or [0 * tokens[0]] for passes in routings
            )
            totals = totals + self.z_coefficient * _stack(list(map(add_up, z_sums)), like=totals)
        means = totals * per_token
        if self._needs_usages:
            pooled_means = (
                u / tokens_of(t).clamp(min=1).to(u)
                for u, t in zip(pooled.usages, pooled.tallies, strict=True)
            )
            own_means = (usage * share.to(usage) for usage, share in zip(own.usages, per_token, strict=True))
            by_layer = _stack(list(map(variations, pooled_means, own_means)), like=means)
            importance, load = by_layer.T * (tokens > 0)
            means = means + self.importance_coefficient * importance + self.load_coefficient * load
        pools = self._pools()
        parts = (
            [(means, tokens)]
            if len(pools) == 1
            else [(_at(means, pool), _at(tokens, pool)) for pool in pools]
        )
        return add_up([values.sum() / sizes.count_nonzero().clamp(min=1) for values, sizes in parts])

    def _pools(self) -> list[list[int]]:
        return self.convention.pools([layer.name for layer in self.layers])

    def _groups_that_share_counts(self) -> list[list[int]]:
        return self._pools() if self.convention.shares_counts else [[i] for i in range(len(self.layers))]


def _at(vector: Tensor, indices: list[int]) -> Tensor:
    """Indexing with the list would copy it to the device, and wait for that."""
    return torch.stack([vector[index] for index in indices])


def _stack(tensors: Sequence[Tensor], *, like: Tensor) -> Tensor:
    return torch.stack([tensor.to(like) for tensor in tensors])
