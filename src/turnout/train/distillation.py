"""The distillation loop: train a student on the next-token distributions of one or more teachers."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from turnout.balance.balancer import Balancer
from turnout.data.windows import TrainingWindows
from turnout.formats.quantized import QuantizedTensor
from turnout.model.generate import TokenChooser
from turnout.model.running import device_of, generate, language_model, logits_of
from turnout.model.tensors import put, saved_tensors
from turnout.observe.layers import has_moe_layers
from turnout.observe.watching import watch
from turnout.saved.devices import check_fits
from turnout.saved.models import SavedModel
from turnout.surgery.experts import expert_layers
from turnout.train.config import TrainingConfig
from turnout.train.expert_adapters import adapter_parameters, check_adaptable, expert_adapters

Divergence = Literal["reverse", "forward"]
_BETAS, _CLIP_NORM = (0.8, 0.95), 1.0
_LORA_RATE_FACTOR = 10
_MAX_RELATIVE_STEP = 0.01  # the most that a norm's gain or an embedding moves in a step, relative to its RMS


@dataclass(frozen=True)
class Distillation:
    """The settings of a distillation."""

    steps: int
    batch_size: int
    context: int  # tokens in a sequence
    learning_rate: float
    prompt_tokens: int | None = None  # tokens taken from the text (None: all); the student samples the rest
    divergence: Divergence = "reverse"
    freeze_experts: bool = False
    coefficient: float = 0.0  # of the load-balancing loss
    vocabulary: int | None = None  # the logits that count, if the output heads are padded differently
    seed: int = 0
    rank: int = 0  # of LoRA adapters on the frozen experts, which are merged into them at the end

    @property
    def changes_experts(self) -> bool:
        return bool(self.rank) or not self.freeze_experts


class Teacher(NamedTuple):
    model: nn.Module
    weight: float = 1.0


class Lesson(NamedTuple):
    """Training text, and the teachers that the student imitates on it."""

    windows: TrainingWindows
    teachers: Sequence[Teacher]


def divergence_from(
    student: Float[Tensor, "*tokens vocabulary"],
    teachers: Sequence[Float[Tensor, "*tokens vocabulary"]],
    weights: Sequence[float],
    divergence: Divergence,
) -> Float[Tensor, ""]:
    """The weighted mean of KL(student ‖ teacher), or with "forward" of KL(teacher ‖ student), per token.

    Reverse KL is minimised by the teachers' normalised geometric mean, forward KL by their arithmetic mean.
    """
    student_logp, total = student.float().log_softmax(-1), student.new_zeros((), dtype=torch.float32)
    for logits, weight in zip(teachers, weights, strict=True):
        teacher_logp = logits.detach().to(student_logp).log_softmax(-1)
        pair = (teacher_logp, student_logp) if divergence == "reverse" else (student_logp, teacher_logp)
        total = total + weight * F.kl_div(*pair, reduction="sum", log_target=True)
    return total / (sum(weights) * student_logp.shape[:-1].numel())


def distill(student: nn.Module, lessons: Sequence[Lesson], settings: Distillation) -> Iterator[float]:
    """Train the student, yielding each step's loss. It trains a copy of any weights a teacher shares."""
    steps, rate = settings.steps, settings.learning_rate
    schedule = TrainingConfig(steps=steps, learning_rate=rate, warmup_steps=steps // 10)
    generator, rows = torch.Generator().manual_seed(settings.seed), -(-settings.batch_size // len(lessons))
    with ExitStack() as stack:
        for model in (student, *(teacher.model for lesson in lessons for teacher in lesson.teachers)):
            stack.enter_context(language_model(model).on_training_kernels())
        factors = stack.enter_context(expert_adapters(student, settings.rank, settings.seed))
        own = stack.enter_context(_trainable(student, settings))
        groups = [
            *_parameter_groups(student, own, rate),
            {"params": factors, "peak": _LORA_RATE_FACTOR * rate},
        ]
        parameters = [*own, *factors]
        optimizer = torch.optim.AdamW(groups, betas=_BETAS, weight_decay=0, fused=True)
        balancer = None
        if settings.coefficient and has_moe_layers(student):
            balancer = Balancer(student, coefficient=settings.coefficient, bias_update="none")
        for step in range(1, steps + 1):
            loss = 0.0
            for lesson in lessons:
                tokens = lesson.windows.batch((step - 1) * rows, rows)[:, :-1].to(device_of(student))
                if prompt := settings.prompt_tokens:
                    chooser = TokenChooser(generator, vocabulary=settings.vocabulary)
                    sampled = generate(student, tokens[:, :prompt], settings.context - prompt, chooser)
                    tokens = torch.cat([tokens[:, :prompt], sampled], 1)
                loss += _backward(student, tokens, lesson.teachers, balancer, settings, 1 / len(lessons))
            if not math.isfinite(loss + float(nn.utils.clip_grad_norm_(parameters, _CLIP_NORM))):
                raise FloatingPointError(f"distillation diverged at step {step}: try a lower --learning-rate")
            for group in optimizer.param_groups:
                group["lr"] = group["peak"] * schedule.learning_rate_at(step) / rate
            optimizer.step()
            optimizer.zero_grad()
            if balancer:
                balancer.step()
            try:
                yield loss
            except GeneratorExit:  # a caller that stops early still gets the adapters merged
                return


def _parameter_groups(student: nn.Module, parameters: list[Tensor], rate: float) -> Iterator[dict[str, Any]]:
    """Group parameters by learning rate: higher for 1-D parameters and embeddings, as their fan-in is 1."""
    embedding = language_model(student).embedding.weight
    relative_step = min(rate * embedding.shape[1], _MAX_RELATIVE_STEP)
    for parameter in parameters:
        has_one_input = parameter.dim() == 1 or parameter is embedding
        scaled_rate = relative_step * float(parameter.detach().square().mean().sqrt()) if has_one_input else 0
        yield {"params": [parameter], "peak": max(rate, scaled_rate)}


def _backward(
    student: nn.Module,
    tokens: Tensor,
    teachers: Sequence[Teacher],
    balancer: Balancer | None,
    settings: Distillation,
    share: float,
) -> float:
    """Backpropagate one batch's KL loss. The student stays in evaluation mode, as it is when it samples."""
    counted = (slice(None), slice((settings.prompt_tokens or 1) - 1, None), slice(settings.vocabulary))
    with torch.no_grad():
        targets = [logits_of(model, tokens.to(device_of(model)))[0][counted] for model, _ in teachers]
    with watch(student) if balancer else nullcontext() as seen:
        logits, *_ = logits_of(student, tokens, with_mtp=bool(balancer))
    weights = [teacher.weight for teacher in teachers]
    loss = share * divergence_from(logits[counted], targets, weights, settings.divergence)
    (loss + (share * balancer.loss(seen).to(loss.device) if balancer and seen else 0)).backward()
    return float(loss.detach())


def usual_learning_rate(student: SavedModel, given: float | None) -> float:
    if given is not None and not 0 < given < math.inf:
        raise ValueError(f"--learning-rate must be a finite number above 0, got {given}")
    return given or student.distillation_rate


def check_memory(
    student: nn.Module, devices: torch.device | Collection[torch.device], settings: Distillation
) -> None:
    """Raise if the float32 weights, gradients and two AdamW moments alone cannot fit."""
    if settings.rank:
        check_adaptable(student, "--rank")
    frozen = _frozen(student, settings.freeze_experts)
    count = sum(parameter.numel() for parameter in student.parameters() if parameter not in frozen)
    count += adapter_parameters(student, settings.rank)
    check_fits(16 * count, devices, f"training {count:,} parameters")


def _frozen(student: nn.Module, with_experts: bool) -> set[Tensor]:
    quantized = (parameter for parameter in student.parameters() if isinstance(parameter, QuantizedTensor))
    return {*quantized, *(_expert_parameters(student) if with_experts else ())}


def _expert_parameters(student: nn.Module) -> set[Tensor]:
    layers = expert_layers(student) if has_moe_layers(student) else []
    return {parameter for layer in layers for parameter in layer.bank.module.parameters()}


@contextmanager
def _trainable(student: nn.Module, settings: Distillation) -> Iterator[list[Tensor]]:
    """Swap in float32 copies of the parameters, yield the trainable ones, and cast them back at the end."""
    frozen, parameters = _frozen(student, settings.freeze_experts), list[Tensor]()
    # transformers' experts cast their input, so frozen ones need no float32 copy.
    skips_experts = settings.freeze_experts and not language_model(student).has_turnout_layers
    uncopied = _expert_parameters(student) if skips_experts else set()
    originals = [(names, old) for names, old in saved_tensors(student) if isinstance(old, nn.Parameter)]
    for names, old in originals:
        put(student, names, old.detach() if old in uncopied else old.detach().to(torch.float32, copy=True))
        parameter = student.get_parameter(names[0]).requires_grad_(old not in frozen)
        if parameter.requires_grad:
            parameters.append(parameter)
    yield parameters
    student.requires_grad_(False)
    for names, old in originals:
        final = old if old in frozen else student.get_parameter(names[0])
        put(student, names, final.detach().to(old.dtype))
