"""`MoE`: a sparse layer that stands where a dense FFN stood."""

from numbers import Integral

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from turnout.layer.experts import ExpertBank
from turnout.layer.tap import Tap
from turnout.routing.routing import check_mask
from turnout.routing.top_k import TopKRouter


class MoE(nn.Module):
    """y = Σ gᵢ·Eᵢ(x) over each token's `top_k` experts (Shazeer et al. 2017, arXiv:1701.06538).

    No token is dropped, and no token's result depends on the others. The layer returns y alone:
    `turnout.watch` shows its routing, and `turnout.Balancer` turns that into a loss.

    Args:
        d_hidden: the hidden width of each expert.
        activation: "swiglu", "geglu", "gelu", "relu" or "relu2".
        bias: whether the experts' two projections have biases.
        renormalize: whether a token's gates are scaled to sum to 1. By default, when `top_k` > 1.
        backend: as for `apply_experts`.
    """

    def __init__(
        self,
        d_model: int,
        d_hidden: int,
        num_experts: int,
        top_k: int,
        *,
        activation: str = "swiglu",
        bias: bool = False,
        renormalize: bool | None = None,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        _check_sizes(d_model=d_model, d_hidden=d_hidden, num_experts=num_experts, top_k=top_k)
        self.d_model, self.d_hidden, self.num_experts = d_model, d_hidden, num_experts
        self.router = TopKRouter(
            d_model, num_experts, top_k, renormalize=renormalize, device=device, dtype=dtype
        )
        self.experts = ExpertBank(
            d_model,
            d_hidden,
            num_experts,
            activation=activation,
            bias=bias,
            backend=backend,
            device=device,
            dtype=dtype,
        )
        self._tap = Tap()

    @property
    def top_k(self) -> int:
        return self.router.top_k

    def forward(
        self, x: Float[Tensor, "*tokens d_model"], mask: Bool[Tensor, "*tokens"] | None = None
    ) -> Float[Tensor, "*tokens d_model"]:
        """`mask` is True for real tokens. Padding reaches no expert and no statistic, and gives zeros."""
        if x.dim() == 0 or x.shape[-1] != self.d_model:
            raise ValueError(f"x must be [..., {self.d_model}], got {list(x.shape)}")
        check_mask(mask, x.shape[:-1])
        routing = self.router(x, mask)
        self._tap.publish(routing)
        experts, gates = routing.kept_experts.reshape(-1, self.top_k), routing.gates.reshape(-1, self.top_k)
        return self.experts(x.reshape(-1, self.d_model), experts, gates).view_as(x)


def _check_sizes(**sizes: object) -> None:
    for name, size in sizes.items():
        if not isinstance(size, Integral) or isinstance(size, bool) or int(size) < 1:
            raise ValueError(f"{name} must be a whole number of at least 1, got {size!r}")
