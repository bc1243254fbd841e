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
from turnout.formats.quantized import PackedWeights
from turnout.model.generate import TokenChooser
from turnout.model.running import device_of, generate, language_model, logits_of
from turnout.model.tensors import put, saved_tensors
from turnout.observe.layers import has_moe_layers
from turnout.observe.watching import watch
from turnout.saved.devices import check_fits
from turnout.saved.models import SavedModel
from turnout.surgery.experts import expert_layers
from turnout.train.adapters import adapter_parameters, check_adaptable, merged_adapters
from turnout.train.config import TrainingConfig

Divergence = Literal["reverse", "forward"]
_BETAS, _CLIP_NORM = (0.8, 0.95), 1.0
_LORA_RATE_FACTOR = 20  # on Python's documentation, 10 gave the better KL and 40 the better perplexity
_LOGITS_IN_CACHE = 1 << 18  # 1 MiB in float32
BYTES_PER_TRAINED_PARAMETER = 16  # in float32, with its gradient and two AdamW moments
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
    rank: int = 0  # of LoRA adapters on the experts and linear layers, which are merged in at the end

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
        factors = stack.enter_context(merged_adapters(student, settings.rank, settings.seed))
        masters = stack.enter_context(_trainable(student, settings))
        own = list(masters.values())
        rounded = {used: master for used, master in masters.items() if used is not master}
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
            for used, master in rounded.items():
                master.grad, used.grad = None if used.grad is None else used.grad.float(), None
            if not math.isfinite(loss + float(nn.utils.clip_grad_norm_(parameters, _CLIP_NORM))):
                raise FloatingPointError(f"distillation diverged at step {step}: try a lower --learning-rate")
            for group in optimizer.param_groups:
                group["lr"] = group["peak"] * schedule.learning_rate_at(step) / rate
            optimizer.step()
            optimizer.zero_grad()
            for used, master in rounded.items():
                used.detach().copy_(master)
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
    loss = share * _ChunkedDivergence.apply(logits[counted], targets, weights, settings.divergence)
    (loss + (share * balancer.loss(seen).to(loss.device) if balancer and seen else 0)).backward()
    return float(loss.detach())


class _ChunkedDivergence(torch.autograd.Function):
    """`divergence_from`, differentiated a few tokens at a time, so that temporaries stay in the cache."""

    @staticmethod
    def forward(ctx: Any, student: Tensor, teachers: Sequence[Tensor], *options: Any) -> Tensor:
        rows = [logits.detach().flatten(0, -2) for logits in (student, *teachers)]
        (count, width), gradient, losses = rows[0].shape, torch.empty_like(rows[0]), []
        size = max(1, _LOGITS_IN_CACHE // width) if student.is_cpu else count
        for out, own, *theirs in zip(*(one.split(size) for one in (gradient, *rows)), strict=True):
            with torch.enable_grad():
                loss = divergence_from(leaf := own.detach().requires_grad_(), theirs, *options)
            out.copy_(*torch.autograd.grad(loss, leaf, loss.new_tensor(len(own) / count)))
            losses.append(loss.detach() * (len(own) / count))
        ctx.save_for_backward(gradient.view(student.shape))
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * grad, None, None, None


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
    count = trained_parameters(student, settings)
    check_fits(BYTES_PER_TRAINED_PARAMETER * count, devices, f"training {count:,} parameters")


def trained_parameters(student: nn.Module, settings: Distillation) -> int:
    frozen = _frozen(student, settings)
    count = sum(parameter.numel() for parameter in student.parameters() if parameter not in frozen)
    return count + adapter_parameters(student, settings.rank)


def _frozen(student: nn.Module, settings: Distillation) -> set[Tensor]:
    """Find the parameters that do not train. With LoRA, only routers, norms and dense biases do."""
    frozen: set[Tensor] = {one for one in student.parameters() if isinstance(one, PackedWeights)}
    if settings.rank:
        routers = {parameter for layer in expert_layers(student) for parameter in layer.router.parameters()}
        frozen |= {parameter for parameter in student.parameters() if parameter.dim() > 1} - routers
    return frozen | (_expert_parameters(student) if settings.freeze_experts or settings.rank else set())


def _expert_parameters(student: nn.Module) -> set[Tensor]:
    layers = expert_layers(student) if has_moe_layers(student) else []
    return {parameter for layer in layers for parameter in layer.bank.module.parameters()}


@contextmanager
def _trainable(student: nn.Module, settings: Distillation) -> Iterator[dict[Tensor, Tensor]]:
    """Swap in copies of the parameters. Yield each that trains, with the float32 tensor that is optimised.

    Without adapters the student computes in float32, so those two are one. It is cast back at the end.
    """
    frozen, masters = _frozen(student, settings), dict[Tensor, Tensor]()
    # transformers' experts cast their input, so frozen ones need no float32 copy.
    skips_experts = settings.freeze_experts and not language_model(student).has_turnout_layers
    uncopied = _expert_parameters(student) if skips_experts else set()
    if settings.rank:
        uncopied = frozen
    originals = [(names, old) for names, old in saved_tensors(student) if isinstance(old, nn.Parameter)]
    for names, old in originals:
        dtype = old.dtype if settings.rank else torch.float32
        put(student, names, old.detach() if old in uncopied else old.detach().to(dtype, copy=True))
        if (new := student.get_parameter(names[0]).requires_grad_(old not in frozen)).requires_grad:
            masters[new] = new if dtype == torch.float32 else new.detach().float()
    yield masters
    student.requires_grad_(False)
    for names, old in originals:
        final = old if old in frozen else student.get_parameter(names[0])
        put(student, names, final.detach().to(old.dtype))
