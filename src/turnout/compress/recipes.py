"""Recipes, which map each part of a model to how it is pruned and quantised. Applying one makes a copy."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from turnout._validation import Settings
from turnout.compress.calibration import Calibration, Sites
from turnout.compress.gptq import rounded_experts, rounded_matrix
from turnout.compress.saliency import Saliency, SaliencyRule, best, routed_rows, state_saliency
from turnout.formats.layouts import WeightFormat
from turnout.formats.quantized import quantize
from turnout.surgery.changes import ExpertShape
from turnout.surgery.experts import ExpertLayer, expert_layers
from turnout.surgery.mixers import MixerLayer, mixer_layers
from turnout.surgery.quantize import DenseWeight, dense_weights

_WIDTH_UNIT = 8  # transformers' grouped GEMMs need rows of a multiple of 16 bytes


class Choice(Settings):
    """How to compress an MoE layer, a mixer or a dense weight. None leaves things as they are."""

    shape: ExpertShape | None = None
    d_state: int | None = None
    is_removed: bool = False
    format: WeightFormat | None = None

    @property
    def reshapes(self) -> bool:
        return bool(self.shape or self.d_state or self.is_removed)


Recipe = dict[str, Choice]  # by the name of the part


def even_recipe(
    model: nn.Module, *, experts: float, width: float, format: WeightFormat | None, dense: WeightFormat | None
) -> Recipe:
    """The recipe in which every layer keeps these shares of its experts and of their hidden units."""
    recipe = {weight.names[0]: Choice(format=dense) for weight in dense_weights(model)} if dense else {}
    for layer in expert_layers(model):
        count = share_of(layer.num_experts, experts, layer.groups)
        if count < layer.fewest_experts:
            groups = f" in {layer.groups} groups" if layer.groups > 1 else ""
            raise ValueError(
                f"--keep-experts {experts:g} leaves {count} of {layer.num_experts} experts, and a layer that "
                f"chooses {layer.top_k}{groups} needs {layer.fewest_experts}"
            )
        fewer_units = min(layer.d_hidden, max(_WIDTH_UNIT, share_of(layer.d_hidden, width, _WIDTH_UNIT)))
        d_hidden = fewer_units if width < 1 else layer.d_hidden
        shape = ExpertShape(num_experts=count, d_hidden=d_hidden, top_k=layer.top_k)
        recipe[layer.name] = Choice(shape=None if shape == ExpertShape.of(layer) else shape, format=format)
    return recipe


def share_of(whole: int, share: float, unit: int = 1) -> int:
    """Round `share` of `whole` to the nearest multiple of `unit`, with ties going up."""
    return min(whole, int(whole * share / unit + 0.5) * unit)


def pruned(
    layer: ExpertLayer,
    shape: ExpertShape,
    saliency: Saliency,
    rule: SaliencyRule,
    rounded: Callable[[ExpertLayer], ExpertLayer] = lambda layer: layer,
) -> ExpertLayer:
    """Prune hidden units, then experts. `rounded` quantises in between, before experts are renumbered."""
    smaller = rounded(layer.with_channels(best(saliency.units, shape.d_hidden)))
    return smaller.with_experts(saliency.best_experts(rule, shape.num_experts, layer.groups), shape.top_k)


def reshaped(mixer: MixerLayer, choice: Choice, calibration: Calibration) -> MixerLayer:
    if choice.is_removed:
        return mixer.removed()
    if not choice.d_state:
        return mixer
    return mixer.with_state(best(state_saliency(mixer, calibration), choice.d_state))


def dense_formats(model: nn.Module, recipe: Recipe) -> list[tuple[DenseWeight, WeightFormat]]:
    """List the dense weights to quantise, with their formats. A mixer's choice covers all its weights."""
    mixers = [mixer.name for mixer in mixer_layers(model)]

    def choice_for(name: str) -> Choice:
        return recipe.get(next((mixer for mixer in mixers if name.startswith(f"{mixer}.")), name), Choice())

    return [(weight, fmt) for weight in dense_weights(model) if (fmt := choice_for(weight.names[0]).format)]


def sites_for(model: nn.Module, recipe: Recipe) -> Sites:
    """List the modules to record in calibration for this recipe. 8-bit round-to-nearest adds none."""
    weights = (weight for weight, format in dense_formats(model, recipe) if format == "int4")
    experts = [f"{layer.name}.experts" for layer in expert_layers(model)]
    mixers = [name for name, choice in recipe.items() if choice.d_state]
    linears = [weight.owners[0] for weight in weights if _is_untied_linear(model, weight)]
    return Sites([*experts, *mixers, *linears])


def quantized_layer(layer: ExpertLayer, format: WeightFormat, calibration: Calibration) -> ExpertLayer:
    if format == "int4":
        # Sorting the hidden units keeps the function, and makes W_out's columns that share a scale alike.
        norms = torch.stack([matrix.float().norm(dim=0) for matrix in layer.bank.w_out])
        layer = layer.with_channels(norms.argsort(dim=1, descending=True, stable=True))
        return layer.with_matrices(*rounded_experts(layer.bank, *routed_rows(layer, calibration)))
    return layer.with_matrices(quantize(layer.bank.w_in, format), quantize(layer.bank.w_out, format))


def quantized_weight(
    model: nn.Module, weight: DenseWeight, format: WeightFormat, calibration: Calibration
) -> Tensor:
    if format == "int4" and _is_untied_linear(model, weight) and (rows := calibration.rows(weight.owners[0])):
        return rounded_matrix(weight.tensor, rows[0])
    return quantize(weight.tensor, format)


def _is_untied_linear(model: nn.Module, weight: DenseWeight) -> bool:
    """Whether only one nn.Linear uses the weight. GPTQ on a head would spoil the embedding tied to it."""
    return len(weight.owners) == 1 and isinstance(model.get_submodule(weight.owners[0]), nn.Linear)
