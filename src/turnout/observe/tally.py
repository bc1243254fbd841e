"""A layer's sums while they are still on the device, as one vector that can be added up and sent.

It holds the tokens and the z sum, then each of `PER_EXPERT` for every expert.
It has no graph. float64 holds counts exactly up to 2⁵³.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from jaxtyping import Float
from torch import Tensor

from turnout.record.layer import PER_EXPERT, Detail, LayerRecord
from turnout.routing import native
from turnout.routing.routing import Routing
from turnout.routing.sums import count_choices, largest_logits, sum_dtype, sum_probs, sum_z


class Described(Protocol):
    @property
    def rule(self) -> str: ...
    @property
    def num_experts(self) -> int: ...
    @property
    def top_k(self) -> int: ...


def tally(routings: Sequence[Routing], num_experts: int, device: torch.device) -> Float[Tensor, " sums"]:
    """Without routings it is zeros on `device`, so that an idle layer still takes part in collectives."""
    if not routings:
        return torch.zeros(2 + len(PER_EXPERT) * num_experts, dtype=sum_dtype(device), device=device)
    first, *others = (
        native.tally(routing) if native.applies_to(routing.logits, routing.probs) else _torch_tally(routing)
        for routing in routings
    )
    return sum(others, first)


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
    return sums[2:].view(len(PER_EXPERT), -1)[PER_EXPERT.index(name)]


def layer_record(
    name: str,
    layer: Described,
    sums: Sequence[float],
    local_score_sum: float | None = None,
    detail: Detail | None = None,
) -> LayerRecord:
    tokens, z_sum, *per_expert = sums
    size = layer.num_experts
    parts: dict[str, Any] = {name: per_expert[i * size : (i + 1) * size] for i, name in enumerate(PER_EXPERT)}
    return LayerRecord(
        name=name,
        rule=layer.rule,
        num_experts=size,
        top_k=layer.top_k,
        tokens=int(tokens),
        **parts,
        z_sum=z_sum,
        local_score_sum=local_score_sum,
        detail=detail,
        expert_ranks=getattr(layer, "expert_ranks", None),
    )
