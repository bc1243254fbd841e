"""Dense linear layers on the C++ kernel, as a grouped GEMM with a single group."""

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
from turnout.kernels.backends import NATIVE, TORCH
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
    is_native = _fits(x, weight, bias) and native_calls.can_multiply(weight)
    if is_native and not _needs_gradient(x, bias) and can_bypass_torch((x, *weight.stored(), bias)):
        return native_calls.linear(x, weight, bias, None)
    return _as_one_group(NATIVE if is_native else TORCH, x, weight, bias)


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
    shape, dtype = weight.shape, x.dtype
    if len(shape) != 2 or 0 in shape or x.is_nested or x.layout != torch.strided or x.shape[-1:] != shape[1:]:
        return False
    if bias is not None and not (bias.is_cpu and bias.dtype == dtype and bias.shape == shape[:1]):
        return False
    is_plain = weight.is_cpu and weight.dtype == dtype and weight.layout == torch.strided
    return is_plain and not NATIVE.obstacle(x)
