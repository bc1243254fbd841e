"""Expert capacity: a limit on the tokens that each expert takes in one call. The rest are dropped."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from turnout.routing.reductions import sum_dtype
from turnout.routing.router import SMALLEST_SUM
from turnout.routing.routing import NO_EXPERT, Routing, with_drops


def _by_position(routing: Routing) -> Tensor:
    return torch.arange(routing.experts.numel(), device=routing.experts.device)


def _first_choices_first(routing: Routing) -> Tensor:
    return _by_position(routing).view(-1, routing.top_k).T.flatten()


def _by_probability(routing: Routing) -> Tensor:
    chosen_probs = routing.probs.detach().gather(-1, routing.experts.clamp(min=0))
    return chosen_probs.flatten().argsort(descending=True, stable=True)


# Each gives the flat indices of a routing's choices, in the order in which they claim capacity slots.
DROP_ORDERS: dict[str, Callable[[Routing], Tensor]] = {
    "position": _by_position,
    "first_choices": _first_choices_first,
    "probability": _by_probability,
}


def check_capacity(factor: float, order: str) -> None:
    if not 0 < factor < math.inf:
        raise ValueError(f"capacity_factor must be a finite number above 0, or None, got {factor}")
    if order not in DROP_ORDERS:
        raise ValueError(f"unknown drop_order {order!r}: choose from {', '.join(DROP_ORDERS)}")


def within_capacity(routing: Routing, top_k: int, factor: float, order: str) -> Routing:
    """Drop each expert's choices beyond ceil(`factor`·T·k/E) capacity slots, for a call of T real tokens."""
    check_capacity(factor, order)
    queue = DROP_ORDERS[order](routing)
    wanted, by_expert = routing.kept_experts.flatten()[queue].sort(stable=True)
    places = torch.arange(len(wanted), device=wanted.device) - torch.searchsorted(wanted, wanted)
    overflows = (places >= _capacity(routing, factor * top_k / routing.num_experts)) & (wanted != NO_EXPERT)
    dropped = torch.zeros_like(overflows).scatter(0, queue[by_expert], overflows)
    return with_drops(routing, dropped.view(routing.experts.shape))


def renormalized_after_drops(routing: Routing) -> Routing:
    """Scale up each token's remaining gates, to make up for the probability of its dropped choices."""
    if routing.dropped is None:
        return routing
    probs = routing.probs.gather(-1, routing.experts.clamp(min=0))
    probs = probs.masked_fill(routing.experts == NO_EXPERT, 0)
    chosen, kept = probs.sum(-1, keepdim=True), probs.masked_fill(routing.dropped, 0).sum(-1, keepdim=True)
    return replace(routing, gates=routing.gates / kept.clamp(min=SMALLEST_SUM) * chosen)


def _capacity(routing: Routing, per_token: float) -> Tensor:
    experts, dtype = routing.experts, sum_dtype(routing.experts.device)
    tokens = experts.new_full((), experts.shape[:-1].numel()) if routing.mask is None else routing.mask.sum()
    # 1.1 * 50 is a little over 55 in binary, and must not round up to 56.
    return (tokens.to(dtype) * (per_token * (1 - 4 * torch.finfo(dtype).eps))).ceil()
