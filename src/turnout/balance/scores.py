"""Token-weighted sums behind the load-balancing loss S, and behind the importance and load losses."""

from collections.abc import Sequence

import torch
from jaxtyping import Float, Int64
from torch import Tensor

from turnout.observe.masks import sequence_numbers
from turnout.observe.tally import part_of
from turnout.record.conventions import Counted
from turnout.routing.reductions import largest_logits, score_sum, sum_dtype, sum_probs
from turnout.routing.router import zero_padding
from turnout.routing.routing import NO_EXPERT, Routing

Passes = Sequence[Sequence[Routing]]  # by layer


def pooled_score_sums(layers: Passes, counted: Counted, tallies: Sequence[Tensor]) -> list[Float[Tensor, ""]]:
    """Each layer's load-balancing loss times its token count. Expert counts are those pooled in `tallies`."""
    counts = add_up([part_of(sums, counted) for sums in tallies])
    totals = []
    for passes in layers:
        terms = [score_sum(counts.to(run.probs.device), sum_probs(run.probs, run.mask)) for run in passes]
        totals.append(add_up(terms or [counts.new_zeros(())]))
    return totals


def sequence_score_sums(
    layers: Passes, counted: Counted, sequence_ids: Tensor | None, device: torch.device
) -> list[Float[Tensor, ""]]:
    """For each layer, sum every sequence's load-balancing loss, weighted by its non-padding tokens."""
    terms: list[list[Tensor]] = [[] for _ in layers]
    for number in range(max(map(len, layers))):
        present = {index: passes[number] for index, passes in enumerate(layers) if number < len(passes)}
        if len({routing.experts.shape for routing in present.values()}) > 1:
            raise ValueError("layers that pool their counts by sequence must see the same tokens")
        sequences = sequence_numbers(next(iter(present.values())), sequence_ids).flatten()
        counts = add_up([_sequence_load(routing, counted, sequences) for routing in present.values()])
        for index, routing in present.items():
            probs = zero_padding(routing.probs, routing.mask).reshape(counts.shape)
            terms[index].append(score_sum(counts, probs.to(counts.device, sum_dtype(counts.device))).sum())
    return [add_up(layer_terms or [torch.zeros((), device=device)]) for layer_terms in terms]


def _sequence_load(routing: Routing, counted: Counted, sequences: Tensor) -> Int64[Tensor, "tokens experts"]:
    """For each token, count how often its sequence chose each expert."""
    experts = routing.experts if counted == "counts" else largest_logits(routing)
    experts = experts[..., :1] if counted == "first_counts" else experts
    experts = experts.reshape(-1, experts.shape[-1]).to(sequences.device)
    # There are at most as many sequences as tokens. Reading the real number would wait for the device.
    counts = experts.new_zeros(len(experts), routing.num_experts)
    places = (sequences[:, None].expand_as(experts), experts.clamp(min=0))
    return counts.index_put_(places, (experts != NO_EXPERT).long(), accumulate=True)[sequences]


def add_up(terms: Sequence[Tensor]) -> Tensor:
    """Sum tensors from any devices, on the first one's."""
    first, *others = terms
    return sum((term.to(first.device) for term in others), first)


def usage_sums(
    routings: Sequence[Routing], num_experts: int, device: torch.device, *, with_load: bool
) -> Float[Tensor, " twice_num_experts"]:
    """Concatenate the experts' importance (their summed gates) and their summed smooth load."""
    importance = load = torch.zeros(num_experts, dtype=sum_dtype(device), device=device)
    for routing in routings:
        gates = routing.gates.masked_fill(routing.experts == NO_EXPERT, 0).to(routing.probs.dtype)
        by_expert = torch.zeros_like(routing.probs).scatter_add(-1, routing.experts.clamp(min=0), gates)
        importance = importance + sum_probs(by_expert, None).to(device)
        if with_load:
            if routing.smooth_load is None:
                raise ValueError(f"load_coefficient needs router='noisy_top_k', not {routing.rule!r}")
            load = load + sum_probs(routing.smooth_load, routing.mask).to(device)
    return torch.cat([importance, load])
