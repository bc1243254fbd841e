"""Top-k selection, and sums over non-padding tokens for losses and routing statistics, with no host sync."""

import torch
from jaxtyping import Bool, Float, Int64
from torch import Tensor

from turnout.formats.precision import upcast
from turnout.routing import native
from turnout.routing.routing import NO_EXPERT, Routing


def best_experts(scores: Float[Tensor, "*tokens num_experts"], top_k: int) -> Int64[Tensor, "*tokens top_k"]:
    """Each token's top-k experts, best first. Ties go to the lower expert, which `topk` does not promise."""
    if native.applies_to(scores):
        return native.best_experts(scores, top_k)
    scores = scores.detach()
    if top_k == 1:
        return scores.argmax(-1, keepdim=True)
    if scores.dtype != torch.float32:
        return scores.argsort(dim=-1, descending=True, stable=True)[..., :top_k]
    # A full sort is slow with many experts, so make the scores distinct: read each as an integer
    # of the same order, and put the expert's number in the bits below it.
    bits = scores.view(torch.int32)
    sign = bits >> 31
    ordered = (bits & 0x7FFFFFFF).bitwise_xor_(sign).sub_(sign)
    keys = ordered.long().mul_(scores.shape[-1]).sub_(torch.arange(scores.shape[-1], device=scores.device))
    return keys.topk(top_k).indices


def sum_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64  # Apple's GPUs have no float64


def count_choices(experts: Int64[Tensor, "*tokens top_k"], num_experts: int) -> Int64[Tensor, " num_experts"]:
    bins = experts.flatten() - NO_EXPERT  # the first bin takes the empty slots
    return bins.new_zeros(num_experts + 1).scatter_add_(0, bins, bins.new_ones(()).expand_as(bins))[1:]


def largest_logits(routing: Routing) -> Int64[Tensor, "*tokens top_k"]:
    """The experts that plain top-k would have chosen. Other libraries' load-balancing losses count these."""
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
    """The router z-loss, logsumexp(logits)², summed over real tokens."""
    logits = upcast(logits)
    if mask is None:
        return logits.logsumexp(-1).square().sum(dtype=sum_dtype(logits.device))
    log_z = logits.masked_fill(~mask[..., None], 0).logsumexp(-1) * mask
    return log_z.square().sum(dtype=sum_dtype(logits.device))


def score_sum(counts: Tensor, prob_sums: Tensor) -> Tensor:
    """The load-balancing loss S times the number of tokens in `prob_sums`: E·Σ fᵢ·(sum of pᵢ).

    The counts may cover more tokens than the probabilities do. Leading axes are separate groups.
    """
    return (counts * prob_sums).sum(-1) * counts.shape[-1] / counts.sum(-1).clamp(min=1)
