"""Changing a model's tensors without touching, or copying, those of the model that it came from."""

from collections import defaultdict
from copy import deepcopy
from itertools import chain
from typing import TypeVar

import torch
from torch import Tensor, nn

from turnout.formats.quantized import PackedWeights

Module = TypeVar("Module", bound=nn.Module)


def copied(module: Module) -> Module:
    """Copy the tree of modules. The copy shares its parameters and buffers with the original."""
    return deepcopy(module, {id(tensor): tensor for tensor in chain(module.parameters(), module.buffers())})


def on_meta(module: Module, dtype: torch.dtype | None = None) -> Module:
    """Copy a module to the meta device. With a `dtype`, its float parameters are unquantised and cast."""

    def to_meta(parameter: Tensor) -> Tensor:
        if dtype and parameter.is_floating_point():
            return torch.empty(parameter.shape, dtype=dtype, device="meta")
        return parameter.to("meta")

    memo = {id(tensor): nn.Parameter(to_meta(tensor), requires_grad=False) for tensor in module.parameters()}
    return deepcopy(module, {**memo, **{id(buffer): buffer.to("meta") for buffer in module.buffers()}})


def saved_tensors(model: nn.Module) -> list[tuple[list[str], Tensor]]:
    """List each tensor of the state dict once, with all its names. Tied weights have several."""
    names: dict[Tensor, list[str]] = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        names[tensor].append(name)
    return [(aliases, tensor) for tensor, aliases in names.items()]


def dtype_of(model: nn.Module) -> torch.dtype:
    """Return the dtype that a model was loaded in. Some 16-bit models keep a few parameters in float32."""
    dtypes = (parameter.dtype for parameter in model.parameters() if parameter.is_floating_point())
    return min(dtypes, key=lambda dtype: dtype.itemsize)


def put(model: nn.Module, names: list[str], value: Tensor) -> None:
    """Replace the parameter or buffer that has these names."""
    places = [(model.get_submodule(path), name) for path, _, name in (key.rpartition(".") for key in names)]
    if isinstance(old := getattr(*places[0]), nn.Parameter):
        value = nn.Parameter(value, old.requires_grad and not isinstance(value, PackedWeights))
    for owner, name in places:
        setattr(owner, name, value)


def materialized(meta_model: Module, device: torch.device) -> Module:
    """Allocate a meta-device model like `to_empty`, but keep tied weights and unsaved buffers' values."""
    has_real_buffers = not all(buffer.is_meta for buffer in meta_model.buffers())
    if not has_real_buffers and all(len(names) == 1 for names, _ in saved_tensors(meta_model)):
        return meta_model.to_empty(device=device)  # it may be sharded
    for names, tensor in saved_tensors(meta_model):
        put(meta_model, names, torch.empty_like(tensor, device=device))
    return meta_model.to(device)
