"""The sums over real tokens behind every loss and record. None of them waits for a device."""

import torch
from jaxtyping import Bool, Float, Int64
from torch import Tensor

from turnout.formats.wide import widened
from turnout.routing.routing import NO_EXPERT, Routing
from turnout.routing.selection import best_experts


def sum_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64  # Apple's GPUs have no float64


def count_choices(experts: Int64[Tensor, "*tokens top_k"], num_experts: int) -> Int64[Tensor, " num_experts"]:
    bins = experts.flatten() - NO_EXPERT  # the first bin takes the empty slots
    return bins.new_zeros(num_experts + 1).scatter_add_(0, bins, bins.new_ones(()).expand_as(bins))[1:]


def largest_logits(routing: Routing) -> Int64[Tensor, "*tokens top_k"]:
    """What plain top-k would have chosen. Other libraries' losses count these."""
    best = best_experts(routing.logits, routing.top_k)
    return best if routing.mask is None else best.masked_fill(~routing.mask[..., None], NO_EXPERT)


def sum_probs(
    probs: Float[Tensor, "*tokens num_experts"], mask: Bool[Tensor, "*tokens"] | None
) -> Float[Tensor, " num_experts"]:
    if mask is not None:
        probs = probs.masked_fill(~mask[..., None], 0)
    return probs.reshape(-1, probs.shape[-1]).sum(0, dtype=sum_dtype(probs.device))


def sum_z(
    logits: Float[Tensor, "*tokens num_experts"], mask: Bool[Tensor, "*tokens"] | None
) -> Float[Tensor, ""]:
    """The sum of logsumexp(logits)²."""
    logits = widened(logits)
    if mask is None:
        return logits.logsumexp(-1).square().sum(dtype=sum_dtype(logits.device))
    sizes = logits.masked_fill(~mask[..., None], 0).logsumexp(-1) * mask
    return sizes.square().sum(dtype=sum_dtype(logits.device))


def score_sum(counts: Tensor, prob_sums: Tensor) -> Tensor:
    """E·Σ fᵢ·(sum of pᵢ), which is S times the number of tokens in `prob_sums`.

    The counts may cover more tokens than the probabilities do. Leading axes are separate groups.
    """
    return (counts * prob_sums).sum(-1) * counts.shape[-1] / counts.sum(-1).clamp(min=1)
