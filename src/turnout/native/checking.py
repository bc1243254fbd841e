"""Checking the kernel against a model's own forward pass, on a few random tokens.

Each layer is compared alone, on the input that it had in that pass and with the experts that it took. So
rounding errors do not add up, and a near-tie in a router is not mistaken for a fault.
"""

from collections.abc import Callable, Sequence
from copy import copy
from itertools import pairwise
from typing import TypeVar

import torch
from jaxtyping import Float, Int64
from torch import Tensor, nn

from turnout._torch_internals import FORWARD_HOOKS, MODULE_CONTENTS
from turnout.formats.quantized import PackedWeights
from turnout.native.calls import Positions, Stack
from turnout.native.describe import UnsupportedError, require
from turnout.native.fast_path import ATTRIBUTE

Module = TypeVar("Module", bound=nn.Module)

# Of a layer's output, relative to what it adds. Rounding to 16 or 8 bits gives a tenth of the second.
_EXACT_TOLERANCE, _ROUNDED_TOLERANCE = 1e-3, 0.1
_MOST_CHOICES_CHANGED = 0.25


def bare_copy(module: Module) -> Module:
    """Copy a module's structure around the same tensors, without hooks, overrides and fast paths."""
    bare = copy(module)
    attributes = vars(bare)
    attributes.update({name: attributes[name].copy() for name in MODULE_CONTENTS})
    attributes.update({name: type(attributes[name])() for name in FORWARD_HOOKS})
    for name in ("forward", ATTRIBUTE):
        attributes.pop(name, None)
    for name, child in module.named_children():
        bare.add_module(name, bare_copy(child))
    return bare


def random_input(tokens: int, d_model: int, dtype: torch.dtype) -> Float[Tensor, "1 tokens d_model"]:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(1, tokens, d_model, generator=generator, device="cpu", dtype=torch.float32).to(dtype)


def tolerance_for(module: nn.Module) -> float:
    is_exact = all(p.dtype == torch.float32 and not isinstance(p, PackedWeights) for p in module.parameters())
    return _EXACT_TOLERANCE if is_exact else _ROUNDED_TOLERANCE


def check_close(actual: Tensor, expected: Tensor, before: Tensor | int, tolerance: float, what: str) -> None:
    """Require `actual` to match `expected`, relative to how far that has moved from `before`."""
    wanted = expected.float()
    rounding = 4 * torch.finfo(expected.dtype).eps * float(wanted.norm())
    error, signal = float((actual.float() - wanted).norm()), float((wanted - before).norm())
    if not error <= tolerance * signal + rounding:
        size = f"{error / signal:.2%}" if signal else f"{error:.2g}"
        raise UnsupportedError(f"the kernel's result for {what} differs from the model's own, by {size}")


def check_choices(actual: Int64[Tensor, "*tokens top_k"], expected: Int64[Tensor, "*tokens top_k"]) -> None:
    changed = float((actual[..., None] != expected[..., None, :]).all(-1).float().mean())
    require(
        changed <= _MOST_CHOICES_CHANGED, f"the kernel chooses {changed:.0%} other experts than its routers"
    )


def check_stack(
    stack: Stack,
    states: Sequence[Tensor],
    experts: Sequence[Tensor],
    positions: Positions,
    cache_dtype: torch.dtype,
    tolerance: float,
) -> None:
    """Compare each layer. `states` are the hidden states around them, and `experts` the routers' choices."""
    tokens = states[0].shape[:2].numel()
    free = dictated = None
    if stack.sparse:
        free, dictated = stack.new_choices(tokens), stack.new_choices(tokens, torch.stack(list(experts)))
    for number, (before, after) in enumerate(pairwise(states)):
        for choices in (free, dictated):
            hidden = before.to(torch.float32, copy=True).contiguous()
            stack.run(hidden, positions, cache_dtype, choices, range(number, number + 1))
        is_layer = number < len(stack.layers)
        what = f"layer {number}" if is_layer else "the final norm"
        check_close(hidden, after, before if is_layer else 0, tolerance, what)
    if free and dictated:
        check_choices(free.experts, dictated.experts)


def record_calls(modules: Sequence[nn.Module], pick: Callable[..., Tensor]) -> list[Tensor]:
    """Return a list that gets pick(*arguments) whenever one of the modules is called."""
    seen: list[Tensor] = []
    for module in modules:
        module.register_forward_pre_hook(lambda _, arguments: seen.append(pick(*arguments).clone()))
    return seen
