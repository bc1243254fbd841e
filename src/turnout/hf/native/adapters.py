"""Describing modules that PEFT's LoRA layers may wrap."""

from typing import Any, NamedTuple

from torch import nn

from turnout.hf.lora import active_adapters, adapted_parameter, is_lora_layer, update_of, variant_of
from turnout.kernels.low_rank import LowRank
from turnout.native import describe, structs
from turnout.native.describe import require


class Adapted(NamedTuple):
    """A module without its LoRA layers, and their updates by the name of its parameter."""

    base: Any
    updates: dict[str, LowRank]


def unwrapped(module: Any, *adaptable: str) -> Adapted:
    """Look through LoRA layers, which may change only the parameters that are named."""
    updates: dict[str, LowRank] = {}
    while is_lora_layer(module):
        require(not (module.merged and module.disable_adapters), "an adapter is yet to be unmerged")
        for adapter in active_adapters(module):
            name, dropout = adapted_parameter(module), module.lora_dropout[adapter]
            require(name in adaptable, f"it has an adapter on {name}")
            require(name not in updates, "it has several active adapters")
            require(not (variant := variant_of(module, adapter)), f"it has an adapter with {variant}")
            require(type(dropout) is nn.Identity or not dropout.training, "its adapter has dropout")
            describe.plain_linear(module.lora_A[adapter]), describe.plain_linear(module.lora_B[adapter])
            updates[name] = update_of(module, adapter)
        module = module.base_layer
    return Adapted(module, updates)


def linear_parts(module: nn.Module) -> tuple[nn.Linear, LowRank | None]:
    base, updates = unwrapped(module, "weight")
    return describe.plain_linear(base), updates.get("weight")


def describe_linear(module: nn.Module, outputs: int, inputs: int) -> structs.Projection:
    layer, update = linear_parts(module)
    return describe.projection(layer.weight, layer.bias, outputs, inputs, update)
