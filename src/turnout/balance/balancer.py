"""`Balancer`: a whole model's load-balancing loss, and its routing statistics for each optimiser step."""

import warnings
from itertools import chain
from typing import Any, get_args
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from jaxtyping import Float
from torch import Tensor, nn

from turnout.balance.biases import BiasRule, BiasUpdate, QuantileRule, SignRule, float32_bias
from turnout.balance.group import Group
from turnout.balance.objective import COEFFICIENTS, Objective, Sums
from turnout.balance.step import Purpose, Step, Totals, accumulate
from turnout.observe.layers import find_layers
from turnout.observe.steps import Pass
from turnout.observe.tally import layer_record, part_of, tally
from turnout.observe.watching import Seen
from turnout.record.conventions import ConventionName, convention_named
from turnout.record.record import Record, Scope
from turnout.routing.routing import NO_EXPERT, Routing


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
        allow_dense: accept a model with no MoE layer, such as a baseline. Its loss is then 0.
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
        allow_dense: bool = False,
    ) -> None:
        self.coefficient, self.z_coefficient = coefficient, z_coefficient
        self.importance_coefficient, self.load_coefficient = importance_coefficient, load_coefficient
        self.scope, self.convention, self.bias_rate = scope, convention, bias_rate
        self._group = Group(process_group)
        self._model, self._layers = model, find_layers(model, allow_dense=allow_dense)
        self._objective()
        self._choose_biases(bias_update)
        # For each watch: how many passes of each layer were taken from it, and their loss.
        self._answered: WeakKeyDictionary[Seen, tuple[list[int], Tensor]] = WeakKeyDictionary()
        self._step = Step()
        # Turnout's routers know if their gates are constant. Those of transformers show it as they run.
        self._unchecked_gates = [i for i, layer in enumerate(self._layers) if layer.read and layer.top_k == 1]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_answered": None}  # those watches are of the original model

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _answered=WeakKeyDictionary())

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
        if update in ("sign", "quantile") and self._layers and not self._biases:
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

    def loss(self, seen: Seen) -> Float[Tensor, ""]:
        """Return the auxiliary loss, a mean over this micro-batch's real tokens. Weight it as the task loss.

        It also adds their expert counts to this step's, once. Asking again gives the same loss, unless the
        model has run again inside the same block: then those passes are the next micro-batch.
        Validation passes are left out of a micro-batch, and of a step, that has training passes.
        """
        if not self._layers:
            return next(self._model.parameters()).new_zeros((), dtype=torch.float32)
        all_passes = self._passes_by_layer(seen)
        taken, earlier_loss = self._answered.get(seen, ([0] * len(all_passes), None))
        passes = [_for_training(runs[count:]) for runs, count in zip(all_passes, taken, strict=True)]
        if earlier_loss is not None and not any(passes):
            return earlier_loss
        watched = {layer.module: layer for layer in seen._layers}
        passes = [
            [seen._read(watched[layer.module], run) for run in runs]
            for layer, runs in zip(self._layers, passes, strict=True)
        ]
        objective = self._objective()
        if not objective.is_zero:
            self._check_graph(passes)
        self._check_gates(passes)
        loss, totals = self._measure(objective, passes, seen._sequence_ids)
        self._step.add(totals, list(chain(*passes)), None if objective.is_zero else loss)
        self._answered[seen] = (list(map(len, all_passes)), loss)
        return loss

    def step(self, *, update: bool = True) -> Record:
        """Update the selection biases, and return this step's routing statistics, summed over all ranks.

        Raises if a loss was never back-propagated. Pass `update=False` for a step that the optimiser
        skipped, or to end a validation: then that is not an error, and the biases do not change.
        """
        if not self._layers:
            return Record(stage="training", layers=[])
        step, self._step = self._step, Step()
        purpose, undelivered, sums = self._sum_step(step)
        count = len(self._layers)
        tallies, score_sums, gathered = sums[:count], sums[count].tolist(), sums[count + 1 :]
        if update and undelivered:
            raise RuntimeError(
                "a load-balancing loss got no gradient: add balancer.loss(seen) to the loss before "
                "backward(), or call step(update=False) if this step was skipped"
            )
        if update and purpose is None:
            raise RuntimeError("nothing was submitted: call balancer.loss(seen) before balancer.step()")
        if update and purpose is Purpose.EVALUATION and self._biases:
            warnings.warn(
                "this step had only passes in eval mode with no backward, so they move the selection biases: "
                "end a validation with step(update=False), or call model.train() to tune the biases",
                stacklevel=2,
            )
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

    def _sum_step(self, step: Step) -> tuple[Purpose | None, bool, list[Tensor]]:
        """Sum over ranks the micro-batches of the highest purpose, and say if a loss of theirs is owed."""
        totals = Totals() if step.purpose is None else step.totals[step.purpose]
        sums = totals.sums or self._zero_sums()
        # These travel with the sums, so that all ranks raise together and none is left waiting.
        status = sums[0].new_tensor([totals.undelivered, *(step.purpose is kind for kind in Purpose)])
        status, *sums = self._group.sum([status, *sums])
        undelivered, *ranks = status.tolist()
        purposes = [purpose for purpose in Purpose if ranks[purpose]]
        if len(purposes) > 1:  # some rank has only validated
            return self._sum_step(step if step.purpose is purposes[-1] else Step())
        return max(purposes, default=None), bool(undelivered), sums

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
        if not any(run.routing.probs.requires_grad for layer_passes in passes for run in layer_passes):
            raise RuntimeError(
                "the load-balancing loss can train nothing, because the routers and all before them are "
                "frozen or unused: unfreeze them, or set the coefficients to 0 (--balancer none)"
            )

    def _check_gates(self, passes: list[list[Pass]]) -> None:
        """Warn, once, if a transformers router that is being trained gives every token the same gate."""
        for index in [index for index in self._unchecked_gates if passes[index]]:
            layer, run = self._layers[index], passes[index][0]
            gates = run.routing.gates[run.routing.kept_experts != NO_EXPERT]
            if len(gates) < 2 or not run.grad_was_enabled:
                continue
            self._unchecked_gates.remove(index)
            is_trained = any(weight.requires_grad for weight in layer.router.parameters())
            is_constant = gates.allclose(gates[:1], rtol=1e-5, atol=0) and gates[0] >= 1 - 1e-5
            if is_trained and is_constant and layer.num_experts > 1:
                self._unchecked_gates = []
                warnings.warn(
                    f"layer {layer.name!r} takes one expert and renormalises its gate to a constant, so the "
                    "task cannot train its router: take two experts, or turn off its norm_topk_prob",
                    stacklevel=3,
                )
                return

    def _measure(
        self, objective: Objective, passes: list[list[Pass]], sequence_ids: Tensor | None
    ) -> tuple[Tensor, Totals]:
        routings = [[run.routing for run in layer_passes] for layer_passes in passes]
        example = next(chain(*routings)).probs
        tallies = [
            tally(layer_routings, layer.num_experts, example.device)
            for layer, layer_routings in zip(self._layers, routings, strict=True)
        ]
        local = Sums(tallies, objective.usages(routings, example.device))
        latest, pooled, ranks = self._pool(local)
        score_sums = objective.score_sums(routings, pooled, sequence_ids)
        loss = objective.loss(routings, score_sums, local, latest, pooled, ranks).to(example.dtype)
        sums = [*tallies, score_sums.detach(), *self._gather(routings)]
        return loss, Totals(sums, [*latest.tallies, *latest.usages] if self.scope == "global" else [])

    def _pool(self, local: Sums) -> tuple[Sums, Sums, int]:
        """Return routing statistics for this micro-batch and for the step so far, and the number of ranks.

        At global scope both are summed over ranks. Otherwise both are this micro-batch's, and the count is 1.
        """
        latest = pooled = [*local.tallies, *(usage.detach() for usage in local.usages)]
        count, ranks = len(local.tallies), 1
        if self.scope == "global":
            latest, ranks = self._group.sum(latest), self._group.size
            pooled = accumulate(self._step.totals[Purpose.TRAINING].global_sums, latest)
        return Sums(latest[:count], latest[count:]), Sums(pooled[:count], pooled[count:]), ranks

    def _gather(self, routings: list[list[Routing]]) -> list[Tensor]:
        rule = self._bias_rule()
        return [rule.gather(routings[i], float32_bias(*place).flatten()) for i, place in self._biases.items()]


def _for_training(passes: list[Pass]) -> list[Pass]:
    """Leave out a layer's reference, generation and validation passes, if it has any others."""
    passes = [run for run in passes if not run.under_no_grad] or passes
    return [run for run in passes if run.in_training_mode] or passes
