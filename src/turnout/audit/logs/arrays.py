"""Reading named arrays: which hold the routing, and what their axes are."""

import math
import re
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from turnout.audit.logs.log import (
    MOST_LAYERS,
    Axes,
    Block,
    Options,
    Role,
    Values,
    has_steps,
    leave_out,
    numbers_a_layer,
    role_of,
    words,
)
from turnout.audit.logs.tables import table_block
from turnout.audit.logs.values import sample_of, stated_values, values_named, whole_values

USUAL_AXES = {2: ("tokens",), 3: ("layers", "tokens"), 4: ("layers", "sequences", "tokens")}
_MOST_USUAL_LAYERS = 128
Arrays = dict[str, NDArray[Any]]
_Labels = dict[Role, NDArray[Any]]


def parse_axes(text: str) -> Axes:
    names = (name.strip().replace("steps", "tokens") for name in text.split(","))  # either is added up
    axes = tuple(name for name in names if name not in ("experts", "k"))
    if not axes or len(set(axes) & set(USUAL_AXES[4])) != len(axes):
        raise ValueError(f"--axes takes layers, sequences, and tokens or steps, in their order, not {text!r}")
    return axes


def cell_text(value: object) -> str:
    return "" if value is None else str(value)


def array_blocks(arrays: Arrays, options: Options) -> list[Block]:
    labels, others = _labels_and_others(arrays)
    tables = _routing_among(others, options)
    if not tables:
        return [_columns_block(arrays, options)]
    leave_out([repr(name) for name, values in others.items() if name not in tables and values.size > 1])
    kind, is_alone = kind_of(arrays, options), len(tables) == 1
    blocks: list[Block] = []
    for name, values in tables.items():
        axes = options.axes
        if values.ndim == 1:
            values, axes = values[None] if kind == "counts" else values[:, None], None
        if axes is None and kind == "counts":
            axes = _axes_of_counts(name, values, list(arrays), is_alone)
        elif axes is None:
            axes = _axes_of_tokens(name or options.file_name, values, labels, kind, is_alone)
        blocks += _layers(name, values, labels, _checked_axes(name, values, axes), kind, is_alone=is_alone)
    return blocks


def kind_of(arrays: Arrays, options: Options) -> Values | None:
    """Tell what the arrays that hold the routing are, as far as names and whole numbers show it."""
    tables = _routing_among(_labels_and_others(arrays)[1], options)
    for name, values in tables.items():
        if values.dtype.kind not in "fiub":
            raise ValueError(f"{_title(name)} holds something other than numbers, such as quoted text")
        if not values.size:
            raise ValueError(f"{_title(name)} is empty")
    if not tables:
        return None
    width = next(iter(tables.values())).shape[-1]
    rows = np.concatenate([sample_of(one) for one in list(tables.values())[:4] if one.shape[-1] == width])
    return stated_values(list(tables), rows, options) or whole_values(rows, options.top_k)


def _title(name: str) -> str:
    return repr(name) if name else "the array"


def _labels_and_others(arrays: Arrays) -> tuple[_Labels, Arrays]:
    labels: _Labels = {}
    others = {}
    for name, values in arrays.items():
        role = role_of(name)
        if role in labels:
            raise ValueError(f"two arrays are named as the {role} label: remove or rename one")
        # {"layers": [...]} may hold the layers, and not number them.
        if role is None or (
            role == "layer" and values.ndim > 1 and (values.dtype.kind == "f" or not arrays.keys() - {name})
        ):
            others[name] = values
        elif role != "ignored":
            labels[role] = values
    return labels, others


def _routing_among(arrays: Arrays, options: Options) -> Arrays:
    """Pick the scores of all experts, or else the chosen experts, or else the counts.

    Dumps also hold hidden states, the gates of the chosen experts, and mean probabilities beside counts.
    """
    tables = {name: values for name, values in arrays.items() if values.ndim > 1}
    if not tables:
        return _flat_layers({name: one for name, one in arrays.items() if one.ndim and one.size}, options)
    kinds = {name: values_named([name]) for name in tables}
    for name, values in tables.items():
        if not kinds[name] and values.dtype.kind in "iu" and values.shape[-1] == options.top_k:
            kinds[name] = "expert-ids"
    ids, counts = ({n: tables[n] for n in tables if kinds[n] == kind} for kind in ("expert-ids", "counts"))
    taken = {one.shape for name, one in (ids | counts).items() if "routing_map" not in name}
    full = {
        n: one for n, one in tables.items() if one.shape not in taken and not re.search("top_?k", words(n))
    }
    named = {name: values for name, values in full.items() if kinds[name] in ("logits", "probabilities")}
    if len({kinds[name] for name in named}) > 1:
        raise ValueError("it holds both logits and probabilities: keep one")
    hint = "score|gat|rout" if ids or counts else ""
    floats = {n: one for n, one in full.items() if one.dtype.kind == "f" and re.search(hint, words(n))}
    asked = {"expert-ids": ids, "counts": counts}.get(options.values or "")
    if not (found := asked or named or floats or ids or counts or full):
        raise ValueError("it holds only each token's top k gates: log the chosen experts too, or all scores")
    if len(found) > 1 and (found is ids or found is counts) and not all(re.search(r"\d", n) for n in found):
        raise ValueError(f"it is unclear which of {' and '.join(map(repr, found))} to read: keep one")
    return found


def _flat_layers(arrays: Arrays, options: Options) -> Arrays:
    """Pick the 1-D arrays that each hold a whole layer. Others are the columns of a table."""
    kind = options.values or values_named([*arrays, options.file_name])
    are_numbered = options.axes == ("layers",) and all(map(str.isdigit, arrays))
    if are_numbered or (len(arrays) == 1 and kind in ("counts", "expert-ids")):
        return arrays
    return {name: values for name, values in arrays.items() if numbers_a_layer(name)}


def _axes_of_counts(name: str, values: NDArray[Any], names: list[str], is_alone: bool) -> Axes:
    """Take [steps, layers, E] or [layers, E], as SGLang and vLLM do. A map of 0 and 1 is by token."""
    if values.max() == 1 and values.min() == 0:
        return _axes_of_tokens(name, values, {}, None, is_alone)
    if values.ndim != 2:
        return ("tokens", "layers") if values.ndim == 3 and is_alone else None
    if not is_alone or len(values) == 1 or has_steps(names):
        return ("tokens",)
    if len(values) > _MOST_USUAL_LAYERS:
        return None
    if not re.search("logical_count|physical_count|expert_load", name):
        warnings.warn(
            "each row of counts is read as a layer: if they are steps, pass --axes steps", stacklevel=1
        )
    return ("layers",)


def _axes_of_tokens(
    name: str, values: NDArray[Any], labels: _Labels, kind: Values | None, is_alone: bool
) -> Axes:
    if kind == "expert-ids" and is_alone and "routed_experts" in name and values.ndim > 2:  # as vLLM has them
        return ("sequences", "tokens", "layers")[-(values.ndim - 1) :]
    if values.ndim != 3:
        return USUAL_AXES.get(values.ndim)
    label_shapes = [label.shape for role, label in labels.items() if role != "layer"]
    if not is_alone or values.shape[:2] in label_shapes:
        return "sequences", "tokens"
    if kind == "expert-ids" and "of_layer" not in name:  # engines differ, so only the sizes can tell
        first, second = (size <= _MOST_USUAL_LAYERS for size in values.shape[:2])
        return None if first == second else USUAL_AXES[3] if first else ("tokens", "layers")
    return None if len(values) > max(_MOST_USUAL_LAYERS, values.shape[1]) else USUAL_AXES[3]


def _checked_axes(name: str, values: NDArray[Any], axes: Axes) -> tuple[str, ...]:
    if axes is None or len(axes) != values.ndim - 1:
        example = "layers or --axes steps" if values.ndim == 2 else "tokens,layers"
        raise ValueError(
            f"{_title(name)} has the shape {list(values.shape)}: name each axis before the experts', "
            f"as in --axes {example}"
        )
    if "layers" in axes and values.shape[axes.index("layers")] > MOST_LAYERS:
        raise ValueError(f"{_title(name)} is past the limit of {MOST_LAYERS:,} layers")
    return axes


def _columns_block(arrays: Arrays, options: Options) -> Block:
    columns = {name: values for name, values in arrays.items() if name and values.ndim == 1}
    lengths = {len(values) for values in columns.values()}
    if len(columns) < 2 or len(lengths) > 1 or 0 in lengths:
        raise ValueError("it holds no array of [tokens, experts], and no columns of one length")
    rows = (list(map(cell_text, cells)) for cells in zip(*columns.values(), strict=True))
    return table_block(list(columns), enumerate(rows, start=1), "row", options)


def _layers(
    name: str,
    values: NDArray[Any],
    labels: _Labels,
    axes: tuple[str, ...],
    kind: Values | None,
    *,
    is_alone: bool,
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
        place = partial(
            _place, "row" if kind == "counts" else "token", f" of layer {layer_name}" if layer_name else ""
        )
        yield Block(layer_name, layer.reshape(-1, layer.shape[-1]), place, dict(labels), kind)


def _sequences(labels: _Labels, shape: tuple[int, ...], axes: list[str]) -> _Labels:
    """Find each token's sequence id, from the sequence axis or a 2-D attention mask, as in transformers."""
    if "sequence" in labels:
        return {}
    if "sequences" in axes:
        return {"sequence": np.indices(shape, np.int32)[axes.index("sequences")].ravel()}
    mask = labels.get("mask", np.empty(0))
    return {"sequence": np.indices(mask.shape)[0].ravel()} if mask.ndim == 2 and mask.shape[1] > 1 else {}


def _place(unit: str, where: str, row: int) -> str:
    return f"{unit} {row}{where}"


def _per_token(role: Role, label: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """Broadcast a label to every token, from one value for all, for each sequence, or for each token."""
    tokens = math.prod(shape)
    if label.size != tokens and label.shape not in ((), shape[:1]):
        raise ValueError(f"the {role} has the shape {list(label.shape)}, but the tokens have {list(shape)}")
    flat = label.ravel().repeat(tokens // label.size)
    return flat if flat.dtype.kind in "fiubU" else flat.astype(str)
