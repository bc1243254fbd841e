"""A dense linear map on the compiled kernel, which is a grouped one with a single group."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from turnout._library import can_bypass_torch
from turnout.kernels import native_calls
from turnout.kernels.backends import native_suits
from turnout.kernels.products import grouped_linear


def linear(
    x: Float[Tensor, "*tokens inputs"],
    weight: Float[Tensor, "outputs inputs"],
    bias: Float[Tensor, " outputs"] | None = None,
) -> Float[Tensor, "*tokens outputs"]:
    """`F.linear`, which also takes whatever the kernel does not cover, and reports bad input."""
    operands = (x, weight, bias)
    if torch._C._is_any_autocast_enabled() or not can_bypass_torch(operands) or not _fits(x, weight, bias):
        return F.linear(x, weight, bias)
    if weight.requires_grad and torch.is_grad_enabled():
        return F.linear(x, weight, bias)  # for one large group, each of the kernel's threads would copy dY
    if not (torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in operands)):
        return native_calls.linear(x, weight, bias, None)
    rows = x.reshape(-1, x.shape[-1])
    ends = torch.tensor([len(rows)], dtype=torch.int32, device="cpu")
    y = grouped_linear(rows, weight[None], None if bias is None else bias[None], ends, "native")
    return y.view(*x.shape[:-1], len(weight))


def _fits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    shape, dtype = weight.shape, x.dtype
    if len(shape) != 2 or 0 in shape or x.is_nested or x.layout != torch.strided or x.shape[-1:] != shape[1:]:
        return False
    if bias is not None and not (bias.is_cpu and bias.dtype == dtype and bias.shape == shape[:1]):
        return False
    is_plain = weight.is_cpu and weight.dtype == dtype and weight.layout == torch.strided
    return is_plain and native_suits(x, x.numel() // shape[1], shape.numel())
