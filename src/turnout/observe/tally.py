"""A layer's routing statistics as one vector on the device, which can be added up and all-reduced.

It holds the token count and the z-loss sum, then each of `PER_EXPERT` for every expert, and last the number
of tokens that got an expert. It has no autograd graph. float64 holds counts exactly up to 2⁵³.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from jaxtyping import Float, Int64
from torch import Tensor

from turnout.record.layer import PER_EXPERT, TIE_GAP, Detail, LayerRecord
from turnout.routing import native
from turnout.routing.reductions import count_choices, largest_logits, score_sum, sum_dtype, sum_probs, sum_z
from turnout.routing.routing import NO_EXPERT, Routing

_DEEPEST_LOGIT = 12  # below the best. Without it a probability of 0 would make the spread infinite.


class Described(Protocol):
    @property
    def rule(self) -> str: ...
    @property
    def num_experts(self) -> int: ...
    @property
    def top_k(self) -> int: ...


def tally(routings: Sequence[Routing], num_experts: int, device: torch.device) -> Float[Tensor, " sums"]:
    """Sum the routings' statistics. An idle layer gives zeros on `device`, so it still joins collectives."""
    if not routings:
        return torch.zeros(3 + len(PER_EXPERT) * num_experts, dtype=sum_dtype(device), device=device)
    first, *others = map(_tally, routings)
    return sum(others, first)


def _tally(routing: Routing) -> Tensor:
    is_native = native.applies_to(routing.logits, routing.probs)
    sums = native.tally(routing) if is_native else _torch_tally(routing)
    # A dropped choice has a gate of 0 too, but is not the router's doing, and is reported as a drop.
    is_wanted = routing.gates.bool() if routing.dropped is None else routing.gates.bool() | routing.dropped
    routed = (is_wanted & (routing.experts != NO_EXPERT)).any(-1).sum(dtype=sums.dtype)
    return torch.cat([sums, routed[None]])


@torch.no_grad()
def _torch_tally(routing: Routing) -> Tensor:
    experts, mask = routing.experts, routing.mask
    counts = count_choices(experts, routing.num_experts)
    tokens = counts.new_full((), experts.shape[:-1].numel()) if mask is None else mask.sum()
    kept = counts if routing.dropped is None else count_choices(routing.kept_experts, len(counts))
    z_sum, prob_sums = sum_z(routing.logits, mask), sum_probs(routing.probs, mask)
    best = largest_logits(routing)
    first, unbiased = count_choices(best[..., :1], len(counts)), count_choices(best, len(counts))
    return torch.cat([tokens[None], z_sum[None], counts, kept, prob_sums, first, unbiased])


def tokens_of(sums: Tensor) -> Tensor:
    return sums[0]


def part_of(sums: Tensor, name: str) -> Tensor:
    return sums[2:-1].view(len(PER_EXPERT), -1)[PER_EXPERT.index(name)]


def layer_record(
    name: str,
    layer: Described,
    sums: Sequence[float],
    local_score_sum: float | None = None,
    detail: Detail | None = None,
) -> LayerRecord:
    tokens, z_sum, *per_expert, routed = sums
    size = layer.num_experts
    parts: dict[str, Any] = {name: per_expert[i * size : (i + 1) * size] for i, name in enumerate(PER_EXPERT)}
    if sum(parts["counts"]) > tokens * layer.top_k and len(set(parts["counts"])) > 1:  # unlike expert choice
        raise ValueError(
            f"the tokens of layer {name!r} took more than top_k = {layer.top_k} experts on average: "
            "where their number varies, top_k must be the most that a token may take"
        )
    return LayerRecord(
        name=name,
        rule=layer.rule,
        num_experts=size,
        top_k=layer.top_k,
        tokens=int(tokens),
        unrouted_tokens=int(tokens - routed),
        **parts,
        z_sum=z_sum,
        local_score_sum=local_score_sum,
        detail=detail,
        expert_ranks=getattr(layer, "expert_ranks", None),
    )


@torch.no_grad()
def measure_detail(routing: Routing, sequences: Int64[Tensor, "*tokens"] | None) -> Detail:
    """Measure near ties of experts and per-sequence balance. `sequences` is each token's sequence index."""
    experts = routing.experts
    real = experts.new_ones(experts.shape[:-1]).bool() if routing.mask is None else routing.mask
    if not real.any():
        return Detail()
    ranking = None if routing.ranking is None else routing.ranking[real]
    sums = _ties(routing.logits[real], ranking, experts[real])
    if sequences is not None:
        sums |= _within_sequences(experts[real].cpu(), routing.probs[real].cpu(), sequences[real].cpu())
    return Detail.model_validate(sums)


def _ties(logits: Tensor, ranking: Tensor | None, experts: Tensor) -> dict[str, float]:
    num_experts = logits.shape[-1]
    if experts.shape[-1] == num_experts:
        return {}
    spreads = logits.clamp(min=logits.amax(-1, keepdim=True) - _DEEPEST_LOGIT).std(-1)
    # Biased scores are stretched to the logits' spread, so that one gap suits both.
    scores = logits if ranking is None else ranking * (spreads / ranking.std(-1).clamp(min=1e-30))[:, None]
    chosen = experts.where(experts != NO_EXPERT, experts.amax(-1, keepdim=True).clamp(min=0))
    last_in = scores.gather(-1, chosen).amin(-1, keepdim=True)
    # An expert that scored higher and was not chosen lay outside the allowed groups.
    is_close = (scores <= last_in) & (scores >= last_in - TIE_GAP / num_experts)
    is_tied = is_close.scatter_(-1, chosen, False).any(-1) & (experts != NO_EXPERT).any(-1)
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
