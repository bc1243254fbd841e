"""The Triton GEMM on quantised weights. It dequantises each tile in registers, so they stay packed."""

import math

import triton
import triton.language as tl
from torch import Tensor

from turnout.formats.gguf_blocks import BLOCK_FORMATS
from turnout.formats.layouts import FLOAT_FORMATS
from turnout.formats.quantized import QuantizedTensor
from turnout.kernels.gpu.blocks import load_tile, multiply_add, rounded, store
from turnout.kernels.gpu.formats import dequantize
from turnout.kernels.gpu.pairs import Tiles
from turnout.kernels.gpu.tuning import GEMM_PACKED, cdiv, launch


def linear(
    inputs: Tensor,
    weights: QuantizedTensor,
    bias: Tensor | None,
    tiles: Tiles,
    *,
    gathered_by: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Grouped GEMM of [rows, depth] by [experts, width, depth]. Rows in no tile stay unset.

    `out` may be some columns of a wider tensor.
    """
    width, depth = weights.shape[-2:]
    count = len(inputs if gathered_by is None else gathered_by)
    out = inputs.new_empty(count, width) if out is None else out
    packed = weights.packed if weights.packed.stride(-1) == 1 else weights.packed.contiguous()
    if weights.format in FLOAT_FORMATS:
        packed = packed.view(FLOAT_FORMATS[weights.format])
    block = BLOCK_FORMATS.get(weights.format)
    alignment = math.gcd(packed.stride(0), packed.stride(-2), 16)
    launch(
        _packed_linear,
        GEMM_PACKED[inputs.itemsize, tiles.height],
        width * depth,
        lambda sizes: len(tiles.table) * cdiv(width, sizes["COLUMNS"]),
        inputs=inputs.contiguous(),
        gathered_by=gathered_by,
        packed=packed,
        scales=None if weights.scales is None else weights.scales.contiguous(),
        bias=None if bias is None else bias.contiguous(),
        out=out,
        tiles=tiles.table,
        width=width,
        depth=depth,
        expert_stride=packed.stride(0) // alignment,
        row_stride=packed.stride(-2) // alignment,
        out_stride=out.stride(0),
        scale_height=weights.block_shape[0],
        scale_width=weights.block_shape[1],
        FORMAT=weights.format,
        BLOCK_VALUES=block.values if block else 0,
        BLOCK_BYTES=sum(block.fields) if block else 0,
        ALIGNMENT=alignment,
        TRANSPOSED=weights.is_transposed,
    )
    return out


@triton.jit(do_not_specialize=["expert_stride", "row_stride"])
def _packed_linear(
    inputs: tl.tensor,
    gathered_by: tl.tensor,
    packed: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    expert_stride: tl.tensor,
    row_stride: tl.tensor,
    out_stride: tl.tensor,
    scale_height: tl.tensor,
    scale_width: tl.tensor,
    FORMAT: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
    BLOCK_BYTES: tl.constexpr,
    ALIGNMENT: tl.constexpr,  # the unit of the two strides, which tells the compiler how wide it may load
    TRANSPOSED: tl.constexpr,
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
    sources = rows if gathered_by is None else tl.load(gathered_by + rows, is_row, other=0)
    inputs += sources.to(tl.int64)[:, None] * depth
    packed += expert * expert_stride.to(tl.int64) * ALIGNMENT
    stored_height, stored_width = (depth, width) if TRANSPOSED else (width, depth)

    # The result is transposed, so that the weights are the operand that tensor cores take from registers.
    total = tl.full((COLUMNS, ROWS), 0, tl.float32)
    for done in range(0, depth, DEPTH):
        steps = done + tl.arange(0, DEPTH)
        some_inputs = tl.load(inputs + steps[None, :], is_row[:, None] & (steps < depth)[None, :], other=0)
        stored_rows = steps if TRANSPOSED else columns
        scale_rows = scales
        if scales is not None:
            scale_row = expert * tl.cdiv(stored_height, scale_height) + stored_rows // scale_height
            scale_rows = scales + scale_row * tl.cdiv(stored_width, scale_width)
        weights = dequantize(
            packed + stored_rows.to(tl.int64) * row_stride * ALIGNMENT,
            stored_rows < stored_height,
            block * COLUMNS if TRANSPOSED else done,
            stored_width,
            scale_rows,
            scale_width,
            FORMAT,
            BLOCK_VALUES,
            BLOCK_BYTES,
            COLUMNS if TRANSPOSED else DEPTH,
        )
        weights = rounded(weights, some_inputs.dtype)
        total = multiply_add(weights.T if TRANSPOSED else weights, some_inputs.T, total, PRECISION)
    if bias is not None:
        total += tl.load(bias + expert * width + columns, is_column, other=0).to(tl.float32)[:, None]
    places = rows.to(tl.int64)[None, :] * out_stride + columns[:, None]
    store(out + places, total, is_column[:, None] & is_row[None, :])
