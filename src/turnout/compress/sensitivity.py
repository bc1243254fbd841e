"""Estimating the KL from the parent that each candidate would add, without running the rest of the model.

If a part's output moves by Δ at a token whose gradient there is g, the KL grows by about ½·(g·Δ)².
The changes within one candidate are scored apart, and added.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn

from turnout.compress.calibration import Calibration, Sites, first_of
from turnout.compress.candidates import Part, runs_alone
from turnout.compress.recipes import Choice, pruned, quantized_layer, quantized_weight, reshaped
from turnout.compress.saliency import SaliencyRule, saliency_of
from turnout.formats.layouts import WeightFormat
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
    def of_format(format: WeightFormat | None) -> float:
        total = 0.0
        for weight in part.weights if format else ():
            assert format
            quantized = quantized_weight(model, weight, format, fitting)
            for name, owner in zip(weight.names, weight.owners, strict=True):
                module = model.get_submodule(owner)
                candidate = copied(module)
                put(candidate, [name.rpartition(".")[2]], quantized)
                total += _scorer(module, scoring, owner)(candidate)
        return total

    @cache
    def of_state(d_state: int | None) -> float:
        if not d_state:
            return 0
        assert isinstance(part.layer, MixerLayer)
        smaller = reshaped(part.layer, Choice(d_state=d_state), fitting)
        return _scorer(part.layer.module, scoring, part.name)(smaller.module)

    def of_removal() -> float:
        calls = scoring.calls(part.name)
        return sum(_added_kl(call.gradient, call.output) for call in calls if call.output is not None)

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
    def of_format(format: WeightFormat | None) -> float:
        return of_module(module_of(quantized_layer(layer, format, fitting))) if format else 0

    def of_choice(choice: Choice) -> float:
        shape = choice.shape or whole
        fewer = of_shape(num_experts=shape.num_experts, top_k=shape.top_k)
        return fewer + of_shape(d_hidden=shape.d_hidden) + of_format(choice.format)

    return of_choice


def _site(layer: ExpertLayer) -> str:
    return layer.name if runs_alone(layer) else f"{layer.name}.experts"


def _scorer(module: nn.Module, scoring: Calibration, name: str) -> Callable[[nn.Module], float]:
    calls = [(call, first_of(module(*call.inputs)).float()) for call in scoring.calls(name)]
    return lambda candidate: sum(
        _added_kl(call.gradient, first_of(candidate(*call.inputs)).float() - before) for call, before in calls
    )


def _added_kl(gradient: Tensor | None, change: Tensor) -> float:
    if gradient is None:  # the output does not reach the logits
        return 0
    dots = torch.linalg.vecdot(gradient.float(), change.float().view(gradient.shape))
    return float(dots.cpu().double().square().sum() / 2)  # Apple's GPUs have no float64
