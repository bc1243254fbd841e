"""Grouped GEMMs (one weight matrix for each group of rows) as differentiable torch custom ops."""

from typing import Any

import torch
from torch import Tensor

from turnout._torch_internals import count_flops
from turnout.kernels.backend import BACKENDS
from turnout.kernels.flops import linear_flops, outer_flops


# As custom ops, these two may read `ends` on the host and still compile without a graph break.
@torch.library.custom_op("turnout::grouped_linear", mutates_args=())
def grouped_linear(rows: Tensor, weights: Tensor, bias: Tensor | None, ends: Tensor, backend: str) -> Tensor:
    """Grouped GEMM of [pairs, in] by [experts, out, in]. Group e ends at row `ends[e]`; later rows give 0."""
    check_linear(rows, weights, bias, ends)
    return BACKENDS[backend].kernels(rows).linear(rows, weights, bias, ends.contiguous())


@torch.library.custom_op("turnout::grouped_outer", mutates_args=())
def grouped_outer(
    left: Tensor, right: Tensor, ends: Tensor, backend: str, counted: Tensor | None = None
) -> Tensor:
    """Compute leftᵀ·right for each group (TN GEMM): [pairs, m] and [pairs, n] to [experts, m, n].

    `counted` replaces `ends` in the count of FLOPs, where some rows are only padding.
    """
    _check_operands(left.dim() == right.dim() == 2 and len(left) == len(right), ends, left, right)
    return BACKENDS[backend].kernels(left).outer(left, right, ends.contiguous())


def grouped_sum(rows: Tensor, ends: Tensor, backend: str) -> Tensor:
    """Sum the rows of each group: [pairs, n] to [experts, n]."""
    # Eight columns of ones, where one would do, keep the operand aligned. A sum counts no FLOPs.
    return grouped_outer(rows, rows.new_ones(rows.shape[0], 8), ends, backend, ends[:0])[..., 0]


def check_linear(rows: Tensor, weights: Tensor, bias: Tensor | None, ends: Tensor) -> None:
    sizes_agree = weights.dim() == 3 and rows.shape[1:] == weights.shape[2:] and len(weights) == len(ends)
    bias_fits = bias is None or bias.shape == weights.shape[:2]
    _check_operands(sizes_agree and bias_fits, ends, rows, weights, bias)


def _check_operands(sizes_agree: bool, ends: Tensor, *operands: Tensor | None) -> None:
    present = [tensor for tensor in operands if tensor is not None]
    alike = all(tensor.device == ends.device and tensor.dtype == present[0].dtype for tensor in present)
    if not (sizes_agree and alike and (ends.dim(), ends.dtype) == (1, torch.int32)):
        forms = (f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}" for tensor in (*present, ends))
        raise ValueError(f"the operands of a grouped GEMM do not match: {', '.join(forms)}")


@grouped_linear.register_fake
def _(rows: Tensor, weights: Tensor, bias: Tensor | None, ends: Tensor, backend: str) -> Tensor:
    return rows.new_empty(rows.shape[0], weights.shape[1])


@grouped_outer.register_fake
def _(left: Tensor, right: Tensor, ends: Tensor, *_: Any) -> Tensor:
    return left.new_empty(ends.shape[0], left.shape[1], right.shape[1])


def _save_linear(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, weights, _bias, ends, ctx.backend = inputs
    ctx.save_for_backward(rows, weights, ends)


def _save_outer(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    left, right, ends, ctx.backend, _counted = inputs
    ctx.save_for_backward(left, right, ends)


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    rows, weights, ends = ctx.saved_tensors
    needs_rows, needs_weights, needs_bias, *_ = ctx.needs_input_grad
    grad, groups = grad.contiguous(), (ends, ctx.backend)
    grad_weights = None
    if needs_weights and weights.stride(-1) != 1:  # in their layout, or autograd would copy it into that
        grad_weights = grouped_outer(rows, grad, *groups).mT
    elif needs_weights:
        grad_weights = grouped_outer(grad, rows, *groups)
    grad_rows = grouped_linear(grad, weights.mT, None, *groups) if needs_rows else None
    grad_bias = grouped_sum(grad, *groups) if needs_bias else None
    return grad_rows, grad_weights, grad_bias, None, None


def _outer_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    left, right, ends = ctx.saved_tensors
    grad_left = grouped_linear(right, grad, None, ends, ctx.backend)
    grad_right = grouped_linear(left, grad.mT, None, ends, ctx.backend)
    return grad_left, grad_right, None, None, None


grouped_linear.register_autograd(_linear_backward, setup_context=_save_linear)
grouped_outer.register_autograd(_outer_backward, setup_context=_save_outer)
count_flops(grouped_linear, linear_flops)
count_flops(grouped_outer, outer_flops)
