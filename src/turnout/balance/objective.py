"""The auxiliary loss of one micro-batch: its terms, their coefficients, and how the layers combine."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

import torch
from jaxtyping import Float
from torch import Tensor

from turnout.balance.scores import Passes, add_up, pooled_score_sums, sequence_score_sums, usage_sums
from turnout.observe.layers import WatchedLayer
from turnout.observe.tally import tokens_of
from turnout.record.conventions import Convention
from turnout.record.record import Scope
from turnout.routing.reductions import sum_z

COEFFICIENTS = ("coefficient", "z_coefficient", "importance_coefficient", "load_coefficient")


@dataclass(frozen=True)
class Sums:
    """Each layer's summed routing statistics. `usages` is empty without an importance or load loss."""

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
                title = self.convention.title
                raise ValueError(f"{title} pools the layers, so they need the same num_experts and top_k")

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
        """Each layer's load-balancing loss S times the number of its tokens in `routings`."""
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
        self, routings: Passes, score_sums: Tensor, local: Sums, latest: Sums, pooled: Sums, ranks: int
    ) -> Float[Tensor, ""]:
        """Compute this rank's auxiliary loss: average within each of the convention's layer groups, then sum.

        Args:
            local: the sums of this micro-batch on this rank.
            latest: those of this micro-batch on all `ranks`.
            pooled: those of the whole scope.
        """
        tokens = _stack(list(map(tokens_of, latest.tallies)), like=score_sums)
        # Dividing by the mean rank's tokens makes averaged gradients those of one process.
        per_token = ranks / tokens.clamp(min=1)
        losses = self._summed_over_tokens(routings, score_sums) * per_token
        if self._needs_usages:
            importance, load = self._usage_losses(local, pooled, per_token).T * (tokens > 0)
            losses = losses + self.importance_coefficient * importance + self.load_coefficient * load
        if len(pools := self._pools()) == 1:
            return _mean_of_busy_layers(losses, tokens)
        return add_up([_mean_of_busy_layers(_at(losses, pool), _at(tokens, pool)) for pool in pools])

    def _summed_over_tokens(self, routings: Passes, score_sums: Tensor) -> Float[Tensor, " layers"]:
        """Each layer's load-balancing loss and z-loss, with their coefficients, before dividing by tokens."""
        totals = self.coefficient * score_sums
        if self.convention.times_top_k:
            scaled = [total * layer.top_k for total, layer in zip(totals, self.layers, strict=True)]
            totals = _stack(scaled, like=totals)
        if self.z_coefficient:
            zero = [totals.new_zeros(())]
            z_sums = [add_up([sum_z(r.logits, r.mask) for r in passes] or zero) for passes in routings]
            totals = totals + self.z_coefficient * _stack(z_sums, like=totals)
        return totals

    def _usage_losses(self, local: Sums, pooled: Sums, per_token: Tensor) -> Float[Tensor, "layers 2"]:
        """Each layer's importance and load losses (CV²): values from `pooled`, gradients from `local`."""
        losses = []
        by_layer = zip(local.usages, pooled.usages, pooled.tallies, per_token, strict=True)
        for usage, total, tally, share in by_layer:
            pooled_mean = total / tokens_of(tally).clamp(min=1).to(total)
            local_mean = usage * share.to(usage)
            mean_usage = pooled_mean + (local_mean - local_mean.detach())
            variance, mean = torch.var_mean(mean_usage.view(2, -1), dim=-1, correction=0)
            losses.append(variance / mean.square().clamp(min=1e-18))
        return _stack(losses, like=per_token)

    def _pools(self) -> list[list[int]]:
        return self.convention.pools([layer.name for layer in self.layers])

    def _groups_that_share_counts(self) -> list[list[int]]:
        return self._pools() if self.convention.shares_counts else [[i] for i in range(len(self.layers))]


def _at(vector: Tensor, indices: list[int]) -> Tensor:
    """`vector[indices]`, without the host sync of copying the list to the device."""
    return torch.stack([vector[index] for index in indices])


def _stack(tensors: Sequence[Tensor], *, like: Tensor) -> Tensor:
    return torch.stack([tensor.to(like) for tensor in tensors])


def _mean_of_busy_layers(losses: Tensor, tokens: Tensor) -> Tensor:
    return losses.sum() / tokens.count_nonzero().clamp(min=1)
