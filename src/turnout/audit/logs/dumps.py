"""Reading router logs from NumPy, safetensors and JSON files."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from turnout.audit.logs.arrays import USUAL_AXES, Axes, array_blocks, cell_text
from turnout.audit.logs.log import MOST_BYTES, Block, role_of
from turnout.audit.logs.tables import table_block


def read_numpy(path: Path, axes: Axes) -> list[Block]:
    try:
        arrays = _numpy_arrays(path)
    except (ValueError, MemoryError, PermissionError):
        raise
    except Exception as error:  # NumPy lets out whatever zipfile, zlib or Python's own parser raises
        raise ValueError(f"it is damaged: {error}") from error
    return array_blocks(arrays, axes)


def _numpy_arrays(path: Path) -> dict[str, NDArray[Any]]:
    loaded = np.load(path, mmap_mode="r", allow_pickle=False)
    if isinstance(loaded, np.ndarray):
        return {"": loaded}
    with loaded:
        if sum(member.file_size for member in loaded.zip.infolist()) > MOST_BYTES:
            raise MemoryError(f"{path} unpacks to more than the limit of {MOST_BYTES >> 30} GiB")
        return dict(loaded)


def read_safetensors(path: Path, axes: Axes) -> list[Block]:
    try:
        tensors = load_file(path)
        with safe_open(path, "pt") as file:
            is_turnouts = any(key.startswith("turnout") for key in file.metadata() or {})
    except SafetensorError as error:
        raise ValueError(f"it is damaged: {error}") from error
    if is_turnouts:
        raise ValueError("it holds Turnout's routes or weights, not the router's score of every expert")
    # NumPy has neither bfloat16 nor float8.
    cast = {name: t.float() if t.is_floating_point() and t.itemsize < 4 else t for name, t in tensors.items()}
    return array_blocks({name: cast[name].numpy() for name in sorted(cast, key=_natural_order)}, axes)


def read_json(path: Path, axes: Axes) -> list[Block]:
    text = path.read_text(encoding="utf-8-sig")
    try:
        if path.suffix.lower() == ".json":
            content = json.loads(text)
        else:
            content = [json.loads(line) for line in text.split("\n") if line.strip()]
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON: {error}") from error
    match content:
        case {"format": _, "layers": _}:
            raise ValueError("it is a record already: use turnout compare, or turnout report on its folder")
        case [dict(), *_]:
            return _json_objects(content, axes)
        case dict() if len(tables := [v for v in content.values() if _is_objects(v)]) == 1:
            return _json_objects(tables[0], axes)
        case dict():
            return array_blocks({name: _array(name, value) for name, value in _flattened(content)}, axes)
    return array_blocks({"": _array("it", content)}, axes)


def _is_objects(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _json_objects(objects: list[Any], axes: Axes) -> list[Block]:
    """Read router scores from a list of JSON objects. The list's index is the first of the `axes`."""
    for number, row in enumerate(objects, start=1):
        if not isinstance(row, dict) or row.keys() != objects[0].keys():
            raise ValueError(f"entry {number} has other keys than the first")
    lists = [name for name, value in objects[0].items() if isinstance(value, list) and not role_of(name)]
    if not lists:
        rows = ((n, [cell_text(row[name]) for name in objects[0]]) for n, row in enumerate(objects, start=1))
        return [table_block(list(objects[0]), rows, "entry")]
    depth = max(_array(name, objects[0][name]).ndim for name in lists)
    has_layer_key = "layer" in map(role_of, objects[0])
    if depth > 1 and axes is None:
        if depth == 2 and not has_layer_key:
            raise ValueError(
                "each entry holds several rows: say what they are, with --axes tokens,layers or "
                "--axes sequences,tokens or --axes layers,tokens"
            )
        axes = ("sequences", *USUAL_AXES.get(depth, ()))
    if axes is None or axes[0] == "tokens":
        return array_blocks({name: _array(name, [row[name] for row in objects]) for name in objects[0]}, axes)
    # Sequences differ in length, so each becomes an array of its own.
    blocks = []
    for number, row in enumerate(objects):
        arrays = {name: _array(name, value) for name, value in row.items()}
        if axes[0] == "layers" and not has_layer_key:
            arrays["layer"] = np.array(number)
        for block in array_blocks(arrays, axes[1:]):
            if axes[0] == "sequences" and not has_layer_key:
                block.labels.setdefault("sequence", np.zeros(len(block.rows), np.int8))
            blocks.append(block)
    return blocks


def _flattened(content: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in content.items():
        if isinstance(value, dict) and not any(isinstance(cell, list | dict) for cell in value.values()):
            yield prefix + name, list(value.values())  # a column, as pandas writes it
        elif isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _array(name: str, value: object) -> NDArray[Any]:
    try:
        return np.array(value)
    except ValueError as error:
        raise ValueError(f"{name} has rows of different lengths") from error


def _natural_order(name: str) -> list[int | str]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]
