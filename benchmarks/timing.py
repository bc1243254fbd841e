"""Timing on a noisy machine: contestants take turns, so that a slow spell falls on all of them."""

import statistics
import time
from collections.abc import Callable, Mapping


def seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def interleaved(contestants: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Each contestant's seconds in every round, after one round to warm up."""
    times: dict[str, list[float]] = {name: [] for name in contestants}
    for round_number in range(rounds + 1):
        order = list(contestants) if round_number % 2 else list(contestants)[::-1]
        for name in order:
            times[name].append(seconds(contestants[name]))
    return {name: samples[1:] for name, samples in times.items()}


def medians(contestants: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    return {name: statistics.median(times) for name, times in interleaved(contestants, rounds).items()}


def paired_ratio(first: Callable[[], object], second: Callable[[], object], budget: float) -> float:
    """The median of first/second over neighbouring calls, which resolves a few percent under noise."""
    pair = {"first": first, "second": second}
    rounds = max(9, round(budget / sum(medians(pair, 1).values())))
    return statistics.median(a / b for a, b in zip(*interleaved(pair, rounds).values(), strict=True))
