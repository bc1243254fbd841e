"""Reading named arrays: which hold router scores, and what their axes are."""

import math
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from turnout.audit.logs.log import MOST_LAYERS, Block, Role, leave_out, role_of, values_named
from turnout.audit.logs.tables import table_block

Axes = tuple[str, ...] | None  # the names of the axes before the expert axis, if the user gave them
USUAL_AXES = {2: ("tokens",), 3: ("layers", "tokens"), 4: ("layers", "sequences", "tokens")}
_MOST_USUAL_LAYERS = 128
_Labels = dict[Role, NDArray[Any]]


def parse_axes(text: str) -> Axes:
    axes = tuple(name.strip() for name in text.split(",") if name.strip() != "experts")
    if "tokens" not in axes or len(set(axes) & set(USUAL_AXES[4])) != len(axes):
        raise ValueError(f"--axes takes tokens, and layers or sequences, in their order, not {text!r}")
    return axes


def cell_text(value: object) -> str:
    return "" if value is None else str(value)


def array_blocks(arrays: dict[str, NDArray[Any]], axes: Axes) -> list[Block]:
    labels: _Labels = {}
    others = {}
    for name, values in arrays.items():
        role = role_of(name)
        if role in labels:
            raise ValueError(f"two arrays are named as the {role} label: remove or rename one")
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
        array_axes = _checked_axes(name, values, axes or _likely_axes(values, labels, len(tables) == 1))
        blocks += _layers(name, values, labels, array_axes, is_alone=len(tables) == 1)
    return blocks


def _scores_among(tables: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """Pick the router scores. Dumps also hold hidden states, and the chosen experts with their gates."""
    full = {name: values for name, values in tables.items() if not re.search(r"top[\W_]?k", name, re.I)}
    if not full:
        raise ValueError("it holds only each token's top k: log the router's score of every expert")
    named = {name: values for name, values in full.items() if values_named([name])}
    if len({values_named([name]) for name in named}) > 1:
        raise ValueError("it holds both logits and probabilities: keep one")
    return named or {name: values for name, values in full.items() if values.dtype.kind == "f"} or full


def _likely_axes(values: NDArray[Any], labels: _Labels, is_alone: bool) -> Axes:
    if values.ndim != 3:
        return USUAL_AXES.get(values.ndim)
    label_shapes = [label.shape for role, label in labels.items() if role != "layer"]
    if not is_alone or values.shape[:2] in label_shapes:
        return "sequences", "tokens"
    return None if len(values) > max(_MOST_USUAL_LAYERS, values.shape[1]) else USUAL_AXES[3]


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
    lengths = {len(values) for values in columns.values()}
    if len(columns) < 2 or len(lengths) > 1 or 0 in lengths:
        raise ValueError("it holds no array of [tokens, experts], and no columns of one length")
    rows = (list(map(cell_text, cells)) for cells in zip(*columns.values(), strict=True))
    return table_block(list(columns), enumerate(rows, start=1), "row")


def _layers(
    name: str, values: NDArray[Any], labels: _Labels, axes: tuple[str, ...], *, is_alone: bool
) -> Iterator[Block]:
    has_layers, labels = "layers" in axes, dict(labels)
    layers = np.moveaxis(values, axes.index("layers"), 0) if has_layers else values[None]
    numbers = np.arange(len(layers))
    if has_layers and "layer" in labels:
        numbers = _per_token("layer", labels.pop("layer"), layers.shape[:1])
    shape = layers.shape[1:-1]
    per_token = {role: _per_token(role, label, shape) for role, label in labels.items()}
    labels = per_token | _sequences(labels, shape, [axis for axis in axes if axis != "layers"])
    for number, layer in zip(numbers, layers, strict=True):
        layer_name = ".".join([name] * (not is_alone) + [str(number)] * has_layers)
        place = partial(_place, f" of layer {layer_name}" if layer_name else "")
        yield Block(layer_name, layer.reshape(-1, layer.shape[-1]), place, dict(labels), [name])


def _sequences(labels: _Labels, shape: tuple[int, ...], axes: list[str]) -> _Labels:
    """Find each token's sequence id, from the sequence axis or a 2-D attention mask, as in transformers."""
    if "sequence" in labels:
        return {}
    if "sequences" in axes:
        return {"sequence": np.indices(shape)[axes.index("sequences")].ravel()}
    mask = labels.get("mask", np.empty(0))
    return {"sequence": np.indices(mask.shape)[0].ravel()} if mask.ndim == 2 and mask.shape[1] > 1 else {}


def _place(where: str, row: int) -> str:
    return f"token {row}{where}"


def _per_token(role: Role, label: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """Broadcast a label to every token, from one value for all, for each sequence, or for each token."""
    tokens = math.prod(shape)
    if label.size != tokens and label.shape not in ((), shape[:1]):
        raise ValueError(f"the {role} has the shape {list(label.shape)}, but the tokens have {list(shape)}")
    flat = label.ravel().repeat(tokens // label.size)
    return flat if flat.dtype.kind in "fiubU" else flat.astype(str)
