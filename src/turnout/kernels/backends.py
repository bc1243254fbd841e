"""The back ends, and how `auto` chooses among them."""

import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
from jaxtyping import Float, Int64
from torch import Tensor

from turnout._library import has_amx, is_transformed, missing_kernel
from turnout.kernels.fused import fused_experts
from turnout.kernels.grouped import grouped_experts
from turnout.kernels.native_calls import DTYPE_CODES
from turnout.kernels.reference import reference_experts

BACKENDS: dict[str, Callable[..., Tensor]] = {
    "reference": reference_experts,
    "torch": grouped_experts,
    "native": partial(fused_experts, "native"),
    "triton": partial(fused_experts, "triton"),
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
    if x.is_cuda:
        return Choice("torch", "the Triton kernels have not yet been run on a GPU, so they run only by name")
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
    if name in _OBSTACLES and (obstacle := _OBSTACLES[name](x)):
        raise RuntimeError(f"the {name} back end cannot run: {obstacle}")
    if name != "reference" and is_transformed():
        raise RuntimeError(f"the {name} back end cannot run under torch.func or forward-mode differentiation")
    return name


def _native_obstacle(x: Tensor) -> str | None:
    if not x.is_cpu:
        return f"the compiled kernel runs on the CPU, not on {x.device}"
    if x.dtype not in DTYPE_CODES:
        return f"the compiled kernel has no {x.dtype}"
    return missing_kernel()


def _triton_obstacle(x: Tensor) -> str | None:
    if x.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return f"its kernels have no {x.dtype}"
    return missing_triton(x.device)


_OBSTACLES = {"native": _native_obstacle, "triton": _triton_obstacle}


# The compiler must call these as they are, and not trace into imports, ctypes or the caches.
@torch.compiler.assume_constant_result
def missing_triton(device: torch.device) -> str | None:
    """Why the Triton kernels cannot run on this device, or None if they can."""
    return _missing_triton(device)


@cache
def _missing_triton(device: torch.device) -> str | None:
    try:
        from turnout.kernels.gpu.blocks import INTERPRETED
    except ImportError as error:
        return f"it needs Triton 3.6 or later, which comes with torch's CUDA builds for Linux ({error})"
    if INTERPRETED and device.type in ("cpu", "cuda"):
        return None
    if device.type != "cuda":
        return f"it runs on a GPU, or with TRITON_INTERPRET=1 on the CPU, and not on {device}"
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs an NVIDIA GPU of compute capability 8.0 or later"
    return None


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
