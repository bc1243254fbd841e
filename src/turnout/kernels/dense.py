"""Dense linear layers as a grouped GEMM with one group: on the C++ kernel, and if quantised on Triton's."""

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from turnout._library import can_bypass_torch
from turnout._torch_internals import any_autocast_enabled
from turnout.formats.quantized import QuantizedTensor
from turnout.formats.rearranged import Reordered
from turnout.kernels import native_calls
from turnout.kernels.autocast import autocast_cast, autocast_dtype
from turnout.kernels.backend import Backend
from turnout.kernels.backends import NATIVE, TORCH, TRITON, backend_for
from turnout.kernels.shortcut import usable_shortcuts


def linear(
    x: Float[Tensor, "*tokens inputs"],
    weight: Float[Tensor, "outputs inputs"],
    bias: Float[Tensor, " outputs"] | None = None,
) -> Float[Tensor, "*tokens outputs"]:
    """Compute `F.linear` on the C++ kernel. Unsupported or invalid inputs fall back to `F.linear`."""
    if (shortcuts := usable_shortcuts()) and (y := shortcuts.linear(x, weight, bias)) is not None:
        return y
    if isinstance(weight, QuantizedTensor):
        return _quantized(x, weight, bias)
    if isinstance(weight, Reordered):
        return _reordered(x, weight, bias)
    if any_autocast_enabled() or not can_bypass_torch((x, weight, bias)) or not _fits(x, weight, bias):
        return F.linear(x, weight, bias)
    if weight.requires_grad and torch.is_grad_enabled():
        return F.linear(x, weight, bias)  # for one large group, each of the kernel's threads would copy dY
    if not _needs_gradient(x, bias):
        return native_calls.linear(x, weight, bias, None)
    return _as_one_group(NATIVE, x, weight, bias)


def _quantized(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    """Multiply by packed weights. `F.linear` would keep a dequantised copy for backward."""
    if any_autocast_enabled() and (dtype := autocast_dtype(x)):
        x, weight = autocast_cast(x, dtype), autocast_cast(weight, dtype)
        bias = None if bias is None else autocast_cast(bias, dtype)
    backend: Backend = TORCH
    if x.is_cuda and _operands_agree(x, weight, bias) and backend_for("auto", x) is TRITON:
        backend = TRITON
    elif _fits(x, weight, bias) and native_calls.can_multiply(weight):
        backend = NATIVE
    if backend is TORCH or _needs_gradient(x, bias) or not can_bypass_torch((x, *weight.stored(), bias)):
        return _as_one_group(backend, x, weight, bias)
    if backend is TRITON:
        return TRITON.kernels(x).dense_linear(x, weight, bias)
    return native_calls.linear(x, weight, bias, None)


def _reordered(x: Tensor, weight: Reordered, bias: Tensor | None) -> Tensor:
    """Permute the activations in place of the weights."""
    order = weight.order.to(x.device)
    if weight.axis == -1:
        return linear(_permuted(x, order.argsort()), weight.matrix, bias)
    return _permuted(linear(x, weight.matrix, None if bias is None else bias[order.argsort()]), order)


def _permuted(x: Tensor, order: Tensor) -> Tensor:
    return x.gather(-1, order.expand_as(x))  # along this axis, several times as fast as `index_select`


def _needs_gradient(x: Tensor, bias: Tensor | None) -> bool:
    return torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad))


def _as_one_group(backend: Backend, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    ends = torch.full((1,), rows.shape[0], dtype=torch.int32, device=x.device)
    y = backend.grouped_gemm(rows, weight[None], None if bias is None else bias[None], ends, None)
    return y.view(*x.shape[:-1], len(weight))


def _fits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return x.is_cpu and _operands_agree(x, weight, bias) and not NATIVE.obstacle(x)


def _operands_agree(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    shape, dtype, device = weight.shape, x.dtype, x.device
    if len(shape) != 2 or 0 in shape or x.is_nested or x.layout != torch.strided or x.shape[-1:] != shape[1:]:
        return False
    if bias is not None and not (bias.device == device and bias.dtype == dtype and bias.shape == shape[:1]):
        return False
    return weight.device == device and weight.dtype == dtype and weight.layout == torch.strided
