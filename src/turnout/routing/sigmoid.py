"""Group-limited sigmoid routing (DeepSeek-V3, arXiv:2412.19437)."""

import math
from typing import Unpack

import torch
import torch.nn.functional as F
from torch import Tensor

from turnout._sizes import check_sizes
from turnout.routing.reductions import best_experts
from turnout.routing.router import Router, RouterOptions


class SigmoidRouter(Router):
    """Each token takes the `top_k` experts of largest s + b, where s = σ(W·x), with gates `scale`·s / Σs.

    b is the selection bias of aux-loss-free balancing, which is on by default.

    Args:
        groups: the experts lie in this many equal groups of neighbours.
        top_groups: a token chooses within this many groups: those whose two largest s + b sum highest.
    """

    rule = "sigmoid_top_k"

    def __init__(
        self,
        d_model: int,
        num_experts: int,
        top_k: int,
        *,
        groups: int = 1,
        top_groups: int = 1,
        scale: float = 1.0,
        **options: Unpack[RouterOptions],
    ) -> None:
        options.setdefault("selection_bias", True)
        super().__init__(d_model, num_experts, top_k, **options)
        check_sizes(groups=groups, top_groups=top_groups)
        if num_experts % groups:
            raise ValueError(f"{num_experts} experts do not divide into {groups} equal groups")
        if top_groups > groups:
            raise ValueError(f"top_groups is {top_groups}, but there are only {groups} groups")
        if top_k > (allowed := top_groups * num_experts // groups):
            raise ValueError(f"top_k is {top_k}, but top_groups = {top_groups} allows only {allowed} experts")
        if not 0 < scale < math.inf:
            raise ValueError(f"scale must be a finite number above 0, got {scale}")
        self.groups, self.top_groups, self.scale = groups, top_groups, scale

    def score(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def choose(self, ranking: Tensor, mask: Tensor | None) -> Tensor:
        if self.top_groups < self.groups:
            scores = ranking.sigmoid() if self.selection_bias is None else ranking
            grouped = scores.unflatten(-1, (self.groups, -1))
            group_scores = grouped.gather(-1, best_experts(grouped, min(2, grouped.shape[-1]))).sum(-1)
            is_out = torch.ones_like(group_scores, dtype=torch.bool)
            is_out = is_out.scatter(-1, best_experts(group_scores, self.top_groups), False)
            ranking = ranking.reshape(grouped.shape).masked_fill(is_out[..., None], -math.inf).flatten(-2)
        return best_experts(ranking, self.top_k)

    def weigh(self, chosen_scores: Tensor) -> Tensor:
        return self.scale * super().weigh(chosen_scores)

    def _probs(self, logits: Tensor, scores: Tensor) -> Tensor:
        if type(self).score is SigmoidRouter.score:
            return F.logsigmoid(logits).softmax(-1)  # the scores themselves can all underflow
        return super()._probs(logits, scores)

    def extra_repr(self) -> str:
        base = super().extra_repr()
        return f"{base}, groups={self.groups}, top_groups={self.top_groups}, scale={self.scale}"
