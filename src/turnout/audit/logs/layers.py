"""Sorting a log's rows into layers, and reading a layer in batches of bounded size."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from turnout.audit.logs.log import MISSING, MOST_EXPERTS, MOST_LAYERS, Block, Role, real_rows

_BATCH_NUMBERS = 1 << 17
Indices = NDArray[np.integer[Any]]


@dataclass(frozen=True)
class Rows:
    """Some rows of a block, all of one layer and none of them padding."""

    block: Block
    indices: Indices

    def values(self) -> NDArray[np.float64]:
        return np.asarray(self.block.rows[self.indices], np.float64)

    def label(self, role: Role) -> NDArray[Any]:
        return self.block.labels[role][self.indices]

    def at(self, positions: Indices | slice) -> "Rows":
        return Rows(self.block, self.indices[positions])

    def check(self, is_right: NDArray[np.bool_] | np.bool_, fault: str) -> None:
        if not is_right.all():
            raise ValueError(f"{self.block.place(int(self.indices[is_right.argmin()]))} {fault}")

    def by(self, role: Role) -> Iterator[tuple[str, "Rows"]]:
        """Split the rows by a label, in order of first appearance. Without it, all are under ""."""
        if role not in self.block.labels:
            yield "", self
            return
        names, firsts, ids = np.unique(self.label(role), return_index=True, return_inverse=True)
        groups = np.split(np.argsort(ids, kind="stable"), np.bincount(ids).cumsum()[:-1])
        for index in np.argsort(firsts):
            yield str(names[index]), self.at(groups[index])

    def batches(self, width: int) -> Iterator["Rows"]:
        size = _BATCH_NUMBERS // width + 1
        return (self.at(slice(start, start + size)) for start in range(0, len(self.indices), size))

    def whole_sequences(self, width: int) -> Iterator[tuple["Rows", Indices | None]]:
        """Yield batches: either one long sequence, or several short ones with each row's sequence id."""
        ids = _sequence_ids(self)
        order = np.argsort(ids, kind="stable")
        ends, start = np.bincount(ids).cumsum(), 0
        while start < len(ids):
            first, past = ends.searchsorted([start, start + _BATCH_NUMBERS // width], "right")
            positions = order[start : (start := ends[max(first, past - 1)])]
            yield self.at(positions), ids[positions] if past - first > 1 else None


def by_layer(blocks: list[Block]) -> dict[str, Rows]:
    layers: dict[str, list[Rows]] = {}
    for block in blocks:
        if (width := block.rows.shape[1]) > MOST_EXPERTS:
            raise ValueError(f"it has {width:,} values in a row, past the limit of {MOST_EXPERTS:,} experts")
        real = Rows(block, real_rows(block))
        for role in ("layer", "group", "sequence"):
            if role in block.labels:
                real.check(~_is_missing(real.label(role), role), f"names no {role}")
        for name, rows in real.by("layer") if len(real.indices) else ():
            name = re.sub(r"^(\d+)[.,]0+$", r"\1", name)  # as pandas writes a column that had gaps
            layers.setdefault(".".join(filter(None, (block.name, name))) or "0", []).append(rows)
            if len(layers) > MOST_LAYERS:
                raise ValueError(f"it is past the limit of {MOST_LAYERS:,} layers")
    if not layers:
        raise ValueError("its mask leaves no real token")
    return {name: _joined(name, parts) for name, parts in layers.items()}


def _is_missing(labels: NDArray[Any], role: Role) -> NDArray[np.bool_]:
    if labels.dtype.kind in "fiub":
        return np.asarray(~np.isfinite(labels))
    marks = {"", "nan"} if role == "group" else MISSING  # "NA" and "none" may name a group
    return np.isin(labels, [label for label in set(labels) if label.lower() in marks])


def _sequence_ids(rows: Rows) -> Indices:
    """Number the rows' sequences from 0. Without sequence labels, each group counts as one."""
    ids = np.zeros(len(rows.indices), np.intp)
    for role in ("group", "sequence"):
        if role in rows.block.labels:
            numbers = np.unique(rows.label(role), return_inverse=True)[1]
            ids = np.unique(ids * len(ids) + numbers, return_inverse=True)[1]
    return ids


def _joined(name: str, parts: list[Rows]) -> Rows:
    """Join a layer's rows from several blocks. No sequence goes on from one block to the next."""
    first, *others = parts
    if not others:
        return first
    if any(part.block.rows.shape[1] != first.block.rows.shape[1] for part in others):
        raise ValueError(f"layer {name} has rows of different lengths")
    if any(part.block.labels.keys() != first.block.labels.keys() for part in others):
        raise ValueError(f"only some rows of layer {name} have a mask of several sequences")
    starts = [0, *accumulate(len(part.indices) for part in parts)]
    labels = {role: np.concatenate([part.label(role) for part in parts]) for role in first.block.labels}
    if labels.keys() & {"group", "sequence"}:
        offset = zip(starts, parts, strict=False)
        labels["sequence"] = np.concatenate([start + _sequence_ids(part) for start, part in offset])
    rows = np.concatenate([part.block.rows[part.indices] for part in parts])
    place: Callable[[int], str] = partial(_place_among, parts, starts)
    return Rows(Block(name, rows, place, labels, first.block.values), np.arange(len(rows)))


def _place_among(parts: list[Rows], starts: list[int], row: int) -> str:
    part = parts[index := bisect_right(starts, row) - 1]
    return part.block.place(int(part.indices[row - starts[index]]))
