"""How large a model is, from the model itself."""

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
    """The MoE layers that a token goes through, which those of MTP modules are not."""
    drafting = set(language_model(model).mtp_modules.modules())
    return [one for one in find_layers(model) if one.module not in drafting] if has_moe_layers(model) else []


def active_parameters(model: nn.Module) -> int:
    """Those that one token uses. Embedding and head count whole, and MTP modules not at all."""
    idle = parameters(language_model(model).mtp_modules)
    for layer in layers_in_use(model):
        idle += idle_parameters(layer.module.get_submodule("experts"), layer.top_k, layer.num_experts)
    return parameters(model) - idle


def idle_parameters(experts: nn.Module, top_k: int, num_experts: int) -> int:
    return (stacked := parameters(experts)) - stacked * top_k // num_experts


def cache_bytes(model: nn.Module, tokens: int) -> list[int]:
    """Count the bytes of each layer's KV cache or state, for one sequence of this many tokens."""
    layers = (view := language_model(model)).cache_growth(view.embedding.weight.dtype)
    return [sum(growth.bytes_at(tokens) for growth in layer) for layer in layers]
