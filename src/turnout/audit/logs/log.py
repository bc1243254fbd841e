"""`Block`, which every reader of router logs returns, and the column names that they all recognise."""

import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Values = Literal["probabilities", "logits", "scores", "sigmoid-logits"]
Role = Literal["layer", "group", "sequence", "mask", "ignored"]

MOST_BYTES, MOST_LAYERS, MOST_EXPERTS = 1 << 31, 1024, 1 << 16

_ROLES: dict[Role, str] = {
    "layer": "layer moe_layer router_layer block module",
    "group": "group domain",
    "sequence": "sequence seq",
    "mask": "mask attention_mask",
    "ignored": "token tokens text word position pos index id row step input_ids unnamed_0",
}
_MASK_WORDS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


@dataclass(frozen=True)
class Block:
    """A log's router scores, [tokens, experts], with per-row `labels`. `headings` are the scores' names."""

    name: str
    rows: NDArray[np.floating]
    place: Callable[[int], str]  # says where a row is in the file, for errors
    labels: dict[Role, NDArray[Any]]
    headings: list[str]


def role_of(name: str) -> Role | None:
    word = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")
    stem = re.sub(r"_?(ids?|idx|index|name|number|num|no|s)$", "", word)
    return next((role for role, names in _ROLES.items() if {word, stem} & set(names.split())), None)


def values_named(names: Iterable[str]) -> Values | None:
    """Tell logits from probabilities by the names of columns or arrays. None if they do not say."""
    text = " ".join(names).lower()
    if re.search(r"logit|log[\W_]?prob", text):
        return "logits"
    return "probabilities" if "prob" in text else None


def leave_out(names: Sequence[str]) -> None:
    """Warn of columns or arrays that are ignored, and refuse any that may be a mask or a layer."""
    for name in names:
        if re.search(r"mask|pad|valid|layer", name, re.IGNORECASE):
            raise ValueError(
                f"it is unclear what {name} means: name it layer, or mask (1 for real tokens), or delete it"
            )
    if names:
        shown = ", ".join(names[:8])
        warnings.warn(f"left out, as neither scores nor a layer, group or mask: {shown}", stacklevel=1)


def real_rows(block: Block) -> NDArray[np.bool_]:
    if "mask" not in block.labels:
        return np.ones(len(block.rows), bool)
    marks, first_rows, rows = np.unique(block.labels["mask"], return_index=True, return_inverse=True)
    meanings = [mask_meaning(mark) for mark in marks]
    if None in meanings:
        wrong = meanings.index(None)
        raise ValueError(
            f"{block.place(first_rows[wrong])} has the mask {str(marks[wrong])!r}: "
            "expected 1 or true for a real token, and 0 or false for padding"
        )
    return np.array(meanings, bool)[rows]


def mask_meaning(mark: object) -> bool | None:
    return _MASK_WORDS.get(re.sub(r"[.,]0+$", "", str(mark).strip().lower()))
