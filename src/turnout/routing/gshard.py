"""GShard's top-2 routing (Lepikhin et al. 2020, arXiv:2006.16668)."""

from typing import Unpack

import torch
from torch import Tensor

from turnout.routing.router import Router, RouterOptions, normalized
from turnout.routing.routing import Routing, with_drops


class GShardRouter(Router):
    """Each token takes its two likeliest experts, with gates g₁ + g₂ = 1.

    In training the second runs with probability min(1, 2g₂). Otherwise it counts as dropped, and
    takes no capacity. Under a capacity limit, first choices get their slots first.
    """

    rule = "gshard"
    drop_order = "first_choices"

    def __init__(
        self, d_model: int, num_experts: int, top_k: int = 2, **options: Unpack[RouterOptions]
    ) -> None:
        if top_k != 2:
            raise ValueError(f"the GShard router takes two experts, but top_k is {top_k}")
        super().__init__(d_model, num_experts, top_k, **options)

    def forward(
        self, x: Tensor, mask: Tensor | None = None, experts: Tensor | None = None, **ids: Tensor | None
    ) -> Routing:
        routing = super().forward(x, mask, experts, **ids)
        if not self.training or experts is not None:
            return routing
        second_gate = normalized(routing.gates.detach())[..., 1]
        is_skipped = torch.rand_like(second_gate) >= 2 * second_gate
        return with_drops(routing, torch.stack([torch.zeros_like(is_skipped), is_skipped], -1))
