"""Expert specialisation: each expert's domains and typical tokens, and which are chosen together."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import gammainc

from turnout.record.noise import FALSE_ALARMS
from turnout.record.record import Record

Choices = NDArray[np.signedinteger]  # [tokens, top_k], with -1 for none
_TYPICAL_ODDS = 20  # against an unbiased expert having any typical token


class Pair(NamedTuple):
    """Two experts chosen together for `tokens` tokens: `lift` times as often as if they were independent."""

    first: int
    second: int
    tokens: int
    lift: float


def specialisation(record: Record) -> tuple[list[float], list[float]]:
    """Measure how much expert load differs between domains, per layer, as a total variation distance.

    That is the share of routing choices that would have to move for all domains to load the experts alike.
    The second list is its expected value under random routing.
    """
    measured, by_chance = [], []
    for index, layer in enumerate(record.layers):
        parts = [domain.layers[index] for domain in record.domains.values()]
        tokens, choices = max(layer.tokens, 1), max(sum(layer.counts), 1)
        sizes = np.array([part.tokens for part in parts], float)[:, None]
        rates = np.array(layer.counts, float) / tokens
        surplus = np.array([part.counts for part in parts], float) - sizes * rates
        variances = (sizes * (1 - sizes / tokens) * rates * (1 - rates)).clip(min=0)
        measured.append(np.abs(surplus).sum() / (2 * choices))
        by_chance.append(np.sqrt(2 * variances / math.pi).sum() / (2 * choices))
    return measured, by_chance


def frequent_pairs(choices: Choices, num_experts: int, most: int) -> list[Pair]:
    """Find up to `most` expert pairs chosen together more often than by chance, most significant first."""
    tokens, experts = (choices >= 0).nonzero()[0], choices[choices >= 0]
    ones = np.ones(len(tokens), np.int64)
    visits = sparse.csr_array((ones, (tokens, experts)), (len(choices), num_experts))
    pairs = sparse.triu(visits.T @ visits, 1)
    if not pairs.nnz:
        return []
    first, second, together = pairs.row, pairs.col, pairs.data
    expected = _independent_pairs(np.bincount(experts), int(together.sum()), first, second)
    surprise = _surprise(together, expected)
    candidates = np.flatnonzero(surprise > 2)  # sorting the rest would take most of the time
    best = candidates[np.argsort(-surprise[candidates], kind="stable")[:most]]
    poisson_tails = gammainc(together[best], expected[best])
    stands_out = poisson_tails < FALSE_ALARMS / math.comb(num_experts, 2)
    return [
        Pair(int(first[i]), int(second[i]), int(together[i]), float(together[i] / expected[i]))
        for i in best[stands_out]
    ]


def _surprise(counts: NDArray[np.int64], expected: NDArray[np.float64]) -> NDArray[np.float64]:
    """Approximate -log P(count at least this high) under a Poisson distribution with mean `expected`."""
    return np.where(counts > expected, counts * np.log(counts / expected) - counts + expected, 0)


def _independent_pairs(
    counts: NDArray[np.int64], pairs: int, first: NDArray[np.int64], second: NDArray[np.int64]
) -> NDArray[np.float64]:
    """Fit the pair counts wᵢ·wⱼ (i ≠ j) expected if experts were chosen independently at their loads."""
    targets = counts * (2 * pairs / counts.sum())
    weights = targets / math.sqrt(2 * pairs)
    for _ in range(50):
        weights = np.sqrt(weights * targets / (weights.sum() - weights))
    return weights[first] * weights[second]


def typical_tokens(choices: Choices, words: NDArray[np.intp], num_experts: int, most: int) -> list[list[int]]:
    """For each expert, list the tokens routed to it more often than by chance, the most significant first.

    `words` is an id for each token's text, or -1 to skip it. A word must reach the expert at least twice.
    """
    counted = (choices >= 0) & (words >= 0)[:, None]
    experts = choices[counted].astype(np.int64)
    visitors = np.broadcast_to(words[:, None], choices.shape)[counted]
    vocabulary = int(words.max(initial=0)) + 1
    codes, visits = np.unique(experts * vocabulary + visitors, return_counts=True)
    expert, word = np.divmod(codes, vocabulary)
    expected = np.bincount(experts)[expert] * np.bincount(visitors)[word] / len(experts)
    surprise = _surprise(visits, expected)
    order = np.lexsort((-surprise, expert))
    order = order[((visits > 1) & (surprise > math.log(_TYPICAL_ODDS * vocabulary)))[order]]
    bounds = np.searchsorted(expert[order], np.arange(1, num_experts))
    return [ranked[:most].tolist() for ranked in np.split(word[order], bounds)]
