"""Choosing the parts of any transformers model that get LoRA adapters, and adding those through PEFT."""

import re
from collections.abc import Collection, Iterator
from typing import Any, Literal

from peft import LoraConfig
from torch import nn

from turnout.observe.layers import find_layers, has_moe_layers

Part = Literal["attention", "experts", "mlp", "routers"]
ALPHA = 32  # whatever the rank, so that the best learning rate hardly depends on it

_OWNERS = {"attention": ("Attention", "GatedDeltaNet"), "mlp": ("MLP",)}  # how their classes' names end
# Latent attention multiplies by this one's weights without calling it, and GGUF splits them.
_UNADAPTABLE = ("kv_b_proj",)


def lora_config(model: Any, parts: Collection[Part], rank: int, skipped: Collection[str] = ()) -> LoraConfig:
    """Make the config that adapts these parts of the text decoder, but no linear layer named in `skipped`."""
    in_decoder = set(model.get_decoder().modules())
    linears = [name for name, module in _linear_layers(model, parts, skipped) if module in in_decoder]
    # Such short names keep PEFT from shortening them itself, to ones that it would take for experts.
    modules = set(map(_ending, linears))
    parameters = sorted(set(_parameters(model, parts)))
    if not (modules or parameters):
        raise ValueError(f"this {model.config.model_type} model has no {' or '.join(parts)} to adapt")
    others = {name for name, _ in model.named_modules() if _ending(name) in modules} - {*linears}
    return LoraConfig(
        r=rank,
        lora_alpha=ALPHA,
        target_modules=sorted(modules),
        target_parameters=parameters or None,
        exclude_modules=sorted(others) or None,
        task_type="CAUSAL_LM",
    )


def parameters_per_rank(model: Any, parts: Collection[Part], skipped: Collection[str] = ()) -> int:
    """Count the parameters of an adapter of rank 1. The model may be on the meta device."""
    config = lora_config(model, parts, 1, skipped)
    modules = {f"{name}.weight" for name in config.target_modules or ()}
    endings = tuple(f".{name}" for name in (*modules, *(config.target_parameters or ())))
    excluded = {f"{name}.weight" for name in config.exclude_modules or ()}
    shapes = [
        one.shape for name, one in model.named_parameters() if name.endswith(endings) and name not in excluded
    ]
    return sum(shape[:-2].numel() * sum(shape[-2:]) for shape in shapes)


def _linear_layers(
    model: nn.Module, parts: Collection[Part], skipped: Collection[str]
) -> Iterator[tuple[str, nn.Module]]:
    endings = tuple(ending for part in parts for ending in _OWNERS.get(part, ()))
    routing = {part for layer in _moe_layers(model) for part in layer.router.modules()}
    for path, owner in model.named_modules():
        if type(owner).__name__.endswith(endings) and owner not in routing:
            for name, child in owner.named_children():
                is_plain = isinstance(child, nn.Linear) and type(child).__module__.startswith(
                    ("torch", "turnout")
                )
                if is_plain and name not in (*_UNADAPTABLE, *skipped):
                    yield f"{path}.{name}", child


def _parameters(model: nn.Module, parts: Collection[Part]) -> Iterator[str]:
    names = {module: name for name, module in model.named_modules()}
    for layer in _moe_layers(model):
        owners = {"experts": (layer.module.get_submodule("experts"), 3), "routers": (layer.router, 2)}
        for owner, axes in (owners[part] for part in parts if part in owners):
            matrices = (name for name, weights in owner.named_parameters() if weights.dim() == axes)
            yield from (f"{_ending(names[owner])}.{name}" for name in matrices if not name.endswith("bias"))


def _moe_layers(model: nn.Module) -> list[Any]:
    return find_layers(model) if has_moe_layers(model) else []


def _ending(name: str) -> str:
    """Return a module's name within its layer, which is the first number in the name."""
    return re.sub(r"^.*?\.\d+\.", "", name)
