"""Helpers that check and divide sizes. They stand apart so that the MoE layer loads without pydantic."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral


@dataclass(frozen=True)
class CacheGrowth:
    """One sequence's KV cache in bytes: a fixed `state`, plus more for each of its last `window` tokens."""

    state: int
    per_token: float
    window: int | None

    def bytes_at(self, tokens: int) -> int:
        return self.state + round(self.per_token * min(tokens, self.window or tokens))


def check_sizes(*, least: int = 1, **sizes: object) -> None:
    for name, size in sizes.items():
        if not isinstance(size, Integral) or isinstance(size, bool) or int(size) < least:
            raise ValueError(f"{name} must be a whole number of at least {least}, got {size!r}")


def check_multiples(**sizes: int) -> None:
    """Check that each size is a multiple of the next."""
    check_sizes(**sizes)
    for (name, size), (next_name, next_size) in pairwise(sizes.items()):
        if size % next_size:
            raise ValueError(f"{name} ({size}) must be a multiple of {next_name} ({next_size})")


def shares(wanted: Sequence[int], budget: int) -> list[int]:
    """Split `budget` as equally as possible, with no share above what is `wanted`."""
    given = [0] * len(wanted)
    for served, index in enumerate(sorted(range(len(wanted)), key=lambda index: wanted[index])):
        given[index] = min(wanted[index], budget // (len(wanted) - served))
        budget -= given[index]
    return given


def share_of(whole: int, share: float, unit: int = 1) -> int:
    """Round `share` of `whole` to the nearest multiple of `unit`, with ties going up."""
    return min(whole, int(whole * share / unit + 0.5) * unit)
