"""The definition of the operation, in plain PyTorch. It runs on any device, and in float64."""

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
        wide = at_least_float32(x.dtype)
        wide_x = x.to(wide)
        y = torch.zeros_like(wide_x)
        # Idle experts run too, on no tokens, so that their gradients are zero and not missing.
        for expert, (expert_in, expert_out) in enumerate(zip(w_in.unbind(), w_out.unbind(), strict=True)):
            token, choice = torch.where(experts == expert)
            bias_in = None if b_in is None else b_in[expert].to(wide)
            bias_out = None if b_out is None else b_out[expert].to(wide)
            hidden = ACTIVATIONS[activation](F.linear(wide_x[token], expert_in.to(wide), bias_in))
            output = F.linear(hidden, expert_out.to(wide), bias_out)
            y = y.index_add(0, token, gates[token, choice, None].to(wide) * output)
        return y.to(x.dtype)

    def grouped_gemm(
        self,
        rows: Tensor,
        weights: Tensor,
        bias: Tensor | None,
        ends: Tensor,
        product_format: ProductFormat | None,
    ) -> Tensor:
        """Run every expert on every row. `torch.func` can see through this, and not a custom operation."""
        if product_format is not None:
            raise RuntimeError("MXFP8 GEMMs run neither on the reference back end nor under torch.func")
        position = torch.arange(len(rows), device=rows.device, dtype=ends.dtype)
        owners = torch.searchsorted(ends, position, right=True)[:, None]
        out = rows.new_zeros(len(rows), weights.shape[1])
        for expert, weight in enumerate(weights):
            out = F.linear(rows, weight, None if bias is None else bias[expert]).where(owners == expert, out)
        return out
