"""Aux-loss-free balancing: rules that move a selection bias, from sums over micro-batches and ranks."""

import math
from collections.abc import Sequence
from typing import Literal, Protocol

import torch
from jaxtyping import Float
from torch import Tensor, nn

from turnout.routing.reductions import sum_dtype
from turnout.routing.routing import NO_EXPERT, Routing

BiasUpdate = Literal["auto", "sign", "quantile", "none"]
# The histogram is of asinh(gap / _FINEST_GAP): about 3% wide at every scale, out to gaps of ±16. Equal bins
# would be wider than the gaps between softmax scores of hundreds of experts, and the rule would stall.
_BINS, _FINEST_GAP, _BINS_PER_UNIT = 1000, 1e-5, 100 / 3


def float32_bias(owner: nn.Module, name: str) -> Tensor:
    """Return a selection bias, upcast in place to float32: 16 bits would round its updates away."""
    bias = getattr(owner, name)
    if bias.is_meta:
        raise ValueError("a selection bias is offloaded, so it cannot be updated: pass bias_update='none'")
    if bias.itemsize < 4:
        bias.data = bias.data.float()
    return bias.detach()


class BiasRule(Protocol):
    def gather(self, routings: Sequence[Routing], bias: Float[Tensor, " num_experts"]) -> Tensor:
        """Compute the rule's statistics besides expert counts, as a vector to sum over batches and ranks."""

    def moved(self, bias: Tensor, counts: Tensor, gathered: Tensor) -> Float[Tensor, " num_experts"]:
        """Return the bias for the next step, from the sums of all this step's tokens."""


class SignRule:
    """Bias update of DeepSeek-V3 (arXiv:2412.19437): b += rate·sign(mean count − count), to even the load."""

    def __init__(self, rate: float | None) -> None:
        self._rate = 0.001 if rate is None else rate
        if not 0 <= self._rate < math.inf:
            raise ValueError(f"bias_rate must be a finite number of at least 0, got {rate}")

    def gather(self, routings: Sequence[Routing], bias: Tensor) -> Tensor:
        return bias.new_zeros(0, dtype=sum_dtype(bias.device))

    def moved(self, bias: Tensor, counts: Tensor, gathered: Tensor) -> Tensor:
        return bias + self._rate * (counts.sum() - len(counts) * counts).sign()


class QuantileRule:
    """Bias update of Kimi K3: each bias becomes the one that would have given its expert an even load.

    Expert j is chosen if bⱼ is above the margin aₜ − sₜⱼ, where aₜ is the token's (k+1)-th largest s + b.
    So the new bⱼ is the k/E quantile of its margins, read from a histogram. A `rate` below 1 goes only
    that share of the way: it takes less of a batch's noise, and lags further behind the weights.
    """

    def __init__(self, rate: float | None) -> None:
        self._rate = 1.0 if rate is None else rate
        if not 0 <= self._rate <= 1:
            raise ValueError(f"the quantile rule's bias_rate must be from 0 to 1, got {rate}")

    @torch.no_grad()
    def gather(self, routings: Sequence[Routing], bias: Tensor) -> Tensor:
        histogram = bias.new_zeros(len(bias) * _BINS, dtype=sum_dtype(bias.device))
        first_bins = torch.arange(len(bias), device=bias.device) * _BINS
        for routing in routings:
            if routing.top_k < len(bias):  # otherwise there is no choice to move
                places = (_gaps(routing) / _FINEST_GAP).asinh_().mul_(_BINS_PER_UNIT).nan_to_num_().floor_()
                bins = places.add_(_BINS // 2).clamp_(0, _BINS - 1).long()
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
            ends.append(_FINEST_GAP * ((place + 1 - excess - _BINS // 2) / _BINS_PER_UNIT).sinh())
        quantiles = bias + (ends[0] + ends[1]).flatten() / 2
        return bias + self._rate * (quantiles - quantiles.mean() - bias) * histogram.any()


def _gaps(routing: Routing) -> Tensor:
    """How far each expert's bias is below its margin (see `QuantileRule`). Negative for chosen experts."""
    ranking, experts = routing.ranking, routing.experts
    if ranking is None:
        raise ValueError("quantile balancing needs the router to put its biased scores in Routing.ranking")
    chosen = experts.where(experts != NO_EXPERT, experts.amax(-1, keepdim=True)).clamp(min=0)
    last_in = ranking.gather(-1, chosen).amin(-1, keepdim=True)
    # An expert that ranked higher and was passed over lay outside the allowed groups. It does not set the
    # bar, and counts as having missed it, so that the real load evens out under a group limit too.
    others = ranking.masked_fill(ranking > last_in, -math.inf).scatter_(-1, chosen, -math.inf)
    bar = others.amax(-1, keepdim=True)
    gaps = (ranking - bar.where(bar.isfinite(), last_in)).abs_()
    return gaps.scatter_(-1, chosen, -gaps.gather(-1, chosen))
