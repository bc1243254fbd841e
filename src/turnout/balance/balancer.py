"""`Balancer`: the balancing loss of a whole model, and the record of each optimiser step."""

import math
from collections.abc import Sequence
from typing import get_args
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from jaxtyping import Float
from torch import Tensor, nn

from turnout.balance.losses import score_sum, sequence_score_sum
from turnout.observe.layers import find_layers
from turnout.observe.masks import sequence_numbers
from turnout.observe.tally import Tally, layer_record
from turnout.observe.watching import Pass, Seen
from turnout.record.record import Record, Scope


class Balancer:
    """Turns what `watch` saw into `coefficient`·S + `z_coefficient`·z, averaged over the layers.

        with turnout.watch(model) as seen:
            task_loss = model(batch)
        (task_loss + balancer.loss(seen)).backward()
        optimizer.step()
        record = balancer.step()

    Args:
        scope: the tokens whose load should be even. "sequence" is each sequence and "micro_batch"
            each call of `loss`. "global" pools the counts of all ranks, which is exact, and of this
            step's micro-batches so far, which is an approximation: later ones have not yet run.
        process_group: the ranks that hold these layers. By default all, if there are several. Each
            must call `step`, and at global scope `loss`, equally often.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        coefficient: float = 0.01,
        z_coefficient: float = 0.0,
        scope: Scope = "micro_batch",
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        for name, value in (("coefficient", coefficient), ("z_coefficient", z_coefficient)):
            if not 0 <= value < math.inf:
                raise ValueError(f"{name} must be a finite number of at least 0, got {value}")
        if scope not in get_args(Scope):
            raise ValueError(f"unknown scope {scope!r}: choose from {', '.join(get_args(Scope))}")
        self.coefficient, self.z_coefficient, self.scope = coefficient, z_coefficient, scope
        self._group = process_group
        self._layers = find_layers(model)
        # For each watch: how many passes of each layer were taken from it, and their loss.
        self._answered: WeakKeyDictionary[Seen, tuple[list[int], Tensor]] = WeakKeyDictionary()
        self._begin_step()

    def _begin_step(self) -> None:
        self._sums: list[Tensor] = []  # for each layer: its local score sum, then its packed tally
        self._global_counts: list[Tensor] = []  # for each layer: its counts, then its tokens
        self._undelivered: set[object] = set()

    def loss(self, seen: Seen) -> Float[Tensor, ""]:
        """A mean over this micro-batch's real tokens: weight it exactly as you weight the task loss.

        It also submits their counts to this step, once. Asking again gives the same loss, unless the
        model has run again inside the same block: then those passes are the next micro-batch.
        """
        all_passes = self._own_passes(seen)
        taken, earlier_loss = self._answered.get(seen, ([0] * len(all_passes), None))
        passes = [layer_passes[count:] for layer_passes, count in zip(all_passes, taken, strict=True)]
        if earlier_loss is not None and not any(passes):
            return earlier_loss
        if self.coefficient or self.z_coefficient:
            self._check_graph(passes)
        loss = self._submit(passes, seen._sequence_ids)
        if self.coefficient or self.z_coefficient:
            undelivered, ticket = self._undelivered, object()
            undelivered.add(ticket)
            loss.register_hook(lambda _: undelivered.discard(ticket))
        self._answered[seen] = (list(map(len, all_passes)), loss)
        return loss

    def step(self, *, update: bool = True) -> Record:
        """End the optimiser step, and return the record of all its micro-batches on all ranks.

        Raises if a loss was never back-propagated. Pass `update=False` for a step that the optimiser
        skipped, where that is no fault.
        """
        sums, undelivered = self._sums, self._undelivered
        self._begin_step()
        if update and undelivered:
            raise RuntimeError(
                "a balancing loss got no gradient: add balancer.loss(seen) to the loss before backward(), "
                "or call step(update=False) if this step was skipped"
            )
        if not sums:
            raise RuntimeError("nothing was submitted: call balancer.loss(seen) before balancer.step()")
        layers = []
        for layer, values in zip(self._layers, self._sum_over_ranks(sums), strict=True):
            local_score_sum, *packed = values.tolist()
            layers.append(layer_record(layer, packed, None if self.scope == "global" else local_score_sum))
        return Record(
            scope=self.scope, coefficient=self.coefficient, z_coefficient=self.z_coefficient, layers=layers
        )

    def _own_passes(self, seen: Seen) -> list[list[Pass]]:
        if not isinstance(seen, Seen):
            raise TypeError(
                f"expected the `seen` of `with turnout.watch(model) as seen`, got {type(seen).__name__}"
            )
        by_tap = {layer.tap: passes for layer, passes in zip(seen._layers, seen._passes(), strict=True)}
        if any(layer.tap not in by_tap for layer in self._layers):
            raise ValueError("this watch did not cover the balancer's layers: watch the same model")
        passes = [by_tap[layer.tap] for layer in self._layers]
        if not any(passes):
            raise RuntimeError("watch saw none of the balancer's layers run")
        return passes

    def _check_graph(self, passes: list[list[Pass]]) -> None:
        for layer, layer_passes in zip(self._layers, passes, strict=True):
            if not torch.is_grad_enabled() or not all(
                grad_was_enabled for _, grad_was_enabled in layer_passes
            ):
                raise RuntimeError(
                    f"layer {layer.name!r} left no graph for the balancing loss. Checkpoint with "
                    "use_reentrant=False; under torch.no_grad(), read seen.record() instead"
                )
        if not any(routing.probs.requires_grad for layer_passes in passes for routing, _ in layer_passes):
            raise RuntimeError(
                "the balancing loss can move nothing, because the routers and all before them are frozen: "
                "unfreeze them, or set the coefficients to 0"
            )

    def _submit(self, passes: list[list[Pass]], sequence_ids: Tensor | None) -> Tensor:
        routings = [[routing for routing, _ in layer_passes] for layer_passes in passes]
        example = next(layer_routings[0].probs for layer_routings in routings if layer_routings)
        tallies = [
            Tally.total(layer_routings, layer.num_experts, example.device)
            for layer, layer_routings in zip(self._layers, routings, strict=True)
        ]
        tokens = [tally.tokens for tally in tallies]
        ranks = 1
        if self.scope == "global":
            # Dividing by the mean rank's tokens makes averaged gradients those of one process.
            ranks = self._ranks()
            score_sums, tokens = self._global_score_sums(tallies)
        elif self.scope == "micro_batch":
            score_sums = [
                score_sum(tally.counts, tally.tokens, layer.top_k, tally.prob_sums)
                for layer, tally in zip(self._layers, tallies, strict=True)
            ]
        else:
            score_sums = [
                sum(
                    (
                        sequence_score_sum(routing, sequence_numbers(routing, sequence_ids))
                        for routing in layer_routings
                    ),
                    torch.zeros_like(tally.z_sum),
                )
                for layer_routings, tally in zip(routings, tallies, strict=True)
            ]

        sums = [
            torch.cat([score.detach()[None], tally.packed()])
            for score, tally in zip(score_sums, tallies, strict=True)
        ]
        self._sums = _accumulate(self._sums, sums)

        totals = self.coefficient * _stack(score_sums)
        if self.z_coefficient:
            totals = totals + self.z_coefficient * _stack([tally.z_sum for tally in tallies])
        layer_tokens = _stack(tokens)
        busy_layers = layer_tokens.count_nonzero().clamp(min=1)
        return ((totals / layer_tokens.clamp(min=1)).sum() * ranks / busy_layers).to(example.dtype)

    def _global_score_sums(self, tallies: list[Tally]) -> tuple[list[Tensor], list[Tensor]]:
        """Each layer's score sum under the step's counts so far, and its latest tokens on all ranks."""
        latest = self._sum_over_ranks([torch.cat([tally.counts, tally.tokens[None]]) for tally in tallies])
        self._global_counts = _accumulate(self._global_counts, latest)
        score_sums = [
            score_sum(so_far[:-1], so_far[-1], layer.top_k, tally.prob_sums)
            for layer, tally, so_far in zip(self._layers, tallies, self._global_counts, strict=True)
        ]
        return score_sums, [values[-1] for values in latest]

    def _ranks(self) -> int:
        return dist.get_world_size(self._group) if dist.is_available() and dist.is_initialized() else 1

    def _sum_over_ranks(self, vectors: list[Tensor]) -> list[Tensor]:
        """One collective for all layers."""
        if self._ranks() == 1:
            return vectors
        joined = torch.cat([vector.to(vectors[0].device) for vector in vectors])
        dist.all_reduce(joined, group=self._group)
        parts = joined.split([len(vector) for vector in vectors])
        return [part.to(vector.device) for part, vector in zip(parts, vectors, strict=True)]


def _accumulate(so_far: list[Tensor], latest: list[Tensor]) -> list[Tensor]:
    return [old + new for old, new in zip(so_far, latest, strict=True)] if so_far else latest


def _stack(scalars: Sequence[Tensor]) -> Tensor:
    return torch.stack([scalar.to(scalars[0].device) for scalar in scalars])
