"""Dequantises a tile of packed weights in registers. `turnout.formats` defines what each format's bytes mean.

A tile is [rows, runs, 16]. In every format a run of 16 weights shares its scale, so that is loaded once.
"""

import triton
import triton.language as tl

from turnout.formats.gguf_blocks import IQ4_VALUES

RUN = tl.constexpr(16)
_IQ4_LOW, _IQ4_HIGH = (
    tl.constexpr(int.from_bytes(bytes(value % 256 for value in half), "little", signed=True))
    for half in (IQ4_VALUES[:8], IQ4_VALUES[8:])
)


@triton.jit
def dequantize(
    rows: tl.tensor,
    is_row: tl.tensor,
    first: tl.tensor,
    width: tl.tensor,
    scale_rows: tl.tensor,
    scale_width: tl.tensor,
    FORMAT: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
    BLOCK_BYTES: tl.constexpr,
    COUNT: tl.constexpr,
) -> tl.tensor:
    """Return COUNT float32 weights of each row from column `first` on. Outside the matrix they are finite.

    `rows` point to each row's bytes, and for block FP8 `scale_rows` to its scales, one per `scale_width`.
    """
    row, is_row = rows[:, None, None], is_row[:, None, None]
    start, lane = tl.arange(0, COUNT // RUN)[None, :, None] * RUN + first, tl.arange(0, RUN)[None, None, :]
    mask = is_row & (start < width)
    if BLOCK_VALUES:
        block = row + start // BLOCK_VALUES * BLOCK_BYTES
        values = _gguf_block(block, start % BLOCK_VALUES, lane, mask, FORMAT)
    elif FORMAT == "int4":
        nibble = start % 32 // 4 + lane // 4
        codes = _bytes(row + start // 32 * 16 + lane % 4 * 4 + nibble // 2, mask) >> nibble % 2 * 4 & 15
        scales = _uint16(row + (width + 31) // 32 * 16 + start // 32 * 2, mask) << 16
        values = (codes - 8).to(tl.float32) * scales.to(tl.float32, bitcast=True)
    else:
        stored = tl.load(row + start + lane, is_row & (start + lane < width), other=0)
        if FORMAT == "int8":
            scales = _uint16(row + width, is_row) | _uint16(row + width + 2, is_row) << 16
            values = _signed(stored) * scales.to(tl.float32, bitcast=True)
        elif FORMAT == "mxfp8":
            values = _e4m3(stored) * _e8m0(_bytes(row + width + start // 32, mask))
        elif FORMAT == "fp8":
            values = _e4m3(stored) * tl.load(scale_rows[:, None, None] + start // scale_width, mask, other=0)
        else:  # unquantised rows, which arrive in their own dtype
            values = stored.to(tl.float32)
    return tl.reshape(values, (rows.shape[0], COUNT))


@triton.jit
def _gguf_block(
    block: tl.tensor, start: tl.tensor, lane: tl.tensor, mask: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    """Dequantise the runs that begin at `start` within their block. The offsets follow `BLOCK_FORMATS`."""
    lanes = block + lane
    if FORMAT == "Q8_0":
        values = _float16(block, mask) * _signed(_bits(lanes + 2, start, mask, 8, 32))
    elif FORMAT == "Q4_0":
        values = _float16(block, mask) * (_bits(lanes + 2, start, mask, 4, 16) - 8)
    elif FORMAT == "Q4_1":
        values = _float16(block, mask) * _bits(lanes + 4, start, mask, 4, 16) + _float16(block + 2, mask)
    elif FORMAT == "Q5_0":
        values = _float16(block, mask) * (_five_bits(block + 2, start, lane, mask) - 16)
    elif FORMAT == "Q5_1":
        values = _float16(block, mask) * _five_bits(block + 4, start, lane, mask) + _float16(block + 2, mask)
    elif FORMAT == "Q2_K":
        both = _bytes(block + start // 16, mask)
        scale, minimum = _float16(block + 80, mask) * (both & 15), _float16(block + 82, mask) * (both >> 4)
        values = scale * _bits(lanes + 16, start, mask, 2, 32) - minimum
    elif FORMAT == "Q3_K":
        scale = _bits(block + 96, start // 16, mask, 4, 8) | _bits(block + 104, start // 16, mask, 2, 4) << 4
        codes = _bits(lanes + 32, start, mask, 2, 32) | _bits(lanes, start, mask, 1, 32) << 2
        values = _float16(block + 108, mask) * (scale - 32) * (codes - 4)
    elif FORMAT == "Q4_K":
        values = _with_k_scales(_bits(lanes + 16, start, mask, 4, 32), block, start // 32, mask)
    elif FORMAT == "Q5_K":
        codes = _bits(lanes + 48, start, mask, 4, 32) | _bits(lanes + 16, start, mask, 1, 32) << 4
        values = _with_k_scales(codes, block, start // 32, mask)
    elif FORMAT == "Q6_K":
        codes = _bits(lanes, start, mask, 4, 64) | _bits(lanes + 128, start, mask, 2, 32) << 4
        values = _float16(block + 208, mask) * _signed(_bytes(block + 192 + start // 16, mask)) * (codes - 32)
    elif FORMAT == "IQ4_NL":
        values = _float16(block, mask) * _iq4(_bits(lanes + 2, start, mask, 4, 16))
    elif FORMAT == "IQ4_XS":
        scale = _bits(block + 4, start // 32, mask, 4, 1) | _bits(block + 2, start // 32, mask, 2, 1) << 4
        values = _float16(block, mask) * (scale - 32) * _iq4(_bits(lanes + 8, start, mask, 4, 16))
    else:
        tl.static_assert(FORMAT == "MXFP4", "the format has no Triton form")
        values = _e8m0(_bytes(block, mask)) * _e2m1(_bits(lanes + 1, start, mask, 4, 16))
    return values


@triton.jit
def _bytes(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, other=0).to(tl.int32)


@triton.jit
def _uint16(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Read two bytes, one at a time, because a file need not align them."""
    return _bytes(pointers, mask) | _bytes(pointers + 1, mask) << 8


@triton.jit
def _bits(
    field: tl.tensor, index: tl.tensor, mask: tl.tensor, BITS: tl.constexpr, BYTES: tl.constexpr
) -> tl.tensor:
    """Read a field's integer at `index`. Each BYTES bytes give every byte's lowest BITS, then the next."""
    PER_BYTE: tl.constexpr = 8 // BITS
    offset = index // (BYTES * PER_BYTE) * BYTES + index % BYTES
    if BYTES >= RUN:  # this changes no value, and shows the compiler that it may load many bytes at once
        offset = offset // RUN * RUN
    return _bytes(field + offset, mask) >> index // BYTES % PER_BYTE * BITS & (1 << BITS) - 1


@triton.jit
def _five_bits(high: tl.tensor, start: tl.tensor, lane: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return _bits(high + 4 + lane, start, mask, 4, 16) | (_uint16(high + start // 8, mask) >> lane & 1) << 4


@triton.jit
def _with_k_scales(codes: tl.tensor, block: tl.tensor, group: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Apply the 6-bit scale and minimum that Q4_K and Q5_K have for each of eight groups."""
    field = block + 4 + group % 4
    scale, minimum, rest = _bytes(field, mask), _bytes(field + 4, mask), _bytes(field + 8, mask)
    scale = tl.where(group < 4, scale & 63, rest & 15 | scale >> 6 << 4)
    minimum = tl.where(group < 4, minimum & 63, rest >> 4 | minimum >> 6 << 4)
    return _float16(block, mask) * scale * codes - _float16(block + 2, mask) * minimum


@triton.jit
def _signed(byte: tl.tensor) -> tl.tensor:
    return byte.to(tl.int8).to(tl.float32)


@triton.jit
def _iq4(codes: tl.tensor) -> tl.tensor:
    return _signed(tl.where(codes < 8, _IQ4_LOW, _IQ4_HIGH) >> (codes & 7) * 8)


@triton.jit
def _float16(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return _from_float16_bits(_uint16(pointers, mask))


@triton.jit
def _from_float16_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


# Moved into a float16, these keep their subnormals, and only the exponent's bias is left to correct.
@triton.jit
def _e4m3(byte: tl.tensor) -> tl.tensor:
    bits = byte.to(tl.int32)
    return _from_float16_bits((bits & 127) << 7 | (bits & 128) << 8) * 256.0


@triton.jit
def _e2m1(codes: tl.tensor) -> tl.tensor:
    return _from_float16_bits((codes & 7) << 9 | (codes & 8) << 12) * 16384.0


@triton.jit
def _e8m0(exponent: tl.tensor) -> tl.tensor:
    return tl.maximum(exponent << 23, 1 << 22).to(tl.float32, bitcast=True)  # the least is subnormal
