"""RMSNorm on the CPU kernel, which saves only its input for the backward pass."""

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from turnout._binding import DTYPE_CODES, RMS_NORM, check_status
from turnout._library import load_library
from turnout.kernels.row_kernels import can_run_on, gradients_by_torch, needs_torch

_ROWS_IN_A_SUM = 64  # of the weight's gradient. It is fixed, so that the threads change no bit.


def can_normalize(x: Tensor, weight: Tensor) -> bool:
    return can_run_on(x, weight) and weight.shape == x.shape[-1:] and weight.dtype == x.dtype


def rms_norm(
    x: Float[Tensor, "*tokens width"], weight: Float[Tensor, " width"], epsilon: float
) -> Float[Tensor, "*tokens width"]:
    """Compute x · weight / √(mean(x²) + epsilon), for tensors that `can_normalize` accepts."""
    return _RMSNorm.apply(x.contiguous(), weight.contiguous(), epsilon)


def _run(x: Tensor, weight: Tensor, epsilon: float, grad_y: Tensor | None, sums: Tensor | None) -> Tensor:
    library, out = load_library(), torch.empty_like(x)
    sizes = x.numel() // len(weight), len(weight), _ROWS_IN_A_SUM, DTYPE_CODES[x.dtype]
    pointers = (0 if tensor is None else tensor.data_ptr() for tensor in (x, weight, grad_y, out, sums))
    call = RMS_NORM.pack(*sizes, torch.get_num_threads(), library.parallel_for, epsilon, *pointers)
    check_status(library.functions.turnout_rms_norm(call))
    return out


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.epsilon = epsilon
        return _run(x, weight, epsilon, None, None)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        if needs_torch(grad_y):
            return gradients_by_torch(lambda x, w: F.rms_norm(x, w.shape, w, ctx.epsilon), ctx, grad_y)
        (x, weight), sums = ctx.saved_tensors, None
        if ctx.needs_input_grad[1]:
            count = -(-x.shape[:-1].numel() // _ROWS_IN_A_SUM)
            sums = x.new_zeros(count, len(weight), dtype=torch.float32)
        grad_x = _run(x, weight, ctx.epsilon, grad_y.contiguous(), sums)
        return grad_x, None if sums is None else sums.sum(0).to(weight.dtype), None
