"""Estimating the KL from the parent that each candidate would add, without running the rest of the model.

If a part's output moves by Δ at a token whose gradient there is g, the KL grows by about ½·(g·Δ)².
The changes within one candidate are scored apart, and added.
"""

from collections.abc import Callable, Iterable
from functools import cache

import torch
from torch import Tensor, nn

from turnout.compress.calibration import Calibration, Call, Sites, first_of
from turnout.compress.candidates import Part, runs_alone
from turnout.compress.memory import in_chunks
from turnout.compress.recipes import Choice, pruned, reshaped
from turnout.compress.rounding import Format, quantized_layer, quantized_weight
from turnout.compress.saliency import SaliencyRule, saliency_of
from turnout.model.tensors import copied, put
from turnout.surgery.changes import ExpertShape
from turnout.surgery.experts import ExpertLayer
from turnout.surgery.mixers import MixerLayer


def sites_for_scoring(model: nn.Module, parts: list[Part]) -> Sites:
    layers = [part.layer for part in parts if isinstance(part.layer, ExpertLayer)]
    mixers = [part.name for part in parts if isinstance(part.layer, MixerLayer)]
    owners = [owner for part in parts for weight in part.weights for owner in weight.owners]
    always = [*(f"{layer.name}.experts" for layer in layers), *mixers, *owners]
    return Sites(always, [*map(_site, layers), *mixers, *owners], mixers)


@torch.no_grad()
def score(model: nn.Module, part: Part, calibration: Calibration, rule: SaliencyRule) -> list[float]:
    """Estimate the KL of each of the part's choices, in nats summed over the scoring half of the text."""
    if isinstance(part.layer, ExpertLayer):
        return list(map(_expert_scorer(part.layer, calibration, rule), part.growth))
    fitting, scoring = calibration.halves

    @cache
    def of_format(format: Format | None) -> float:
        total = 0.0
        for weight in part.weights if format else ():
            assert format
            quantized = quantized_weight(model, weight, format, fitting)
            for name, owner in zip(weight.names, weight.owners, strict=True):
                module = model.get_submodule(owner)
                candidate = copied(module)
                put(candidate, [name.rpartition(".")[2]], quantized)
                total += _added_by(candidate, module, scoring.each_call(owner))
        return total

    @cache
    def of_state(d_state: int | None) -> float:
        if not d_state:
            return 0
        assert isinstance(part.layer, MixerLayer)
        smaller = reshaped(part.layer, Choice(d_state=d_state), fitting)
        return _added_by(smaller.module, part.layer.module, scoring.each_call(part.name))

    def of_removal() -> float:
        outputs = ((call.gradient, call.output) for call in scoring.each_call(part.name))
        return sum(_added_kl(gradient, torch.zeros_like(y), y) for gradient, y in outputs if y is not None)

    return [
        of_removal() if choice.is_removed else of_state(choice.d_state) + of_format(choice.format)
        for choice in part.growth
    ]


def _expert_scorer(
    layer: ExpertLayer, calibration: Calibration, rule: SaliencyRule
) -> Callable[[Choice], float]:
    (fitting, scoring), whole = calibration.halves, ExpertShape.of(layer)
    saliency = saliency_of(layer, fitting)

    def module_of(candidate: ExpertLayer) -> nn.Module:
        return candidate.block if runs_alone(layer) else candidate.bank.module

    of_module = _scorer(module_of(layer), scoring, _site(layer))

    @cache
    def of_shape(**sizes: int) -> float:
        shape = whole.model_copy(update=sizes)
        return 0 if shape == whole else of_module(module_of(pruned(layer, shape, saliency, rule)))

    @cache
    def of_format(format: Format | None) -> float:
        return of_module(module_of(quantized_layer(layer, format, fitting))) if format else 0

    def of_choice(choice: Choice) -> float:
        shape = choice.shape or whole
        fewer = of_shape(num_experts=shape.num_experts, top_k=shape.top_k)
        return fewer + of_shape(d_hidden=shape.d_hidden) + of_format(choice.format)

    return of_choice


def _site(layer: ExpertLayer) -> str:
    return layer.name if runs_alone(layer) else f"{layer.name}.experts"


def _scorer(module: nn.Module, scoring: Calibration, name: str) -> Callable[[nn.Module], float]:
    """Like `_added_by`, for many candidates: it keeps the module's own outputs."""
    calls = [(call, first_of(module(*call.inputs))) for call in scoring.each_call(name)]
    return lambda candidate: sum(
        _added_kl(call.gradient, first_of(candidate(*call.inputs)), before) for call, before in calls
    )


def _added_by(candidate: nn.Module, module: nn.Module, calls: Iterable[Call]) -> float:
    return sum(
        _added_kl(call.gradient, *(first_of(version(*call.inputs)) for version in (candidate, module)))
        for call in calls
    )


def _added_kl(gradient: Tensor | None, after: Tensor, before: Tensor) -> float:
    if gradient is None:  # the output does not reach the logits
        return 0
    chunks = zip(
        *(in_chunks(whole.reshape(gradient.shape)) for whole in (gradient, after, before)), strict=True
    )
    dots = torch.cat([torch.linalg.vecdot(g.float(), new.float() - old) for g, new, old in chunks])
    return float(dots.cpu().double().square().sum() / 2)  # Apple's GPUs have no float64
