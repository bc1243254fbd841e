"""Experts as two grouped GEMMs over (token, expert) pairs sorted by expert, with any function between."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from turnout.formats.precision import at_least_float32
from turnout.formats.quantized import PackedWeights
from turnout.kernels import torch_calls
from turnout.kernels.activations import ACTIVATIONS
from turnout.kernels.backend import Backend, ProductFormat
from turnout.kernels.gemm import grouped_linear
from turnout.kernels.low_rank import NO_ADAPTERS, Adapters, LowRank, check_fits
from turnout.kernels.mxfp8 import mxfp8_linear
from turnout.kernels.packed_gemm import quantized_linear
from turnout.routing.routing import NO_EXPERT, check_expert_range

RowFunction = Callable[[Tensor, Tensor], Tensor]  # takes [pairs, width] rows, and the expert of each


class GroupedBackend(Backend):
    """A back end whose `kernels` have grouped GEMMs."""

    def experts(
        self,
        x: Tensor,
        experts: Tensor,
        gates: Tensor,
        w_in: Tensor,
        w_out: Tensor,
        b_in: Tensor | None,
        b_out: Tensor | None,
        activation: str,
    ) -> Tensor:
        operands = (x, experts, gates, w_in, w_out, b_in, b_out)
        return unfused_experts(*operands, lambda rows, _: ACTIVATIONS[activation](rows), backend=self)

    def grouped_gemm(
        self, rows: Tensor, weights: Tensor, bias: Tensor | None, ends: Tensor, format: ProductFormat | None
    ) -> Tensor:
        if isinstance(weights, PackedWeights):
            return quantized_linear(rows, weights, bias, ends, self.name)
        return (mxfp8_linear if format else grouped_linear)(rows, weights, bias, ends, self.name)


class TorchBackend(GroupedBackend):
    name = "torch"
    description = "grouped GEMMs in PyTorch, on any device"

    def kernels(self, operand: Tensor) -> Any:
        return torch_calls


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
    backend: Backend,
    original_ids: Tensor | None = None,
    format: ProductFormat | None = None,
    adapters: Adapters = NO_ADAPTERS,
) -> Tensor:
    """Sort the pairs by expert, run GEMM, `activate`, GEMM and `finish`, and sum with the gates.

    If `cast_bank` has renumbered `experts`, the two functions get the experts of `original_ids` instead.
    """
    (tokens, top_k), (num_experts, d_model, _) = experts.shape, w_out.shape
    check_expert_range(experts, num_experts)
    empty = experts == NO_EXPERT
    # Empty slots sort last, past the end of the last group.
    sorted_experts, order = experts.masked_fill(empty, num_experts).flatten().sort(stable=True)
    groups = torch.arange(num_experts, device=x.device)
    ends = torch.searchsorted(sorted_experts, groups, right=True, out_int32=True)
    row_experts = (experts if original_ids is None else original_ids).flatten()[order].clamp(min=0)

    def multiply(rows: Tensor, weights: Tensor, bias: Tensor | None, adapter: LowRank | None) -> Tensor:
        product = backend.grouped_gemm(rows, weights, bias, ends, format)
        if adapter is None:
            return product
        check_fits(adapter, weights)
        a, b = (factor.to(rows.dtype).contiguous() for factor in adapter[:2])
        codes = backend.grouped_gemm(rows, a, None, ends, None) * adapter.scale
        return product + backend.grouped_gemm(codes, b, None, ends, None)

    # Both moves are permutations of the slots. No gradient is scattered onto another, so the
    # order of every sum is fixed, also on a GPU.
    rows = x[:, None].expand(-1, top_k, -1).reshape(-1, d_model).index_select(0, order)
    hidden = activate(multiply(rows, w_in, b_in, adapters[0]), row_experts)
    outputs = multiply(hidden.to(x.dtype), w_out, b_out, adapters[1])
    if finish is not None:
        outputs = finish(outputs, row_experts)
    outputs = outputs.index_select(0, order.argsort())

    upcast_gates = gates.masked_fill(empty, 0).to(at_least_float32(x.dtype))
    return (outputs.view(tokens, top_k, d_model) * upcast_gates[..., None]).sum(1).to(x.dtype)
