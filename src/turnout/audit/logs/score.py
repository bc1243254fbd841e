"""Auditing a router log: reading the file, and adding up each layer's record."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from itertools import islice
from operator import add
from pathlib import Path

import numpy as np

from turnout._validation import reading
from turnout.audit.audit import Audit, Source
from turnout.audit.logs import arrays, choices, dumps, imatrix, spreadsheets
from turnout.audit.logs.layers import Indices, Rows, by_layer
from turnout.audit.logs.log import MOST_BYTES, MOST_EXPERTS, Block, Options, Values
from turnout.audit.logs.scores import record_of_scores
from turnout.audit.logs.values import MOST_SAMPLED, guess_values, sample_of
from turnout.record.layer import PER_EXPERT, Detail, LayerRecord
from turnout.record.record import Record

_MOST_DOMAINS = 64
_READERS = {
    ".csv": spreadsheets.read_csv,
    ".tsv": spreadsheets.read_csv,
    ".txt": spreadsheets.read_csv,
    ".json": dumps.read_json,
    ".jsonl": dumps.read_json,
    ".ndjson": dumps.read_json,
    ".npy": dumps.read_numpy,
    ".npz": dumps.read_numpy,
    ".safetensors": dumps.read_safetensors,
}


def score_log(
    path: Path,
    top_k: int | None,
    *,
    values: Values | None = None,
    axes: str | None = None,
    num_experts: int | None = None,
) -> Audit:
    """Audit a log of router scores, of chosen experts or of counts. Tied scores go to the lower expert."""
    if imatrix.is_imatrix(path):
        if axes is not None or values not in (None, "counts"):
            raise ValueError(
                f"{path} is read as an imatrix, which holds counts: leave out --values and --axes"
            )
        blocks, top_k = imatrix.read_imatrix(path, top_k)
        with _naming(path):
            return audit_blocks(str(path), blocks, Options(top_k, num_experts=num_experts))
    assert top_k is not None, "only an imatrix shows its top-k"
    if (size := path.stat().st_size) > MOST_BYTES:
        raise ValueError(f"{path} has {size / 2**30:.1f} GiB, past the limit of {MOST_BYTES >> 30} GiB")
    if (num_experts or 0) > MOST_EXPERTS:
        raise ValueError(f"--experts is past the limit of {MOST_EXPERTS:,}")
    with reading(path), _naming(path), np.errstate(over="ignore", invalid="ignore"):  # such rows are named
        if path.suffix.lower() not in _READERS:
            raise ValueError(f"save it as one of {', '.join(_READERS)}, or as an imatrix in GGUF")
        named_axes = None if axes is None else arrays.parse_axes(axes)
        options = Options(top_k, values, named_axes, num_experts, path.stem)
        return audit_blocks(str(path), _READERS[path.suffix.lower()](path, options), options)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def audit_blocks(name: str, blocks: list[Block], options: Options) -> Audit:
    """Build the audit of what a reader found. The first layer decides what the numbers are."""
    layers = by_layer(blocks)
    first = next(iter(layers.values()))
    kind = first.block.values
    if kind is None:
        stride = len(first.indices) * first.block.rows.shape[1] // MOST_SAMPLED + 1
        kind = guess_values(sample_of(first.at(slice(None, None, stride)).values()))
    names_experts = kind == "expert-ids" or "expert" in first.block.labels
    size, is_certain = choices.experts_among(layers.values(), options) if names_experts else (None, True)
    sums = _Sums(kind, options.top_k)
    records, domains = [], _domain_names(layers)
    for layer, rows in layers.items():
        num_experts = _checked_size(layer, rows, size, kind, options)
        groups = rows.by("group") if domains else [("", rows)]
        parts = {group: sums.record(layer, part, num_experts) for group, part in groups}
        records.append(whole := reduce(add, parts.values()))
        for domain, domain_layers in domains.items():
            domain_layers.append((parts.get(domain) or _emptied(whole)).model_copy(update={"detail": None}))
    if not any(record.tokens for record in records):
        raise ValueError("it holds no token: all of it is 0 or padding")
    if not is_certain:
        message = (
            f"{size} experts are assumed, up to the highest one chosen. If there are more, pass --experts"
        )
        warnings.warn(message, stacklevel=1)
    record = Record(layers=records, domains={name: Record(layers=parts) for name, parts in domains.items()})
    return Audit(Source(name=name, values=kind, exact_ties=sums.exact_ties), record)


def _domain_names(layers: dict[str, Rows]) -> dict[str, list[LayerRecord]]:
    found = (islice(rows.by("group"), _MOST_DOMAINS + 1) for rows in layers.values())
    names = dict.fromkeys(name for groups in found for name, _ in groups if name)
    return {name: [] for name in names if len(names) <= _MOST_DOMAINS}


def _checked_size(name: str, rows: Rows, size: int | None, kind: Values, options: Options) -> int:
    """Return the layer's number of experts: `size` if the log names them, and otherwise its row length."""
    width, top_k = rows.block.rows.shape[1], options.top_k
    if kind == "expert-ids" and width < top_k:
        raise ValueError(f"--top-k is {top_k}, but a row names {width}: give each token's experts one row")
    if size is None and options.num_experts not in (None, width):
        raise ValueError(f"--experts is {options.num_experts}, but layer {name} has {width} values in a row")
    if (size or width) < 2:
        raise ValueError("it needs a number for each of two or more experts")
    if top_k > (size or width):
        raise ValueError(f"--top-k is {top_k}, but layer {name} has only {size or width} experts")
    if size is None and top_k == width != options.num_experts:
        raise ValueError(
            f"it holds only each token's top k, {top_k} values: log every expert's score, or the numbers of "
            f"the chosen experts. If there are just {top_k} experts, pass --experts {top_k}"
        )
    return size or width


def _emptied(layer: LayerRecord) -> LayerRecord:
    """Make the record of the same layer over no tokens."""
    sums = {field: getattr(layer, field) for field in (*PER_EXPERT, "tokens", "unrouted_tokens", "z_sum")}
    return layer.model_copy(
        update={field: value and np.multiply(value, 0).tolist() for field, value in sums.items()}
    )


class _Sums:
    """Adds up a layer's record batch by batch, so that only the log itself is ever whole in memory."""

    def __init__(self, kind: Values, top_k: int) -> None:
        self.kind, self.top_k, self.exact_ties = kind, top_k, 0

    def record(self, name: str, rows: Rows, size: int) -> LayerRecord:
        if self.kind == "counts":
            return choices.record_of_counts(name, choices.summed_counts(rows, size), self.top_k)
        if not rows.block.labels.keys() & {"group", "sequence"}:
            return self._pooled(name, rows, size)
        parts = (
            _as_one_sequence(self._pooled(name, part, size))
            if ids is None
            else self._batch(name, part, ids, size)
            for part, ids in rows.whole_sequences(rows.block.rows.shape[1])
        )
        return reduce(add, parts)

    def _pooled(self, name: str, rows: Rows, size: int) -> LayerRecord:
        batches = rows.batches(rows.block.rows.shape[1])
        return reduce(add, (self._batch(name, batch, None, size) for batch in batches))

    def _batch(self, name: str, rows: Rows, sequences: Indices | None, size: int) -> LayerRecord:
        if self.kind == "expert-ids":
            return choices.record_of_ids(name, rows, sequences, self.top_k, size)
        record, exact_ties = record_of_scores(name, rows, sequences, self.top_k, self.kind)
        self.exact_ties += exact_ties
        return record


def _as_one_sequence(layer: LayerRecord) -> LayerRecord:
    within = Detail(
        pairs=math.comb(layer.tokens, 2),
        matches=sum(math.comb(count, 2) for count in layer.counts),
        sequence_score_sum=None if layer.prob_sums is None else layer.score * layer.tokens,
    )
    return layer.model_copy(update={"detail": within + (layer.detail or Detail())})
