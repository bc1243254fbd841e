"""`Trainer`: trains a model one optimiser step at a time. It touches no files.

Under `torch.distributed` each micro-batch is split over the ranks, so any layout sees the same data.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from turnout.balance.balancer import Balancer
from turnout.data.corpus import Corpus
from turnout.data.perplexity import Evaluation, evaluate
from turnout.data.windows import TrainingWindows
from turnout.kernels.backends import choose_backend
from turnout.layer.experts import ExpertBank
from turnout.model.mtp import NO_TARGET, mtp_targets
from turnout.model.running import backend_of, device_of, language_model, logits_of
from turnout.observe.watching import watch
from turnout.parallel import clip_grad_norm_, expert_parameters
from turnout.parallel.ranks import Ranks
from turnout.record.record import Record
from turnout.surgery.experts import expert_layers
from turnout.train.config import RunConfig


@dataclass(frozen=True)
class StepResult:
    loss: float
    mtp_loss: float | None  # the mean over the MTP modules
    grad_norm: float  # before clipping
    record: Record


class Trainer:
    def __init__(self, model: Any, config: RunConfig, corpus: Corpus) -> None:
        self.model, self.config, self.device = model, config, device_of(model)
        training = config.training
        parts, self._validation = corpus.split()
        self.windows = TrainingWindows(parts, config.model.context, training.seed, corpus.opening)
        self._end_of_document, self._opening = corpus.end_of_document, corpus.opening
        if training.activation_checkpointing:
            language_model(model).enable_activation_checkpointing()
        for bank in model.modules():
            if isinstance(bank, ExpertBank):
                bank.product_format = None if training.product_format == "none" else training.product_format
        self.balancer = Balancer(model, **config.balance.model_dump()) if config.model.moe_layers else None
        groups = _parameter_groups(model, training.weight_decay)
        self.optimizer = torch.optim.AdamW(groups, betas=(training.beta1, training.beta2), fused=True)
        self.ranks = Ranks()
        # The ranks have the same weights already, from the seed or the checkpoint.
        self._replica = DistributedDataParallel(model, init_sync=False) if self.ranks.size > 1 else model

    def close(self) -> None:
        """Release the DDP wrapper. Call it before the process group is destroyed.

        Otherwise DDP may hold the last reference to gloo's group, and deadlock on the GIL when freed.
        """
        self._replica = self.model

    @property
    def tokens_per_step(self) -> int:
        return self.config.training.accumulate * self.config.training.batch_size * self.config.model.context

    def backend(self) -> str | None:
        """Name the Turnout back end that runs the experts, or return None if none does."""
        model, training = self.config.model, self.config.training
        if (name := backend_of(self.model)) != "auto":
            return name
        scalar = torch.empty((), device=self.device, dtype=getattr(torch, training.dtype))
        tokens = training.batch_size * model.context
        layer = expert_layers(self.model)[0]
        x, w_out = scalar.expand(tokens, layer.bank.w_out.shape[1]), scalar.expand(layer.bank.w_out.shape)
        return choose_backend(x, scalar.long().expand(tokens, layer.top_k), w_out).backend

    def step(self, step: int) -> StepResult:
        """Take optimiser step `step`, counted from 1. If its loss is not finite, raise and change nothing."""
        training = self.config.training
        size = training.accumulate * training.batch_size
        windows = self.windows.batch((step - 1) * size, size).to(self.device)
        self.model.train()
        self.optimizer.zero_grad()
        # Count the targets of the whole step, so that the ranks and the micro-batches add up to one mean.
        counts = (self._targets(windows) != NO_TARGET).sum((1, 2)).clamp(min=1)
        divisors, losses = counts / (training.accumulate * self.ranks.size), []
        with self._seeded(step):
            for number, part in enumerate(windows.chunk(training.accumulate), start=1):
                with self._gradient_sync(number == training.accumulate):
                    losses.append(self._backward(self.ranks.share(part), divisors))
        loss, *mtp_losses = (self.ranks.sum(torch.stack(losses).mean(0)) / self.ranks.size).tolist()
        grad_norm = float(clip_grad_norm_(self.model.parameters(), training.clip_norm))
        is_finite = math.isfinite(loss + grad_norm)
        record = self.balancer.step(update=is_finite) if self.balancer else Record(layers=[])
        _check_finite(loss=loss, gradient_norm=grad_norm, z_loss=record.z_loss)
        for group in self.optimizer.param_groups:
            group["lr"] = training.learning_rate_at(step)
        self.optimizer.step()
        return StepResult(loss, fmean(mtp_losses) if mtp_losses else None, grad_norm, record)

    def validate(self, max_tokens: int) -> Evaluation:
        """Evaluate on held-out text, and raise on a non-finite loss. The routing record has global scope."""
        with self._autocast():
            result = evaluate(
                self.model,
                self._validation,
                context=self.config.model.context,
                opening=self._opening,
                batch_size=self.config.training.batch_size,
                max_tokens=max_tokens,
            )
        _check_finite(validation_loss=result.loss.mean)
        weights = self.config.balance.model_dump(include={"coefficient", "z_coefficient", "convention"})
        return Evaluation(result.domains, result.record.model_copy(update=weights))

    @contextmanager
    def _seeded(self, step: int) -> Iterator[None]:
        """Seed the routers' noise from the run's seed and the step, so that a resumed run repeats it."""
        seeds = np.random.SeedSequence([self.config.training.seed, step]).generate_state(self.ranks.size)
        seed = int(seeds[self.ranks.rank])
        is_cpu = self.device.type == "cpu"
        with torch.random.fork_rng([] if is_cpu else [self.device], device_type=self.device.type):
            (torch.default_generator.manual_seed if is_cpu else torch.manual_seed)(seed)
            yield

    def _gradient_sync(self, enabled: bool) -> AbstractContextManager[None]:
        if isinstance(self._replica, DistributedDataParallel) and not enabled:
            return self._replica.no_sync()
        return nullcontext()

    def _backward(self, windows: Tensor, divisors: Tensor) -> Tensor:
        """Backpropagate one micro-batch. Return its main and MTP losses, to be averaged over the ranks."""
        training = self.config.training
        weight = len(windows) * self.ranks.size / training.batch_size  # 1, if the ranks divide the batch
        if self.balancer is None:
            losses, penalty = self._summed_losses(windows) / divisors, torch.zeros(())
        else:
            with watch(self.model) as seen:
                losses = self._summed_losses(windows) / divisors
            # At global scope the load-balancing loss has weighted this rank against the others already.
            penalty = self.balancer.loss(seen) * (1 if self.balancer.scope == "global" else weight)
        mtp_loss = losses[1:].sum() / max(len(losses) - 1, 1)
        ((losses[0] + training.mtp_weight * mtp_loss + penalty) / training.accumulate).backward()
        return losses.detach()

    def _summed_losses(self, windows: Tensor) -> Tensor:
        """Sum the cross-entropy over the tokens, for the main head and then for each MTP module."""
        with self._autocast():
            all_logits = logits_of(self._replica, windows[:, :-1], with_mtp=True)
        losses = [
            F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")
            for logits, targets in zip(all_logits, self._targets(windows), strict=True)
        ]
        return torch.stack(losses)

    def _targets(self, windows: Tensor) -> Tensor:
        tokens, targets, modules = windows[:, :-1], windows[:, 1:], self.config.model.mtp_modules
        ahead = mtp_targets(tokens, targets, modules, end_of_document=self._end_of_document)
        return torch.cat([targets[None], ahead])

    def _autocast(self) -> torch.autocast:
        enabled = self.config.training.dtype == "bfloat16"
        return torch.autocast(self.device.type, torch.bfloat16, enabled=enabled)


def _parameter_groups(model: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """Group parameters by weight decay (matrices only) and by sharding, which fused AdamW cannot mix."""
    sharded, groups = set(expert_parameters(model)), defaultdict(list)
    for name, parameter in model.named_parameters():
        decays = parameter.dim() > 1 and ".polynorm." not in name
        groups[decays, parameter in sharded].append(parameter)
    return [{"params": group, "weight_decay": weight_decay * decays} for (decays, _), group in groups.items()]


def _check_finite(**values: float) -> None:
    for name, value in values.items():
        if not math.isfinite(value):
            shown = "NaN" if math.isnan(value) else value
            raise FloatingPointError(f"the {name.replace('_', ' ')} is {shown}")
