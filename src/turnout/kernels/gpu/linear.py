"""Triton kernels for the grouped GEMM, its weight gradient, and the sum of each token's results."""

import triton
import triton.language as tl
from torch import Tensor

from turnout.kernels.gpu.blocks import NEIGHBOURS, load_tile, matmul, multiply_add, store
from turnout.kernels.gpu.pairs import Tiles
from turnout.kernels.gpu.tuning import GEMM, GEMM_TN, cdiv, launch, tile_height

_TOKENS, _COLUMNS = 8, 256


def linear(inputs: Tensor, weights: Tensor, bias: Tensor | None, tiles: Tiles) -> Tensor:
    """Grouped GEMM of [rows, depth] by [experts, width, depth], any strides. Rows in no tile stay unset."""
    _, width, depth = weights.shape
    out = inputs.new_empty(len(inputs), width)
    launch(
        _linear,
        GEMM[inputs.itemsize, tiles.height],
        width * depth,
        lambda sizes: len(tiles.table) * cdiv(width, sizes["COLUMNS"]),
        inputs=inputs.contiguous(),
        bias=None if bias is None else bias.contiguous(),
        out=out,
        tiles=tiles.table,
        width=width,
        depth=depth,
        **with_strides(weights),
    )
    return out


def outer(
    left: Tensor,
    right: Tensor,
    ends: Tensor,
    *,
    left_rows: Tensor | None = None,
    right_rows: Tensor | None = None,
) -> Tensor:
    """Compute leftᵀ·right for each group, as [experts, m, n]. One side may be gathered by its `rows`."""
    m, n = left.shape[1], right.shape[1]
    out = left.new_empty(len(ends), m, n)
    height = tile_height(len(right if right_rows is None else left), len(ends), left.dtype)
    launch(
        _outer,
        GEMM_TN[left.itemsize, height],
        m * n,
        lambda sizes: len(ends) * cdiv(m, sizes["ROWS"]) * cdiv(n, sizes["COLUMNS"]),
        left=left.contiguous(),
        left_rows=left_rows,
        right=right.contiguous(),
        right_rows=right_rows,
        out=out,
        ends=ends,
        left_width=m,
        right_width=n,
    )
    return out


def with_strides(weights: Tensor) -> dict[str, object]:
    names = ("weights", "expert_stride", "column_stride", "depth_stride")
    return dict(zip(names, (weights, *weights.stride()), strict=True))


@triton.jit
def _linear(
    inputs: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    weights: tl.tensor,
    expert_stride: tl.tensor,
    column_stride: tl.tensor,
    depth_stride: tl.tensor,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    expert, first, end, block = load_tile(tiles, (width + COLUMNS - 1) // COLUMNS)
    if first >= end:
        return
    rows, columns = first + tl.arange(0, ROWS), block * COLUMNS + tl.arange(0, COLUMNS)
    is_row, is_column = rows < end, columns < width
    weights += expert * expert_stride
    total = matmul(
        inputs,
        rows,
        is_row,
        weights,
        columns,
        is_column,
        depth,
        column_stride,
        depth_stride,
        DEPTH,
        PRECISION,
    )
    if bias is not None:
        total += tl.load(bias + expert * width + columns, is_column, other=0).to(tl.float32)[None, :]
    store(
        out + rows.to(tl.int64)[:, None] * width + columns[None, :],
        total,
        is_row[:, None] & is_column[None, :],
    )


@triton.jit
def _outer(
    left: tl.tensor,
    left_rows: tl.tensor,
    right: tl.tensor,
    right_rows: tl.tensor,
    out: tl.tensor,
    ends: tl.tensor,
    left_width: tl.tensor,
    right_width: tl.tensor,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Compute one tile of leftᵀ·right, an expert's weight gradient. An idle expert gets zeros."""
    down, across = (left_width + ROWS - 1) // ROWS, (right_width + COLUMNS - 1) // COLUMNS
    expert, block = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    row_block, column_block = tl.swizzle2d(block // across, block % across, down, across, NEIGHBOURS)
    rows, columns = row_block * ROWS + tl.arange(0, ROWS), column_block * COLUMNS + tl.arange(0, COLUMNS)
    is_row, is_column = rows < left_width, columns < right_width
    start, end = tl.load(ends + expert - 1, expert > 0, other=0), tl.load(ends + expert)
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for done in range(start, end, DEPTH):
        pairs = done + tl.arange(0, DEPTH)
        is_pair = pairs < end
        some_left = _load_rows(left, left_rows, pairs, is_pair, left_width, rows, is_row)
        some_right = _load_rows(right, right_rows, pairs, is_pair, right_width, columns, is_column)
        total = multiply_add(tl.trans(some_left), some_right, total, PRECISION)
    places = (expert.to(tl.int64) * left_width + rows[:, None]) * right_width + columns[None, :]
    store(out + places, total, is_row[:, None] & is_column[None, :])


@triton.jit
def _load_rows(
    matrix: tl.tensor,
    gathered_by: tl.tensor,
    pairs: tl.tensor,
    is_pair: tl.tensor,
    width: tl.tensor,
    columns: tl.tensor,
    is_column: tl.tensor,
) -> tl.tensor:
    rows = pairs if gathered_by is None else tl.load(gathered_by + pairs, is_pair, other=0)
    places = rows.to(tl.int64)[:, None] * width + columns[None, :]
    return tl.load(matrix + places, is_pair[:, None] & is_column[None, :], other=0)


def combine(outputs: Tensor, rows: Tensor, gates: Tensor | None, tokens: int) -> Tensor:
    width = outputs.shape[1]
    y = outputs.new_empty(tokens, width)
    programs = cdiv(tokens, _TOKENS) * cdiv(width, _COLUMNS)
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
