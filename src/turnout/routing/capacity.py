"""A limit on the choices that each expert takes in one call."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from turnout.routing.routing import NO_EXPERT, Routing, with_drops
from turnout.routing.sums import sum_dtype


def _by_position(routing: Routing) -> Tensor:
    return torch.arange(routing.experts.numel(), device=routing.experts.device)


def _first_choices_first(routing: Routing) -> Tensor:
    return _by_position(routing).view(-1, routing.top_k).T.flatten()


def _by_probability(routing: Routing) -> Tensor:
    chances = routing.probs.detach().gather(-1, routing.experts.clamp(min=0))
    return chances.flatten().argsort(descending=True, stable=True)


# Each gives the flat slots of a routing in the order in which they are seated.
DROP_ORDERS: dict[str, Callable[[Routing], Tensor]] = {
    "position": _by_position,
    "first_choices": _first_choices_first,
    "probability": _by_probability,
}


@dataclass(frozen=True)
class Capacity:
    """Each expert seats ceil(`factor`·T·k/E) choices, T being the call's real tokens, and drops the rest."""

    factor: float
    order: str

    def __post_init__(self) -> None:
        if not 0 < self.factor < math.inf:
            raise ValueError(f"capacity_factor must be a finite number above 0, or None, got {self.factor}")
        if self.order not in DROP_ORDERS:
            raise ValueError(f"unknown drop_order {self.order!r}: choose from {', '.join(DROP_ORDERS)}")

    def limit(self, routing: Routing, top_k: int) -> Routing:
        experts = routing.kept_experts.flatten()
        queue = DROP_ORDERS[self.order](routing)
        wanted, by_expert = experts[queue].sort(stable=True)
        seats = torch.arange(len(wanted), device=wanted.device) - torch.searchsorted(wanted, wanted)
        overflows = (seats >= self._seats(routing, top_k)) & (wanted != NO_EXPERT)
        dropped = torch.zeros_like(overflows).scatter(0, queue[by_expert], overflows)
        return with_drops(routing, dropped.view(routing.experts.shape))

    def _seats(self, routing: Routing, top_k: int) -> Tensor:
        wide, mask = sum_dtype(routing.experts.device), routing.mask
        tokens = (
            routing.experts.new_full((), routing.experts.shape[:-1].numel()) if mask is None else mask.sum()
        )
        # 1.1 * 10 is a little over 11 in binary, and must not round up to 12.
        margin = 1 - 4 * torch.finfo(wide).eps
        return (tokens.to(wide) * (margin * self.factor * top_k / routing.num_experts)).ceil()
