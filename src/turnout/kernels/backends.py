"""The back ends, and how `auto` chooses among them."""

import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int64
from torch import Tensor

from turnout._binding import DTYPE_CODES
from turnout._library import missing_kernel
from turnout._torch_internals import is_transformed
from turnout.kernels import native_calls
from turnout.kernels.backend import BACKENDS, Backend
from turnout.kernels.fused import FusedBackend, fused_kernel_can_read
from turnout.kernels.grouped import TorchBackend
from turnout.kernels.reference import ReferenceBackend


class NativeBackend(FusedBackend):
    name = "native"
    description = "the C++ kernel, on the CPU"

    def fuses_packed(self, inputs: Sequence[Tensor | None], activation: str, needs_gradient: bool) -> bool:
        return fused_kernel_can_read(inputs, activation)

    def obstacle(self, x: Tensor) -> str | None:
        if not x.is_cpu:
            return f"the compiled kernel runs on the CPU, not on {x.device}"
        if x.dtype not in DTYPE_CODES:
            return f"the compiled kernel does not support {x.dtype}"
        return missing_kernel()

    def kernels(self, operand: Tensor) -> Any:
        if not operand.is_cpu:
            raise ValueError(self.obstacle(operand))
        return native_calls


class TritonBackend(FusedBackend):
    name = "triton"
    description = "by name only: it has been checked only in Triton's interpreter"

    def fuses_packed(self, inputs: Sequence[Tensor | None], activation: str, needs_gradient: bool) -> bool:
        return not needs_gradient and fused_kernel_can_read(inputs, activation)

    def obstacle(self, x: Tensor) -> str | None:
        if x.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            return f"its kernels do not support {x.dtype}"
        return missing_triton(x.device)

    def kernels(self, operand: Tensor) -> Any:
        from turnout.kernels.gpu import calls

        return calls


REFERENCE, TORCH, NATIVE = ReferenceBackend(), TorchBackend(), NativeBackend()
BACKENDS.update({backend.name: backend for backend in (REFERENCE, TORCH, NATIVE, TritonBackend())})


class Choice(NamedTuple):
    backend: str
    reason: str


def choose_backend(
    x: Float[Tensor, "tokens d_model"],
    experts: Int64[Tensor, "tokens top_k"],
    w_out: Float[Tensor, "num_experts d_model d_hidden"],
) -> Choice:
    """Name the back end that `apply_experts(..., backend="auto")` runs for these inputs, and why."""
    backend, reason = _automatic(x)
    return Choice(backend.name, reason)


def _automatic(x: Tensor) -> tuple[Backend, str]:
    if is_transformed():
        return REFERENCE, "no other back end works under torch.func and forward-mode differentiation"
    if x.is_cuda:
        return TORCH, "the Triton kernels have not yet been run on a GPU, so they run only by name"
    if obstacle := NATIVE.obstacle(x):
        return TORCH, obstacle
    return NATIVE, "the compiled kernel covers this device and dtype"


def check_backend_name(name: str) -> None:
    if name != "auto" and name not in BACKENDS:
        raise ValueError(f"unknown back end {name!r}: choose from auto, {', '.join(BACKENDS)}")


def backend_for(name: str, x: Tensor) -> Backend:
    """Find the back end for these tokens. One asked for by name runs or raises. Only `auto` falls back."""
    if name == "auto":
        backend, _ = _automatic(x)
        if backend is TORCH and x.is_cpu:
            _warn_if_kernel_is_missing()
        return backend
    check_backend_name(name)
    backend = BACKENDS[name]
    if obstacle := backend.obstacle(x):
        raise RuntimeError(f"the {name} back end cannot run: {obstacle}")
    if not backend.works_under_torch_func and is_transformed():
        raise RuntimeError(f"the {name} back end cannot run under torch.func or forward-mode differentiation")
    return backend


# torch.compile must call these as they are, and not trace into imports, ctypes or the caches.
@torch.compiler.assume_constant_result
def missing_triton(device: torch.device) -> str | None:
    """Say why the Triton kernels cannot run on this device, or return None if they can."""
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
def _warn_if_kernel_is_missing() -> None:
    if reason := missing_kernel():
        _warn_once(reason)


@cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"Turnout is using its slower 'torch' back end: {reason}", RuntimeWarning, stacklevel=5)
