"""Grouped GEMMs as torch operations: one matrix for each group of rows, and the gradients."""

from typing import Any

import torch
from torch import Tensor

from turnout.kernels.backend import BACKENDS


# These two are custom operations so that a back end may read `ends` on the host, and still compile
# without a graph break.
@torch.library.custom_op("turnout::grouped_linear", mutates_args=())
def grouped_linear(rows: Tensor, weights: Tensor, bias: Tensor | None, ends: Tensor, backend: str) -> Tensor:
    """[pairs, in] times [experts, out, in]. Group e ends at row `ends[e]`; later rows give zeros."""
    check_linear(rows, weights, bias, ends)
    return BACKENDS[backend].kernels(rows).linear(rows, weights, bias, ends.contiguous())


@torch.library.custom_op("turnout::grouped_outer", mutates_args=())
def grouped_outer(left: Tensor, right: Tensor, ends: Tensor, backend: str) -> Tensor:
    """[pairs, m] and [pairs, n] to [experts, m, n]: the TN GEMM of each group."""
    _check_operands(left.dim() == right.dim() == 2 and len(left) == len(right), ends, left, right)
    return BACKENDS[backend].kernels(left).outer(left, right, ends.contiguous())


def grouped_sum(rows: Tensor, ends: Tensor, backend: str) -> Tensor:
    """[pairs, n] to [experts, n]."""
    # Eight columns of ones, where one would do, keep the operand aligned.
    return grouped_outer(rows, rows.new_ones(rows.shape[0], 8), ends, backend)[..., 0]


def check_linear(rows: Tensor, weights: Tensor, bias: Tensor | None, ends: Tensor) -> None:
    sizes_agree = weights.dim() == 3 and rows.shape[1:] == weights.shape[2:] and len(weights) == len(ends)
    _check_operands(
        sizes_agree and (bias is None or bias.shape == weights.shape[:2]), ends, rows, weights, bias
    )


def _check_operands(sizes_agree: bool, ends: Tensor, *operands: Tensor | None) -> None:
    present = [tensor for tensor in operands if tensor is not None]
    if not (
        sizes_agree
        and (ends.dim(), ends.dtype) == (1, torch.int32)
        and all(tensor.device == ends.device and tensor.dtype == present[0].dtype for tensor in present)
    ):
        forms = (f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}" for tensor in (*present, ends))
        raise ValueError(f"the operands of a grouped GEMM do not match: {', '.join(forms)}")


@grouped_linear.register_fake
def _(rows: Tensor, weights: Tensor, bias: Tensor | None, ends: Tensor, backend: str) -> Tensor:
    return rows.new_empty(rows.shape[0], weights.shape[1])


@grouped_outer.register_fake
def _(left: Tensor, right: Tensor, ends: Tensor, backend: str) -> Tensor:
    return left.new_empty(ends.shape[0], left.shape[1], right.shape[1])


def _save_operands(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], inputs[1], inputs[-2])
    ctx.backend = inputs[-1]


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    rows, weights, ends = ctx.saved_tensors
    needs_rows, needs_weights, needs_bias, *_ = ctx.needs_input_grad
    grad, groups = grad.contiguous(), (ends, ctx.backend)
    grad_weights = None
    if needs_weights:
        # In the weights' own layout, or autograd would copy it into that.
        transposed = weights.stride(-1) != 1
        grad_weights = (
            grouped_outer(rows, grad, *groups).mT if transposed else grouped_outer(grad, rows, *groups)
        )
    return (
        grouped_linear(grad, weights.mT, None, *groups) if needs_rows else None,
        grad_weights,
        grouped_sum(grad, *groups) if needs_bias else None,
        None,
        None,
    )


def _outer_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    left, right, ends = ctx.saved_tensors
    groups = (ends, ctx.backend)
    return (
        grouped_linear(right, grad, None, *groups),
        grouped_linear(left, grad.mT, None, *groups),
        None,
        None,
    )


grouped_linear.register_autograd(_linear_backward, setup_context=_save_operands)
grouped_outer.register_autograd(_outer_backward, setup_context=_save_operands)
