"""Recipes, which map each part of a model to how it is pruned and quantised. Applying one makes a copy."""

import math
from collections.abc import Collection

from torch import nn

from turnout._sizes import share_of
from turnout._validation import Settings
from turnout.compress.calibration import Calibration, Sites
from turnout.compress.rounding import Format, is_worth_rounding, takes_gptq
from turnout.compress.saliency import Saliency, SaliencyRule, best, state_saliency
from turnout.surgery.changes import ExpertShape
from turnout.surgery.experts import ExpertLayer, block_values, expert_layers
from turnout.surgery.mixers import MixerLayer, mixer_layers
from turnout.surgery.quantize import DenseWeight, dense_weights

_WIDTH_UNIT = 8  # transformers' grouped GEMMs need rows of a multiple of 16 bytes
_K_BLOCK, _SMALL_BLOCK = 256, 32  # the weights in a block of GGUF's K types, and of its others


class Choice(Settings):
    """How to compress an MoE layer, a mixer or a dense weight. None leaves things as they are."""

    shape: ExpertShape | None = None
    d_state: int | None = None
    is_removed: bool = False
    format: Format | None = None

    @property
    def reshapes(self) -> bool:
        return bool(self.shape or self.d_state or self.is_removed)


Recipe = dict[str, Choice]  # by the name of the part


def even_recipe(
    model: nn.Module,
    *,
    experts: float,
    width: float,
    format: Format | None,
    dense: Format | None,
    gguf_tensors: Collection[str] | None = None,
) -> Recipe:
    """The recipe in which every layer keeps these shares of its experts and of their hidden units.

    Args:
        gguf_tensors: if the result is a GGUF file, the tensors that it can hold packed.
    """
    recipe = {}
    for weight in dense_weights(model) if dense else ():
        assert dense
        is_held = gguf_tensors is None or any(name in gguf_tensors for name in weight.names)
        if is_held and _has_whole_blocks(weight.tensor.shape[-1], dense):
            recipe[weight.names[0]] = Choice(
                format=dense if is_worth_rounding(weight.tensor, dense) else None
            )
    layers = expert_layers(model)
    unit = gguf_width_unit(layers) if width < 1 and gguf_tensors is not None else None
    for layer in layers:
        count = share_of(layer.num_experts, experts, layer.groups)
        if count < layer.fewest_experts:
            groups = f" in {layer.groups} groups" if layer.groups > 1 else ""
            raise ValueError(
                f"--keep-experts {experts:g} leaves {count} of {layer.num_experts} experts, and a layer that "
                f"chooses {layer.top_k}{groups} needs {layer.fewest_experts}"
            )
        d_hidden = _fewer_units(layer.d_hidden, width, unit) if width < 1 else layer.d_hidden
        shape = ExpertShape(num_experts=count, d_hidden=d_hidden, top_k=layer.top_k)
        recipe[layer.name] = Choice(
            shape=None if shape == ExpertShape.of(layer) else shape,
            format=_format_for(layer, d_hidden, format),
        )
    return recipe


def gguf_width_unit(layers: list[ExpertLayer]) -> int:
    """What the pruned width of a GGUF file's experts must be a multiple of, for llama.cpp to pack them."""
    takes_k_types = all(layer.d_hidden > _K_BLOCK and layer.d_hidden % _K_BLOCK == 0 for layer in layers)
    return math.lcm(_K_BLOCK if takes_k_types else _SMALL_BLOCK, *(layer.width_block for layer in layers))


def _fewer_units(d_hidden: int, share: float, block: int | None) -> int:
    unit = block or _WIDTH_UNIT
    fewer = min(d_hidden, max(unit, share_of(d_hidden, share, unit)))
    if block and fewer == d_hidden:
        largest = (d_hidden - 1) // block * block
        advice = f"pass {largest / d_hidden:.2g} or less" if largest else "leave it out"
        raise ValueError(
            f"--keep-width {share:g} would keep all {d_hidden} hidden units, since these experts go into a "
            f"GGUF file in whole blocks of {block}: {advice}"
        )
    return fewer


def _format_for(layer: ExpertLayer, d_hidden: int, format: Format | None) -> Format | None:
    if not format:
        return None
    for inputs in (layer.bank.w_in.shape[2], d_hidden):
        if not _has_whole_blocks(inputs, format):
            raise ValueError(
                f"the experts have rows of {inputs} weights, and GGUF's {format} needs a multiple of "
                f"{block_values(format)}: leave --bits out, or pass a folder as --out"
            )
    return format if any(is_worth_rounding(w, format) for w in (layer.bank.w_in, layer.bank.w_out)) else None


def _has_whole_blocks(inputs: int, format: Format) -> bool:
    return inputs % (block_values(format) or 1) == 0


def pruned(
    layer: ExpertLayer,
    shape: ExpertShape,
    saliency: Saliency,
    rule: SaliencyRule,
) -> ExpertLayer:
    """Prune experts, then hidden units."""
    kept = saliency.best_experts(rule, shape.num_experts, layer.groups)
    layer = layer.with_experts(kept, shape.top_k)
    if shape.d_hidden < layer.d_hidden:
        layer = layer.with_channels(saliency.best_units(shape.d_hidden, layer.width_block)[kept])
    return layer


def reshaped(mixer: MixerLayer, choice: Choice, calibration: Calibration) -> MixerLayer:
    if choice.is_removed:
        return mixer.removed()
    if not choice.d_state:
        return mixer
    return mixer.with_state(best(state_saliency(mixer, calibration), choice.d_state))


def dense_formats(model: nn.Module, recipe: Recipe) -> list[tuple[DenseWeight, Format]]:
    """List the dense weights to quantise, with their formats. A mixer's choice covers all its weights."""
    mixers = [mixer.name for mixer in mixer_layers(model)]

    def choice_for(name: str) -> Choice:
        return recipe.get(next((mixer for mixer in mixers if name.startswith(f"{mixer}.")), name), Choice())

    return [(weight, fmt) for weight in dense_weights(model) if (fmt := choice_for(weight.names[0]).format)]


def sites_for(model: nn.Module, recipe: Recipe) -> Sites:
    """List the modules to record in calibration for this recipe. 8-bit round-to-nearest adds none."""
    experts = [f"{layer.name}.experts" for layer in expert_layers(model)]
    mixers = [name for name, choice in recipe.items() if choice.d_state]
    linears = [
        weight.owners[0] for weight, fmt in dense_formats(model, recipe) if takes_gptq(model, weight, fmt)
    ]
    return Sites([*experts, *mixers, *linears])
