"""The two grouped GEMMs that gather tokens, and fuse the activation or its gradient in their epilogue."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from turnout.kernels.activations import ACTIVATIONS
from turnout.kernels.gpu.activations import activate, activate_up
from turnout.kernels.gpu.blocks import load_tile, matmul, store
from turnout.kernels.gpu.linear import with_strides
from turnout.kernels.gpu.pairs import Pairs
from turnout.kernels.gpu.tuning import GEMM, GEMM_WITH_SUMS, cdiv, launch


def hidden_units(
    x: Tensor, pairs: Pairs, w_in: Tensor, b_in: Tensor | None, activation: str, preactivations: Tensor | None
) -> Tensor:
    """Compute A = act(H) for every row, where H = w_in·x + b_in. Also fill `preactivations` with H."""
    (_, width, d_model), gated = w_in.shape, ACTIVATIONS[activation].gated
    hidden = x.new_empty(len(pairs.tokens), width // 2 if gated else width)
    launch(
        _hidden_units,
        GEMM[x.itemsize, pairs.tiles.height],
        width * d_model,
        lambda sizes: len(pairs.tiles.table) * cdiv(width, sizes["COLUMNS"]),
        x=x,
        tokens=pairs.tokens,
        bias=None if b_in is None else b_in.contiguous(),
        preactivations=preactivations,
        hidden=hidden,
        tiles=pairs.tiles.table,
        d_model=d_model,
        d_hidden=hidden.shape[1],
        **with_strides(w_in),
        ACTIVATION=activation,
        GATED=gated,
    )
    return hidden


def hidden_gradients(
    grad_y: Tensor, preactivations: Tensor, pairs: Pairs, gates: Tensor, w_out: Tensor, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Backpropagate through w_out and the activation, to dH and gate·A per row, ⟨dY·w_out, A⟩ per slot."""
    _, d_model, d_hidden = w_out.shape
    candidates = GEMM_WITH_SUMS[grad_y.itemsize, pairs.tiles.height]
    blocks = cdiv(d_hidden, candidates[0].columns)
    grad_preactivations = torch.empty_like(preactivations)
    gated_hidden = grad_y.new_empty(gates.numel(), d_hidden)
    sums = grad_y.new_zeros(*gates.shape, blocks, dtype=torch.float32)
    launch(
        _hidden_gradients,
        candidates,
        d_model * d_hidden,
        lambda _: len(pairs.tiles.table) * blocks,
        grad_y=grad_y,
        preactivations=preactivations,
        tokens=pairs.tokens,
        slots=pairs.slots,
        gates=gates,
        grad_preactivations=grad_preactivations,
        gated_hidden=gated_hidden,
        sums=sums,
        tiles=pairs.tiles.table,
        d_model=d_model,
        d_hidden=d_hidden,
        **with_strides(w_out.mT),
        ACTIVATION=activation,
        GATED=ACTIVATIONS[activation].gated,
    )
    return grad_preactivations, gated_hidden, sums.sum(-1)


@triton.jit
def _hidden_units(
    x: tl.tensor,
    tokens: tl.tensor,
    bias: tl.tensor,
    preactivations: tl.tensor,
    hidden: tl.tensor,
    tiles: tl.tensor,
    d_model: tl.tensor,
    d_hidden: tl.tensor,
    weights: tl.tensor,
    expert_stride: tl.tensor,
    column_stride: tl.tensor,
    depth_stride: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    UNITS: tl.constexpr = COLUMNS // 2 if GATED else COLUMNS
    expert, first, end, block = load_tile(tiles, (d_hidden + UNITS - 1) // UNITS)
    if first >= end:
        return
    width = 2 * d_hidden if GATED else d_hidden
    rows, columns = first + tl.arange(0, ROWS), block * COLUMNS + tl.arange(0, COLUMNS)
    is_row, is_column = rows < end, columns < width
    if GATED:  # one GEMM over both then leaves a unit's gate and up in the same thread
        columns = columns // 2 + columns % 2 * d_hidden
    token = tl.load(tokens + rows, is_row, other=0)
    weights += expert * expert_stride
    total = matmul(
        x, token, is_row, weights, columns, is_column, d_model, column_stride, depth_stride, DEPTH, PRECISION
    )
    if bias is not None:
        total += tl.load(bias + expert * width + columns, is_column, other=0).to(tl.float32)[None, :]

    units = block * UNITS + tl.arange(0, UNITS)
    row, unit = rows.to(tl.int64)[:, None], units[None, :]
    inside = is_row[:, None] & (units < d_hidden)[None, :]
    if GATED:
        total, up = tl.split(tl.reshape(total, (ROWS, UNITS, 2)))
    value, _ = activate(total, ACTIVATION)
    if GATED:
        value *= activate_up(up, ACTIVATION)[0]
    store(hidden + row * d_hidden + unit, value, inside)
    if preactivations is not None:
        store(preactivations + row * width + unit, total, inside)
        if GATED:
            store(preactivations + row * width + d_hidden + unit, up, inside)


@triton.jit
def _hidden_gradients(
    grad_y: tl.tensor,
    preactivations: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    gates: tl.tensor,
    grad_preactivations: tl.tensor,
    gated_hidden: tl.tensor,
    sums: tl.tensor,
    tiles: tl.tensor,
    d_model: tl.tensor,
    d_hidden: tl.tensor,
    weights: tl.tensor,
    expert_stride: tl.tensor,
    column_stride: tl.tensor,
    depth_stride: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    blocks = (d_hidden + COLUMNS - 1) // COLUMNS
    expert, first, end, block = load_tile(tiles, blocks)
    if first >= end:
        return
    rows, units = first + tl.arange(0, ROWS), block * COLUMNS + tl.arange(0, COLUMNS)
    is_row, is_unit = rows < end, units < d_hidden
    token = tl.load(tokens + rows, is_row, other=0)
    weights += expert * expert_stride
    total = matmul(
        grad_y, token, is_row, weights, units, is_unit, d_model, column_stride, depth_stride, DEPTH, PRECISION
    )

    slot = tl.load(slots + rows, is_row, other=0)
    gate = tl.load(gates + slot, is_row, other=0).to(tl.float32)[:, None]
    row, row_sums = rows.to(tl.int64)[:, None], tl.full((ROWS,), 0, tl.float32)
    # All columns at once would spill registers.
    left, right = _halves(total)
    quarters = _halves(left) + _halves(right)
    for quarter in tl.static_range(4):
        unit = block * COLUMNS + quarter * (COLUMNS // 4) + tl.arange(0, COLUMNS // 4)[None, :]
        places = row * (2 * d_hidden if GATED else d_hidden) + unit
        inside = is_row[:, None] & (unit < d_hidden)
        grad_hidden = gate * quarters[quarter]
        value, slope = activate(tl.load(preactivations + places, inside, other=0).to(tl.float32), ACTIVATION)
        if GATED:
            raw_up = tl.load(preactivations + d_hidden + places, inside, other=0).to(tl.float32)
            up, up_slope = activate_up(raw_up, ACTIVATION)
            store(grad_preactivations + d_hidden + places, grad_hidden * value * up_slope, inside)
            value, slope = value * up, slope * up
        store(grad_preactivations + places, grad_hidden * slope, inside)
        store(gated_hidden + row * d_hidden + unit, gate * value, inside)
        row_sums += tl.sum(tl.where(inside, quarters[quarter] * value, 0), 1)
    tl.store(sums + slot.to(tl.int64) * blocks + block, row_sums, is_row)


@triton.jit
def _halves(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))
