"""Cutting tokens into context-length windows: shuffled for training, or in order for evaluation."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction

import numpy as np
import torch
from jaxtyping import Int64
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from turnout.data.corpus import Tokens
from turnout.data.shards import Joined


def consecutive_windows(tokens: Tokens, context: int, opening: Sequence[int]) -> Iterator[Tokens]:
    """Cut tokens into windows that each start with `opening`. The last may be shorter."""
    size, prefix = context - len(opening), np.array(opening, int)
    return (np.concatenate([prefix, tokens[start : start + size]]) for start in range(0, len(tokens), size))


def padded_batch(windows: Iterable[Tokens], padding: int = -1) -> Int64[Tensor, "batch length"]:
    rows = [torch.from_numpy(np.array(window, np.int64)) for window in windows]
    return pad_sequence(rows, batch_first=True, padding_value=padding)


def spread_window_starts(
    domains: Iterable[Tokens], context: int, max_tokens: int | None
) -> list[NDArray[np.int64]]:
    """Pick windows with about `max_tokens` in all, evenly spread. Return their starts in each domain."""
    sizes = np.array([len(tokens) - 1 for tokens in domains])
    bounds = np.cumsum([0, *-(-sizes // context)])  # each domain's first window, among those of all
    total = bounds[-1]
    taken = total if max_tokens is None else min(total, max(1, int(total) * max_tokens // int(sizes.sum())))
    chosen = ((np.arange(taken) + 0.5) * (total / taken)).astype(np.int64)
    parts = np.split(chosen, np.searchsorted(chosen, bounds[1:-1]))
    return [(part - first) * context for part, first in zip(parts, bounds[:-1], strict=True)]


class TrainingWindows:
    """Endless shuffled training windows. Window n depends only on n and the seed, so resuming needs no state.

    Each epoch cuts the text at a new offset and visits every window once. `opening` starts each.
    """

    def __init__(self, parts: Sequence[Tokens], context: int, seed: int, opening: Sequence[int] = ()) -> None:
        context -= len(opening)
        self._context, self._seed, self._opening = context, seed, np.array(opening, int)
        self._text = Joined(parts)
        self.tokens = len(self._text)
        if self.tokens <= context:
            raise ValueError(
                f"the text is too short: it leaves {self.tokens} tokens for training, and one window of "
                f"context {context} needs {context + 1}"
            )
        self._per_epoch = (self.tokens - 1) // context

    def batch(self, first: int, count: int) -> Int64[Tensor, "count context_and_one"]:
        return padded_batch(map(self.window, range(first, first + count)))

    def window(self, number: int) -> Tokens:
        epoch, index = divmod(number, self._per_epoch)
        slack = self.tokens - self._per_epoch * self._context
        begin = self._hash(epoch) % slack + self._shuffled(index, epoch) * self._context
        return np.concatenate([self._opening, self._text[begin : begin + self._context + 1]])

    def _shuffled(self, index: int, epoch: int) -> int:
        """Map an index to its place in the epoch's shuffle. A Feistel network avoids storing the order."""
        side = math.isqrt(self._per_epoch - 1) + 1
        while True:
            row, column = divmod(index, side)
            for round_number in range(4):
                row, column = column, (row + self._hash(epoch, round_number, column)) % side
            if (index := row * side + column) < self._per_epoch:
                return index

    def _hash(self, *numbers: int) -> int:
        return int.from_bytes(hashlib.blake2b(repr((self._seed, *numbers)).encode(), digest_size=8).digest())


class MixedWindows:
    """Takes windows from several sources in turn, each in proportion to its weight. It needs no state."""

    def __init__(self, sources: Sequence[TrainingWindows], weights: Sequence[float]) -> None:
        self._sources, self.tokens = sources, sum(source.tokens for source in sources)
        exact = list(map(Fraction, weights))
        self._shares = [weight / sum(exact[at:]) for at, weight in enumerate(exact)]  # of what is still left

    def batch(self, first: int, count: int) -> Int64[Tensor, "count context_and_one"]:
        return padded_batch(map(self.window, range(first, first + count)))

    def window(self, number: int) -> Tokens:
        for source, share in zip(self._sources[:-1], self._shares, strict=False):
            if (taken := math.floor(number * share)) < math.floor((number + 1) * share):
                return source.window(taken)
            number -= taken
        return self._sources[-1].window(number)
