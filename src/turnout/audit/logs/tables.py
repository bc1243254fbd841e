"""Reading a table of text cells: which columns are experts, and which are labels."""

import re
import sys
from array import array
from collections.abc import Iterator
from itertools import chain, islice

import numpy as np

from turnout.audit.logs.columns import find_columns, number_in, numbers_in
from turnout.audit.logs.log import (
    Block,
    Options,
    Role,
    Values,
    has_steps,
    mask_meaning,
    role_of,
)
from turnout.audit.logs.values import is_whole, sample_of, stated_values, values_named, whole_values

Row = tuple[int, list[str]]  # its line, and its cells

HEAD_ROWS = 50  # they decide the table's layout
STEPS_OR_LAYERS = "its rows of counts name no layer: say what they are, with --axes layers or --axes steps"
_GROUPED = re.compile(r"\d+|[1-9]\d{0,2}([.,\s]\d{3})+")
_SUMMARY = re.compile(r"(grand )?(totals?|sum|mean|average)\W*", re.IGNORECASE)


def table_block(header: list[str] | None, rows: Iterator[Row], unit: str, options: Options) -> Block:
    if header:
        rows = _real_rows(header, rows, options.top_k)
    if not (head := list(islice(rows, HEAD_ROWS))):
        raise ValueError("its mask leaves no real token")
    names = header or [""] * len(head[0][1])
    titles = [repr(name) if name else str(column + 1) for column, name in enumerate(names)]
    roles, columns, kind = find_columns(names, titles, [cells for _, cells in head], options)
    texts = [cell for _, cells in head for column in columns for cell in cells[column : column + 1]]
    may_count = (options.values or values_named(names)) in (None, "counts")
    if may_count and all(map(_GROUPED.fullmatch, texts)) and not all(map(str.isdigit, texts)):
        raise ValueError("its numbers seem to have thousands separators: remove them, or pass --values")
    labels: dict[Role, list[str]] = {role: [] for role in roles}
    numbers, lines = array("d"), array("q")
    for line, cells in chain(head, rows):
        if any(cells[len(names) :]):
            raise ValueError(
                f"{unit} {line} has {len(cells)} cells, where the table has {len(names)} columns. Quote "
                "cells that hold the delimiter. With decimal commas, separate the cells by semicolons"
            )
        cells += [""] * (len(names) - len(cells))
        for role, column in roles.items():
            labels[role].append(sys.intern(cells[column]))
        try:
            values = [float(cells[column]) for column in columns]
        except ValueError:
            values = [_cell(cells[column], f"{unit} {line}, column {titles[column]}") for column in columns]
        numbers.extend(values)
        lines.append(line)
    table = np.frombuffer(numbers).reshape(len(lines), -1)
    if _ends_in_summary(table, cells[0], names[0]):
        raise ValueError(f"{unit} {line} is a summary of the others, and not a token: delete it")
    if header is None and table.shape[1] % 2 == 0 and not table[:, ::2].any() and table.max() > 1:
        raise ValueError("every other column is 0: with decimal commas, separate the cells by semicolons")
    label_arrays = {role: np.array(cells, object) for role, cells in labels.items()}
    if "expert" in roles:
        label_arrays["expert"], table = table[:, 0], table[:, 1:]
    else:
        sample = sample_of(table)
        kind = options.values or kind or stated_values([names[c] for c in columns], sample, options)
        kind = kind or whole_values(sample, options.top_k)
        _check_no_labels_among(sample, [titles[column] for column in columns], kind)
        if kind == "counts" and "layer" not in roles:
            label_arrays |= _layers_of_counts(table, names, options)
    return Block("", table, lambda row: f"{unit} {lines[row]}", label_arrays, kind)


def _real_rows(header: list[str], rows: Iterator[Row], top_k: int) -> Iterator[Row]:
    """Skip padding, which may hold anything, and the further headers of logs that were joined."""
    # Under the header "0,1", the same row is more likely a token's probabilities, or its experts.
    is_like_data = numbers_in(header) == header and len(header) in (2, top_k)
    masks = [column for column, name in enumerate(header) if role_of(name) == "mask"]
    for line, cells in rows:
        is_header = not is_like_data and cells[1:] == header[1:] and cells[0].removeprefix("# ") == header[0]
        if not is_header and not any(c < len(cells) and mask_meaning(cells[c]) is False for c in masks):
            yield line, cells


def _ends_in_summary(table: np.ndarray, label: str, heading: str) -> bool:
    """Whether the last row sums up the others. Where "Total" may be a token, its numbers decide."""
    is_labelled = bool(_SUMMARY.fullmatch(label))
    if is_labelled and heading.lower() not in ("token", "text", "word"):
        return True
    if len(table) < 4 or not table[-1].any():
        return False
    sums = table[:-1].sum(0)
    if is_labelled:
        return any(np.allclose(table[-1], one, rtol=0.01) for one in (sums, sums / (len(table) - 1)))
    return table.shape[1] > 2 and table[:-1].any(1).sum() > 2 and np.allclose(table[-1], sums)


def _layers_of_counts(table: np.ndarray, names: list[str], options: Options) -> dict[Role, np.ndarray]:
    if options.axes == ("layers",):
        return {"layer": np.arange(len(table))}
    if options.axes or has_steps(names) or len(table) == 1 or table.max() <= 1:
        return {}
    raise ValueError(STEPS_OR_LAYERS)


def _cell(cell: str, place: str) -> float:
    if (number := number_in(cell)) is None:
        fault = f"holds {cell[:40]!r}, which is not a number" if cell else "is empty"
        raise ValueError(f"{place} {fault}")
    return number


def _check_no_labels_among(rows: np.ndarray, titles: list[str], kind: Values | None) -> None:
    """Refuse a column of token numbers, layer numbers or totals, which would pass for an expert's."""
    rows = rows[np.isfinite(rows).all(1)]
    advice = "head it layer, group, mask, token or step, or delete it"
    if kind == "counts" and len(rows) > 2 and rows.shape[1] > 2 and rows.max() > 1:
        is_index = (np.diff(rows, axis=0) == 1).all(0)
        is_total = (2 * rows == rows.sum(1, keepdims=True)).all(0) & (rows.std(0).astype(bool).sum() > 1)
        if (is_label := is_index | is_total).any():
            raise ValueError(f"column {titles[is_label.argmax()]} holds row numbers or totals: {advice}")
    are_whole = is_whole(rows).all(0)
    others = rows[:, ~are_whole]
    if not are_whole.any() or others.shape[1] < 2 or np.allclose(rows.sum(1), 1, atol=0.02):
        return
    if np.allclose(others.sum(1), 1, atol=0.02) or (len(rows) >= 16 and rows[:, are_whole].std(0).any()):
        raise ValueError(
            f"column {titles[are_whole.argmax()]} holds whole numbers, unlike the experts' columns: {advice}"
        )
