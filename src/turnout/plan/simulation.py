"""Simulate how many tokens each expert gets in a batch: under random routing, or from a routing record."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from turnout.plan.shape import ExpertLayers
from turnout.record.layer import LayerRecord

Batches = NDArray[np.float64]  # [batches, experts]

_DRAWS, _MOST_BATCHES = 1 << 22, 2048  # in one call, which takes a fraction of a second
_LARGEST_URN = 10**9  # numpy's limit for a hypergeometric draw


class Routings(Protocol):
    def batches(self, layers: ExpertLayers, sizes: Sequence[int]) -> list[Batches]:
        """Sample tokens per expert for each batch size in `sizes` (in tokens), with a fixed seed."""

    def touched(self, layers: ExpertLayers, tokens: int) -> float:
        """The expected number of experts that get at least one token in a batch of `tokens`."""


class Unbiased:
    """Random routing: each token takes k different experts at random."""

    def batches(self, layers: ExpertLayers, sizes: Sequence[int]) -> list[Batches]:
        """Draw the counts expert by expert, at a cost that does not grow with the tokens.

        A token that still lacks j of the m experts left takes the next with probability j/m, so only the
        number of tokens for each j is kept.
        """
        random, top_k = np.random.default_rng(0), layers.top_k
        repeats = _repeats(layers.num_experts * top_k, len(sizes))
        lacking = np.zeros((top_k + 1, len(sizes) * repeats), np.int64)
        lacking[top_k] = np.repeat(sizes, repeats)
        wants, counts = np.arange(1, top_k + 1)[:, None], np.empty((layers.num_experts, lacking.shape[1]))
        for left, count in zip(range(layers.num_experts, 0, -1), counts, strict=True):
            takers = random.binomial(lacking[1:], np.minimum(wants / left, 1))
            lacking[1:] -= takers
            lacking[:-1] += takers
            count[:] = takers.sum(0)
        return np.split(counts.T, len(sizes))

    def touched(self, layers: ExpertLayers, tokens: int) -> float:
        return layers.num_experts * (1 - (1 - layers.ratio) ** tokens)


@dataclass(frozen=True)
class Measured:
    """Routing drawn from a record's tokens, so a batch as large as the record has exactly its load.

    With a `placement`, a layer's experts come in the order of their ranks.
    """

    records: Sequence[LayerRecord]
    placement: Mapping[str, Sequence[int]] = field(default_factory=dict)

    def batches(self, layers: ExpertLayers, sizes: Sequence[int]) -> list[Batches]:
        random, records = np.random.default_rng(0), self.like(layers)
        repeats = max(1, _repeats(layers.num_experts, len(sizes)) // len(records))
        draws = ([self._drawn(layer, size, repeats, random) for layer in records] for size in sizes)
        return [np.concatenate(by_layer) for by_layer in draws]

    def touched(self, layers: ExpertLayers, tokens: int) -> float:
        rates = np.array([np.divide(layer.counts, layer.tokens) for layer in self.like(layers)])
        return float((1 - (1 - rates.clip(max=1)) ** tokens).sum(1).mean())

    def like(self, layers: ExpertLayers) -> list[LayerRecord]:
        wanted = (layers.num_experts, layers.top_k)
        return [layer for layer in self.records if (layer.num_experts, layer.top_k) == wanted]

    def _drawn(self, record: LayerRecord, tokens: int, repeats: int, random: np.random.Generator) -> Batches:
        """Draw each expert's count independently, as a record does not say which were chosen together."""
        counts = np.minimum(record.counts, record.tokens)
        if record.name in self.placement:
            counts = counts[np.argsort(self.placement[record.name], kind="stable")]
        size = (repeats, len(counts))
        if tokens >= record.tokens:
            return np.broadcast_to(_scaled_up(counts, record.tokens, tokens), size)
        if record.tokens >= _LARGEST_URN:
            return random.binomial(tokens, counts / record.tokens, size).astype(np.float64)
        return random.hypergeometric(counts, record.tokens - counts, tokens, size).astype(np.float64)


def _scaled_up(counts: NDArray[np.int64], recorded: int, tokens: int) -> Batches:
    """Scale counts up to a larger batch, removing the sampling noise that such a batch would not have."""
    lost_noise = (counts * (1 - counts / recorded)).mean() * (1 - recorded / tokens)
    kept = math.sqrt(max(1 - lost_noise / counts.var(), 0)) if counts.var() else 0
    return (counts.mean() + kept * (counts - counts.mean())) * (tokens / recorded)


def _repeats(draws: int, sizes: int) -> int:
    return max(1, min(_DRAWS // draws, _MOST_BATCHES) // sizes)


def by_device(batches: Batches, devices: int) -> Batches:
    """Sum the counts by device. Each holds consecutive experts, split as evenly as possible."""
    return np.add.reduceat(batches, np.arange(devices) * batches.shape[1] // devices, axis=1)


def straggler_factors(batches: Batches) -> NDArray[np.float64]:
    """Each batch's straggler factor: the busiest expert's or device's token count over the mean."""
    means = batches.mean(1)
    return np.divide(batches.max(1), means, out=np.ones_like(means), where=means > 0)
