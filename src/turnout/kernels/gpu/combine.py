"""Each token gathers its rows, and adds them in the order of its slots."""

import triton
import triton.language as tl
from torch import Tensor

from turnout.kernels.gpu.blocks import store

_TOKENS, _COLUMNS = 8, 256


def combine(outputs: Tensor, rows: Tensor, gates: Tensor | None, tokens: int) -> Tensor:
    width = outputs.shape[1]
    y = outputs.new_empty(tokens, width)
    programs = triton.cdiv(tokens, _TOKENS) * triton.cdiv(width, _COLUMNS)
    _combine[(programs,)](outputs, rows, gates, y, tokens, width, len(rows) // tokens, _TOKENS, _COLUMNS)
    return y


@triton.jit(do_not_specialize=["count"])
def _combine(
    outputs: tl.tensor,
    rows: tl.tensor,
    gates: tl.tensor,
    y: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    TOP_K: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    blocks = (width + COLUMNS - 1) // COLUMNS
    tokens = tl.program_id(0) // blocks * TOKENS + tl.arange(0, TOKENS)[:, None]
    columns = tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.full((TOKENS, COLUMNS), 0, tl.float32)
    for choice in tl.range(TOP_K, loop_unroll_factor=min(TOP_K, 8)):
        slot = tokens * TOP_K + choice
        row = tl.load(rows + slot, tokens < count, other=-1)
        term = tl.load(outputs + row.to(tl.int64) * width + columns, (row >= 0) & (columns < width), other=0)
        term = term.to(tl.float32)
        if gates is not None:
            term *= tl.load(gates + slot, row >= 0, other=0).to(tl.float32)
        total += term
    store(y + tokens.to(tl.int64) * width + columns, total, (tokens < count) & (columns < width))
