"""The importance and load losses (Shazeer et al. 2017, arXiv:1701.06538)."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from turnout.routing.routing import NO_EXPERT, Routing
from turnout.routing.sums import sum_dtype, sum_probs


def usage_sums(
    routings: Sequence[Routing], num_experts: int, device: torch.device, *, with_load: bool
) -> Float[Tensor, " twice_num_experts"]:
    """Each expert's summed gates, and then its smooth load."""
    importance = load = torch.zeros(num_experts, dtype=sum_dtype(device), device=device)
    for routing in routings:
        gates = routing.gates.masked_fill(routing.experts == NO_EXPERT, 0).to(routing.probs.dtype)
        by_expert = torch.zeros_like(routing.probs).scatter_add(-1, routing.experts.clamp(min=0), gates)
        importance = importance + sum_probs(by_expert, None).to(device)
        if with_load:
            if routing.smooth_load is None:
                raise ValueError(
                    f"load_coefficient needs router='noisy_top_k', not the rule {routing.rule!r}"
                )
            load = load + sum_probs(routing.smooth_load, routing.mask).to(device)
    return torch.cat([importance, load])


def variations(pooled_mean: Tensor, own_mean: Tensor) -> Float[Tensor, " 2"]:
    """CV² of importance and of load over all the scope's tokens, with the gradient that reaches our own."""
    usage = pooled_mean + (own_mean - own_mean.detach())
    variance, mean = torch.var_mean(usage.view(2, -1), dim=-1, correction=0)
    return variance / mean.square().clamp(min=1e-18)
