"""The experts' weights, stacked as `apply_experts` reads them."""

import math
from functools import partial
from typing import Any, get_args

import torch
from jaxtyping import Float, Int64
from torch import Tensor, nn

from turnout.kernels.activations import ACTIVATIONS
from turnout.kernels.apply import apply_experts, apply_unfused
from turnout.kernels.backend import ProductFormat
from turnout.kernels.backends import check_backend_name
from turnout.layer.polynorm import PolyNorm

POLYNORM = "polynorm"
_ROUTED_BIAS_LIMIT = 0.5


def preactivation_width(activation: str, d_hidden: int) -> int:
    if activation == POLYNORM:
        return 2 * d_hidden
    if activation not in ACTIVATIONS:
        known = ", ".join([*ACTIVATIONS, POLYNORM])
        raise ValueError(f"unknown activation {activation!r}: choose from {known}")
    return ACTIVATIONS[activation].width(d_hidden)


class ExpertBank(nn.Module):
    def __init__(
        self,
        d_model: int,
        d_hidden: int,
        num_experts: int,
        *,
        activation: str,
        bias: bool,
        backend: str,
        product_format: ProductFormat | None = None,
        is_shared: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_backend_name(backend)
        if product_format not in (None, *get_args(ProductFormat)):
            raise ValueError(f"unknown product_format {product_format!r}: choose 'mxfp8' or None")
        self.activation, self.backend, self.product_format = activation, backend, product_format
        width = preactivation_width(activation, d_hidden)

        def stacked(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(num_experts, *shape, device=device, dtype=dtype))

        self.w_in, self.w_out = stacked(width, d_model), stacked(d_model, d_hidden)
        self.b_in = stacked(width) if bias else None
        self.b_out = stacked(d_model) if bias else None
        self.polynorm = None
        if activation == POLYNORM:
            limit = math.inf if is_shared else _ROUTED_BIAS_LIMIT
            self.polynorm = PolyNorm(num_experts, bias_limit=limit, device=device, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialise each expert as `nn.Linear` would."""
        for weight, bias in ((self.w_in, self.b_in), (self.w_out, self.b_out)):
            for stacked in (weight, bias):
                if stacked is not None:
                    self._draw(stacked, bound=weight.shape[-1] ** -0.5)

    def _draw(self, stacked: Tensor, bound: float) -> None:
        nn.init.uniform_(stacked, -bound, bound)

    def operands(self) -> list[Any]:
        """List the tensors that `forward` uses: w_in, w_out, b_in, b_out, then any of the activation's."""
        coefficients = () if self.polynorm is None else (self.polynorm.weight, self.polynorm.bias)
        return [self.w_in, self.w_out, self.b_in, self.b_out, *coefficients]

    def forward(
        self,
        x: Float[Tensor, "tokens d_model"],
        experts: Int64[Tensor, "tokens top_k"],
        gates: Float[Tensor, "tokens top_k"],
    ) -> Float[Tensor, "tokens d_model"]:
        w_in, w_out, b_in, b_out, *coefficients = self.operands()
        operands = (x, experts, gates, w_in, w_out, b_in, b_out)
        if self.polynorm is None and self.product_format is None:
            return apply_experts(*operands, activation=self.activation, backend=self.backend)
        activate = partial(self.activate, coefficients=coefficients)
        return apply_unfused(*operands, activate, backend=self.backend, product_format=self.product_format)

    def activate(self, rows: Tensor, owners: Tensor, coefficients: list[Tensor] | None = None) -> Tensor:
        if self.polynorm is None:
            return ACTIVATIONS[self.activation](rows)
        return self.polynorm(rows, owners, coefficients or self.operands()[4:])

    def extra_repr(self) -> str:
        _, d_model, d_hidden = self.w_out.shape
        suffix = f", product_format={self.product_format}" if self.product_format else ""
        return f"{d_model=}, {d_hidden=}, activation={self.activation}, bias={self.b_in is not None}{suffix}"
