"""The load-balancing (auxiliary) loss and the router z-loss of one layer."""

import torch
from jaxtyping import Bool, Float, Int64
from torch import Tensor

from turnout.formats.precision import at_least_float32
from turnout.routing.reductions import count_choices, score_sum, sum_probs, sum_z
from turnout.routing.routing import NO_EXPERT, check_expert_range, check_mask


def balance_loss(
    probs: Float[Tensor, "*tokens num_experts"],
    experts: Int64[Tensor, "*tokens top_k"],
    mask: Bool[Tensor, "*tokens"] | None = None,
) -> Float[Tensor, ""]:
    """The unscaled load-balancing loss S = E·Σ fᵢPᵢ (Fedus et al. 2021, arXiv:2101.03961).

    fᵢ is expert i's share of the T·k choices and Pᵢ its mean probability. Only P carries gradient.
    S is 1 at even load for any k, but it can be 1 or less at uneven load too: read it beside the counts.

    Tokens that `mask` marks False, or whose experts are all -1, are padding. Padding alone scores 0.
    """
    if probs.dim() < 2 or experts.shape[:-1] != probs.shape[:-1] or 0 in (probs.shape[-1], experts.shape[-1]):
        raise ValueError(
            "probs and experts must be [tokens, num_experts] and [tokens, top_k], "
            f"got {list(probs.shape)} and {list(experts.shape)}"
        )
    if experts.dtype != torch.int64 or not probs.is_floating_point():
        raise TypeError(f"probs must be floats and experts int64, got {probs.dtype} and {experts.dtype}")
    num_experts, top_k = probs.shape[-1], experts.shape[-1]
    if top_k > num_experts:
        raise ValueError(f"top_k is {top_k}, but there are only {num_experts} experts to choose from")
    check_mask(mask, probs.shape[:-1])
    if mask is not None:
        experts = experts.masked_fill(~mask[..., None], NO_EXPERT)
    check_expert_range(experts, num_experts)
    real = (experts != NO_EXPERT).any(-1)
    tokens = real.sum()
    total = score_sum(count_choices(experts, num_experts), sum_probs(probs, real))
    return (total / tokens.clamp(min=1)).to(at_least_float32(probs.dtype))


def z_loss(
    logits: Float[Tensor, "*tokens num_experts"], mask: Bool[Tensor, "*tokens"] | None = None
) -> Float[Tensor, ""]:
    """The router z-loss: mean logsumexp(logits)² over real tokens (Zoph et al. 2022, arXiv:2202.08906)."""
    if logits.dim() < 2:
        raise ValueError(f"logits must be [tokens, num_experts], got {list(logits.shape)}")
    check_mask(mask, logits.shape[:-1])
    tokens = max(logits.shape[:-1].numel(), 1) if mask is None else mask.sum().clamp(min=1)
    return (sum_z(logits, mask) / tokens).to(at_least_float32(logits.dtype))
