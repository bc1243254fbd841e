"""Reading router logs from NumPy, safetensors and JSON files."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from turnout.audit.logs.arrays import USUAL_AXES, array_blocks, cell_text, kind_of
from turnout.audit.logs.log import (
    MOST_BYTES,
    Block,
    Options,
    has_steps,
    mask_meaning,
    numbers_a_layer,
    role_of,
)
from turnout.audit.logs.tables import STEPS_OR_LAYERS, table_block
from turnout.audit.logs.values import values_named

_Entry = tuple[int, Any]  # a line's or a list item's number, and its value
_BATCH_ENTRIES = 1024


def read_numpy(path: Path, options: Options) -> list[Block]:
    try:
        arrays = _numpy_arrays(path)
    except (ValueError, MemoryError, PermissionError):
        raise
    except Exception as error:  # NumPy lets out whatever zipfile, zlib or Python's own parser raises
        raise ValueError(f"it is damaged: {error}") from error
    return array_blocks(arrays, options)


def _numpy_arrays(path: Path) -> dict[str, NDArray[Any]]:
    loaded = np.load(path, mmap_mode="r", allow_pickle=False)
    if isinstance(loaded, np.ndarray):
        return {"": loaded}
    with loaded:
        if sum(member.file_size for member in loaded.zip.infolist()) > MOST_BYTES:
            raise MemoryError(f"{path} unpacks to more than the limit of {MOST_BYTES >> 30} GiB")
        return dict(loaded)


def read_safetensors(path: Path, options: Options) -> list[Block]:
    try:
        tensors = load_file(path)
        with safe_open(path, "pt") as file:
            is_turnouts = any(key.startswith("turnout") for key in file.metadata() or {})
    except SafetensorError as error:
        raise ValueError(f"it is damaged: {error}") from error
    if is_turnouts:
        raise ValueError("it holds Turnout's routes or weights, not the router's score of every expert")
    # NumPy has neither bfloat16 nor float8.
    cast = {
        name: t.float() if t.is_floating_point() and t.itemsize < 4 and t.dtype != torch.float16 else t
        for name, t in tensors.items()
    }
    return array_blocks({name: cast[name].numpy() for name in sorted(cast, key=_natural_order)}, options)


def read_json(path: Path, options: Options) -> list[Block]:
    with path.open(encoding="utf-8-sig") as file:
        opens_a_list = re.match(r"\s*\[\s*\{", file.read(64))
        file.seek(0)
        if path.suffix.lower() == ".json" or opens_a_list:
            try:
                content = json.load(file)
            except (json.JSONDecodeError, RecursionError) as error:
                if getattr(error, "msg", "") != "Extra data":  # which JSON Lines have
                    raise ValueError(f"it is not valid JSON: {error}") from error
                file.seek(0)
            else:
                return _json_content(content, options)
        return _json_entries(_json_lines(file), "line", options)


def _json_lines(lines: Iterable[str]) -> Iterator[_Entry]:
    for number, line in enumerate(lines, start=1):
        try:
            if text := line.removeprefix("\ufeff").strip():  # joined files keep their byte-order marks
                yield number, json.loads(text)
        except (json.JSONDecodeError, RecursionError) as error:
            advice = "" if line.endswith("\n") else ". If its writer was killed, delete that line"
            fault = getattr(error, "msg", error)
            raise ValueError(f"line {number} is not valid JSON: {fault}{advice}") from error


def _json_content(content: Any, options: Options) -> list[Block]:
    match content:
        case {"format": _, "layers": _}:
            raise ValueError("it is a record already: use turnout compare, or turnout report on its folder")
        case {"columns": [*names], "data": [list(), *_] as rows} if all(
            isinstance(row, list) for row in rows
        ):
            cells = (list(map(cell_text, row)) for row in rows)  # pandas' orient="split"
            return [table_block(list(map(str, names)), enumerate(cells, start=1), "row", options)]
        case dict() if len(tables := [v for v in content.values() if _is_objects(v)]) == 1:
            return _json_entries(enumerate(tables[0], start=1), "entry", options)
        case dict() if (
            _is_indexed(content) and _is_objects(rows := [*content.values()]) and not _is_indexed(rows[0])
        ):
            return _json_entries(enumerate(rows, start=1), "entry", options)  # pandas' orient="index"
        case dict():
            return array_blocks({name: _array(name, value) for name, value in _flattened(content)}, options)
    return _json_entries(enumerate(content if isinstance(content, list) else [], start=1), "entry", options)


def _is_objects(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _is_indexed(content: dict[str, Any]) -> bool:
    return all(map(str.isdecimal, content))


def _json_entries(entries: Iterator[_Entry], unit: str, options: Options) -> list[Block]:
    """Read the items of a list, or the lines of a file. Their index is the first of the axes."""
    entries = (entry for entry in entries if not _is_padding(entry[1]))
    if (head := next(entries, None)) is None:
        raise ValueError("it holds no array of [tokens, experts], or its mask leaves no real token")
    first, entries = head[1], chain([head], entries)
    if not isinstance(first, dict):
        return array_blocks(_stacked(((n, {"": row}) for n, row in entries), unit)[0], options)
    entries = _with_keys_of(first, entries, unit)
    lists = [name for name, value in first.items() if isinstance(value, list) and not role_of(name)]
    if not lists:
        rows = ((number, [cell_text(row[name]) for name in first]) for number, row in entries)
        return [table_block(list(first), rows, unit, options)]
    arrays = {name: _array(name, value) for name, value in first.items()}
    depth, axes = max(arrays[name].ndim for name in lists), options.axes
    has_layer_key = "layer" in map(role_of, first)
    kind = kind_of(arrays, options) if depth > 1 else None
    if depth == 1 or (axes and axes[0] == "tokens") or (kind == "counts" and axes is None):
        arrays, numbers = _stacked(entries, unit)
        if depth == 1 and axes is None:
            is_clear = has_steps(first) or len(lists) > 1 or len(numbers) == 1
            if not is_clear and kind_of(arrays, options) == "counts" and arrays[lists[0]].max() > 1:
                raise ValueError(STEPS_OR_LAYERS)
            options = replace(options, axes=("tokens",))
        blocks = array_blocks(arrays, options)
        return [
            replace(one, place=lambda row: f"{unit} {numbers[row]}") if len(one.rows) == len(numbers) else one
            for one in blocks
        ]
    if axes is None and depth == 2 and not has_layer_key:
        raise ValueError(
            "each entry holds several rows: say what they are, with --axes tokens,layers or "
            "--axes sequences,tokens or --axes layers,tokens"
        )
    outer, *inner = axes or ("sequences", *(() if kind == "expert-ids" else USUAL_AXES.get(depth, ())))
    options = replace(options, values=kind, axes=tuple(inner) or None)
    # Sequences differ in length, so each becomes an array of its own.
    blocks = []
    for index, (number, row) in enumerate(entries):
        arrays = {name: _array(f"{name} of {unit} {number}", value) for name, value in row.items()}
        if outer == "layers" and not has_layer_key:
            arrays["layer"] = np.array(index)
        for block in array_blocks(arrays, options):
            if outer == "sequences" and not has_layer_key:
                block.labels.setdefault("sequence", np.zeros(len(block.rows), np.int8))
            blocks.append(replace(block, place=partial(_place_within, f"{unit} {number}", block)))
    return blocks


def _place_within(entry: str, block: Block, row: int) -> str:
    return f"{block.place(row)} in {entry}"


def _is_padding(row: object) -> bool:
    marks = (mark for name, mark in row.items() if role_of(name) == "mask") if isinstance(row, dict) else ()
    return any(mask_meaning(mark) is False for mark in marks)


def _with_keys_of(first: dict[str, Any], entries: Iterator[_Entry], unit: str) -> Iterator[_Entry]:
    for number, row in entries:
        if not isinstance(row, dict) or row.keys() != first.keys():
            raise ValueError(f"{unit} {number} has other keys than the first")
        yield number, row


def _stacked(entries: Iterator[_Entry], unit: str) -> tuple[dict[str, NDArray[Any]], list[int]]:
    """Stack each key's values into an array, a batch at a time, as Python's numbers take far more memory."""
    parts: dict[str, list[NDArray[Any]]] = {}
    numbers: list[int] = []
    shapes: dict[str, tuple[int, ...]] = {}
    while batch := list(islice(entries, _BATCH_ENTRIES)):
        numbers += (number for number, _ in batch)
        for name in batch[0][1]:
            if role_of(name) == "ignored":
                parts[name] = [np.empty(0)]
                continue
            rows = [_array(f"{unit} {number}", row[name]) for number, row in batch]
            for (number, _), row in zip(batch, rows, strict=True):
                if row.shape != shapes.setdefault(name, row.shape):
                    raise ValueError(
                        f"it has rows of different lengths: {name or 'the row'} has the shape "
                        f"{list(row.shape)} in {unit} {number}, and {list(shapes[name])} at first"
                    )
            parts.setdefault(name, []).append(np.array(rows))
    return {name: np.concatenate(arrays) for name, arrays in parts.items()}, numbers


def _flattened(content: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in content.items():
        name = prefix + key
        if not isinstance(value, dict):
            yield name, value
        elif any(isinstance(cell, list | dict) for cell in value.values()):
            yield from _flattened(value, f"{name}.")
        else:  # a column as pandas writes it, or a layer's counts by expert
            keys = sorted(value, key=_natural_order) if _is_indexed(value) else list(value)
            is_layer = numbers_a_layer(name) or (values_named([name]) == "counts" and len(content) == 1)
            if is_layer and _is_indexed(value) and keys != list(map(str, range(len(keys)))):
                raise ValueError(f"{name} skips some experts: give each a count, from expert 0 on")
            yield name, [value[key] for key in keys]


def _array(name: str, value: object) -> NDArray[Any]:
    try:
        array = np.array(value)
    except ValueError as error:
        raise ValueError(f"{name} has rows of different lengths") from error
    if array.dtype == object and all(cell is None or type(cell) in (float, int) for cell in array.flat):
        with suppress(OverflowError):
            return array.astype(np.float64)  # null becomes NaN, which only padding may hold
    return array


def _natural_order(name: str) -> list[int | str]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]
