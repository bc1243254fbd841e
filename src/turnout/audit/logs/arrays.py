"""Logs as arrays, alone or under names: NumPy, safetensors and JSON."""

import json
import math
import re
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.torch import load_file

from turnout.audit.logs.log import MOST_BYTES, MOST_LAYERS, Block, Role, role_of, values_named
from turnout.audit.logs.tables import table_block


def read_numpy(path: Path, *, batched: bool) -> list[Block]:
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return _blocks({"": loaded}, batched)
        with loaded:
            if sum(member.file_size for member in loaded.zip.infolist()) > MOST_BYTES:
                raise MemoryError(f"{path} unpacks to more than the limit of {MOST_BYTES >> 30} GiB")
            return _blocks(dict(loaded), batched)
    except (BadZipFile, EOFError) as error:
        raise ValueError(f"it is damaged: {error}") from error


def read_safetensors(path: Path, *, batched: bool) -> list[Block]:
    try:
        tensors = load_file(path)
    except SafetensorError as error:
        raise ValueError(f"it is damaged: {error}") from error
    # NumPy has neither bfloat16 nor float8.
    wide = {name: t.float() if t.is_floating_point() and t.itemsize < 4 else t for name, t in tensors.items()}
    return _blocks({name: wide[name].numpy() for name in sorted(wide, key=_natural_order)}, batched)


def read_json(path: Path, *, batched: bool) -> list[Block]:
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
            return _json_objects(content, batched)
        case dict():
            return _blocks({name: _array(name, value) for name, value in _flattened(content)}, batched)
    return _blocks({"": _array("it", content)}, batched)


def _json_objects(objects: list[Any], batched: bool) -> list[Block]:
    """Each is a token, or several tokens with labels that they share."""
    if stranger := next(
        (n for n, row in enumerate(objects) if not isinstance(row, dict) or row.keys() != objects[0].keys()),
        0,
    ):
        raise ValueError(f"entry {stranger + 1} has other keys than the first")
    lists = [name for name, value in objects[0].items() if isinstance(value, list) and not role_of(name)]
    if not lists:
        rows = ((n, [_text(row[name]) for name in objects[0]]) for n, row in enumerate(objects, start=1))
        return [table_block(list(objects[0]), rows, "entry")]
    if _array(lists[0], objects[0][lists[0]]).ndim > 1:
        parts = (_blocks({name: _array(name, value) for name, value in row.items()}, True) for row in objects)
        return [block for part in parts for block in part]
    return _blocks({name: _array(name, [row[name] for row in objects]) for name in objects[0]}, batched)


def _text(value: object) -> str:
    return "" if value is None else str(value)


def _flattened(content: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in content.items():
        if isinstance(value, dict):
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


def _blocks(arrays: dict[str, NDArray[Any]], batched: bool) -> list[Block]:
    labels: dict[Role, NDArray[Any]] = {}
    tables = {}
    for name, values in arrays.items():
        role = role_of(name)
        if role == "layer" and values.ndim > 1 and values.dtype.kind == "f":
            role = None  # {"layers": [...]} holds the layers, and does not number them
        if role in labels:
            raise ValueError(f"two arrays give the {role}: keep one")
        if role is None and values.ndim > 1:
            tables[name] = values
        elif role and role != "ignored":
            labels[role] = values
    if not tables:
        return [_columns_block(arrays)]
    if any(values.dtype.kind == "f" for values in tables.values()):
        # Beside the scores, whole numbers are the chosen experts or the like.
        for name in [name for name, values in tables.items() if values.dtype.kind in "iub"]:
            warnings.warn(f"left out, as neither scores nor the layer, group or mask: {name!r}", stacklevel=1)
            del tables[name]
    if len({values_named([name]) for name in tables} - {None}) > 1:
        raise ValueError("it holds both logits and probabilities: keep one")
    return [
        block
        for name, values in tables.items()
        for block in _layers(name, values, labels, batched=batched, is_alone=len(tables) == 1)
    ]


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
    name: str, values: NDArray[Any], labels: dict[Role, NDArray[Any]], *, batched: bool, is_alone: bool
) -> Iterator[Block]:
    """[layers, sequences, tokens, experts], where either of the first two axes may be missing."""
    what = repr(name) if name else "the array"
    if values.dtype.kind not in "fiub":
        raise ValueError(f"{what} holds something other than numbers")
    if values.ndim > 4 or not values.size:
        raise ValueError(
            f"{what} has the shape {list(values.shape)}: expected [tokens, experts], "
            "with layers or sequences before them"
        )
    has_layers = values.ndim == 4 or (values.ndim == 3 and is_alone and not batched)
    if has_layers and values.ndim == 3 and "layer" not in labels:
        has_layers = not any(label.shape == values.shape[:2] for label in labels.values())
    if has_layers and len(values) > MOST_LAYERS:
        raise ValueError(f"{what} has {len(values):,} layers, past the limit of {MOST_LAYERS:,}")
    for index, layer in enumerate(values if has_layers else [values]):
        shape = layer.shape[:-1]
        own = {
            role: _per_token(role, label, shape)
            for role, label in labels.items()
            if role != "layer" or not has_layers
        }
        if len(shape) > 1:
            own["sequence"] = np.arange(shape[0]).repeat(shape[1])
        layer_name = ".".join([name] * (not is_alone) + [str(index)] * has_layers)
        if has_layers and "layer" in labels:
            layer_name = str(_per_token("layer", labels["layer"], values.shape[:1])[index])
        where = f" of layer {layer_name}" if layer_name else ""
        yield Block(layer_name, layer.reshape(-1, layer.shape[-1]), partial(_place, where), own, [name])


def _place(where: str, row: int) -> str:
    return f"token {row}{where}"


def _per_token(role: Role, label: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """From one value for all, for each sequence, or for each token."""
    tokens = math.prod(shape)
    if label.size != tokens and label.shape not in ((), shape[:1]):
        raise ValueError(f"the {role} has the shape {list(label.shape)}, but the tokens have {list(shape)}")
    flat = label.ravel().repeat(tokens // label.size)
    return flat if flat.dtype.kind in "fiubU" else flat.astype(str)
