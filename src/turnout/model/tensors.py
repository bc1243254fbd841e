"""Changing a model's tensors without touching, or copying, those of the model that it came from."""

from collections import defaultdict
from copy import deepcopy
from itertools import chain
from typing import TypeVar

import torch
from torch import Tensor, nn

from turnout.formats.quantized import QuantizedTensor

Module = TypeVar("Module", bound=nn.Module)


def copied(module: Module) -> Module:
    """New modules around the same tensors."""
    return deepcopy(module, {id(tensor): tensor for tensor in chain(module.parameters(), module.buffers())})


def on_meta(module: Module, dtype: torch.dtype | None = None) -> Module:
    """New modules around tensors that have only shapes. With a `dtype` its parameters have that, unpacked."""

    def form(parameter: Tensor) -> Tensor:
        if dtype and parameter.is_floating_point():
            return torch.empty(parameter.shape, dtype=dtype, device="meta")
        return parameter.to("meta")

    forms = {id(one): nn.Parameter(form(one), requires_grad=False) for one in module.parameters()}
    return deepcopy(module, {**forms, **{id(one): one.to("meta") for one in module.buffers()}})


def saved_tensors(model: nn.Module) -> list[tuple[list[str], Tensor]]:
    """Each tensor of the state once, with all its names. Tied weights have several."""
    names: dict[Tensor, list[str]] = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        names[tensor].append(name)
    return [(own, tensor) for tensor, own in names.items()]


def put(model: nn.Module, names: list[str], value: Tensor) -> None:
    """Replace the parameter or buffer that has these names."""
    places = [(model.get_submodule(path), name) for path, _, name in (one.rpartition(".") for one in names)]
    if isinstance(old := getattr(*places[0]), nn.Parameter):
        value = nn.Parameter(value, old.requires_grad and not isinstance(value, QuantizedTensor))
    for owner, name in places:
        setattr(owner, name, value)


def materialized(skeleton: Module, device: torch.device) -> Module:
    """As `to_empty`, but ties stay, and so do the values of buffers that are never saved."""
    if all(buffer.is_meta for buffer in skeleton.buffers()) and all(
        len(names) == 1 for names, _ in saved_tensors(skeleton)
    ):
        return skeleton.to_empty(device=device)  # it may be sharded
    for names, form in saved_tensors(skeleton):
        put(skeleton, names, torch.empty_like(form, device=device))
    return skeleton.to(device)
