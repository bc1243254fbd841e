"""Expert-choice routing (Zhou et al. 2022, arXiv:2202.09368)."""

from typing import Unpack

import torch
from torch import Tensor

from turnout.routing.reductions import sum_dtype
from turnout.routing.router import Router, RouterOptions
from turnout.routing.routing import NO_EXPERT


class ExpertChoiceRouter(Router):
    """Each expert takes the round(`top_k`·T/E) likeliest of a call's T real tokens, and at least one.

    So `top_k` is the mean number of experts per token. The gates are the probabilities. The load is even
    by construction, but a token's route depends on all the others, and some tokens get no expert.
    """

    rule = "expert_choice"
    is_causal = False
    _warns_of_constant_gate = False  # at any top_k, some tokens get several experts

    def __init__(self, d_model: int, num_experts: int, top_k: int, **options: Unpack[RouterOptions]) -> None:
        if options.get("selection_bias"):
            raise ValueError("expert choice takes no selection bias: its load is even already")
        options["renormalize"] = bool(options.get("renormalize"))
        super().__init__(d_model, num_experts, top_k, **options)

    def choose(self, ranking: Tensor, mask: Tensor | None) -> Tensor:
        """Return [*tokens, num_experts], where slot e holds e if that expert took the token, and else -1."""
        probs = ranking.softmax(-1).reshape(-1, self.num_experts)
        real = torch.ones_like(probs[:, :1], dtype=torch.bool) if mask is None else mask.reshape(-1, 1)
        order = probs.masked_fill(~real, -1).argsort(dim=0, descending=True, stable=True)
        tokens = real.sum(dtype=sum_dtype(real.device))
        capacity = (tokens * self.top_k / self.num_experts).round().clamp(min=1)
        fits = torch.arange(len(probs), device=probs.device)[:, None].expand_as(order) < capacity
        taken = torch.zeros_like(order, dtype=torch.bool).scatter(0, order, fits) & real
        numbers = torch.arange(self.num_experts, device=probs.device)
        return numbers.where(taken, NO_EXPERT).view(ranking.shape)
