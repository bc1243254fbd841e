"""Keeping a compression's memory bounded: working in chunks, and handing freed memory back."""

import ctypes
import sys

from jaxtyping import Float
from torch import Tensor

_VALUES_AT_ONCE = 1 << 22
_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def in_chunks(rows: Float[Tensor, "*tokens width"]) -> tuple[Tensor, ...]:
    """Split a row for each token, such as logits, into chunks that are cheap to copy to float32."""
    return rows.flatten(0, -2).split(max(1, _VALUES_AT_ONCE // rows.shape[-1]))


def release_freed_memory() -> None:
    """Return freed blocks to the system. glibc keeps those below 32 MB if a live one lies behind them."""
    if _TRIM:
        _TRIM(0)
