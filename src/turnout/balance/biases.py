"""The rules that move a selection bias. Each gathers sums that add over micro-batches and ranks."""

from collections.abc import Sequence
from typing import Literal, Protocol

import torch
from jaxtyping import Float
from torch import Tensor, nn

from turnout.routing.routing import NO_EXPERT, Routing
from turnout.routing.selection import best_experts
from turnout.routing.sums import sum_dtype

BiasUpdate = Literal["auto", "sign", "quantile", "none"]
_BINS = 1000


def wide_bias(owner: nn.Module, name: str) -> Tensor:
    """A bias in a narrower dtype is widened for good, because that would round its small steps away."""
    bias = getattr(owner, name)
    if bias.is_meta:
        raise ValueError("a selection bias is offloaded, so it cannot be moved: pass bias_update='none'")
    if bias.itemsize < 4:
        bias.data = bias.data.float()
    return bias.detach()


class BiasRule(Protocol):
    def gather(self, routings: Sequence[Routing], bias: Float[Tensor, " num_experts"]) -> Tensor:
        """A flat vector of what the rule needs besides the counts."""

    def moved(self, bias: Tensor, counts: Tensor, gathered: Tensor) -> Float[Tensor, " num_experts"]:
        """The bias for the next step, from the sums of all this step's tokens."""


class SignRule:
    """b += rate·sign(mean count − count) (DeepSeek-V3, arXiv:2412.19437)."""

    def __init__(self, rate: float) -> None:
        self._rate = rate

    def gather(self, routings: Sequence[Routing], bias: Tensor) -> Tensor:
        return bias.new_zeros(0, dtype=sum_dtype(bias.device))

    def moved(self, bias: Tensor, counts: Tensor, gathered: Tensor) -> Tensor:
        return bias + self._rate * (counts.sum() - len(counts) * counts).sign()


class QuantileRule:
    """Each bias becomes the one that would have given its expert an even share (Kimi K3).

    Expert j is chosen if bⱼ is above the margin aₜ − sₜⱼ, where aₜ is the token's (k+1)-th largest s + b.
    So the new bⱼ is the k/E quantile of its margins, read from a histogram.
    """

    @torch.no_grad()
    def gather(self, routings: Sequence[Routing], bias: Tensor) -> Tensor:
        histogram = bias.new_zeros(len(bias) * _BINS, dtype=sum_dtype(bias.device))
        low, width = _bins(bias)
        first_bins = torch.arange(len(bias), device=bias.device) * _BINS
        for routing in routings:
            if routing.top_k < len(bias):  # otherwise there is no choice to move
                bins = ((_margins(routing, bias) - low) / width).nan_to_num().clamp(0, _BINS - 1).long()
                real = (routing.experts != NO_EXPERT).any(-1, keepdim=True).to(histogram).expand(bins.shape)
                histogram.scatter_add_(0, (bins.to(bias.device) + first_bins).flatten(), real.flatten())
        return histogram

    def moved(self, bias: Tensor, counts: Tensor, gathered: Tensor) -> Tensor:
        histogram = gathered.view(len(bias), _BINS)
        below, share = histogram.cumsum(-1), counts.mean().expand(len(bias), 1).contiguous()
        # Where bins are empty, a whole range of biases gives the share. Take its middle.
        ends = []
        for side in ("left", "right"):
            place = torch.searchsorted(below, share, side=side).clamp(max=_BINS - 1)
            excess = (below.gather(-1, place) - share) / histogram.gather(-1, place).clamp(min=1)
            ends.append(place + 1 - excess)
        low, width = _bins(bias)
        quantiles = (low + width * (ends[0] + ends[1]) / 2).flatten()
        return (quantiles - quantiles.mean()).where(histogram.any(), bias)


def _bins(bias: Tensor) -> tuple[Tensor, Tensor]:
    """Where the first begins, and the width of each. Scores between 0 and 1 give no margin outside them."""
    low, high = bias.min() - 1, bias.max() + 1
    return low, (high - low) / _BINS


def _margins(routing: Routing, bias: Tensor) -> Tensor:
    ranking, experts = routing.ranking, routing.experts
    if ranking is None:
        raise ValueError("quantile balancing needs the router to put its biased scores in Routing.ranking")
    gaps = (ranking - ranking.gather(-1, best_experts(ranking, routing.top_k + 1)[..., -1:])).abs()
    # The side comes from what ran, so that the real load evens out under a group limit too.
    chosen = experts.where(experts != NO_EXPERT, experts.amax(-1, keepdim=True)).clamp(min=0)
    return bias.to(gaps.device) + gaps.scatter(-1, chosen, -gaps.gather(-1, chosen))
