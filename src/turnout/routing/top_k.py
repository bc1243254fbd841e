"""Softmax top-k routing, as in Switch Transformers and Mixtral."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn

from turnout.routing.routing import NO_EXPERT, Routing
from turnout.routing.selection import best_experts


class TopKRouter(nn.Module):
    """p = softmax(W·x). Each token takes its `top_k` likeliest experts, with their p as gates.

    `renormalize` scales a token's gates to sum to 1. By default that happens only for `top_k` > 1:
    a single gate would be constant, and the task would give the router no gradient.
    """

    def __init__(
        self,
        d_model: int,
        num_experts: int,
        top_k: int,
        *,
        renormalize: bool | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if top_k > num_experts:
            raise ValueError(f"top_k is {top_k}, but there are only {num_experts} experts to choose from")
        self.num_experts, self.top_k = num_experts, top_k
        self.renormalize = top_k > 1 if renormalize is None else renormalize
        self.weight = nn.Parameter(torch.empty(num_experts, d_model, device=device, dtype=dtype))
        self.reset_parameters()

    @property
    def rule(self) -> str:
        return "softmax_top_k_renormalized" if self.renormalize else "softmax_top_k"

    def reset_parameters(self) -> None:
        bound = self.weight.shape[1] ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)

    def forward(
        self, x: Float[Tensor, "*tokens d_model"], mask: Bool[Tensor, "*tokens"] | None = None
    ) -> Routing:
        padding = None if mask is None else ~mask[..., None]
        if padding is not None:
            mask = ~padding[..., 0]  # a copy, because it is read later and callers reuse their buffers
            x = x.masked_fill(padding, 0)  # it may hold NaN, which would reach the weight's gradient
        logits = _wide_linear(x, self.weight)
        probs = logits.softmax(-1)
        experts = best_experts(logits, self.top_k)
        gates = probs.gather(-1, experts)
        if self.renormalize:
            gates = gates / gates.sum(-1, keepdim=True)
        if padding is not None:
            experts, gates = experts.masked_fill(padding, NO_EXPERT), gates.masked_fill(padding, 0)
        return Routing(logits, probs, experts, gates, mask, rule=self.rule)

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}, top_k={self.top_k}, renormalize={self.renormalize}"


def _wide_linear(x: Tensor, weight: Tensor) -> Tensor:
    """In at least float32, also under autocast: bfloat16 logits tie often, and ties skew the load."""
    wide = torch.promote_types(x.dtype, torch.float32)
    if not torch._C._is_any_autocast_enabled():
        return F.linear(x.to(wide), weight.to(wide))
    with torch.autocast(x.device.type, enabled=False):
        return F.linear(x.to(wide), weight.to(wide))
