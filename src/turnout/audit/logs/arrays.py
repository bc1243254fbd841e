"""Logs as arrays, alone or under names: NumPy, safetensors and JSON."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.torch import load_file

from turnout.audit.logs.log import MOST_BYTES, MOST_LAYERS, Block, Role, leave_out, role_of, values_named
from turnout.audit.logs.tables import table_block

Axes = tuple[str, ...] | None  # the names of those before the experts', if the user gave them
_USUAL_AXES = {2: ("tokens",), 3: ("layers", "tokens"), 4: ("layers", "sequences", "tokens")}
_MOST_USUAL_LAYERS = 128


def parse_axes(text: str) -> Axes:
    axes = tuple(name.strip() for name in text.split(",") if name.strip() != "experts")
    if "tokens" not in axes or len(set(axes) & set(_USUAL_AXES[4])) != len(axes):
        raise ValueError(f"--axes takes tokens, and layers or sequences, in their order, not {text!r}")
    return axes


def read_numpy(path: Path, axes: Axes) -> list[Block]:
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return _blocks({"": loaded}, axes)
        with loaded:
            if sum(member.file_size for member in loaded.zip.infolist()) > MOST_BYTES:
                raise MemoryError(f"{path} unpacks to more than the limit of {MOST_BYTES >> 30} GiB")
            return _blocks(dict(loaded), axes)
    except (BadZipFile, EOFError) as error:
        raise ValueError(f"it is damaged: {error}") from error


def read_safetensors(path: Path, axes: Axes) -> list[Block]:
    try:
        tensors = load_file(path)
    except SafetensorError as error:
        raise ValueError(f"it is damaged: {error}") from error
    # NumPy has neither bfloat16 nor float8.
    wide = {name: t.float() if t.is_floating_point() and t.itemsize < 4 else t for name, t in tensors.items()}
    return _blocks({name: wide[name].numpy() for name in sorted(wide, key=_natural_order)}, axes)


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
            raise ValueError(
                "it is a record already: pass it to turnout compare, or its folder to turnout report"
            )
        case [dict(), *_]:
            return _json_objects(content, axes)
        case dict() if len(tables := [v for v in content.values() if _is_objects(v)]) == 1:
            return _json_objects(tables[0], axes)
        case dict():
            return _blocks({name: _array(name, value) for name, value in _flattened(content)}, axes)
    return _blocks({"": _array("it", content)}, axes)


def _is_objects(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _json_objects(objects: list[Any], axes: Axes) -> list[Block]:
    """The objects are the first of the axes."""
    if stranger := next(
        (n for n, row in enumerate(objects) if not isinstance(row, dict) or row.keys() != objects[0].keys()),
        0,
    ):
        raise ValueError(f"entry {stranger + 1} has other keys than the first")
    lists = [name for name, value in objects[0].items() if isinstance(value, list) and not role_of(name)]
    if not lists:
        rows = ((n, [_text(row[name]) for name in objects[0]]) for n, row in enumerate(objects, start=1))
        return [table_block(list(objects[0]), rows, "entry")]
    depth = max(_array(name, objects[0][name]).ndim for name in lists)
    if depth > 1 and axes is None:
        if depth == 2 and "layer" not in map(role_of, objects[0]):
            raise ValueError(
                "each entry holds several rows: say what they are, with --axes tokens,layers or "
                "--axes sequences,tokens or --axes layers,tokens"
            )
        axes = ("sequences", *_USUAL_AXES.get(depth, ()))
    if axes is None or axes[0] == "tokens":
        return _blocks({name: _array(name, [row[name] for row in objects]) for name in objects[0]}, axes)
    # Sequences differ in length, so each becomes an array of its own.
    blocks = []
    for number, row in enumerate(objects):
        is_unnamed_layer = axes[0] == "layers" and "layer" not in map(role_of, row)
        arrays = {name: _array(name, value) for name, value in row.items()}
        for block in _blocks(arrays | ({"layer": np.array(number)} if is_unnamed_layer else {}), axes[1:]):
            if axes[0] == "sequences" and "layer" not in map(role_of, row):
                block.labels.setdefault("sequence", np.zeros(len(block.rows), np.int8))
            blocks.append(block)
    return blocks


def _text(value: object) -> str:
    return "" if value is None else str(value)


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


def _blocks(arrays: dict[str, NDArray[Any]], axes: Axes) -> list[Block]:
    labels: dict[Role, NDArray[Any]] = {}
    others = {}
    for name, values in arrays.items():
        role = role_of(name)
        if role in labels:
            raise ValueError(f"two arrays give the {role}: keep one")
        # {"layers": [...]} may hold the layers, and not number them.
        if role is None or (role == "layer" and values.ndim > 1 and values.dtype.kind == "f"):
            others[name] = values
        elif role != "ignored":
            labels[role] = values
    tables = {name: values for name, values in others.items() if values.ndim > 1}
    if not tables:
        return [_columns_block(arrays)]
    tables = _scores_among(tables)
    leave_out([repr(name) for name, values in others.items() if name not in tables and values.size > 1])
    blocks: list[Block] = []
    for name, values in tables.items():
        own_axes = _checked_axes(name, values, axes or _likely_axes(values, labels, len(tables) == 1))
        blocks += _layers(name, values, labels, own_axes, is_alone=len(tables) == 1)
    return blocks


def _scores_among(tables: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """Dumps also hold hidden states, and the chosen experts with their weights."""
    full = {name: values for name, values in tables.items() if not re.search(r"top[\W_]?k", name, re.I)}
    if not full:
        raise ValueError("it holds only each token's top k: S needs the score of every expert")
    named = {name: values for name, values in full.items() if values_named([name])}
    if len({values_named([name]) for name in named}) > 1:
        raise ValueError("it holds both logits and probabilities: keep one")
    return named or {name: values for name, values in full.items() if values.dtype.kind == "f"} or full


def _likely_axes(values: NDArray[Any], labels: dict[Role, NDArray[Any]], is_alone: bool) -> Axes:
    if values.ndim != 3:
        return _USUAL_AXES.get(values.ndim)
    if not is_alone or any(
        label.shape == values.shape[:2] for role, label in labels.items() if role != "layer"
    ):
        return "sequences", "tokens"
    return None if len(values) > max(_MOST_USUAL_LAYERS, values.shape[1]) else _USUAL_AXES[3]


def _checked_axes(name: str, values: NDArray[Any], axes: Axes) -> tuple[str, ...]:
    what = repr(name) if name else "the array"
    if values.dtype.kind not in "fiub":
        raise ValueError(f"{what} holds something other than numbers")
    if not values.size:
        raise ValueError(f"{what} is empty")
    if axes is None or len(axes) != values.ndim - 1:
        raise ValueError(
            f"{what} has the shape {list(values.shape)}: name each axis before the experts', "
            "as in --axes tokens,layers"
        )
    if "layers" in axes and values.shape[axes.index("layers")] > MOST_LAYERS:
        raise ValueError(f"{what} is past the limit of {MOST_LAYERS:,} layers")
    return axes


def _columns_block(arrays: dict[str, NDArray[Any]]) -> Block:
    columns = {name: values for name, values in arrays.items() if name and values.ndim == 1}
    if (
        len(columns) < 2
        or len({len(values) for values in columns.values()}) > 1
        or not len(next(iter(columns.values())))
    ):
        raise ValueError("it holds no array of [tokens, experts], and no columns of one length")
    rows = (list(map(_text, cells)) for cells in zip(*columns.values(), strict=True))
    return table_block(list(columns), enumerate(rows, start=1), "row")


def _layers(
    name: str,
    values: NDArray[Any],
    labels: dict[Role, NDArray[Any]],
    axes: tuple[str, ...],
    *,
    is_alone: bool,
) -> Iterator[Block]:
    has_layers, labels = "layers" in axes, dict(labels)
    layers = np.moveaxis(values, axes.index("layers"), 0) if has_layers else values[None]
    numbers = np.arange(len(layers))
    if has_layers and "layer" in labels:
        numbers = _per_token("layer", labels.pop("layer"), layers.shape[:1])
    shape = layers.shape[1:-1]
    labels = {role: _per_token(role, label, shape) for role, label in labels.items()} | _sequences(
        labels, shape, [axis for axis in axes if axis != "layers"]
    )
    for number, layer in zip(numbers, layers, strict=True):
        layer_name = ".".join([name] * (not is_alone) + [str(number)] * has_layers)
        place = partial(_place, f" of layer {layer_name}" if layer_name else "")
        yield Block(layer_name, layer.reshape(-1, layer.shape[-1]), place, dict(labels), [name])


def _sequences(
    labels: dict[Role, NDArray[Any]], shape: tuple[int, ...], axes: list[str]
) -> dict[Role, NDArray[Any]]:
    """From their axis, or from a [sequences, tokens] mask over flat tokens, as transformers returns them."""
    if "sequence" in labels:
        return {}
    if "sequences" in axes:
        return {"sequence": np.indices(shape)[axes.index("sequences")].ravel()}
    mask = labels.get("mask", np.empty(0))
    return {"sequence": np.indices(mask.shape)[0].ravel()} if mask.ndim == 2 and mask.shape[1] > 1 else {}


def _place(where: str, row: int) -> str:
    return f"token {row}{where}"


def _per_token(role: Role, label: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """From one value for all, for each sequence, or for each token."""
    tokens = math.prod(shape)
    if label.size != tokens and label.shape not in ((), shape[:1]):
        raise ValueError(f"the {role} has the shape {list(label.shape)}, but the tokens have {list(shape)}")
    flat = label.ravel().repeat(tokens // label.size)
    return flat if flat.dtype.kind in "fiubU" else flat.astype(str)
