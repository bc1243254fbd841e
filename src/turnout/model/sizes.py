"""Counting a model's parameters, and the bytes of its weights and KV cache."""

import torch
from torch import nn

from turnout.formats.quantized import stored_bytes
from turnout.model.running import language_model
from turnout.model.tensors import saved_tensors
from turnout.observe.layers import WatchedLayer, find_layers, has_moe_layers


def weight_bytes(model: nn.Module) -> int:
    return sum(stored_bytes(tensor) for _, tensor in saved_tensors(model))


def parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def layers_in_use(model: nn.Module) -> list[WatchedLayer]:
    """List the MoE layers that a token goes through, which leaves out those of MTP modules."""
    drafting = set(language_model(model).mtp_modules.modules())
    layers = find_layers(model) if has_moe_layers(model) else []
    return [layer for layer in layers if layer.module not in drafting]


def active_parameters(model: nn.Module) -> int:
    """Count the parameters that one token uses. Embedding and head count whole, MTP modules not at all."""
    idle = parameters(language_model(model).mtp_modules)
    for layer in layers_in_use(model):
        idle += idle_parameters(layer.module.get_submodule("experts"), layer.top_k, layer.num_experts)
    return parameters(model) - idle


def idle_parameters(experts: nn.Module, top_k: int, num_experts: int) -> int:
    return (stacked := parameters(experts)) - stacked * top_k // num_experts


def cache_bytes(model: nn.Module, tokens: int, dtype: torch.dtype | None = None) -> list[int]:
    """Count the bytes of each layer's KV cache or state, for one sequence of this many tokens."""
    layers = (view := language_model(model)).cache_growth(dtype or view.embedding.weight.dtype)
    return [sum(growth.bytes_at(tokens) for growth in layer) for layer in layers]
