"""Distributed checkpoints of a model and its optimiser, which load on any other number of ranks."""

import math
import warnings
from collections.abc import Mapping
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from turnout.formats.quantized import QuantizedTensor
from turnout.observe.layers import unwrapped, without_wrappers
from turnout.parallel.layout import Layout
from turnout.parallel.ranks import Ranks
from turnout.parallel.sharding import layouts, reshard
from turnout.parallel.storage import Stored, write_tensors

_MODEL, _OPTIMIZER = "model.", "optimizer."
_OPTIMIZER_CLASS = "turnout.optimizer"


def save(
    path: str | PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    metadata: Mapping[str, str] | None = None,
    process_group: "dist.ProcessGroup | None" = None,
) -> None:
    """Save a checkpoint: the safetensors file `path`, and beside it a folder with each rank's own experts.

    All ranks call it, on a file system that they share. An interrupted save leaves the earlier one whole.
    Of the optimiser it keeps each parameter's state, and not settings such as the learning rate.

    Args:
        metadata: text to keep with it, such as the step. `load` returns it.
    """
    for key, text in (metadata or {}).items():
        if not isinstance(text, str):
            raise TypeError(f"metadata holds only text, and {key!r} is {type(text).__name__}: pass str(...)")
    tensors = {_MODEL + without_wrappers(key): value for key, value in unwrapped(model).state_dict().items()}
    spread = layouts(model)
    for name, parameter in _optimized(model, optimizer).items():
        for key, value in optimizer.state.get(parameter, {}).items() if optimizer else ():
            layout = _layout_of(value, parameter, spread)
            if layout is not None and layout.expert_ranks != layout.in_order:
                value = layout.moved(value, layout.expert_ranks, layout.in_order).cpu()  # it is a copy
            tensors[f"{_OPTIMIZER}{name}.{key}"] = value
    for name, value in tensors.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"only tensors can be saved, and {name} is {type(value).__name__}")
        if isinstance(value, QuantizedTensor):
            raise TypeError(f"{name} is quantised: only `turnout compress` writes quantised models")
    optimizer_class = {_OPTIMIZER_CLASS: type(optimizer).__name__} if optimizer else {}
    write_tensors(Path(path), tensors, {**(metadata or {}), **optimizer_class}, ranks := Ranks(process_group))
    _warn_if_copies_differ(model, ranks)


def load(path: str | PathLike[str], model: nn.Module, optimizer: Optimizer | None = None) -> dict[str, str]:
    """Load a checkpoint from `save` in place, however the model is sharded, and return its metadata.

    A rank reads only its own experts. If the names or shapes differ, nothing is changed.
    """
    stored = Stored(Path(path))
    stored.check_whole()
    reshard(model)
    parameters = _optimized(model, optimizer)
    saved_class = stored.metadata.pop(_OPTIMIZER_CLASS, None)
    if optimizer is not None and saved_class is None:
        raise ValueError(f"{path} was saved without an optimiser: load the model alone")
    if optimizer is not None and saved_class != (given := type(optimizer).__name__):
        warnings.warn(f"{path} holds the state of {saved_class}, which may not suit {given}", stacklevel=2)
    state = unwrapped(model).state_dict()
    targets = {_MODEL + without_wrappers(key): value for key, value in state.items()}
    for name in sorted(targets.keys() | {name for name in stored.shapes if name.startswith(_MODEL)}):
        in_model = list(targets[name].shape) if name in targets else "absent"
        if in_model != (in_file := stored.shapes.get(name, "absent")):
            shapes = f"{in_model} in the model, and {in_file} in the file"
            raise ValueError(f"{path} does not fit the model: {name.removeprefix(_MODEL)} is {shapes}")
        if targets[name].is_meta:
            raise ValueError("the model is on the meta device: call model.to_empty(device=...) first")
    stored.read_into(targets)
    unwrapped(model).load_state_dict(state)  # its hook moves the experts to where `place` put them
    if optimizer is not None:
        _load_optimizer(stored, optimizer, parameters, layouts(model))
    return stored.metadata


@torch.no_grad()
def _warn_if_copies_differ(model: nn.Module, ranks: Ranks) -> None:
    """Warn if the ranks' copies of a parameter differ in norm, because only one copy is saved."""
    if ranks.size == 1:
        return
    norms = {}
    for name, parameter in unwrapped(model).named_parameters():
        local: Tensor = parameter
        piece: tuple[int, ...] = ()
        if isinstance(local, DTensor):
            piece = tuple(local.__create_chunk_list__()[0].offsets)
            local = local.to_local()
        norms[name, piece] = float(local.norm().nan_to_num())
    first: dict[tuple[str, tuple[int, ...]], float] = {}
    for key, norm in chain.from_iterable(rank_norms.items() for rank_norms in ranks.gather(norms)):
        if not math.isclose(first.setdefault(key, norm), norm, rel_tol=1e-5):
            warnings.warn(
                f"the ranks' copies of {key[0]} differ, and only one was saved: DDP or FSDP must span all "
                "the mesh's ranks, and not only its data dimension",
                stacklevel=4,
            )
            return


def _load_optimizer(
    stored: Stored, optimizer: Optimizer, parameters: dict[str, Tensor], spread: Mapping[Any, Layout]
) -> None:
    states: dict[str, dict[str, Tensor]] = {name: {} for name in parameters}
    targets = {}
    for entry, shape in stored.shapes.items():
        name, _, key = entry.removeprefix(_OPTIMIZER).rpartition(".")
        if entry.startswith(_OPTIMIZER) and name in parameters:
            if shape and shape == list(parameters[name].shape):
                states[name][key] = targets[entry] = torch.empty_like(parameters[name])
            else:
                states[name][key] = stored.whole(entry)
    stored.read_into(targets)
    for name, state in states.items():
        for key, value in state.items():
            if (layout := _layout_of(value, parameters[name], spread)) is not None:
                state[key] = layout.moved(value, layout.in_order, layout.expert_ranks)
    numbered = {number: state for number, state in enumerate(states.values()) if state}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": numbered})


def _optimized(model: nn.Module, optimizer: Optimizer | None) -> dict[str, Tensor]:
    """The optimiser's parameters in its own order, by their names in the model."""
    names = {parameter: without_wrappers(name) for name, parameter in unwrapped(model).named_parameters()}
    groups = optimizer.param_groups if optimizer else []
    parameters = [parameter for group in groups for parameter in group["params"]]
    if any(parameter not in names for parameter in parameters):
        raise ValueError("the optimiser has parameters that are not the model's: make it after sharding")
    return {names[parameter]: parameter for parameter in parameters}


def _layout_of(state: Any, parameter: Tensor, spread: Mapping[Any, Layout]) -> Layout | None:
    if not isinstance(state, DTensor):
        return None
    if state.shape != parameter.shape:
        raise ValueError("a sharded parameter's optimiser state must have its shape, as Adam's and SGD's do")
    return spread.get(parameter)
