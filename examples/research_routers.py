"""Two routers and a loss from the literature, which `turnout train` takes by name. From this folder:

turnout train --router research_routers:HashRouter --balancer none --out hash
turnout train --router research_routers:ReLURouter --top-k 8 --balancer none --out relu \\
    --set custom_loss=research_routers:Sparsity
"""

import torch
from torch import Tensor, nn

import turnout


class HashRouter(turnout.routers.Router):
    """Hash layers (Roller et al. 2021, arXiv:2106.04426): a token's id alone decides its experts."""

    rule = "hash"
    uses_token_ids = True

    def project(self, x: Tensor, token_ids: Tensor) -> Tensor:
        experts = torch.arange(self.num_experts, device=x.device)
        hashed = (token_ids[..., None] + 1) * (experts + 1) * 2_654_435_761 % 4_294_967_291
        return (hashed % 65_521) / 65_521  # the largest of these pseudo-random logits win

    def weigh(self, chosen_scores: Tensor) -> Tensor:
        return torch.full_like(chosen_scores, 1 / self.top_k)


class ReLURouter(turnout.routers.Router):
    """ReMoE (Wang et al. 2024, arXiv:2412.14711): a token takes every expert whose logit is above 0."""

    rule = "relu"

    def score(self, logits: Tensor) -> Tensor:
        return logits.relu()

    def choose(self, ranking: Tensor, mask: Tensor | None) -> Tensor:
        best = super().choose(ranking, mask)  # `top_k` is only the most that a token may take
        return best.where(ranking.gather(-1, best) > 0, -1)

    def weigh(self, chosen_scores: Tensor) -> Tensor:
        return chosen_scores


class Sparsity(nn.Module):
    """An L1 loss on the gates, heavier for busier experts, while tokens take more than `target` experts."""

    def __init__(self, target: float = 2.0, coefficient: float = 0.05) -> None:
        super().__init__()
        self.target, self.coefficient = target, coefficient

    def forward(self, routing: turnout.Routing) -> Tensor:
        gates = routing.logits.relu().flatten(0, -2)
        usage = (gates > 0).float().mean(0)
        return self.coefficient * (usage.sum() > self.target) * (usage * gates.mean(0)).sum()
