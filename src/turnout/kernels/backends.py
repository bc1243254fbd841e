"""The back ends, and how `auto` chooses among them."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from jaxtyping import Float, Int64
from torch import Tensor

from turnout._library import has_amx, is_transformed, missing_kernel
from turnout.kernels.grouped import grouped_experts
from turnout.kernels.native import native_experts
from turnout.kernels.native_calls import DTYPE_CODES
from turnout.kernels.reference import reference_experts

BACKENDS: dict[str, Callable[..., Tensor]] = {
    "reference": reference_experts,
    "torch": grouped_experts,
    "native": native_experts,
}

# torch's AMX products pay for their set-up from about this many tokens, and multiply-adds, per
# expert. Both are estimates: they have not been measured on such a processor.
_AMX_TOKENS, _AMX_MULTIPLY_ADDS = 32, 1 << 23


class Choice(NamedTuple):
    backend: str
    reason: str


_NATIVE = Choice("native", "the compiled kernel covers this device and dtype")


def choose_backend(
    x: Float[Tensor, "tokens d_model"],
    experts: Int64[Tensor, "tokens top_k"],
    w_out: Float[Tensor, "num_experts d_model d_hidden"],
) -> Choice:
    """The back end that `apply_experts(..., backend="auto")` runs for these inputs, and why."""
    if is_transformed():
        return Choice("reference", "only it works under torch.func and forward-mode differentiation")
    if obstacle := _native_obstacle(x):
        return Choice("torch", obstacle)
    num_experts, d_model, d_hidden = w_out.shape
    if _amx_is_faster(x, experts.numel() // num_experts, d_model * d_hidden):
        return Choice("torch", "the groups are large, and torch's bfloat16 products use AMX here")
    return _NATIVE


def native_suits(x: Tensor, tokens: int, weights: int) -> bool:
    """Whether the compiled kernel should multiply this many tokens by a matrix of this many weights."""
    return not _native_obstacle(x) and not _amx_is_faster(x, tokens, weights)


def _amx_is_faster(x: Tensor, tokens: int, weights: int) -> bool:
    if x.dtype != torch.bfloat16 or not _has_amx():
        return False
    return tokens >= _AMX_TOKENS and tokens * weights >= _AMX_MULTIPLY_ADDS


def check_backend_name(name: str) -> None:
    if name != "auto" and name not in BACKENDS:
        raise ValueError(f"unknown back end {name!r}: choose from auto, {', '.join(BACKENDS)}")


def backend_for(name: str, x: Tensor, experts: Tensor, w_out: Tensor) -> str:
    """A back end asked for by name runs or raises. Only `auto` falls back."""
    if name == "auto":
        name = choose_backend(x, experts, w_out).backend
        if name == "torch" and x.is_cpu:
            _warn_if_kernel_is_missing()
        return name
    check_backend_name(name)
    if name == "native" and (obstacle := _native_obstacle(x)):
        raise RuntimeError(f"the native back end cannot run: {obstacle}")
    if name != "reference" and is_transformed():
        raise RuntimeError(f"the {name} back end cannot run under torch.func or forward-mode differentiation")
    return name


def _native_obstacle(x: Tensor) -> str | None:
    if not x.is_cpu:
        return f"the compiled kernel runs on the CPU, not on {x.device}"
    if x.dtype not in DTYPE_CODES:
        return f"the compiled kernel has no {x.dtype}"
    return missing_kernel()


# The compiler must call these two as they are, and not trace into ctypes or the caches.
@torch.compiler.assume_constant_result
def _has_amx() -> bool:
    return has_amx()


@torch.compiler.assume_constant_result
def _warn_if_kernel_is_missing() -> None:
    if reason := missing_kernel():
        _warn_once(reason)


@cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"Turnout is using its slower 'torch' back end: {reason}", RuntimeWarning, stacklevel=5)
