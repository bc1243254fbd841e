"""A run's metrics, downsampled to what a chart can show."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from turnout.train.metrics import StepMetrics

MOST_POINTS, _RECENT_STEPS = 400, 100


@dataclass
class History:
    """A run's training curves. Each point is the mean of `span` steps, and the last of up to that many."""

    first: StepMetrics
    best: StepMetrics  # by training loss
    last: StepMetrics
    recent_losses: list[float]  # of the last steps, not averaged
    span: int
    steps: NDArray[np.float64]
    losses: NDArray[np.float64]
    scores: NDArray[np.float64]  # [layers, points]
    max_loads: NDArray[np.float64]
    validation: dict[int, float] = field(default_factory=dict)

    @classmethod
    def of(cls, rows: Iterable[StepMetrics]) -> "History | None":
        """Downsample the rows in one pass and bounded memory. Return None if there are none."""
        sums: list[NDArray[np.float64]] = []  # each starts with its number of steps
        span, validation, first, best, row = 1, {}, None, None, None
        recent: deque[float] = deque(maxlen=_RECENT_STEPS)
        for row in rows:
            recent.append(row.loss)
            first, best = first or row, best if best and best.loss <= row.loss else row
            values = np.array([1, row.step, row.loss, *row.scores, *row.max_loads])
            if len(row.scores) != len(row.max_loads) or (sums and len(values) != len(sums[0])):
                raise ValueError(f"step {row.step} does not have one score and max_load for each MoE layer")
            if len(sums) == MOST_POINTS and sums[-1][0] == span:
                sums, span = [a + b for a, b in zip(sums[::2], sums[1::2], strict=True)], 2 * span
            if sums and sums[-1][0] < span:
                sums[-1] += values
            else:
                sums.append(values)
            if row.val_loss is not None:
                validation[row.step] = row.val_loss
        if not (first and best and row):
            return None
        sizes, *totals = np.array(sums).T
        means = np.array(totals) / sizes
        scores, max_loads = np.split(means[2:], 2)
        return cls(first, best, row, list(recent), span, means[0], means[1], scores, max_loads, validation)
