"""`Trainer`: a model, its optimiser and its text, one step at a time. It touches no files."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from turnout.balance.balancer import Balancer
from turnout.kernels.backends import choose_backend
from turnout.model.decoder import Decoder
from turnout.observe.watching import watch
from turnout.record.record import Record
from turnout.train.config import RunConfig
from turnout.train.corpus import Corpus, TrainingWindows
from turnout.train.evaluation import Evaluation, evaluate


@dataclass(frozen=True)
class StepResult:
    loss: float
    grad_norm: float  # before clipping
    record: Record


class Trainer:
    def __init__(self, model: Decoder, config: RunConfig, corpus: Corpus) -> None:
        self.model, self.config, self.device = model, config, model.head.weight.device
        training = config.training
        parts, self._validation = corpus.split()
        self.windows = TrainingWindows(parts, config.model.context, training.seed)
        model.activation_checkpointing = training.activation_checkpointing
        self.balancer = Balancer(model, **config.balance.model_dump()) if config.model.moe_layers else None
        parameters = dict(model.named_parameters())
        matrices = {name: p for name, p in parameters.items() if p.dim() > 1 and ".polynorm." not in name}
        groups = [
            {"params": list(matrices.items()), "weight_decay": training.weight_decay},
            {"params": [pair for pair in parameters.items() if pair[0] not in matrices], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(groups, betas=(training.beta1, training.beta2), fused=True)

    @property
    def tokens_per_step(self) -> int:
        return self.config.training.accumulate * self.config.training.batch_size * self.config.model.context

    def backend(self) -> str | None:
        """What runs the experts, if there are any."""
        model, training = self.config.model, self.config.training
        if not model.moe_layers:
            return None
        one = torch.empty((), device=self.device, dtype=getattr(torch, training.dtype))
        tokens = training.batch_size * model.context
        x, w_out = (
            one.expand(tokens, model.d_model),
            one.expand(model.num_experts, model.d_model, model.d_hidden),
        )
        return choose_backend(x, one.long().expand(tokens, model.top_k), w_out).backend

    def step(self, step: int) -> StepResult:
        """Take step number `step`, counted from 1. If its loss is not finite, raise and change nothing."""
        training = self.config.training
        size = training.accumulate * training.batch_size
        windows = self.windows.batch((step - 1) * size, size).to(self.device)
        self.model.train()
        self.optimizer.zero_grad()
        with self._noise_of(step):
            losses = [self._backward(part) for part in windows.chunk(training.accumulate)]
        loss = float(torch.stack(losses).mean())
        grad_norm = float(torch.nn.utils.clip_grad_norm_(self.model.parameters(), training.clip_norm))
        is_finite = math.isfinite(loss + grad_norm)
        record = self.balancer.step(update=is_finite) if self.balancer else Record(layers=[])
        _check_finite(loss=loss, gradient_norm=grad_norm, z_loss=record.z_loss)
        for group in self.optimizer.param_groups:
            group["lr"] = training.learning_rate_at(step)
        self.optimizer.step()
        return StepResult(loss, grad_norm, record)

    def validate(self, max_tokens: int) -> Evaluation:
        """Raises if the loss is not finite. The record pools all its tokens, so its scope is global."""
        with self._autocast():
            result = evaluate(
                self.model,
                self._validation,
                batch_size=self.config.training.batch_size,
                max_tokens=max_tokens,
            )
        _check_finite(validation_loss=result.loss.mean)
        weights = self.config.balance.model_dump(include={"coefficient", "z_coefficient", "convention"})
        return Evaluation(result.domains, result.record.model_copy(update=weights))

    @contextmanager
    def _noise_of(self, step: int) -> Iterator[None]:
        """The routers' noise follows from the seed and the step, so that a resumed run repeats it."""
        seed = int(np.random.SeedSequence([self.config.training.seed, step]).generate_state(1)[0])
        is_cpu = self.device.type == "cpu"
        with torch.random.fork_rng([] if is_cpu else [self.device], device_type=self.device.type):
            (torch.default_generator.manual_seed if is_cpu else torch.manual_seed)(seed)
            yield

    def _backward(self, windows: Tensor) -> Tensor:
        """Add one micro-batch's share of the gradient, and return its task loss."""
        if self.balancer is None:
            total = task_loss = self._task_loss(windows)
        else:
            with watch(self.model) as seen:
                task_loss = self._task_loss(windows)
            total = task_loss + self.balancer.loss(seen)
        (total / self.config.training.accumulate).backward()
        return task_loss.detach()

    def _task_loss(self, windows: Tensor) -> Tensor:
        with self._autocast():
            logits = self.model(windows[:, :-1])
        return F.cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten())

    def _autocast(self) -> torch.autocast:
        return torch.autocast(
            self.device.type, torch.bfloat16, enabled=self.config.training.dtype == "bfloat16"
        )


def _check_finite(**values: float) -> None:
    for name, value in values.items():
        if not math.isfinite(value):
            raise FloatingPointError(
                f"the {name.replace('_', ' ')} is {'NaN' if math.isnan(value) else value}"
            )
