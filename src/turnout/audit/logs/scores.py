"""Records from the router's score of every expert: its logits, probabilities or sigmoid scores."""

import warnings
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from turnout.audit.logs.layers import Indices, Rows
from turnout.audit.logs.log import Values
from turnout.audit.logs.values import is_whole, sums_to
from turnout.observe.tally import layer_record, measure_detail, tally
from turnout.record.layer import LayerRecord
from turnout.routing.reductions import best_experts
from turnout.routing.routing import Routing

_LARGEST = 1e100  # sums and squares of such numbers stay finite


def record_of_scores(
    name: str, rows: Rows, sequences: Indices | None, top_k: int, kind: Values
) -> tuple[LayerRecord, int]:
    """Give each row its `top_k` largest values. Also count the rows whose k-th and next largest tie."""
    values = rows.values()
    logits, probs = _logits_and_probs(rows, values, kind)
    _check_all_are_tokens(rows, values, top_k, kind)
    logged = torch.from_numpy(values)  # in which rounding has added no ties
    experts, exact_ties = best_experts(logged, top_k), 0
    if top_k < logged.shape[1]:
        exact_ties = int((logged.topk(top_k + 1).values[:, -2:].diff() == 0).sum())
    routing = Routing(logits, probs, experts, probs.gather(-1, experts), rule="top_k")
    # Sigmoids crowd together near 1, so ties are judged on the logits behind them.
    are_sigmoids = kind == "scores" and logged.max() <= 1
    ranked = replace(routing, logits=logged.logit(1e-12)) if are_sigmoids else routing
    detail = measure_detail(ranked, None if sequences is None else torch.from_numpy(sequences))
    sums = tally([routing], routing.num_experts, probs.device).tolist()
    return layer_record(name, routing, sums, detail=detail), exact_ties


def _logits_and_probs(rows: Rows, values: NDArray[np.float64], kind: Values) -> tuple[Tensor, Tensor]:
    rows.check(~np.isnan(values).any(1), "holds NaN or null: if it is padding, mask it")
    rows.check(np.isfinite(values.max(1)), "has no finite largest value")
    rows.check(np.abs(values.max(1)) <= _LARGEST, f"holds a number past the limit of ±{_LARGEST:g}")
    logged = torch.from_numpy(values)
    if kind in ("logits", "sigmoid-logits"):
        return logged, (logged if kind == "logits" else F.logsigmoid(logged)).softmax(-1)
    rows.check((values >= 0).all(1), f"holds a negative number, but {kind} cannot: try --values logits")
    if kind == "probabilities":
        rows.check(sums_to(values, 1), "does not sum to 1: to normalise each row, pass --values scores")
    rows.check(values.any(1), "holds only zeros: if it is padding, mask it")
    probs = logged / logged.sum(-1, keepdim=True)
    return probs.log(), probs


def _check_all_are_tokens(rows: Rows, values: NDArray[np.float64], top_k: int, kind: Values) -> None:
    """Refuse or point out rows that are valid numbers, but that no router gave."""
    width, are_whole = values.shape[1], is_whole(values).all(1)
    if width > 2 and are_whole.mean() <= 0.5:
        is_header = np.isin(values[:, 0], (0, 1)) & (np.diff(values) == 1).all(1)
        rows.check(~is_header, "numbers the experts, as a header does: delete it")
    if "logits" in kind and 0 < (are_whole & (values == values[:, :1]).all(1)).sum() == are_whole.sum() < len(
        values
    ):
        message = "some rows are filled with one number, and are counted: if they are padding, mask them"
        warnings.warn(message, stacklevel=1)
    if (
        top_k < width
        and len(values) > width
        and ((np.isfinite(values) & (values != 0)).sum(1) == top_k).all()
    ):
        message = "only the chosen experts have scores, so the load is right but S is not the router's"
        warnings.warn(message, stacklevel=1)
