"""Telling what a log's numbers are: logits, probabilities, scores, per-expert counts or chosen experts."""

import re
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from turnout.audit.logs.log import Options, Values, words

SUM_TOLERANCE = 0.02  # for rounded probabilities
MOST_SAMPLED = 1 << 17  # numbers, from which their kind is told
_WIDEST_LOGITS = 50  # a row that spans more gives its last expert a probability below 1e-21
_IDS = r"(top_?k|experts?)_(id|idx|index|indice|expert)s?|(routed|selected|chosen|active)_experts?|chosen"
_COUNTS = r"counts?|loads?|tokens_per_expert|num_tokens|usage|histogram|routing_map"


def values_named(names: Iterable[str]) -> Values | None:
    """Tell what columns or arrays hold by their names. None if they do not say."""
    text = "_".join(map(words, names))
    if re.search(r"logit|log_?prob", text):
        return "logits"
    if "prob" in text:
        return "probabilities"
    if re.search(rf"(?<![a-z])({_COUNTS})(?![a-z])", text):
        return "counts"
    return "expert-ids" if re.search(rf"(?<![a-z])({_IDS})(?![a-z])", text) else None


def is_whole(values: NDArray[Any]) -> NDArray[np.bool_]:
    return np.asarray((values == values.round()) & (np.abs(values) < 2**53))


def sums_to(rows: NDArray[np.float64], total: float) -> NDArray[np.bool_]:
    return (rows >= 0).all(1) & (np.abs(rows.sum(1) / total - 1) <= SUM_TOLERANCE)


def sample_of(values: NDArray[Any]) -> NDArray[np.float64]:
    """Take rows from all over an array whose last axis is the experts, without those that hold NaN."""
    rows = values.size // values.shape[-1]
    picks = np.linspace(0, rows - 1, min(rows, MOST_SAMPLED // values.shape[-1] + 1)).astype(np.intp)
    sample = np.atleast_2d(values)[np.unravel_index(picks, values.shape[:-1] or (1,))].astype(np.float64)
    return np.asarray(sample[~np.isnan(sample).any(1)])


def stated_values(names: list[str], rows: NDArray[np.float64], options: Options) -> Values | None:
    """Find the kind that the user or the names state. The file's name counts only for whole numbers."""
    named, are_whole = values_named(names), is_whole(rows[np.isfinite(rows)]).all()
    if named == "expert-ids" and not are_whole:
        named = None  # "expert_id_0" may head that expert's probability
    if are_whole and (by_file := values_named([options.file_name])) in ("counts", "expert-ids", "logits"):
        named = named or by_file
    return options.values or named


def whole_values(rows: NDArray[np.float64], top_k: int) -> Values | None:
    """Recognise counts or chosen experts where nothing else would look so. None in any other case."""
    if not len(rows) or not is_whole(rows).all() or rows.min() < -1:
        return None
    sums, width = rows.sum(1), rows.shape[1]
    if width == top_k:
        return "expert-ids"
    if rows.min() < 0 or not rows.any() or (sums % top_k).any() or (sums == 100).all():
        return None
    # Steps of one size have one sum, as rankings of all experts do too. Otherwise it takes enough rows
    # that other numbers would not all sum to multiples of k.
    is_one_size = len(sums) > 2 and width > 2 and sums.min() == sums.max() != width * (width - 1) / 2
    is_no_accident = top_k ** min(np.unique(rows[sums > 0], axis=0).shape[0], 14) > 10_000
    return "counts" if rows.max() == 1 or is_one_size or is_no_accident else None


def guess_values(rows: NDArray[np.float64]) -> Values:
    """Guess if rows are probabilities, scores or logits. Most of them summing to 1 means probabilities."""
    if not len(rows) or np.mean(sums_to(rows, 1)) >= 0.5:
        return "probabilities"
    are_whole = is_whole(rows).all()
    if sums_to(rows, 100).all():
        if are_whole:
            warnings.warn("read as percentages: if they count tokens, pass --values counts", stacklevel=1)
        return "scores"
    if are_whole and rows.min() >= -1:
        raise ValueError(
            "its whole numbers may be counts of each expert's tokens, or indices of the chosen experts: "
            "pass --values counts, --values expert-ids or --values logits"
        )
    has_one_total = len(rows) > 8 and rows.sum(1).var() < rows.var(0).sum() / 25  # equal, if independent
    if rows.min() >= 0 and (has_one_total or np.median(np.ptp(rows, axis=1)) > _WIDEST_LOGITS):
        raise ValueError(
            "its numbers look like averaged counts of each expert's tokens, and not like logits: give "
            "whole counts, or pass --values scores or --values logits"
        )
    if rows.min() < 0 or np.mean(rows.max(1) > 1) > 0.5:
        return "logits"
    raise ValueError(
        "its rows do not sum to 1, yet do not look like logits: say what they are with --values scores or "
        "--values logits"
    )
