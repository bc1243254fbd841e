"""Dispatch and combine: how tokens reach their experts, and how the results come back."""

from collections.abc import Callable
from typing import Protocol

from jaxtyping import Float, Int64
from torch import Tensor

from turnout._torch_internals import assert_on_device
from turnout.formats.precision import upcast
from turnout.layer.experts import ExpertBank
from turnout.routing.routing import NO_EXPERT


class Dispatcher(Protocol):
    @property
    def expert_ranks(self) -> list[int] | None:
        """The rank that holds each expert. None without expert parallelism."""

    def start(
        self,
        bank: ExpertBank,
        rows: Float[Tensor, "tokens width"],
        experts: Int64[Tensor, "tokens slots"],
        gates: Float[Tensor, "tokens slots"],
        top_k: int,
    ) -> Callable[[], Float[Tensor, "tokens width"]]:
        """Dispatch the tokens, and return a function that waits for their gate-weighted expert outputs.

        There may be more slots than `top_k`, if a token fills that many on average.
        """


class LocalDispatcher:
    """The dispatcher for experts that are all in this process."""

    expert_ranks = None

    def start(
        self, bank: ExpertBank, rows: Tensor, experts: Tensor, gates: Tensor, top_k: int
    ) -> Callable[[], Tensor]:
        if experts.shape[1] == top_k:
            y = bank(rows, experts, gates)
        else:
            most_pairs = min(len(rows) * top_k + experts.shape[1], experts.numel())
            y = run_pairs(bank, rows, experts, gates, most_pairs)
        return lambda: y


def run_pairs(bank: ExpertBank, rows: Tensor, experts: Tensor, gates: Tensor, most_pairs: int) -> Tensor:
    """Run the experts on only the filled (token, expert) slots, to save memory when most are empty."""
    is_pair = (experts != NO_EXPERT).flatten()
    assert_on_device(is_pair.sum() <= most_pairs, "the tokens took more than top_k experts on average")
    slots = is_pair.nonzero_static(size=most_pairs)
    tokens = slots[:, 0].clamp(min=0) // experts.shape[1]
    experts = experts.flatten()[slots].masked_fill(slots < 0, NO_EXPERT)
    outputs = bank(rows.index_select(0, tokens), experts, gates.flatten()[slots])
    terms = upcast(outputs)
    return terms.new_zeros(rows.shape).index_add(0, tokens, terms).to(outputs.dtype)
