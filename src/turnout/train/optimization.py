"""`Optimization`: the optimiser step that training and fine-tuning share. It touches no files.

Under `torch.distributed` each micro-batch is split over the ranks, so any layout sees the same data.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from turnout.balance.balancer import Balancer
from turnout.data.perplexity import Evaluation
from turnout.model.mtp import NO_TARGET
from turnout.model.running import device_of
from turnout.observe.watching import Seen, watch
from turnout.parallel import clip_grad_norm_
from turnout.parallel.ranks import Ranks
from turnout.record.record import Record
from turnout.train.config import TrainingConfig


@dataclass(frozen=True)
class StepResult:
    loss: float
    mtp_loss: float | None  # the mean over the MTP modules
    grad_norm: float  # before clipping
    tokens: int
    record: Record


class Optimization(ABC):
    """A model and its optimiser. A subclass gives the batches and their loss."""

    def __init__(
        self, model: Any, training: TrainingConfig, groups: list[dict[str, Any]], balancer: Balancer | None
    ) -> None:
        self.model, self.training, self.balancer = model, training, balancer
        self.device, self.ranks = device_of(model), Ranks()
        self.optimizer = torch.optim.AdamW(groups, betas=(training.beta1, training.beta2), fused=True)

    @abstractmethod
    def batch(self, step: int) -> Tensor:
        """Return the rows of all the step's micro-batches, for all ranks."""

    @abstractmethod
    def validate(self, max_tokens: int) -> Evaluation:
        """Evaluate on held-out text, and raise on a non-finite loss. The routing record has global scope."""

    @abstractmethod
    def _targets(self, batch: Tensor) -> Tensor:
        """Return [heads, rows, length] targets: those of the main head, and then of each MTP module."""

    @abstractmethod
    def _summed_losses(self, batch: Tensor) -> Tensor:
        """Sum each head's cross-entropy over the tokens."""

    @abstractmethod
    def _tokens_in(self, batch: Tensor) -> int: ...

    def step(self, step: int) -> StepResult:
        """Take optimiser step `step`, counted from 1. If its loss is not finite, raise and change nothing."""
        training = self.training
        batch = self.batch(step).to(self.device)
        self.model.train()
        self.optimizer.zero_grad()
        # Count the targets of the whole step, so that the ranks and the micro-batches add up to one mean.
        counts = (self._targets(batch) != NO_TARGET).sum((1, 2)).clamp(min=1)
        divisors, losses = counts / (training.accumulate * self.ranks.size), []
        with self._seeded(step):
            for number, part in enumerate(batch.chunk(training.accumulate), start=1):
                with self._gradient_sync(number == training.accumulate):
                    losses.append(self._backward(self.ranks.share(part), divisors))
        loss, *mtp_losses = (self.ranks.sum(torch.stack(losses).mean(0)) / self.ranks.size).tolist()
        grad_norm = self._clipped_gradients()
        is_finite = math.isfinite(loss + grad_norm)
        record = self.balancer.step(update=is_finite) if self.balancer else Record(layers=[])
        check_finite(loss=loss, gradient_norm=grad_norm, z_loss=record.z_loss)
        for group in self.optimizer.param_groups:
            group["lr"] = training.learning_rate_at(step)
        self.optimizer.step()
        return StepResult(
            loss, fmean(mtp_losses) if mtp_losses else None, grad_norm, self._tokens_in(batch), record
        )

    @contextmanager
    def _seeded(self, step: int) -> Iterator[None]:
        """Seed the routers' noise from the run's seed and the step, so that a resumed run repeats it."""
        seeds = np.random.SeedSequence([self.training.seed, step]).generate_state(self.ranks.size)
        seed = int(seeds[self.ranks.rank])
        is_cpu = self.device.type == "cpu"
        with torch.random.fork_rng([] if is_cpu else [self.device], device_type=self.device.type):
            (torch.default_generator.manual_seed if is_cpu else torch.manual_seed)(seed)
            yield

    def _gradient_sync(self, enabled: bool) -> AbstractContextManager[None]:
        return nullcontext()

    def _watch(self, batch: Tensor) -> AbstractContextManager[Seen]:
        return watch(self.model)

    def _clipped_gradients(self) -> float:
        """Make the gradients ready for the optimiser, and return their norm before clipping."""
        return float(clip_grad_norm_(self.model.parameters(), self.training.clip_norm))

    def _backward(self, batch: Tensor, divisors: Tensor) -> Tensor:
        """Backpropagate one micro-batch. Return its main and MTP losses, to be averaged over the ranks."""
        training = self.training
        weight = len(batch) * self.ranks.size / training.batch_size  # 1, if the ranks divide the batch
        if self.balancer is None:
            losses, penalty = self._summed_losses(batch) / divisors, torch.zeros(())
        else:
            with self._watch(batch) as seen:
                losses = self._summed_losses(batch) / divisors
            # At global scope the load-balancing loss has weighted this rank against the others already.
            penalty = self.balancer.loss(seen) * (1 if self.balancer.scope == "global" else weight)
        mtp_loss = losses[1:].sum() / max(len(losses) - 1, 1)
        ((losses[0] + training.mtp_weight * mtp_loss + penalty) / training.accumulate).backward()
        return losses.detach()


def check_finite(**values: float) -> None:
    for name, value in values.items():
        if not math.isfinite(value):
            shown = "NaN" if math.isnan(value) else value
            raise FloatingPointError(f"the {name.replace('_', ' ')} is {shown}")
