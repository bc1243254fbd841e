"""Records from what serving engines dump: each expert's count of tokens, or each token's chosen experts."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from turnout.audit.logs.layers import Indices, Rows
from turnout.audit.logs.log import MOST_EXPERTS, Options
from turnout.audit.logs.values import is_whole
from turnout.record.layer import Detail, LayerRecord
from turnout.routing.routing import NO_EXPERT


def record_of_counts(name: str, counts: Sequence[int], top_k: int) -> LayerRecord:
    """Make a layer's record from each expert's count alone. The tokens are their sum over `top_k`."""
    if max(counts) > (tokens := -(-sum(counts) // top_k)):
        raise ValueError(
            f"in layer {name}, one expert has {max(counts):,} of the {sum(counts):,} counts, which tokens "
            f"that take {top_k} different experts cannot give: check --top-k"
        )
    if sum(counts) % top_k:
        message = f"the counts are no multiple of --top-k {top_k}, so some are missing, or k is another"
        warnings.warn(message, stacklevel=1)
    return _record(name, list(counts), top_k, tokens)


def summed_counts(rows: Rows, num_experts: int) -> list[int]:
    """Add up a layer's steps. A row has a count for every expert, or for the one that its label names."""
    totals = np.zeros(num_experts)
    for batch in rows.batches(rows.block.rows.shape[1]):
        counts = _whole_numbers(
            batch, 0, "a count of tokens. Shares and means do not say how many there were"
        )
        if "expert" in batch.block.labels:
            experts = _checked_ids(_expert_column(batch), num_experts, lowest=0)
            totals += np.bincount(experts[:, 0], counts[:, 0], num_experts)
            continue
        totals += counts.sum(0)
        if (
            len(counts) > 8
            and (np.diff(counts, axis=0) >= 0).all()
            and 0 < 2 * counts[0].sum() < counts[-1].sum()
        ):
            warnings.warn("the rows are added up, but look like running totals: keep the last", stacklevel=1)
    return list(map(int, totals))


def record_of_ids(name: str, rows: Rows, sequences: Indices | None, top_k: int, size: int) -> LayerRecord:
    """Make a layer's record from each token's experts, among `size`. `sequences` numbers their sequences."""
    ids = _checked_ids(rows, size, lowest=NO_EXPERT)
    # Engines fill their buffers with 0 or -1, and leave them so for padding and for dense layers.
    is_unfilled = ~ids.any(1) & (ids.shape[1] > 1)
    if "mask" not in rows.block.labels:
        is_unfilled |= (ids == NO_EXPERT).all(1)
    if is_unfilled.any():
        message = "rows of only -1 or only 0 are left out as padding. Under a mask, -1 counts as no expert"
        warnings.warn(message, stacklevel=1)
    ids[is_unfilled] = NO_EXPERT
    is_chosen, ordered = ids != NO_EXPERT, np.sort(ids)
    is_repeat = (ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] != NO_EXPERT)
    rows.check(~is_repeat.any(1), "names an expert twice: if the numbers are counts, pass --values counts")
    rows.check(is_chosen.sum(1) <= top_k, f"names more experts than --top-k {top_k}")
    detail = Detail(near_ties=None, spread_sum=None, sequence_score_sum=None)
    if sequences is not None:
        lengths = np.unique(sequences[~is_unfilled], return_counts=True)[1]
        shared = np.unique((sequences[:, None] * size + ids)[is_chosen], return_counts=True)[1]
        detail = detail.model_copy(update={"pairs": _pairs(lengths), "matches": _pairs(shared)})
    counts = np.bincount(ids[is_chosen], minlength=size).tolist()
    tokens = int((~is_unfilled).sum())
    known = {"unrouted_tokens": tokens - int(is_chosen.any(1).sum()), "detail": detail}
    return _record(name, counts, top_k, tokens).model_copy(update=known)


def experts_among(layers: Iterable[Rows], options: Options) -> tuple[int, bool]:
    """Find how many experts there are in a log that only names some, and whether that is certain."""
    stated, highest = set(), 0
    for rows in layers:
        if "num_experts" in rows.block.labels:
            stated |= set(np.unique(rows.label("num_experts")).astype(float).tolist())
        for batch in rows.batches(rows.block.rows.shape[1]):
            ids = _expert_column(batch) if "expert" in batch.block.labels else batch
            highest = max(highest, int(_checked_ids(ids, MOST_EXPERTS, lowest=NO_EXPERT).max()))
    if options.num_experts:
        return options.num_experts, True
    if len(stated) == 1 and 0 < min(stated) <= MOST_EXPERTS:
        return int(min(stated)), True
    if highest < options.top_k:
        raise ValueError(f"no expert above {highest} was chosen: say how many there are, with --experts")
    return highest + 1, False


def _record(name: str, counts: list[int], top_k: int, tokens: int) -> LayerRecord:
    return LayerRecord(
        name=name,
        rule="unknown",
        num_experts=len(counts),
        top_k=top_k,
        tokens=tokens,
        counts=counts,
        kept=counts,
        prob_sums=None,
        z_sum=None,
    )


def _pairs(sizes: NDArray[np.int64]) -> int:
    return int((sizes * (sizes - 1)).sum()) // 2


def _expert_column(rows: Rows) -> Rows:
    return Rows(replace(rows.block, rows=rows.block.labels["expert"][:, None]), rows.indices)


def _whole_numbers(rows: Rows, lowest: int, what: str) -> NDArray[np.float64]:
    values = rows.values()
    is_right = is_whole(values) & (values >= lowest)
    rows.check(is_right.all(1), f"holds {values.flat[is_right.argmin()]:g}, which is not {what}")
    return values


def _checked_ids(rows: Rows, num_experts: int, *, lowest: int) -> NDArray[np.int64]:
    ids = _whole_numbers(rows, lowest, "an expert's number")
    rows.check(ids.max(1) < num_experts, f"names an expert outside 0 to {num_experts - 1:,}")
    return ids.astype(np.int64)
