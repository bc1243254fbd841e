"""`Balancer`: the balancing loss of a whole model, and the record of each optimiser step."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import get_args
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from jaxtyping import Float
from torch import Tensor, nn

from turnout.balance.losses import sequence_score_sum
from turnout.observe.layers import find_layers
from turnout.observe.masks import sequence_numbers
from turnout.observe.tally import counts_of, layer_record, tally, tokens_of
from turnout.observe.watching import Pass, Seen
from turnout.record.record import Record, Scope
from turnout.routing.routing import Routing
from turnout.routing.sums import score_sum, sum_probs, sum_z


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
        self._model, self._layers = model, find_layers(model)
        # For each watch: how many passes of each layer were taken from it, and their loss.
        self._answered: WeakKeyDictionary[Seen, tuple[list[int], Tensor]] = WeakKeyDictionary()
        self._begin_step()

    def _begin_step(self) -> None:
        self._sums: list[Tensor] = []  # each layer's tally on this rank, then all layers' score sums
        self._global_sums: list[Tensor] = []  # each layer's tally on all ranks, at global scope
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
        sums = self._sums or self._zero_sums()
        # These travel with the sums, so that all ranks raise together and none is left waiting.
        status = sums[0].new_tensor([bool(self._sums), update and bool(self._undelivered)])
        self._begin_step()
        *tallies, score_sums, (submitted, undelivered) = (
            values.tolist() for values in self._sum_over_ranks([*sums, status])
        )
        if undelivered:
            raise RuntimeError(
                "a balancing loss got no gradient: add balancer.loss(seen) to the loss before backward(), "
                "or call step(update=False) if this step was skipped"
            )
        if update and not submitted:
            raise RuntimeError("nothing was submitted: call balancer.loss(seen) before balancer.step()")
        layers = [
            layer_record(layer.name, layer, values, None if self.scope == "global" else local_score_sum)
            for layer, values, local_score_sum in zip(self._layers, tallies, score_sums, strict=True)
        ]
        return Record(
            stage="training",
            scope=self.scope,
            coefficient=self.coefficient,
            z_coefficient=self.z_coefficient,
            layers=layers,
        )

    def _zero_sums(self) -> list[Tensor]:
        device = next(self._model.parameters()).device
        tallies = [tally([], layer.num_experts, device) for layer in self._layers]
        return [*tallies, tallies[0].new_zeros(len(tallies))]

    def _own_passes(self, seen: Seen) -> list[list[Pass]]:
        if not isinstance(seen, Seen):
            raise TypeError(
                f"expected the `seen` of `with turnout.watch(model) as seen`, got {type(seen).__name__}"
            )
        by_module = {layer.module: passes for layer, passes in zip(seen._layers, seen._passes(), strict=True)}
        if any(layer.module not in by_module for layer in self._layers):
            raise ValueError("this watch did not cover the balancer's layers: watch the same model")
        passes = [by_module[layer.module] for layer in self._layers]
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
        own = [
            tally(layer_routings, layer.num_experts, example.device)
            for layer, layer_routings in zip(self._layers, routings, strict=True)
        ]
        latest, counted, ranks = own, own, 1
        if self.scope == "global":
            # Dividing by the mean rank's tokens makes averaged gradients those of one process.
            latest, ranks = self._sum_over_ranks(own), self._ranks()
            counted = self._global_sums = _accumulate(self._global_sums, latest)

        def layer_sums(term: Callable[[Routing, Tensor], Tensor]) -> Tensor:
            """Sum a term over each layer's passes. It also gets the tally whose counts apply."""
            sums = []
            for layer_routings, counts in zip(routings, counted, strict=True):
                terms = [term(routing, counts) for routing in layer_routings]
                sums.append(sum(terms[1:], terms[0]) if terms else counts.new_zeros(()))
            return _stack(sums)

        score_sums = layer_sums(partial(self._score_sum, sequence_ids))
        self._sums = _accumulate(self._sums, [*own, score_sums.detach()])
        totals = self.coefficient * score_sums
        if self.z_coefficient:
            totals = totals + self.z_coefficient * layer_sums(lambda r, _: sum_z(r.logits, r.mask))
        tokens = _stack([tokens_of(sums) for sums in latest])
        busy_layers = tokens.count_nonzero().clamp(min=1)
        return (totals @ (ranks / (busy_layers * tokens.clamp(min=1)))).to(example.dtype)

    def _score_sum(self, sequence_ids: Tensor | None, routing: Routing, counted: Tensor) -> Tensor:
        if self.scope == "sequence":
            return sequence_score_sum(routing, sequence_numbers(routing, sequence_ids))
        prob_sums = sum_probs(routing.probs, routing.mask)
        return score_sum(counts_of(counted), tokens_of(counted), routing.top_k, prob_sums)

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
