"""PolyNorm (Zhuo et al. 2024, arXiv:2411.03884), gated and with coefficients per expert as in Motif 3."""

import math
from collections.abc import Sequence

import torch
from jaxtyping import Float, Int64
from torch import Tensor, nn

from turnout.formats.precision import at_least_float32

_EPSILON = 1e-6


class PolyNorm(nn.Module):
    """The activation ½·(c₃·rms(a³) + c₂·rms(a²) + c₁·rms(a) + b) ⊙ u, of gate branch a and up branch u.

    c = σ(`weight`), whose columns belong to a, a² and a³. b is `bias`, clamped to ±`bias_limit`.
    """

    def __init__(
        self,
        num_experts: int,
        *,
        bias_limit: float,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.bias_limit = bias_limit
        self.weight = nn.Parameter(torch.empty(num_experts, 3, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(num_experts, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, -math.log(2))  # each c is 1/3
        nn.init.zeros_(self.bias)

    def forward(
        self,
        preactivations: Float[Tensor, "*pairs width"],
        owners: Int64[Tensor, "#*pairs"],
        parameters: Sequence[Tensor] = (),
    ) -> Float[Tensor, "*pairs d_hidden"]:
        """Activate each row with the coefficients of its expert. `parameters` replace weight and bias."""
        weight, bias = parameters or (self.weight, self.bias)
        dtype = at_least_float32(preactivations.dtype)
        a, up = preactivations.to(dtype).chunk(2, dim=-1)
        coefficients = weight.to(dtype).sigmoid().index_select(0, owners)
        bias = bias.to(dtype).clamp(-self.bias_limit, self.bias_limit).index_select(0, owners)
        square = a * a
        fourth = square * square
        mean_squares = torch.stack([power.mean(-1) for power in (square, fourth, fourth * square)], -1)
        # The norms and the half join the coefficients, which leaves one cubic for each row.
        first, second, third = (coefficients * (mean_squares + _EPSILON).rsqrt() / 2).split(1, -1)
        return ((first + second * a + third * square) * a + bias[:, None] / 2) * up
