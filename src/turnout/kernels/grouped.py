"""The `torch` back end: pairs sorted by expert, and one grouped product per projection."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from turnout.kernels.activations import ACTIVATIONS
from turnout.routing.routing import NO_EXPERT, check_expert_range


def grouped_experts(
    x: Tensor,
    experts: Tensor,
    gates: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    b_in: Tensor | None,
    b_out: Tensor | None,
    activation: str,
) -> Tensor:
    (tokens, top_k), (num_experts, d_model, _) = experts.shape, w_out.shape
    check_expert_range(experts, num_experts)
    empty = experts == NO_EXPERT
    # Empty slots sort last, past the end of the last group.
    sorted_experts, order = experts.masked_fill(empty, num_experts).flatten().sort(stable=True)
    numbers = torch.arange(num_experts, device=x.device)
    ends = torch.searchsorted(sorted_experts, numbers, right=True, out_int32=True)

    # Both moves are permutations of the slots. No gradient is scattered onto another, so the
    # order of every sum is fixed, also on a GPU.
    rows = x[:, None].expand(-1, top_k, -1).reshape(-1, d_model).index_select(0, order)
    hidden = ACTIVATIONS[activation](grouped_linear(rows, w_in, b_in, ends))
    outputs = grouped_linear(hidden, w_out, b_out, ends).index_select(0, order.argsort())

    wide_gates = gates.masked_fill(empty, 0).to(torch.promote_types(x.dtype, torch.float32))
    return (outputs.view(tokens, top_k, d_model) * wide_gates[..., None]).sum(1).to(x.dtype)


# These two are custom operations so that they may read `ends` on the host where `grouped_mm`
# does not apply, and still compile without a graph break.
@torch.library.custom_op("turnout::grouped_linear", mutates_args=())
def grouped_linear(rows: Tensor, weights: Tensor, bias: Tensor | None, ends: Tensor) -> Tensor:
    """[pairs, in] times [experts, out, in]. Group e ends at row `ends[e]`; later rows give zeros."""
    if _suits_grouped_mm(rows, weights):
        out = F.grouped_mm(rows, weights.mT, offs=ends)
    else:
        out = rows.new_empty(len(rows), weights.shape[1])
        for expert, group in enumerate(_groups(ends)):
            torch.mm(rows[group], weights[expert].T, out=out[group])
    position = torch.arange(len(rows), device=rows.device, dtype=ends.dtype)
    if bias is not None:
        out += bias[torch.searchsorted(ends, position, right=True).clamp_(max=len(ends) - 1)]
    if out.is_cpu:
        out[int(ends[-1]) :] = 0
    else:
        out.masked_fill_((position >= ends[-1])[:, None], 0)
    return out.contiguous()


@torch.library.custom_op("turnout::grouped_outer", mutates_args=())
def grouped_outer(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """[pairs, m] and [pairs, n] to [experts, m, n]: the sum of each group's outer products."""
    if _suits_grouped_mm(left, right):
        out = F.grouped_mm(left.T, right, offs=ends)
        if not out.is_cpu:
            # Nothing promises that the fused kernels write the result of an empty group.
            out.masked_fill_((ends.diff(prepend=ends.new_zeros(1)) == 0)[:, None, None], 0)
        return out.contiguous()
    out = left.new_empty(len(ends), left.shape[1], right.shape[1])
    for expert, group in enumerate(_groups(ends)):
        torch.mm(left[group].T, right[group], out=out[expert])
    return out


def _groups(ends: Tensor) -> list[slice]:
    return [slice(begin, end) for begin, end in pairwise([0, *ends.tolist()])]


def _suits_grouped_mm(*operands: Tensor) -> bool:
    first = operands[0]
    if first.is_cuda:
        usable = first.dtype == torch.bfloat16 and torch.cuda.get_device_capability(first.device) >= (8, 0)
    else:
        usable = first.is_cpu and first.dtype in (torch.float32, torch.bfloat16, torch.float16)
    return usable and all(map(_is_aligned, operands))


def _is_aligned(matrix: Tensor) -> bool:
    """`grouped_mm` wants dense rows or columns that start on multiples of 16 bytes."""
    widths = matrix.shape[1:]
    return (
        matrix.numel() > 0
        and (matrix.is_contiguous() or (matrix.dim() == 3 and matrix.mT.is_contiguous()))
        and matrix.data_ptr() % 16 == 0
        and all(size * matrix.itemsize % 16 == 0 for size in (*widths, max(matrix.stride()[-2:])))
    )


@grouped_linear.register_fake
def _(rows: Tensor, weights: Tensor, bias: Tensor | None, ends: Tensor) -> Tensor:
    return rows.new_empty(rows.shape[0], weights.shape[1])


@grouped_outer.register_fake
def _(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    return left.new_empty(ends.shape[0], left.shape[1], right.shape[1])


def _save_operands(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], inputs[1], inputs[-1])


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    rows, weights, ends = ctx.saved_tensors
    needs_rows, needs_weights, needs_bias, _ = ctx.needs_input_grad
    grad = grad.contiguous()
    return (
        grouped_linear(grad, weights.mT, None, ends) if needs_rows else None,
        grouped_outer(grad, rows, ends) if needs_weights else None,
        # Eight columns of ones, where one would do, keep the operand aligned.
        grouped_outer(grad, grad.new_ones(grad.shape[0], 8), ends)[..., 0] if needs_bias else None,
        None,
    )


def _outer_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    left, right, ends = ctx.saved_tensors
    return grouped_linear(right, grad, None, ends), grouped_linear(left, grad.mT, None, ends), None


grouped_linear.register_autograd(_linear_backward, setup_context=_save_operands)
grouped_outer.register_autograd(_outer_backward, setup_context=_save_operands)
