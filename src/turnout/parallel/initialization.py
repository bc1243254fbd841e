"""`initialize`: giving memory and initial values to a model that was built on the meta device."""

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from turnout.routing.rebuilding import own_tensors, restore_unsaved
from turnout.routing.router import Router, reset_module

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes


def initialize(model: nn.Module, device: torch.device | str) -> None:
    """Materialise the modules on the meta device, call their `reset_parameters`, and move to `device`.

    A `Router`'s further tensors get the values of its constructor. A tensor that gets none is an error.

    The values are drawn on the CPU, in the order of the modules. So with the same seed on every rank they
    do not depend on the ranks or the device, and no rank holds more than one expert beside its own.
    Do not initialise the sharded experts again: with one seed, every rank would get the same ones.
    """
    routers = [module for module in model.modules() if isinstance(module, Router)]
    for router in routers:
        restore_unsaved(router)
    modules = {name: sub for name, sub in model.named_modules() if any(t.is_meta for _, t in _tensors(sub))}
    of_routers = {tensor for router in routers for tensor in own_tensors(router).values()}
    for path, module in modules.items():
        for name, tensor in () if hasattr(module, "reset_parameters") else _tensors(module):
            if tensor.is_meta and tensor not in of_routers:
                raise ValueError(
                    f"{_described(path, module, name)} is on the meta device, and the module has no "
                    "reset_parameters(): add one, or build only the MoE layers there"
                )
    made: dict[Tensor, Tensor] = {}  # so that tied weights stay tied
    for module in modules.values():
        for name, tensor in _tensors(module):
            if tensor.is_meta and tensor not in made:
                made[tensor] = _marked_like(tensor, device)
            setattr(module, name, made.get(tensor, tensor))
    for module in modules.values():
        reset_module(module)
    fresh = set(made.values())
    for path, module in modules.items():
        for name, tensor in _tensors(module):
            if tensor in fresh and _is_marked(tensor):
                raise ValueError(
                    f"{_described(path, module, name)} was built on the meta device, which keeps no values, "
                    "and nothing has initialised it since: set it in the module's reset_parameters()"
                )
    model.to(device)


def _described(path: str, module: nn.Module, name: str) -> str:
    return f"{path}.{name} ({type(module).__name__})".lstrip(".")


def _tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    options = {"recurse": False, "remove_duplicate": False}
    return [*module.named_parameters("", **options), *module.named_buffers("", **options)]


def _marked_like(tensor: Tensor, device: torch.device | str) -> Tensor:
    """Allocate a tensor, filled with bits that show later whether anything has initialised it."""
    empty = torch.empty_like(tensor, device=device if isinstance(tensor, DTensor) else "cpu")
    bits, mark = _bits(empty)
    bits.fill_(mark)
    return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty


def _is_marked(tensor: Tensor) -> bool:
    bits, mark = _bits(tensor)
    is_mark = bits == mark
    # One small integer may equal the mark by chance.
    return bool(is_mark.any() and (tensor.itemsize > 1 or is_mark.all()))


def _bits(tensor: Tensor) -> tuple[Tensor, int]:
    """View this rank's part as integers, and give their mark: an unusual NaN, or an unlikely integer."""
    local = tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]
    local = torch.view_as_real(local) if local.is_complex() else local
    bits = local.view(_INTEGERS[local.itemsize])
    return bits, -1 if local.is_floating_point() else torch.iinfo(bits.dtype).min // 3 * 2
