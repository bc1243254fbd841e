"""What the Triton kernels share: casts, and the matmul of a tile of rows with a block of weights."""

import triton
import triton.language as tl
from triton import knobs  # in an old Triton this is an ImportError, which the back end reports

INTERPRETED = tl.constexpr(knobs.runtime.interpret)
NEIGHBOURS = tl.constexpr(8)  # tiles that run together, and so share the weights in the L2 cache


@triton.jit
def rounded(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Cast float32 `values` to the nearest values of a dtype."""
    if INTERPRETED and tl.bfloat16 == DTYPE:  # the interpreter would truncate
        bits = values.to(tl.uint32, bitcast=True)
        nearest = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(tl.uint16)
        values = nearest.to(tl.bfloat16, bitcast=True)
    return values.to(DTYPE)


@triton.jit
def store(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, rounded(values, pointers.dtype.element_ty), mask)


@triton.jit
def multiply_add(left: tl.tensor, right: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if INTERPRETED:  # it would multiply the bits of bfloat16 values as integers
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total, input_precision=PRECISION)


@triton.jit
def store_tiles(
    tiles: tl.tensor, tile: tl.tensor, expert: tl.tensor, first: tl.tensor, end: tl.tensor, mask: tl.tensor
) -> None:
    """Write entries of the tile table, which `load_tile` reads."""
    entry = tiles + 3 * tile
    tl.store(entry, expert, mask)
    tl.store(entry + 1, first, mask)
    tl.store(entry + 2, end, mask)


@triton.jit
def load_tile(tiles: tl.tensor, blocks: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return this program's expert, first row, end of rows, and which of the `blocks` of columns it takes."""
    program, count = tl.program_id(0), tl.num_programs(0) // blocks
    tile, block = tl.swizzle2d(program // blocks, program % blocks, count, blocks, NEIGHBOURS)
    entry = tiles + 3 * tile
    return tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2), block


@triton.jit
def matmul(
    inputs: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    weights: tl.tensor,
    columns: tl.tensor,
    is_column: tl.tensor,
    depth: tl.tensor,
    column_stride: tl.tensor,
    depth_stride: tl.tensor,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Compute inputs[rows] @ weights[columns].T in float32. Input rows are contiguous, and `depth` long."""
    steps = tl.arange(0, DEPTH)
    left = inputs + rows.to(tl.int64)[:, None] * depth + steps[None, :]
    right = weights + columns.to(tl.int64)[None, :] * column_stride
    right += steps.to(tl.int64)[:, None] * depth_stride
    total = tl.full((rows.shape[0], columns.shape[0]), 0, tl.float32)
    for done in range(0, depth, DEPTH):
        is_step = steps < depth - done
        some_inputs = tl.load(left, is_row[:, None] & is_step[None, :], other=0)
        some_weights = tl.load(right, is_step[:, None] & is_column[None, :], other=0)
        total = multiply_add(some_inputs, some_weights, total, PRECISION)
        left += DEPTH
        right += DEPTH * tl.cast(depth_stride, tl.int64)
    return total
