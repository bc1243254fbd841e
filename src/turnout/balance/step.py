"""One optimiser step's routing statistics, with training batches kept apart from validation batches."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

from torch import Tensor

from turnout.observe.steps import Pass


class Purpose(IntEnum):
    """What a micro-batch was run for. Only those of the highest purpose in a step count towards it."""

    EVALUATION = 0  # in eval mode, and backward has not reached it
    CALIBRATION = 1  # in training mode, under no_grad
    TRAINING = 2


@dataclass(eq=False)
class Totals:
    """The summed statistics of one or more micro-batches."""

    # On this rank: each layer's tally, all layers' sums of S, and what the rule gathered for each bias.
    sums: list[Tensor] = field(default_factory=list)
    global_sums: list[Tensor] = field(default_factory=list)  # on all ranks: the tallies, then the usages
    undelivered: int = 0  # the losses that backward has not reached

    def __getstate__(self) -> dict[str, Any]:
        return vars(replace(self, undelivered=0))  # backward will reach the original, and never a copy


class Step:
    def __init__(self) -> None:
        self.totals: dict[Purpose, Totals] = defaultdict(Totals)

    @property
    def purpose(self) -> Purpose | None:
        """The highest purpose of any micro-batch so far."""
        return max((purpose for purpose, totals in self.totals.items() if totals.sums), default=None)

    def add(self, batch: Totals, passes: list[Pass], loss: Tensor | None) -> None:
        """Add a micro-batch. `loss` is its loss, if backward has to reach that."""
        purpose = max(map(_purpose_of, passes))
        joined: list[Totals] = []
        is_owed = loss is not None

        def join(totals: Totals) -> None:
            if totals not in joined:
                joined.append(totals)
                totals.sums = accumulate(totals.sums, batch.sums)
                totals.global_sums = accumulate(totals.global_sums, batch.global_sums)
                totals.undelivered += is_owed
                if totals is training:
                    batch.sums = batch.global_sums = []  # the graph may live long

        def deliver(_: object) -> None:
            nonlocal is_owed
            for totals in joined:
                totals.undelivered -= is_owed
            is_owed = False
            join(training)

        training = self.totals[Purpose.TRAINING]
        join(self.totals[purpose])
        if loss is not None:
            loss.register_hook(deliver)
        if purpose is Purpose.EVALUATION:
            # Models are trained in eval mode too, as `from_pretrained` leaves them. Only backward tells.
            for node in {run.gates_node for run in passes if run.gates_node is not None}:
                node.register_prehook(lambda _: join(training))


def _purpose_of(run: Pass) -> Purpose:
    if not run.in_training_mode:
        return Purpose.EVALUATION
    return Purpose.CALIBRATION if run.under_no_grad else Purpose.TRAINING


def accumulate(so_far: list[Tensor], latest: list[Tensor]) -> list[Tensor]:
    if not (so_far and latest):
        return so_far or latest
    return [old + new for old, new in zip(so_far, latest, strict=True)]
