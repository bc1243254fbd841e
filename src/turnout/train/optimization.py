"""`Optimization`: the optimiser step that training and fine-tuning share. It touches no files.

Under `torch.distributed` each micro-batch is split over the ranks, so any layout sees the same data.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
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
from turnout.optim.muon import Muon
from turnout.parallel import clip_grad_norm_
from turnout.parallel.ranks import Ranks
from turnout.record.record import Record
from turnout.routing.routing import Routing
from turnout.train.config import TrainingConfig


@dataclass(frozen=True)
class StepResult:
    loss: float
    mtp_loss: float | None  # the mean over the MTP modules
    grad_norm: float  # before clipping
    tokens: int
    record: Record
    custom_loss: float | None = None


class Optimization(ABC):
    """A model and its optimiser. A subclass gives the batches and their loss."""

    def __init__(
        self, model: Any, training: TrainingConfig, groups: list[dict[str, Any]], balancer: Balancer | None
    ) -> None:
        self.model, self.training, self.balancer = model, training, balancer
        self.device, self.ranks = device_of(model), Ranks()
        self.custom_loss: Callable[[Routing], Tensor] | None = None  # of one MoE layer
        self.optimizer = _new_optimizer(groups, training)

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
        means = self.ranks.sum(torch.stack(losses).mean(0)) / self.ranks.size
        loss, *mtp_losses, custom_loss = means.tolist()
        grad_norm = self._clipped_gradients()
        is_finite = math.isfinite(loss + grad_norm)
        record = self.balancer.step(update=is_finite) if self.balancer else Record(layers=[])
        check_finite(loss=loss, gradient_norm=grad_norm, z_loss=record.z_loss)
        for group in self.optimizer.param_groups:
            group["lr"] = training.learning_rate_at(step) * group.get("rate_scale", 1)
        self.optimizer.step()
        mtp_loss, tokens = fmean(mtp_losses) if mtp_losses else None, self._tokens_in(batch)
        return StepResult(
            loss, mtp_loss, grad_norm, tokens, record, custom_loss if self.custom_loss else None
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
        """Backpropagate one micro-batch. Return its main, MTP and custom losses, to average over ranks."""
        training = self.training
        weight = len(batch) * self.ranks.size / training.batch_size  # 1, if the ranks divide the batch
        custom_loss = divisors.new_zeros(1)
        if self.balancer is None:
            losses, penalty = self._summed_losses(batch) / divisors, torch.zeros(())
        else:
            with self._watch(batch) as seen:
                losses = self._summed_losses(batch) / divisors
            # At global scope the load-balancing loss has weighted this rank against the others already.
            penalty = self.balancer.loss(seen) * (1 if self.balancer.scope == "global" else weight)
            if self.custom_loss and len(batch):
                custom_loss = self._mean_custom_loss(seen).reshape(1) * weight
                penalty = penalty + custom_loss[0]
        mtp_loss = losses[1:].sum() / max(len(losses) - 1, 1)
        ((losses[0] + training.mtp_weight * mtp_loss + penalty) / training.accumulate).backward()
        return torch.cat([losses, custom_loss]).detach()

    def _mean_custom_loss(self, seen: Seen) -> Tensor:
        assert self.custom_loss is not None
        losses = [self.custom_loss(routing) for passes in seen.routings.values() for routing in passes]
        name = type(self.custom_loss).__name__
        if not all(isinstance(loss, Tensor) and loss.numel() == 1 for loss in losses):
            raise ValueError(f"{name} must return a tensor of one number for each layer's Routing")
        if not any(loss.requires_grad for loss in losses):
            raise ValueError(f"{name} has no gradient: compute it from the Routing's logits, probs or gates")
        return torch.stack([loss.reshape(()).float() for loss in losses]).mean()


def _new_optimizer(groups: list[dict[str, Any]], training: TrainingConfig) -> torch.optim.Optimizer:
    betas = training.beta1, training.beta2
    if training.optimizer == "adamw":
        return torch.optim.AdamW(groups, betas=betas, fused=True)
    return Muon(groups, betas=betas, momentum=training.muon_momentum, ns_steps=training.muon_ns_steps)


def check_finite(**values: float) -> None:
    for name, value in values.items():
        if not math.isfinite(value):
            shown = "NaN" if math.isnan(value) else value
            raise FloatingPointError(f"the {name.replace('_', ' ')} is {shown}")
