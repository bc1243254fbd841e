"""The experts' weights, stacked as `apply_experts` reads them."""

import torch
from jaxtyping import Float, Int64
from torch import Tensor, nn

from turnout.kernels.activations import activation_named
from turnout.kernels.apply import apply_experts
from turnout.kernels.backends import check_backend_name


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
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_backend_name(backend)
        self.activation, self.backend = activation, backend
        width = activation_named(activation).width(d_hidden)

        def stacked(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(num_experts, *shape, device=device, dtype=dtype))

        self.w_in, self.w_out = stacked(width, d_model), stacked(d_model, d_hidden)
        self.b_in = stacked(width) if bias else None
        self.b_out = stacked(d_model) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Start each expert as `nn.Linear` would."""
        for weight, bias in ((self.w_in, self.b_in), (self.w_out, self.b_out)):
            bound = weight.shape[-1] ** -0.5
            nn.init.uniform_(weight, -bound, bound)
            if bias is not None:
                nn.init.uniform_(bias, -bound, bound)

    def forward(
        self,
        x: Float[Tensor, "tokens d_model"],
        experts: Int64[Tensor, "tokens top_k"],
        gates: Float[Tensor, "tokens top_k"],
    ) -> Float[Tensor, "tokens d_model"]:
        weights = (self.w_in, self.w_out, self.b_in, self.b_out)
        return apply_experts(x, experts, gates, *weights, activation=self.activation, backend=self.backend)

    def extra_repr(self) -> str:
        _, d_model, d_hidden = self.w_out.shape
        return f"{d_model=}, {d_hidden=}, activation={self.activation}, bias={self.b_in is not None}"
