"""Choosing the best experts, the same way on every device."""

import torch
from jaxtyping import Float, Int64
from torch import Tensor

from turnout.routing import native


def best_experts(scores: Float[Tensor, "*tokens num_experts"], top_k: int) -> Int64[Tensor, "*tokens top_k"]:
    """Each token's highest scores, best first. Ties go to the lower expert, which `topk` does not promise."""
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
