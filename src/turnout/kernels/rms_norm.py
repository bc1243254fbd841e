"""RMSNorm with a frozen weight on the CPU kernel, which saves only its input for the backward pass."""

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from turnout._binding import DTYPE_CODES, RMS_NORM, check_status
from turnout._library import can_bypass_torch, load_library, missing_kernel
from turnout._torch_internals import is_batched_gradient


def can_normalize(x: Tensor, weight: Tensor) -> bool:
    if not can_bypass_torch((x, weight)) or x.is_nested or x.layout != torch.strided or missing_kernel():
        return False
    has_weight = weight.is_cpu and not weight.requires_grad and weight.shape == x.shape[-1:]
    return has_weight and x.is_cpu and weight.dtype == x.dtype in DTYPE_CODES and x.numel() > 0


def rms_norm(
    x: Float[Tensor, "*tokens width"], weight: Float[Tensor, " width"], epsilon: float
) -> Float[Tensor, "*tokens width"]:
    """Compute x · weight / √(mean(x²) + epsilon), for tensors that `can_normalize` accepts."""
    return _RMSNorm.apply(x.contiguous(), weight.contiguous(), epsilon)


def _run(x: Tensor, weight: Tensor, epsilon: float, grad_y: Tensor | None) -> Tensor:
    library, out = load_library(), torch.empty_like(x)
    sizes = x.numel() // len(weight), len(weight), DTYPE_CODES[x.dtype], torch.get_num_threads()
    pointers = (0 if tensor is None else tensor.data_ptr() for tensor in (x, weight, grad_y, out))
    call = RMS_NORM.pack(*sizes, library.parallel_for, epsilon, *pointers)
    check_status(library.functions.turnout_rms_norm(call))
    return out


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.epsilon = epsilon
        return _run(x, weight, epsilon, None)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        if (create_graph := torch.is_grad_enabled()) or is_batched_gradient(grad_y):  # PyTorch steps in
            with torch.enable_grad():
                y = F.rms_norm(x := x.view_as(x), weight.shape, weight, ctx.epsilon)
            return *torch.autograd.grad(y, x, grad_y, create_graph=create_graph), None, None
        return _run(x, weight, ctx.epsilon, grad_y.contiguous()), None, None
