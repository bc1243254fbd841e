"""Experts as two grouped products over pairs sorted by expert. Any function can run between them."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from turnout.formats.quantized import QuantizedTensor
from turnout.formats.wide import wide_dtype
from turnout.kernels.activations import ACTIVATIONS
from turnout.kernels.mxfp8 import ProductFormat, mxfp8_linear
from turnout.kernels.products import grouped_linear
from turnout.kernels.quantized import quantized_linear
from turnout.routing.routing import NO_EXPERT, check_expert_range

RowFunction = Callable[[Tensor, Tensor], Tensor]  # of [pairs, width] rows, and the expert of each


def grouped_experts(
    x: Tensor,
    experts: Tensor,
    gates: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    b_in: Tensor | None,
    b_out: Tensor | None,
    activation: str,
    backend: str = "torch",
) -> Tensor:
    """The `torch` back end, or the same steps on another's products."""
    operands = (x, experts, gates, w_in, w_out, b_in, b_out)
    return unfused_experts(*operands, lambda rows, _: ACTIVATIONS[activation](rows), backend=backend)


def unfused_experts(
    x: Tensor,
    experts: Tensor,
    gates: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    b_in: Tensor | None,
    b_out: Tensor | None,
    activate: RowFunction,
    finish: RowFunction | None = None,
    *,
    backend: str,
    numbers: Tensor | None = None,
    product_format: ProductFormat | None = None,
) -> Tensor:
    """`finish` gets the experts' outputs before the gates apply.

    `numbers` is `experts` as the two functions know them, if the weights are those of a renumbered few.
    """
    (tokens, top_k), (num_experts, d_model, _) = experts.shape, w_out.shape
    check_expert_range(experts, num_experts)
    empty = experts == NO_EXPERT
    # Empty slots sort last, past the end of the last group.
    sorted_experts, order = experts.masked_fill(empty, num_experts).flatten().sort(stable=True)
    groups = torch.arange(num_experts, device=x.device)
    ends = torch.searchsorted(sorted_experts, groups, right=True, out_int32=True)
    owners = (experts if numbers is None else numbers).flatten()[order].clamp(min=0)

    def product(rows: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
        if isinstance(weights, QuantizedTensor) and backend != "reference":
            return quantized_linear(rows, weights, bias, ends, backend)
        if product_format is not None:
            return mxfp8_linear(rows, weights, bias, ends, backend)
        if backend == "reference":
            return _plain_product(rows, weights, bias, sorted_experts)
        return grouped_linear(rows, weights, bias, ends, backend)

    # Both moves are permutations of the slots. No gradient is scattered onto another, so the
    # order of every sum is fixed, also on a GPU.
    rows = x[:, None].expand(-1, top_k, -1).reshape(-1, d_model).index_select(0, order)
    hidden = activate(product(rows, w_in, b_in), owners)
    outputs = product(hidden.to(x.dtype), w_out, b_out)
    if finish is not None:
        outputs = finish(outputs, owners)
    outputs = outputs.index_select(0, order.argsort())

    wide_gates = gates.masked_fill(empty, 0).to(wide_dtype(x.dtype))
    return (outputs.view(tokens, top_k, d_model) * wide_gates[..., None]).sum(1).to(x.dtype)


def _plain_product(rows: Tensor, weights: Tensor, bias: Tensor | None, owners: Tensor) -> Tensor:
    """Every expert on every row. `torch.func` can see through this, and not the custom operation."""
    out = rows.new_zeros(len(rows), weights.shape[1])
    for expert, weight in enumerate(weights):
        out = F.linear(rows, weight, None if bias is None else bias[expert]).where(
            owners[:, None] == expert, out
        )
    return out
