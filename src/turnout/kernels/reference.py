"""The `reference` back end: `apply_experts` in plain PyTorch. It runs on any device, and in float64."""

import torch
import torch.nn.functional as F
from torch import Tensor

from turnout.formats.precision import at_least_float32
from turnout.kernels.activations import ACTIVATIONS
from turnout.kernels.backend import Backend, ProductFormat
from turnout.routing.routing import check_expert_range


class ReferenceBackend(Backend):
    name = "reference"
    description = "plain PyTorch, on any device"
    works_under_torch_func = True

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
        check_expert_range(experts, len(w_in))
        dtype = at_least_float32(x.dtype)
        upcast_x = x.to(dtype)
        y = torch.zeros_like(upcast_x)
        # Idle experts run too, on no tokens, so that their gradients are zero and not missing.
        for expert, (expert_in, expert_out) in enumerate(zip(w_in.unbind(), w_out.unbind(), strict=True)):
            token, choice = torch.where(experts == expert)
            bias_in = None if b_in is None else b_in[expert].to(dtype)
            bias_out = None if b_out is None else b_out[expert].to(dtype)
            hidden = ACTIVATIONS[activation](F.linear(upcast_x[token], expert_in.to(dtype), bias_in))
            output = F.linear(hidden, expert_out.to(dtype), bias_out)
            y = y.index_add(0, token, gates[token, choice, None].to(dtype) * output)
        return y.to(x.dtype)

    def grouped_gemm(
        self, rows: Tensor, weights: Tensor, bias: Tensor | None, ends: Tensor, format: ProductFormat | None
    ) -> Tensor:
        """Compute the grouped GEMM one expert at a time, in operations that `torch.func` can run."""
        if format is not None:
            raise RuntimeError("MXFP8 GEMMs run neither on the reference back end nor under torch.func")
        position = torch.arange(len(rows), device=rows.device, dtype=ends.dtype)
        row_experts = torch.searchsorted(ends, position, right=True)
        out = rows.new_zeros(len(rows), weights.shape[1])
        for expert, weight in enumerate(weights):
            (own,) = torch.where(row_experts == expert)
            output = F.linear(rows[own], weight, None if bias is None else bias[expert])
            out = out.index_add(0, own, output.to(out.dtype))
        return out
