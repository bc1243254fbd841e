"""Teaching a student the next-token distributions of one or several teachers."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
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

Divergence = Literal["reverse", "forward"]
_BETAS, _CLIP_NORM = (0.8, 0.95), 1.0
_LARGEST_SHARE = 0.01  # of its size, by which a gain or an embedding moves in a step


@dataclass(frozen=True)
class Distillation:
    """
    Attributes:
        context: the tokens of a sequence.
        prompt_tokens: those from the text, or None for all. The student samples the others.
        vocabulary: the logits that count, where the models' heads are padded to different widths.
    """

    steps: int
    batch_size: int
    context: int
    learning_rate: float
    prompt_tokens: int | None = None
    divergence: Divergence = "reverse"
    freeze_experts: bool = False
    coefficient: float = 0.0
    vocabulary: int | None = None
    seed: int = 0


class Teacher(NamedTuple):
    model: nn.Module
    weight: float = 1.0


class Lesson(NamedTuple):
    """Some text, and those who teach on it."""

    windows: TrainingWindows
    teachers: Sequence[Teacher]


def divergence_from(
    student: Float[Tensor, "*tokens vocabulary"],
    teachers: Sequence[Float[Tensor, "*tokens vocabulary"]],
    weights: Sequence[float],
    divergence: Divergence,
) -> Float[Tensor, ""]:
    """The weighted mean of KL(student ‖ teacher), or with "forward" of KL(teacher ‖ student), per token.

    The first is least at the teachers' normalised geometric mean, and the second at their arithmetic mean.
    """
    own, total = student.float().log_softmax(-1), student.new_zeros((), dtype=torch.float32)
    for logits, weight in zip(teachers, weights, strict=True):
        theirs = logits.detach().to(own).log_softmax(-1)
        pair = (theirs, own) if divergence == "reverse" else (own, theirs)
        total = total + weight * F.kl_div(*pair, reduction="sum", log_target=True)
    return total / (sum(weights) * own.shape[:-1].numel())


def distill(student: nn.Module, lessons: Sequence[Lesson], settings: Distillation) -> Iterator[float]:
    """It yields each step's loss. The student gets new tensors, so a teacher may share its old ones."""
    schedule = TrainingConfig(
        steps=settings.steps, learning_rate=settings.learning_rate, warmup_steps=settings.steps // 10
    )
    generator, rows = torch.Generator().manual_seed(settings.seed), -(-settings.batch_size // len(lessons))
    with _trainable(student, settings) as parameters:
        optimizer = torch.optim.AdamW(
            list(_groups(student, parameters, settings.learning_rate)),
            betas=_BETAS,
            weight_decay=0,
            fused=True,
        )
        balances = settings.coefficient and has_moe_layers(student)
        balancer = (
            Balancer(student, coefficient=settings.coefficient, bias_update="none") if balances else None
        )
        for step in range(1, settings.steps + 1):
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
                group["lr"] = group["peak"] * schedule.learning_rate_at(step) / settings.learning_rate
            optimizer.step()
            optimizer.zero_grad()
            if balancer:
                balancer.step()
            yield loss


def _groups(student: nn.Module, parameters: list[Tensor], rate: float) -> Iterator[dict[str, Any]]:
    """A step moves a matrix's output by its rate times its inputs. A gain or an embedding has only one."""
    embedding = language_model(student).embedding.weight
    share = min(rate * embedding.shape[1], _LARGEST_SHARE)
    for one in parameters:
        has_one_input = one.dim() == 1 or one is embedding
        own = share * float(one.detach().square().mean().sqrt()) if has_one_input else 0
        yield {"params": [one], "peak": max(rate, own)}


def _backward(
    student: nn.Module,
    tokens: Tensor,
    teachers: Sequence[Teacher],
    balancer: Balancer | None,
    settings: Distillation,
    share: float,
) -> float:
    """The student stays in evaluation mode: the policy that it trains is the one that samples."""
    counted = (slice(None), slice((settings.prompt_tokens or 1) - 1, None), slice(settings.vocabulary))
    with torch.no_grad():
        targets = [logits_of(one.model, tokens.to(device_of(one.model)))[0][counted] for one in teachers]
    with watch(student) if balancer else nullcontext() as seen:
        logits, *_ = logits_of(student, tokens, with_mtp=bool(balancer))
    loss = share * divergence_from(
        logits[counted], targets, [one.weight for one in teachers], settings.divergence
    )
    (loss + (share * balancer.loss(seen) if balancer and seen else 0)).backward()
    return float(loss.detach())


def usual_learning_rate(student: SavedModel, given: float | None) -> float:
    if given is not None and not 0 < given < math.inf:
        raise ValueError(f"--learning-rate must be a finite number above 0, got {given}")
    return given or student.distillation_rate


def check_memory(student: nn.Module, device: torch.device, settings: Distillation) -> None:
    """A lower bound: weights, gradients and two moments in float32."""
    frozen = _frozen(student, settings.freeze_experts)
    count = sum(one.numel() for one in student.parameters() if one not in frozen)
    check_fits(16 * count, device, f"training {count:,} parameters")


def _frozen(student: nn.Module, with_experts: bool) -> set[Tensor]:
    quantized = (one for one in student.parameters() if isinstance(one, QuantizedTensor))
    return {*quantized, *(_of_experts(student) if with_experts else ())}


def _of_experts(student: nn.Module) -> set[Tensor]:
    layers = expert_layers(student) if has_moe_layers(student) else []
    return {one for layer in layers for one in layer.bank.module.parameters()}


@contextmanager
def _trainable(student: nn.Module, settings: Distillation) -> Iterator[list[Tensor]]:
    """Copies in float32, which are rounded back at the end."""
    frozen, parameters = _frozen(student, settings.freeze_experts), list[Tensor]()
    # transformers' experts cast their input, so frozen ones need no wide copy.
    left = (
        _of_experts(student)
        if settings.freeze_experts and not language_model(student).has_turnout_layers
        else set()
    )
    originals = [(names, one) for names, one in saved_tensors(student) if isinstance(one, nn.Parameter)]
    for names, one in originals:
        put(student, names, one.detach() if one in left else one.detach().to(torch.float32, copy=True))
        if (own := student.get_parameter(names[0])).requires_grad_(one not in frozen).requires_grad:
            parameters.append(own)
    yield parameters
    student.requires_grad_(False)
    for names, one in originals:
        put(
            student, names, (one if one in frozen else student.get_parameter(names[0])).detach().to(one.dtype)
        )
