"""Auditing a router log: reading its scores, taking each token's top k, and building the record."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from turnout._validation import reading
from turnout.audit.audit import Audit, Source
from turnout.audit.logs import arrays, dumps, spreadsheets
from turnout.audit.logs.log import (
    MOST_BYTES,
    MOST_EXPERTS,
    MOST_LAYERS,
    Block,
    Values,
    real_rows,
    values_named,
)
from turnout.observe.tally import layer_record, measure_detail, tally
from turnout.record.layer import Detail, LayerRecord
from turnout.record.record import Record
from turnout.routing.reductions import best_experts
from turnout.routing.routing import Routing

_MOST_DOMAINS = 64
_SUM_TOLERANCE = 0.02  # for rounded probabilities
_LARGEST = 1e100  # sums and squares of such numbers stay finite
_ARRAY_READERS = {
    ".json": dumps.read_json,
    ".jsonl": dumps.read_json,
    ".ndjson": dumps.read_json,
    ".npy": dumps.read_numpy,
    ".npz": dumps.read_numpy,
    ".safetensors": dumps.read_safetensors,
}
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")


@dataclass(frozen=True)
class _Tokens:
    """The rows of a block that belong to one layer, without padding."""

    block: Block
    rows: NDArray[np.intp]

    def values(self) -> NDArray[np.float64]:
        return np.asarray(self.block.rows[self.rows], np.float64)

    def check(self, is_right: NDArray[np.bool_] | np.bool_, fault: str) -> None:
        if not is_right.all():
            raise ValueError(f"{self.block.place(self.rows[is_right.argmin()])} {fault}")


def score_log(path: Path, top_k: int, *, values: Values | None = None, axes: str | None = None) -> Audit:
    """Audit a log as if its router took each row's `top_k` largest values. Ties go to the lower expert."""
    if (size := path.stat().st_size) > MOST_BYTES:
        raise ValueError(f"{path} has {size / 2**30:.1f} GiB, past the limit of {MOST_BYTES >> 30} GiB")
    with reading(path), _naming(path), np.errstate(over="ignore"):  # `_scores` names such a row
        blocks = _read(path, None if axes is None else arrays.parse_axes(axes))
        layers = _by_layer(blocks)
        values = values or values_named(blocks[0].headings) or _guess_values(next(iter(layers.values())))
        record, exact_ties = _record(layers, top_k, values)
    return Audit(Source(name=str(path), values=values, exact_ties=exact_ties), record)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _read(path: Path, axes: arrays.Axes) -> list[Block]:
    suffix = path.suffix.lower()
    if suffix in _TABLE_SUFFIXES:
        return [spreadsheets.read_csv(path)]
    if suffix not in _ARRAY_READERS:
        raise ValueError(f"save it as one of {', '.join((*_TABLE_SUFFIXES, *_ARRAY_READERS))}")
    return _ARRAY_READERS[suffix](path, axes)


def _split(labels: NDArray[Any]) -> Iterator[tuple[str, NDArray[np.intp]]]:
    """Group rows by label: yield each distinct label and its row indices, in order of first appearance."""
    names, firsts, ids, counts = np.unique(labels, return_index=True, return_inverse=True, return_counts=True)
    positions, ends = np.argsort(ids, kind="stable"), counts.cumsum()
    for index in np.argsort(firsts):
        yield str(names[index]), positions[ends[index] - counts[index] : ends[index]]


def _by_layer(blocks: list[Block]) -> dict[str, list[_Tokens]]:
    layers: dict[str, list[_Tokens]] = {}
    for block in blocks:
        if not 2 <= (width := block.rows.shape[1]) <= MOST_EXPERTS:
            raise ValueError(f"it has {width:,} values in a row: expected 2 to {MOST_EXPERTS:,} experts")
        real = np.flatnonzero(real_rows(block))
        for role in ("layer", "group"):
            if role in block.labels:
                _Tokens(block, real).check(block.labels[role][real] != "", f"names no {role}")
        names = block.labels.get("layer", np.zeros(len(block.rows), np.int8))[real]
        for name, positions in _split(names):
            parts = [block.name] * bool(block.name) + [name] * ("layer" in block.labels)
            layers.setdefault(".".join(parts) or "0", []).append(_Tokens(block, real[positions]))
            if len(layers) > MOST_LAYERS:
                raise ValueError(f"it is past the limit of {MOST_LAYERS:,} layers")
    if not layers:
        raise ValueError("its mask leaves no real token")
    return layers


def _guess_values(parts: list[_Tokens]) -> Values:
    """Guess if a log holds probabilities, scores or logits. Most rows summing to 1 means probabilities."""
    values = parts[0].values()
    values = values[~np.isnan(values).any(1)]
    if not len(values) or np.mean(_sums_to(values, 1)) >= 0.5:
        return "probabilities"
    if _sums_to(values, 100).all():
        return "scores"
    distinct = np.unique(values)
    if (distinct == distinct.round()).all() and distinct[0] >= -1 and len(distinct) > 2 * values.shape[1]:
        raise ValueError(
            "the values look like indices of the chosen experts, not router scores for every expert: "
            "if these are logits, pass --values logits"
        )
    if values.min() < 0 or np.mean(values.max(1) > 1) > 0.5:
        return "logits"
    raise ValueError(
        "its rows do not sum to 1, yet do not look like logits: say what they are with --values scores or "
        "--values logits"
    )


def _sums_to(values: NDArray[np.float64], total: float) -> NDArray[np.bool_]:
    return (values >= 0).all(1) & (np.abs(values.sum(1) / total - 1) <= _SUM_TOLERANCE)


def _record(layers: dict[str, list[_Tokens]], top_k: int, values: Values) -> tuple[Record, int]:
    """Build the record, and count the rows whose k-th and next largest values tie."""
    groups: dict[str, None] = {}
    for part in chain.from_iterable(layers.values()):
        if "group" in part.block.labels:
            found = islice(_split(part.block.labels["group"][part.rows]), _MOST_DOMAINS + 1)
            groups |= dict.fromkeys(name for name, _ in found)
    domains: dict[str, list[LayerRecord]] = {name: [] for name in groups if len(groups) <= _MOST_DOMAINS}
    records, exact_ties = [], 0
    for name, parts in layers.items():
        if len(widths := {part.block.rows.shape[1] for part in parts}) > 1:
            raise ValueError(f"layer {name} has rows of different lengths")
        if top_k > min(widths):
            raise ValueError(f"--top-k is {top_k}, but layer {name} has only {min(widths)} experts")
        scores = (_scores(part, values) for part in parts)
        logits, probs, logged = (torch.cat(tensors) for tensors in zip(*scores, strict=True))
        experts = best_experts(logged, top_k)
        if top_k < min(widths):
            exact_ties += int((logged.topk(top_k + 1).values[:, -2:].diff() == 0).sum())
        else:
            warnings.warn(f"every token takes all {top_k} experts: was only the top k logged?", stacklevel=1)
        fields = (logits, probs, experts, probs.gather(-1, experts))
        whole = Routing(*fields, rule="top_k")
        # Sigmoids crowd together near 1, so ties are judged on the logits behind them.
        are_sigmoids = values == "scores" and logged.max() <= 1
        ranked = replace(whole, logits=logged.logit(1e-12)) if are_sigmoids else whole
        records.append(_layer_record(name, whole, measure_detail(ranked, _sequences(parts))))
        if domains:
            rows = dict(_split(np.concatenate([part.block.labels["group"][part.rows] for part in parts])))
            for domain, domain_layers in domains.items():
                logits, probs, experts, gates = (field[rows.get(domain, slice(0))] for field in fields)
                routing = Routing(logits, probs, experts, gates, rule="top_k")
                domain_layers.append(_layer_record(name, routing))
    by_domain = {name: Record(layers=domain_layers) for name, domain_layers in domains.items()}
    return Record(layers=records, domains=by_domain), exact_ties


def _layer_record(name: str, routing: Routing, detail: Detail | None = None) -> LayerRecord:
    sums = tally([routing], routing.num_experts, routing.probs.device).tolist()
    return layer_record(name, routing, sums, detail=detail)


def _scores(part: _Tokens, kind: Values) -> tuple[Tensor, Tensor, Tensor]:
    """Validate the rows. Return logits, probabilities and the raw values, where rounding adds no ties."""
    values = part.values()
    part.check(~np.isnan(values).any(1), "holds NaN: if it is padding, mask it")
    part.check(np.isfinite(values.max(1)), "has no finite largest value")
    part.check(np.abs(values.max(1)) <= _LARGEST, f"holds a number past the limit of ±{_LARGEST:g}")
    logged = torch.from_numpy(values)
    if kind in ("logits", "sigmoid-logits"):
        return logged, (logged if kind == "logits" else F.logsigmoid(logged)).softmax(-1), logged
    part.check((values >= 0).all(1), f"holds a negative number, but {kind} cannot: try --values logits")
    if kind == "probabilities":
        part.check(_sums_to(values, 1), "does not sum to 1: to normalise each row, pass --values scores")
    part.check(values.any(1), "holds only zeros: if it is padding, mask it")
    probs = logged / logged.sum(-1, keepdim=True)
    return probs.log(), probs, logged


def _sequences(parts: list[_Tokens]) -> Tensor | None:
    """Give each row the id of its sequence. Without sequence labels, each group counts as one."""
    labels = parts[0].block.labels
    if "sequence" not in labels and "group" not in labels:
        return None
    numbers, taken = [], 0
    for part in parts:
        keys = [
            np.unique(part.block.labels[role][part.rows], return_inverse=True)[1]
            for role in ("group", "sequence")
            if role in part.block.labels
        ]
        numbers.append(taken + keys[0] * len(part.rows) + keys[-1])
        taken = numbers[-1].max() + 1
    return torch.from_numpy(np.concatenate(numbers))
