"""Expert placement: choose the rank that holds each expert, so that the busiest rank does least."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from turnout._sizes import check_sizes
from turnout.record.layer import LayerRecord
from turnout.record.record import Record

SEARCH_STEPS = 200_000
_MOST_EXPERTS_SEARCHED = 32  # with more, swaps alone come close to the mean


def plan_placement(record: Record, ranks: int) -> dict[str, list[int]]:
    """Choose a rank for each expert, by layer name, to even out the load. Every rank gets equally many.

    The load is the choices that ran. The result is never worse than the record's own placement, or than
    the experts in their order. It is the best there is for up to 16 experts, and a local optimum beyond.
    """
    check_sizes(ranks=ranks)
    return {layer.name: layer_placement(layer, ranks) for layer in record.layers}


def layer_placement(layer: LayerRecord, ranks: int, steps: int = SEARCH_STEPS) -> list[int]:
    check_divides(layer.num_experts, ranks)
    loads, per_rank = np.array(layer.kept, np.int64), layer.num_experts // ranks
    in_order = [expert // per_rank for expert in range(layer.num_experts)]
    present = layer.expert_ranks if sorted(layer.expert_ranks or ()) == in_order else None
    # The first of equals wins, which moves the fewest experts.
    starts = (present or in_order, in_order, _heaviest_first(loads, ranks))
    best = min((_swapped(loads, start) for start in starts), key=lambda homes: _peak(loads, homes))
    if layer.num_experts > _MOST_EXPERTS_SEARCHED:
        return best
    return _searched(layer.kept, ranks, _peak(loads, best), steps) or best


def check_divides(num_experts: int, ranks: int) -> None:
    if num_experts % ranks:
        fitting = [size for size in range(1, min(num_experts, 2 * ranks) + 1) if num_experts % size == 0]
        raise ValueError(
            f"{num_experts} experts cannot be spread evenly over {ranks} ranks: "
            f"the number of ranks must divide them, as {', '.join(map(str, fitting[-3:]))} would"
        )


def _peak(loads: NDArray[np.int64], homes: Sequence[int]) -> int:
    return int(np.bincount(homes, loads).max())


def _heaviest_first(loads: NDArray[np.int64], ranks: int) -> list[int]:
    """Place the experts greedily, heaviest first, each on the least busy rank that has room."""
    totals, room, homes = np.zeros(ranks), np.full(ranks, len(loads) // ranks), [0] * len(loads)
    for expert in np.argsort(-loads, kind="stable"):
        homes[expert] = rank = int(np.where(room > 0, totals, np.inf).argmin())
        totals[rank] += loads[expert]
        room[rank] -= 1
    return homes


def _swapped(loads: NDArray[np.int64], start: Sequence[int]) -> list[int]:
    """Swap one of the busiest rank's experts for a lighter one, for as long as that helps."""
    homes = np.array(start)
    while True:
        totals = np.bincount(homes, loads)
        peak, busiest = totals.max(), np.flatnonzero(homes == totals.argmax())
        shed = loads[busiest, None] - loads
        peaks = np.maximum(peak - shed, totals[homes] + shed)
        row, other = divmod(int(peaks.argmin()), len(loads))
        if peaks[row, other] >= peak:
            return homes.tolist()
        homes[[busiest[row], other]] = homes[[other, busiest[row]]]


def _searched(loads: Sequence[int], ranks: int, peak: int, steps: int) -> list[int] | None:
    """Search by branch and bound for a placement whose busiest rank has a load below `peak`.

    The search is limited by `steps` rather than by time, so that all ranks get the same result.
    """
    order = sorted(range(len(loads)), key=lambda expert: -loads[expert])
    lightest = np.cumsum([0, *sorted(loads)]).tolist()
    totals, room, homes = [0] * ranks, [len(loads) // ranks] * ranks, [0] * len(loads)
    best = None

    def place(placed: int) -> None:
        nonlocal best, peak, steps
        steps -= 1
        if steps < 0 or max(totals) >= peak or (peak - 1) * ranks < lightest[-1]:
            return
        if placed == len(loads):
            best, peak = homes.copy(), max(totals)
            return
        expert = order[placed]
        alike = {(totals[rank], room[rank]): rank for rank in range(ranks) if room[rank]}
        for (total, free), rank in sorted(alike.items()):
            if total + loads[expert] + lightest[free - 1] < peak:
                homes[expert], totals[rank], room[rank] = rank, total + loads[expert], free - 1
                place(placed + 1)
                totals[rank], room[rank] = total, free

    place(0)
    return best
