"""The sums that findings need beyond a tally. They wait for the device, so training does not take them."""

import torch
from jaxtyping import Int64
from torch import Tensor

from turnout.record.layer import TIE_GAP, Detail
from turnout.routing.routing import NO_EXPERT, Routing
from turnout.routing.sums import score_sum

_DEEPEST_LOGIT = 12  # below the best. Without it a probability of 0 would make the spread infinite.


@torch.no_grad()
def measure_detail(routing: Routing, sequences: Int64[Tensor, "*tokens"] | None) -> Detail:
    """`sequences` numbers them from 0."""
    real = (
        routing.experts.new_ones(routing.experts.shape[:-1]).bool() if routing.mask is None else routing.mask
    )
    if not real.any():
        return Detail()
    ranking = None if routing.ranking is None else routing.ranking[real]
    sums = _ties(routing.logits[real], ranking, routing.experts[real])
    if sequences is not None:
        sums |= _within_sequences(
            *(values[real].cpu() for values in (routing.experts, routing.probs, sequences))
        )
    return Detail.model_validate(sums)


def _ties(logits: Tensor, ranking: Tensor | None, experts: Tensor) -> dict[str, float]:
    num_experts = logits.shape[-1]
    if experts.shape[-1] == num_experts:
        return {}
    spreads = logits.clamp(min=logits.amax(-1, keepdim=True) - _DEEPEST_LOGIT).std(-1)
    # Biased scores are stretched to the logits' spread, so that one gap suits both.
    scores = logits if ranking is None else ranking * (spreads / ranking.std(-1).clamp(min=1e-30))[:, None]
    chosen = experts.where(experts != NO_EXPERT, experts.amax(-1, keepdim=True))
    last_in = scores.gather(-1, chosen).amin(-1, keepdim=True)
    # An expert that scored higher and was not chosen lay outside the allowed groups.
    is_close = (scores <= last_in) & (scores >= last_in - TIE_GAP / num_experts)
    is_tied = is_close.scatter_(-1, chosen, False).any(-1)
    return {"near_ties": int(is_tied.sum()), "spread_sum": float(spreads.cpu().double().sum())}


def _within_sequences(experts: Tensor, probs: Tensor, sequences: Tensor) -> dict[str, float]:
    _, sequences, lengths = sequences.unique(return_inverse=True, return_counts=True)
    num_experts = probs.shape[-1]
    slots = (sequences[:, None] * num_experts + experts)[experts != NO_EXPERT]
    counts = slots.bincount(minlength=len(lengths) * num_experts).view(-1, num_experts)
    prob_sums = torch.zeros(counts.shape, dtype=torch.float64).index_add_(0, sequences, probs.double())
    return {
        "pairs": int((lengths * (lengths - 1)).sum()) // 2,
        "matches": int((counts * (counts - 1)).sum()) // 2,
        "sequence_score_sum": float(score_sum(counts, prob_sums).sum()),
    }
