"""`Balancer`: a whole model's load-balancing loss, and its routing statistics for each optimiser step."""

from itertools import chain
from typing import get_args
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from jaxtyping import Float
from torch import Tensor, nn

from turnout.balance.biases import BiasRule, BiasUpdate, QuantileRule, SignRule, float32_bias
from turnout.balance.objective import COEFFICIENTS, Objective, Sums
from turnout.observe.layers import find_layers
from turnout.observe.tally import layer_record, part_of, tally
from turnout.observe.watching import Pass, Seen
from turnout.record.conventions import ConventionName, convention_named
from turnout.record.record import Record, Scope
from turnout.routing.routing import Routing


class Balancer:
    """Computes a model's load-balancing (auxiliary) loss S and router z-loss z from what `watch` saw.

    The loss is `coefficient`·S + `z_coefficient`·z, averaged over the layers. For aux-loss-free balancing,
    each `step` also moves the selection biases of the layers that have one.

        with turnout.watch(model) as seen:
            task_loss = model(batch)
        (task_loss + balancer.loss(seen)).backward()
        optimizer.step()
        record = balancer.step()

    Args:
        scope: the tokens whose load should be even. "sequence" is each sequence and "micro_batch"
            each call of `loss`. "global" pools the counts of all ranks, which is exact, and of this
            step's micro-batches so far, which is an approximation: later ones have not yet run.
        convention: whose loss the coefficients belong to: "turnout", "megatron", "deepspeed" or
            "transformers".
        importance_coefficient, load_coefficient: weights on CV² of each expert's summed gates, and of
            its smooth load under the noisy top-k router (Shazeer et al. 2017).
        bias_update: "sign" moves each bias a fixed step towards even load, and "quantile" to what would
            have given even load. "auto" is "sign" if there are biases, and "none" leaves them.
        bias_rate: that step, by default 0.001. For "quantile" the share of the way to go, by default 1.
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
        convention: ConventionName = "turnout",
        importance_coefficient: float = 0.0,
        load_coefficient: float = 0.0,
        bias_update: BiasUpdate = "auto",
        bias_rate: float | None = None,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        self.coefficient, self.z_coefficient = coefficient, z_coefficient
        self.importance_coefficient, self.load_coefficient = importance_coefficient, load_coefficient
        self.scope, self.convention, self.bias_rate = scope, convention, bias_rate
        self._group = process_group
        self._model, self._layers = model, find_layers(model)
        self._objective()
        self._choose_biases(bias_update)
        # For each watch: how many passes of each layer were taken from it, and their loss.
        self._answered: WeakKeyDictionary[Seen, tuple[list[int], Tensor]] = WeakKeyDictionary()
        self._begin_step()

    def _objective(self) -> Objective:
        """Validate the settings as an `Objective`. Each loss rebuilds it, so a schedule can change them."""
        coefficients = {name: getattr(self, name) for name in COEFFICIENTS}
        return Objective(self._layers, convention_named(self.convention), self.scope, **coefficients)

    def _choose_biases(self, update: BiasUpdate) -> None:
        if update not in get_args(BiasUpdate):
            raise ValueError(f"unknown bias_update {update!r}: choose from {', '.join(get_args(BiasUpdate))}")
        self._rule_class = QuantileRule if update == "quantile" else SignRule
        self._bias_rule()
        places = {index: layer.bias_place for index, layer in enumerate(self._layers) if update != "none"}
        self._biases = {index: place for index, place in places.items() if place is not None}
        if update in ("sign", "quantile") and not self._biases:
            raise ValueError(
                f"bias_update={update!r} needs a selection bias, and no layer has one: build an MoE with "
                "selection_bias=True or router='sigmoid'"
            )
        for place in self._biases.values():
            float32_bias(*place)  # now, or loading a checkpoint would round it
        if len(set(self._biases.values())) < len(self._biases):
            raise ValueError("several layers share one selection bias: give each a router of its own")

    def _bias_rule(self) -> BiasRule:
        return self._rule_class(self.bias_rate)

    def _begin_step(self) -> None:
        # On this rank: each layer's tally, all layers' sums of S, and what the rule gathered for each bias.
        self._sums: list[Tensor] = []
        self._global_sums: list[Tensor] = []  # at global scope, on all ranks: the tallies, then the usages
        self._undelivered: set[object] = set()  # a ticket for each loss that backward has not reached

    def loss(self, seen: Seen) -> Float[Tensor, ""]:
        """Return the auxiliary loss, a mean over this micro-batch's real tokens. Weight it as the task loss.

        It also adds their expert counts to this step's, once. Asking again gives the same loss, unless the
        model has run again inside the same block: then those passes are the next micro-batch.
        """
        all_passes = self._passes_by_layer(seen)
        taken, earlier_loss = self._answered.get(seen, ([0] * len(all_passes), None))
        passes = [layer_passes[count:] for layer_passes, count in zip(all_passes, taken, strict=True)]
        if earlier_loss is not None and not any(passes):
            return earlier_loss
        objective = self._objective()
        if not objective.is_zero:
            self._check_graph(passes)
        loss = self._submit(objective, passes, seen._sequence_ids)
        if not objective.is_zero:
            undelivered, ticket = self._undelivered, object()
            undelivered.add(ticket)
            loss.register_hook(lambda _: undelivered.discard(ticket))
        self._answered[seen] = (list(map(len, all_passes)), loss)
        return loss

    def step(self, *, update: bool = True) -> Record:
        """Update the selection biases, and return this step's routing statistics, summed over all ranks.

        Raises if a loss was never back-propagated. Pass `update=False` for a step that the optimiser
        skipped: then that is not an error, and the biases do not change.
        """
        sums = self._sums or self._zero_sums()
        # These travel with the sums, so that all ranks raise together and none is left waiting.
        status = sums[0].new_tensor([bool(self._sums), update and bool(self._undelivered)])
        self._begin_step()
        status, *sums = self._sum_over_ranks([status, *sums])
        submitted, undelivered = status.tolist()
        count = len(self._layers)
        tallies, score_sums, gathered = sums[:count], sums[count].tolist(), sums[count + 1 :]
        if undelivered:
            raise RuntimeError(
                "a load-balancing loss got no gradient: add balancer.loss(seen) to the loss before "
                "backward(), or call step(update=False) if this step was skipped"
            )
        if update and not submitted:
            raise RuntimeError("nothing was submitted: call balancer.loss(seen) before balancer.step()")
        if update:
            self._move_biases(tallies, gathered)
        layers = [
            layer_record(layer.name, layer, values.tolist(), None if self.scope == "global" else score_sum)
            for layer, values, score_sum in zip(self._layers, tallies, score_sums, strict=True)
        ]
        return Record(
            stage="training",
            convention=self.convention,
            scope=self.scope,
            coefficient=self.coefficient,
            z_coefficient=self.z_coefficient,
            layers=layers,
        )

    def _zero_sums(self) -> list[Tensor]:
        device = next(self._model.parameters()).device
        tallies = [tally([], layer.num_experts, device) for layer in self._layers]
        return [*tallies, tallies[0].new_zeros(len(tallies)), *self._gather([[] for _ in tallies])]

    @torch.no_grad()
    def _move_biases(self, tallies: list[Tensor], gathered: list[Tensor]) -> None:
        for (index, place), sums in zip(self._biases.items(), gathered, strict=True):
            bias = float32_bias(*place)
            counts = part_of(tallies[index], "counts").to(bias.device)
            bias.copy_(self._bias_rule().moved(bias.flatten(), counts, sums).view_as(bias))

    def _passes_by_layer(self, seen: Seen) -> list[list[Pass]]:
        if not isinstance(seen, Seen):
            raise TypeError(f"expected the `seen` of `with watch(model) as seen`, got {type(seen).__name__}")
        by_module = {layer.module: passes for layer, passes in zip(seen._layers, seen._passes(), strict=True)}
        if any(layer.module not in by_module for layer in self._layers):
            raise ValueError("this watch did not cover the balancer's layers: watch the same model")
        passes = [by_module[layer.module] for layer in self._layers]
        if not any(passes):
            raise RuntimeError("watch saw none of the balancer's layers run")
        return passes

    def _check_graph(self, passes: list[list[Pass]]) -> None:
        for layer, layer_passes in zip(self._layers, passes, strict=True):
            if not torch.is_grad_enabled() or not all(run.grad_was_enabled for run in layer_passes):
                raise RuntimeError(
                    f"layer {layer.name!r} left no graph for the load-balancing loss. Activation "
                    "checkpointing needs use_reentrant=False; under torch.no_grad(), read seen.record()"
                )
        if not any(routing.probs.requires_grad for layer_passes in passes for routing, _ in layer_passes):
            raise RuntimeError(
                "the load-balancing loss can train nothing, because the routers and all before them are "
                "frozen: unfreeze them, or set the coefficients to 0"
            )

    def _submit(self, objective: Objective, passes: list[list[Pass]], sequence_ids: Tensor | None) -> Tensor:
        routings = [[routing for routing, _ in layer_passes] for layer_passes in passes]
        example = next(chain(*routings)).probs
        tallies = [
            tally(layer_routings, layer.num_experts, example.device)
            for layer, layer_routings in zip(self._layers, routings, strict=True)
        ]
        local = Sums(tallies, objective.usages(routings, example.device))
        latest, pooled, ranks = self._pool(local)
        score_sums = objective.score_sums(routings, pooled, sequence_ids)
        self._sums = _accumulate(self._sums, [*tallies, score_sums.detach(), *self._gather(routings)])
        return objective.loss(routings, score_sums, local, latest, pooled, ranks).to(example.dtype)

    def _pool(self, local: Sums) -> tuple[Sums, Sums, int]:
        """Return routing statistics for this micro-batch and for the step so far, and the number of ranks.

        At global scope both are summed over ranks. Otherwise both are this micro-batch's, and the count is 1.
        """
        latest = pooled = [*local.tallies, *(usage.detach() for usage in local.usages)]
        count, ranks = len(local.tallies), 1
        if self.scope == "global":
            latest, ranks = self._sum_over_ranks(latest), self._ranks()
            pooled = self._global_sums = _accumulate(self._global_sums, latest)
        return Sums(latest[:count], latest[count:]), Sums(pooled[:count], pooled[count:]), ranks

    def _gather(self, routings: list[list[Routing]]) -> list[Tensor]:
        rule = self._bias_rule()
        return [rule.gather(routings[i], float32_bias(*place).flatten()) for i, place in self._biases.items()]

    def _ranks(self) -> int:
        return dist.get_world_size(self._group) if dist.is_available() and dist.is_initialized() else 1

    def _sum_over_ranks(self, vectors: list[Tensor]) -> list[Tensor]:
        """All-reduce the vectors, joined so that all layers need only one collective."""
        if self._ranks() == 1:
            return vectors
        joined = torch.cat([vector.to(vectors[0].device) for vector in vectors])
        dist.all_reduce(joined, group=self._group)
        parts = joined.split([len(vector) for vector in vectors])
        return [part.to(vector.device) for part, vector in zip(parts, vectors, strict=True)]


def _accumulate(so_far: list[Tensor], latest: list[Tensor]) -> list[Tensor]:
    return [old + new for old, new in zip(so_far, latest, strict=True)] if so_far else latest
