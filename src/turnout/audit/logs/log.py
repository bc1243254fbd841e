"""`Block`, which every reader of router logs returns, and the column names that they all recognise."""

import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Values = Literal["probabilities", "logits", "scores", "sigmoid-logits", "counts", "expert-ids"]
Role = Literal["layer", "group", "sequence", "mask", "expert", "num_experts", "ignored"]
Axes = tuple[str, ...] | None  # the names of the axes before the last, if the user gave them

MOST_BYTES, MOST_LAYERS, MOST_EXPERTS = 1 << 31, 1024, 1 << 16

_ROLES: dict[Role, str] = {
    "layer": "layer moe_layer router_layer block module",
    "group": "group domain",
    "sequence": "sequence seq",
    "mask": "mask attention_mask",
    "num_experts": "num_experts n_experts num_local_experts n_routed_experts",
    "ignored": "token tokens text word position pos index id row input_ids unnamed_0 unnamed_0_1 "
    "step global_step iteration iter timestamp",
}
_STEPS = r"step|iter|batch|time"
MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "nil"}
_MASK_WORDS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


@dataclass(frozen=True)
class Options:
    """What the user said of a log, by flags and by the file's name."""

    top_k: int
    values: Values | None = None
    axes: Axes = None
    num_experts: int | None = None
    file_name: str = ""


@dataclass(frozen=True)
class Block:
    """A log's numbers, with a row for each token or step, and per-row `labels`."""

    name: str
    rows: NDArray[Any]
    place: Callable[[int], str]  # says where a row is in the file, for errors
    labels: dict[Role, NDArray[Any]]
    values: Values | None  # None for scores of a kind that only their sums and signs can tell


def words(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", name).lower()).strip("_")


@lru_cache(maxsize=1024)
def role_of(name: str) -> Role | None:
    word = words(name)
    stem = re.sub(r"_?(ids?|idx|index|name|number|num|no|s)$", "", word)
    return next((role for role, names in _ROLES.items() if {word, stem} & set(names.split())), None)


def has_steps(names: Iterable[str]) -> bool:
    """Whether the labels show that rows of counts are not one for each layer."""
    return any(
        role_of(name) in ("layer", "group", "mask") or re.search(_STEPS, words(name)) for name in names
    )


def numbers_a_layer(name: str) -> bool:
    return bool(re.search(r"(layer|blk|block)s?_?\d", words(name)))


def leave_out(names: Sequence[str]) -> None:
    """Warn of columns or arrays that are ignored, and refuse any that may be a mask or a layer."""
    for name in names:
        if re.search(r"mask|pad|valid|layer", name, re.IGNORECASE):
            raise ValueError(
                f"it is unclear what {name} means: name it layer, or mask (1 for real tokens), or delete it"
            )
    if names:
        shown = ", ".join(names[:8])
        warnings.warn(
            f"left out, as neither the values read nor a layer, group or mask: {shown}", stacklevel=1
        )


def real_rows(block: Block) -> NDArray[np.int32]:
    """List the indices of the rows that are not padding."""
    if "mask" not in block.labels:
        return np.arange(len(block.rows), dtype=np.int32)
    marks, first_rows, rows = np.unique(block.labels["mask"], return_index=True, return_inverse=True)
    meanings = [mask_meaning(mark) for mark in marks]
    if None in meanings:
        wrong = meanings.index(None)
        raise ValueError(
            f"{block.place(first_rows[wrong])} has the mask {str(marks[wrong])!r}: "
            "expected 1 or true for a real token, and 0 or false for padding"
        )
    return np.flatnonzero(np.array(meanings, bool)[rows]).astype(np.int32)


def mask_meaning(mark: object) -> bool | None:
    return _MASK_WORDS.get(re.sub(r"[.,]0+$", "", str(mark).strip().lower()))
