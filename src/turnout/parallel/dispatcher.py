"""The all-to-all dispatcher, which takes tokens to the ranks that hold their experts."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Int64
from torch import Tensor

from turnout.kernels.autocast import autocast_cast, autocast_dtype
from turnout.layer.dispatch import run_pairs
from turnout.layer.experts import ExpertBank
from turnout.parallel.exchange import Arrival, Channel, ExchangeFormat, Traffic, swap_headers
from turnout.parallel.layout import Layout
from turnout.routing.routing import NO_EXPERT, check_expert_range

_MOST_SLOTS_PER_PAIR = 3  # above this most slots are empty, so the token-expert pairs are packed first


@dataclass(frozen=True, eq=False)
class AllToAllDispatcher:
    """Sends each token and its gates once to each rank with one of its experts, and sums their outputs."""

    layout: Layout
    layer_number: int
    exchange_format: ExchangeFormat | None

    @property
    def expert_ranks(self) -> list[int]:
        return self.layout.expert_ranks

    @torch.compiler.disable  # the sizes depend on the routing
    def start(
        self, bank: ExpertBank, rows: Tensor, experts: Tensor, gates: Tensor, top_k: int
    ) -> Callable[[], Tensor]:
        layout = self.layout
        check_expert_range(experts, len(layout.expert_ranks))
        homes, numbers = layout.addresses(experts)
        if dtype := autocast_dtype(rows):
            rows = autocast_cast(rows, dtype)  # the experts would cast anyway, and this halves the bytes sent
        # The last column takes the empty slots.
        pairs = homes.new_zeros(len(rows), layout.size + 1).scatter_add_(1, homes, torch.ones_like(homes))
        traffic, arriving_pairs, rows_learn, gates_learn = self._agree(pairs[:, :-1], rows, gates)
        copies = _Copies.of(pairs[:, :-1] > 0, traffic, self.exchange_format)

        def for_each_copy(values: Tensor, elsewhere: int) -> Tensor:
            is_elsewhere = homes.index_select(0, copies.tokens) != copies.ranks[:, None]
            return values.index_select(0, copies.tokens).masked_fill(is_elsewhere, elsewhere)

        # Data parallelism averages the ranks' gradients, but an expert's is a sum over all their tokens.
        # Dividing on the way in and multiplying on the way out spares a pass over the weights' gradients.
        def scaled_back(arrive: Arrival) -> Arrival:
            return lambda: arrive().mul_(layout.size)

        back = traffic.reversed()
        rows_out = Channel(copies.spread, lambda grad: scaled_back(copies.collect(grad)), rows_learn)
        gates_out = Channel(traffic.send, lambda grad: scaled_back(back.send(grad)), gates_learn)
        arrivals = (
            rows_out.start(rows),
            traffic.send(for_each_copy(numbers, NO_EXPERT)),
            gates_out.start(for_each_copy(gates, 0)),
        )

        @torch.compiler.disable
        def finish() -> Tensor:
            rows_in, numbers_in, gates_in = (arrive() for arrive in arrivals)
            operands = (rows_in, numbers_in.long(), gates_in)
            if numbers_in.numel() > _MOST_SLOTS_PER_PAIR * arriving_pairs:
                sums = run_pairs(bank, *operands, arriving_pairs)
            else:
                sums = bank(*operands)
            home = Channel(copies.collect, lambda grad: copies.spread(grad / layout.size), sums.requires_grad)
            return home.start(sums)()

        return finish

    def _agree(
        self, pairs: Int64[Tensor, "tokens ranks"], rows: Tensor, gates: Tensor
    ) -> tuple[Traffic, int, bool, bool]:
        """Exchange split sizes. Return them, incoming token-expert pairs, and if rows and gates need grad."""
        learns, for_all = torch.is_grad_enabled(), partial(pairs.new_full, (self.layout.size,))
        facts = (self.layer_number, learns, learns and rows.requires_grad, learns and gates.requires_grad)
        headers = [pairs.count_nonzero(0), pairs.sum(0), for_all(rows.itemsize), *map(for_all, facts)]
        (sent, *_), (received, arriving, *by_rank) = swap_headers(headers, self.layout.group)
        itemsizes, layers, modes, rows_learn, gates_learn = by_rank
        for values, what in (
            (layers, "are in different MoE layers, numbered"),
            (modes, "differ in whether gradients are enabled:"),
            (itemsizes, "have tokens of different dtypes, with item sizes"),
        ):
            if len(set(values)) > 1:
                raise RuntimeError(
                    f"the ranks {what} {values}. Each must run every sharded layer alike, even with no tokens"
                )
        return Traffic(self.layout.group, sent, received), sum(arriving), any(rows_learn), any(gates_learn)


@dataclass(frozen=True)
class _Copies:
    """The indices for dispatch and combine: one copy of a token per destination rank, sorted by rank."""

    ranks: Int64[Tensor, " copies"]
    tokens: Int64[Tensor, " copies"]
    by_token: Int64[Tensor, " copies"]
    starts: Int64[Tensor, " tokens"]  # of each token's copies in `by_token`
    traffic: Traffic
    exchange_format: ExchangeFormat | None

    @classmethod
    def of(
        cls, visits: Bool[Tensor, "tokens ranks"], traffic: Traffic, exchange_format: ExchangeFormat | None
    ) -> "_Copies":
        ranks, tokens = visits.T.nonzero_static(size=sum(traffic.sent)).T.contiguous()
        counts = visits.sum(1)
        by_token = tokens.argsort(stable=True)
        return cls(ranks, tokens, by_token, counts.cumsum(0) - counts, traffic, exchange_format)

    def spread(self, rows: Tensor) -> Arrival:
        return self.traffic.send(rows.index_select(0, self.tokens), self.exchange_format)

    def collect(self, rows: Tensor) -> Arrival:  # the transpose of `spread`
        """Sum each token's returned copies. `embedding_bag` adds in order; `index_add` races on a GPU."""
        arrive = self.traffic.reversed().send(rows, self.exchange_format)
        return lambda: F.embedding_bag(self.by_token, arrive(), self.starts, mode="sum")
