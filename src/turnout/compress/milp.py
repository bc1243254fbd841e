"""The integer program: one candidate of each part, with the least loss that stays within the limits."""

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
    """The number of each part's candidate, or None if nothing fits.

    Args:
        losses: by part and candidate.
        sizes: by part, candidate and limit.
        gap: the share by which the loss may exceed the least.
    """
    own_losses, own_sizes = (
        [np.array(own, float) for own in losses],
        [np.array(own, np.int64) for own in sizes],
    )
    kept = [_undominated(*part) for part in zip(own_losses, own_sizes, strict=True)]
    parts = np.concatenate([np.full(len(own), part) for part, own in enumerate(kept)])
    loss = np.concatenate([own[some] - own.min() for own, some in zip(own_losses, kept, strict=True)])
    size = np.concatenate([own[some] - own.min(0) for own, some in zip(own_sizes, kept, strict=True)]).T
    room = np.array(limits) - sum(own.min(0) for own in own_sizes)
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
    """HiGHS prints some messages whatever its options, and standard output may be meant for JSON."""
    kept = os.dup(_STDOUT)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), _STDOUT)
        return milp(*arguments, **options)
    finally:
        os.dup2(kept, _STDOUT)
        os.close(kept)


def _undominated(losses: NDArray[np.float64], sizes: NDArray[np.int64]) -> NDArray[np.intp]:
    """Those that no other matches in every respect. Of equals, the first stays."""
    table = np.column_stack([losses, sizes])
    no_worse = (table[:, None] <= table[None]).all(-1)
    return np.flatnonzero(~(no_worse & (~no_worse.T | np.tri(len(table), k=-1, dtype=bool).T)).any(0))
