"""A short causal convolution with its own weights for each feature (depthwise), on the CPU kernel."""

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from turnout._binding import CONVOLUTION, DTYPE_CODES, check_status
from turnout._library import load_library
from turnout.kernels.row_kernels import can_run_on, gradients_by_torch, needs_torch


def causal_convolution(
    x: Float[Tensor, "batch length width"], weights: Float[Tensor, "taps width"]
) -> Float[Tensor, "batch length width"]:
    """Compute y[t] = Σⱼ weights[j] · x[t − j], with zeros before a sequence's start."""
    if can_run_on(x, weights):
        return _Convolution.apply(x.contiguous(), weights.float().contiguous())
    return _formula(x, weights)


def _formula(x: Tensor, weights: Tensor) -> Tensor:
    y, padded = x * weights[0], F.pad(x, (0, 0, len(weights) - 1, 0))
    for age in range(1, len(weights)):
        y = torch.addcmul(y, padded[:, len(weights) - 1 - age : -age], weights[age])
    return y.to(x.dtype)


def _run(x: Tensor, weights: Tensor, grad_y: Tensor | None, grad_weights: Tensor | None) -> Tensor:
    library, out = load_library(), torch.empty_like(x)
    sizes = *x.shape, len(weights), DTYPE_CODES[x.dtype], torch.get_num_threads()
    pointers = (0 if one is None else one.data_ptr() for one in (x, weights, grad_y, out, grad_weights))
    check_status(
        library.functions.turnout_convolve(CONVOLUTION.pack(*sizes, library.parallel_for, *pointers))
    )
    return out


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(x, weights)
        return _run(x, weights, None, None)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        if needs_torch(grad_y):
            return gradients_by_torch(_formula, ctx, grad_y)
        x, weights = ctx.saved_tensors
        by_sequence = weights.new_empty(len(x), *weights.shape)
        return _run(x, weights, grad_y.contiguous(), by_sequence), by_sequence.sum(0)
