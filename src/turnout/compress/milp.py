"""The search's integer program (MILP): one candidate for each part, for the least loss within limits."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import Bounds, LinearConstraint, milp

_TIME_LIMIT = 120  # seconds. Past it, the best that has been found is taken.
_STDOUT = 1
_INFEASIBLE = 2  # scipy's status
_LARGEST_LOSS = 1e7  # the solver's tolerances are absolute


def solve(
    losses: Sequence[Sequence[float]],
    sizes: Sequence[Sequence[Sequence[int]]],
    limits: Sequence[int],
    gap: float = 0,
) -> list[int] | None:
    """Return the index of each part's best candidate, or None if nothing fits.

    Args:
        losses: by part and candidate.
        sizes: by part, candidate and limit.
        gap: the share by which the loss may exceed the least.
    """
    part_losses = [np.array(part, float) for part in losses]
    part_sizes = [np.array(part, np.int64) for part in sizes]
    kept = [_undominated(*part) for part in zip(part_losses, part_sizes, strict=True)]
    # There is a binary variable for each kept candidate. Losses and sizes count from their part's least.
    parts = np.concatenate([np.full(len(rows), number) for number, rows in enumerate(kept)])
    loss = np.concatenate([part[rows] - part.min() for part, rows in zip(part_losses, kept, strict=True)])
    size = np.concatenate([part[rows] - part.min(0) for part, rows in zip(part_sizes, kept, strict=True)]).T
    room = np.array(limits) - sum(part.min(0) for part in part_sizes)
    units = np.maximum(size.max(1), 1)
    one_of_each = LinearConstraint(parts == np.arange(len(kept))[:, None], 1, 1)
    margin = np.zeros_like(room)
    while True:
        result = _quiet_milp(
            loss * (_LARGEST_LOSS / (loss.max() or 1)),
            integrality=np.ones(len(loss)),
            bounds=Bounds(0, 1),
            constraints=[one_of_each, LinearConstraint(size / units[:, None], ub=(room - margin) / units)],
            options={"mip_rel_gap": gap, "time_limit": _TIME_LIMIT},
        )
        if result.x is None and result.status != _INFEASIBLE:
            raise TimeoutError(f"the integer program found no answer: {result.message}")
        if result.x is None:
            return None
        chosen = result.x > 0.5
        if not (excess := np.maximum(size[:, chosen].sum(1) - room, 0)).any():
            return np.concatenate(kept)[chosen].tolist()
        margin = 2 * margin + excess  # it passed a limit by less than its tolerance


def _quiet_milp(*arguments: Any, **options: Any) -> Any:
    """Call `milp` with stdout silenced: HiGHS prints whatever its options, and stdout may be for JSON."""
    kept = os.dup(_STDOUT)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), _STDOUT)
        return milp(*arguments, **options)
    finally:
        os.dup2(kept, _STDOUT)
        os.close(kept)


def _undominated(losses: NDArray[np.float64], sizes: NDArray[np.int64]) -> NDArray[np.intp]:
    """The Pareto front: candidates that no other matches in every respect. Of equals, the first stays."""
    table = np.column_stack([losses, sizes])
    no_worse = (table[:, None] <= table[None]).all(-1)
    return np.flatnonzero(~(no_worse & (~no_worse.T | np.tri(len(table), k=-1, dtype=bool).T)).any(0))
