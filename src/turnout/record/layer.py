"""`LayerRecord`: one MoE layer's routing statistics as sums, and the figures that follow from them."""

import math
from collections.abc import Sequence
from itertools import takewhile
from operator import add
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveInt,
    computed_field,
    field_serializer,
    model_validator,
)

# Derived figures are saved for readers of the file, and computed again on loading.
RECORD_CONFIG = ConfigDict(frozen=True, extra="ignore", ser_json_inf_nan="strings")
TIE_GAP = 0.1  # two logits are near-tied if they differ by less than this over E
_ROUNDED_ONE = 1.001
PER_EXPERT = ("counts", "kept", "prob_sums", "first_counts", "unbiased_counts")
_LONGEST_PLAIN_NAME = 16
_Count = Annotated[int, Field(ge=0, lt=1 << 63)]


class Detail(BaseModel):
    """Extra routing statistics that only findings need. The last three are 0 where the sequences are unknown.

    Those that need the router's scores are None in a record of chosen experts alone.

    Attributes:
        near_ties: the tokens whose last choice was near-tied with the next best expert.
        spread_sum: the standard deviation of a token's logits, summed over the tokens.
        pairs: the pairs of tokens that lie in one sequence.
        matches: the experts that both tokens of such a pair chose, summed over the pairs.
        sequence_score_sum: the load-balancing loss S of each token's sequence, summed over the tokens.
    """

    model_config = RECORD_CONFIG

    near_ties: _Count | None = 0
    spread_sum: float | None = 0.0
    pairs: _Count = 0
    matches: _Count = 0
    sequence_score_sum: float | None = 0.0

    def __add__(self, other: Self) -> Self:
        return self.model_copy(update={field: _sum(value, getattr(other, field)) for field, value in self})


class LayerRecord(BaseModel):
    """How one layer routed `tokens` tokens, not counting padding.

    Attributes:
        rule: the name of the routing rule.
        counts: how often each expert was chosen, before any capacity limit.
        kept: how many of those choices ran.
        unrouted_tokens: the tokens that got no expert: they chose none, or gave each a gate of 0. Those
            whose choices were dropped are not among them. None where that is unknown.
        prob_sums: each expert's probability, summed over the tokens. None for a log of counts or of chosen
            experts. The losses are then NaN, and null in JSON.
        first_counts, unbiased_counts: how often each expert had the largest logit, and one of the `top_k`
            largest. Other libraries' losses count these. None where they are unknown.
        z_sum: logsumexp(logits)², summed over the tokens.
        local_score_sum: the load-balancing loss S of each token's sequence or micro-batch, summed over the
            tokens. None unless the loss had such a scope.
        detail: None unless it was measured, as `seen.record(detail=True)` does.
        expert_ranks: the rank that held each expert. None unless they were sharded, and always alike.
    """

    model_config = RECORD_CONFIG

    name: str
    rule: str = "custom"
    num_experts: PositiveInt
    top_k: PositiveInt
    tokens: _Count
    counts: list[_Count]
    kept: list[_Count]
    unrouted_tokens: _Count | None = None
    prob_sums: list[float] | None
    first_counts: list[_Count] | None = None
    unbiased_counts: list[_Count] | None = None
    z_sum: float | None = 0.0
    local_score_sum: float | None = None
    detail: Detail | None = None
    expert_ranks: list[_Count] | None = None

    @computed_field
    @property
    def experts_per_token(self) -> float | None:
        """The mean number of experts that a token chose. Bare counts do not show it."""
        are_bare_counts = self.prob_sums is None and self.unrouted_tokens is None
        return None if are_bare_counts else self._mean(sum(self.counts))

    @computed_field
    @property
    def mean_probs(self) -> list[float] | None:
        """P: each expert's mean probability."""
        return self.prob_sums and [self._mean(total) for total in self.prob_sums]

    @computed_field
    @property
    def score(self) -> float:
        """The load-balancing loss S = E·Σ fᵢPᵢ (f: an expert's share of choices, P: its mean probability).

        Even load gives 1, but uneven load can too.
        """
        return self.score_with(self.counts)

    @computed_field
    @property
    def max_load(self) -> float:
        """The busiest expert's count over the mean count: 1 is even, and E/k is total collapse."""
        return max(self.counts) * self.num_experts / max(sum(self.counts), 1)

    @computed_field
    @property
    def z_loss(self) -> float:
        return math.nan if self.z_sum is None else self._mean(self.z_sum)

    @computed_field
    @property
    def rank_counts(self) -> list[int] | None:
        """The token-expert assignments that each rank processed, or None without expert parallelism."""
        if self.expert_ranks is None:
            return None
        totals = [0] * (max(self.expert_ranks) + 1)
        for rank, kept in zip(self.expert_ranks, self.kept, strict=True):
            totals[rank] += kept
        return totals

    @computed_field
    @property
    def straggler_factor(self) -> float | None:
        """The busiest rank's load over the mean: the slowdown relative to evenly loaded ranks."""
        counts = self.rank_counts
        return None if counts is None else max(counts) * len(counts) / max(sum(counts), 1)

    @field_serializer("score", "z_loss")
    def _null_if_unknown(self, loss: float) -> float | None:
        return None if self.prob_sums is None else loss  # in a file, NaN means that the router diverged

    @property
    def loads(self) -> list[float]:
        """Each expert's count over the mean count."""
        scale = self.num_experts / max(sum(self.counts), 1)
        return [count * scale for count in self.counts]

    @property
    def leaves_slots_empty(self) -> bool:
        """Whether the tokens are known to have chosen fewer than `top_k` experts each."""
        is_short = self.experts_per_token is not None and sum(self.counts) < self.tokens * self.top_k
        return is_short and self.rule != "expert_choice"  # whose `top_k` is a rounded mean

    @property
    def unused(self) -> int:
        """The number of experts that no token chose."""
        return self.counts.count(0)

    @property
    def dropped(self) -> int:
        """The number of token-expert assignments that were dropped."""
        return sum(self.counts) - sum(self.kept)

    def score_with(self, counts: Sequence[int]) -> float:
        """Compute the load-balancing loss S with f taken from these counts."""
        if (probs := self.mean_probs) is None:
            return math.nan
        overlap = sum(count * prob for count, prob in zip(counts, probs, strict=True))
        return self.num_experts * overlap / max(sum(counts), 1)

    def _mean(self, total: float) -> float:
        return total / max(self.tokens, 1)

    def __add__(self, other: Self) -> Self:
        for field in ("name", "rule", "num_experts", "top_k"):
            if (left := getattr(self, field)) != (right := getattr(other, field)):
                raise ValueError(f"cannot pool layers whose {field} differs: {left!r} and {right!r}")
        totals = ("tokens", "unrouted_tokens", "z_sum", "local_score_sum", "detail")
        sums = {field: _sum(getattr(self, field), getattr(other, field)) for field in totals}
        sums["expert_ranks"] = self.expert_ranks if self.expert_ranks == other.expert_ranks else None
        for field in PER_EXPERT:
            left, right = getattr(self, field), getattr(other, field)
            sums[field] = left and right and list(map(add, left, right))
        return self.model_copy(update=sums)

    @model_validator(mode="before")
    @classmethod
    def _accept_means(cls, fields: Any) -> Any:
        """Derive `prob_sums` from `mean_probs`, which is all that other programs may write."""
        match fields:
            case {"prob_sums": _}:
                return fields
            case {"mean_probs": [*means], "tokens": int(tokens) | float(tokens)} if tokens < 1 << 63:
                sums = [p * tokens if isinstance(p, int | float) else p for p in means]
                return {**fields, "prob_sums": sums}
        return fields

    @model_validator(mode="after")
    def _check_sums(self) -> Self:
        for field in (*PER_EXPERT, "expert_ranks"):
            if (values := getattr(self, field)) is not None and len(values) != self.num_experts:
                raise ValueError(f"{field} has {len(values)} entries for {self.num_experts} experts")
        if self.expert_ranks and max(self.expert_ranks) >= self.num_experts:
            raise ValueError(f"{self.num_experts} experts cannot fill ranks 0 to {max(self.expert_ranks)}")
        if self.top_k > self.num_experts:
            raise ValueError(f"top_k is {self.top_k}, but there are only {self.num_experts} experts")
        # Under expert choice, whose counts are all equal, `top_k` is a mean that each call rounds.
        if (choices := sum(self.counts)) > self.tokens * self.top_k and len(set(self.counts)) > 1:
            raise ValueError(f"{self.tokens} tokens cannot make {choices} choices at top_k {self.top_k}")
        if any(kept > count for kept, count in zip(self.kept, self.counts, strict=True)):
            raise ValueError("an expert kept more choices than it was given")
        if max(self.counts) > self.tokens:
            raise ValueError(f"{self.tokens} tokens cannot choose one expert {max(self.counts)} times")
        if (self.unrouted_tokens or 0) > self.tokens:
            raise ValueError(f"{self.unrouted_tokens} of {self.tokens} tokens cannot be unrouted")
        # NaN passes: a record must be able to describe a model that has diverged.
        if any(total < 0 or total > self.tokens * _ROUNDED_ONE for total in self.prob_sums or ()):
            raise ValueError("a mean probability is negative or above 1")
        return self


def _sum(left: Any, right: Any) -> Any:
    """Add two sums. The total is unknown (None) if either is."""
    return None if left is None or right is None else left + right


def short_names(names: Sequence[str]) -> dict[str, str]:
    """Drop the dotted parts that long layer names all begin or end with: "model.layers.3.mlp" gives "3"."""
    parts = [name.split(".") for name in names]
    if len(set(names)) < 2 or max(map(len, names)) <= _LONGEST_PLAIN_NAME:
        return {name: name for name in names}
    start = _shared_start(parts)
    end = _shared_start([part[start:][::-1] for part in parts])
    middles = (".".join(part[start : len(part) - end]) for part in parts)
    return {name: middle or name for name, middle in zip(names, middles, strict=True)}


def _shared_start(rows: list[list[str]]) -> int:
    return len(list(takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False))))
