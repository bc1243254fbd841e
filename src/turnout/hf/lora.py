"""Reading the state of PEFT's LoRA layers, and finding those of a model. It does not import PEFT."""

import sys
from importlib import import_module
from typing import Any

from torch import nn

from turnout.kernels.low_rank import LowRank

_PEFT_LAYERS, _OWN_LAYERS = "peft.tuners.lora.layer", "turnout.hf.lora_layers"


def is_lora_layer(module: nn.Module) -> bool:
    """Whether this is PEFT's LoRA around a linear layer or a parameter, and no other library's subclass."""
    kind = type(module)
    return kind.__module__ in (_PEFT_LAYERS, _OWN_LAYERS) and kind.__name__ in ("Linear", "ParamWrapper")


def adapted_parameter(layer: Any) -> str:
    """Name the parameter of the base layer that a LoRA layer changes."""
    return getattr(layer, "parameter_name", "weight")


def active_adapters(layer: Any) -> list[str]:
    """Name the adapters that a LoRA layer adds in a forward pass."""
    if layer.disable_adapters or layer.merged:
        return []
    return [name for name in layer.active_adapters if name in layer.lora_A]


def update_of(layer: Any, adapter: str) -> LowRank:
    """Return views of an adapter's factors. A dense layer counts as one expert."""
    a, b, experts = (
        layer.lora_A[adapter].weight,
        layer.lora_B[adapter].weight,
        getattr(layer, "num_experts", 1),
    )
    # PEFT stacks the experts' rows in A, but interleaves their columns in B.
    by_expert = a.unflatten(0, (experts, -1)), b.unflatten(1, (-1, experts)).permute(2, 0, 1)
    return LowRank(*by_expert, layer.scaling[adapter])


def variant_of(layer: Any, adapter: str) -> str | None:
    """Name what makes an adapter more than plain LoRA, such as "DoRA", or return None."""
    if (variant := layer.lora_variant.get(adapter)) is not None:
        name = type(variant).__name__.removesuffix("Variant").removesuffix("Linear")
        return "DoRA" if name == "Dora" else name
    return "a bias" if layer.lora_B[adapter].bias is not None else None


def use_low_rank_gemms(model: nn.Module) -> None:
    """Make PEFT's LoRA layers run on Turnout's kernels, so that those on experts never form W + BA."""
    if _PEFT_LAYERS in sys.modules:
        import_module(_OWN_LAYERS).take_over(model)


def lay_out_for_decoding(model: nn.Module) -> None:
    """Store each B column by column, so that the kernel reads one expert's part and no other's."""
    for layer in filter(is_lora_layer, model.modules()):
        for factor in layer.lora_B.values():  # type: ignore[operator]
            if factor.weight.is_cpu:
                factor.weight.data = factor.weight.data.T.contiguous().T
