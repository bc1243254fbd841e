"""The grouped GEMM of MXFP8 training, emulated: operands are rounded, then multiplied in their own dtype."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from turnout.formats.fp8 import BLOCK, rounded_to_mxfp8
from turnout.kernels.gemm import grouped_linear, grouped_outer, grouped_sum


def mxfp8_linear(rows: Tensor, weights: Tensor, bias: Tensor | None, ends: Tensor, backend: str) -> Tensor:
    """Run `grouped_linear`, rounding forward and backward GEMM operands to MXFP8 along the reduction axis."""
    return _MXFP8Linear.apply(rows, weights, bias, ends, backend)


class _MXFP8Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weights: Tensor, bias: Tensor | None, ends: Tensor, backend: str
    ) -> Tensor:
        ctx.save_for_backward(rows, weights, ends)
        ctx.backend = backend
        return grouped_linear(rounded_to_mxfp8(rows, 1), rounded_to_mxfp8(weights, 2), bias, ends, backend)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weights, ends), backend = ctx.saved_tensors, ctx.backend
        needs_rows, needs_weights, needs_bias, *_ = ctx.needs_input_grad
        grad, grad_rows, grad_weights = grad.contiguous(), None, None
        if needs_rows:
            grad_rows = grouped_linear(
                rounded_to_mxfp8(grad, 1), rounded_to_mxfp8(weights, 1).mT, None, ends, backend
            )
        if needs_weights:
            places, padded_ends, size = _pad_groups_to_blocks(ends, rows.shape[0])
            left, right = (
                rounded_to_mxfp8(matrix.new_zeros(size, matrix.shape[1]).index_copy_(0, places, matrix), 0)
                for matrix in (grad, rows)
            )
            grad_weights = grouped_outer(left, right, padded_ends, backend, ends)
        return grad_rows, grad_weights, grouped_sum(grad, ends, backend) if needs_bias else None, None, None


def _pad_groups_to_blocks(ends: Tensor, pairs: int) -> tuple[Tensor, Tensor, int]:
    """Pad each group of rows to whole blocks, so that no scale spans two experts.

    Return each row's new index, the new ends, and an upper bound on the padded number of rows.
    """
    zero, rows = ends.new_zeros(1), torch.arange(pairs, device=ends.device, dtype=ends.dtype)
    shifts = torch.cat([zero, (-ends.diff(prepend=zero) % BLOCK).cumsum(0, dtype=ends.dtype)])
    places = rows + shifts[torch.searchsorted(ends, rows, right=True)]
    return places.long(), ends + shifts[1:], (pairs // BLOCK + ends.shape[0] + 1) * BLOCK
