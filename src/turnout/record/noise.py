"""Bounds on what random routing would reach, where each token takes k of the E experts independently.

`tests` is the number of comparisons to correct for (Bonferroni), such as the experts of all layers.
"""

import math
from bisect import bisect_left
from functools import lru_cache

from scipy.special import betainc

FALSE_ALARMS = 1e-4  # of each kind of finding, in a whole record


@lru_cache(maxsize=256)
def most_by_chance(trials: int, rate: float, tests: int) -> int:
    """The binomial count that is exceeded with probability at most `FALSE_ALARMS / tests`."""
    if not 0 < rate < 1:
        return trials if rate > 0 else 0

    def is_rarely_passed(count: int) -> bool:
        return bool(betainc(count + 1, trials - count, rate) <= FALSE_ALARMS / tests)

    return bisect_left(range(trials), True, key=is_rarely_passed)


def fewest_by_chance(trials: int, rate: float, tests: int) -> int:
    return trials - most_by_chance(trials, 1 - rate, tests)


def most_unused_by_chance(tokens: int, num_experts: int, rate: float, tests: int) -> int:
    """Bound how many experts random routing leaves unused. The binomial model used is conservative."""
    return most_by_chance(num_experts, (1 - rate) ** tokens, tests)


def most_matches_by_chance(pairs: int, num_experts: int, top_k: int, crowding: float, tests: int) -> float:
    """Bound how many experts `pairs` pairs of tokens have in common, at `crowding` times the even rate.

    Within one set of tokens this is a shifted χ² with E - 1 degrees of freedom, and the bound is Laurent and
    Massart's (2000). Several sets have a lighter tail. The last term covers very small sets.
    """
    rate, surprise = top_k / num_experts, math.log(tests / FALSE_ALARMS)
    freedom = max(num_experts - 1, 1)
    variance = pairs * (crowding * top_k * (1 - rate)) ** 2 / freedom
    margin = math.sqrt(2 * variance * surprise) + surprise * (math.sqrt(2 * variance / freedom) + top_k)
    return pairs * top_k * rate * crowding + margin


def variation(tokens: int, rate: float) -> float:
    """The coefficient of variation of an expert's count under random routing."""
    return math.sqrt((1 - rate) / (tokens * rate))
