"""The block formats of llama.cpp, dequantised in PyTorch. csrc/integer_formats.hpp describes their bytes."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from jaxtyping import Float, UInt8
from torch import Tensor

from turnout.formats.integers import from_unaligned

IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


class BlockFormat(NamedTuple):
    """A GGUF block: its number of values, the bytes of each field, and how the fields are dequantised."""

    values: int
    fields: tuple[int, ...]
    unpack_block: Callable[..., Tensor]

    def row_bytes(self, width: int) -> int:
        if width % self.values:
            raise ValueError(f"a row of {width} weights does not split into blocks of {self.values}")
        return width // self.values * sum(self.fields)

    def unpack(self, packed: UInt8[Tensor, "*rows bytes"], width: int) -> Float[Tensor, "*rows width"]:
        blocks = packed.unflatten(-1, (width // self.values, sum(self.fields)))
        return self.unpack_block(*blocks.split(self.fields, -1)).flatten(-2)


def _float16(field: Tensor) -> Tensor:
    return from_unaligned(field, torch.float16).float()


def _bit_fields(field: Tensor, bits: int, run: int) -> Tensor:
    """Unpack `bits`-bit integers. Each `run` bytes give every byte's lowest field, then the next."""
    runs = field.unflatten(-1, (field.shape[-1] // run, run))
    return torch.stack([runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -2).flatten(-3)


def _looked_up(codes: Tensor, values: tuple[int, ...]) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=codes.device)[codes.int()]


def _scaled(codes: Tensor, scales: Tensor, minima: Tensor | None = None) -> Tensor:
    """Compute scale · code − minimum, where each scale covers an equal share of the codes."""
    groups = codes.unflatten(-1, (scales.shape[-1], codes.shape[-1] // scales.shape[-1])) * scales[..., None]
    return (groups if minima is None else groups - minima[..., None]).flatten(-2)


def _five_bits(high: Tensor, low: Tensor) -> Tensor:
    return (_bit_fields(low, 4, 16) | _bit_fields(high, 1, 1) << 4).float()


def _q8_0(d: Tensor, codes: Tensor) -> Tensor:
    return _float16(d) * codes.view(torch.int8)


def _q4_0(d: Tensor, codes: Tensor) -> Tensor:
    return _float16(d) * (_bit_fields(codes, 4, 16).float() - 8)


def _q4_1(d: Tensor, offset: Tensor, codes: Tensor) -> Tensor:
    return _float16(d) * _bit_fields(codes, 4, 16) + _float16(offset)


def _q5_0(d: Tensor, high: Tensor, low: Tensor) -> Tensor:
    return _float16(d) * (_five_bits(high, low) - 16)


def _q5_1(d: Tensor, offset: Tensor, high: Tensor, low: Tensor) -> Tensor:
    return _float16(d) * _five_bits(high, low) + _float16(offset)


def _q2_k(scales: Tensor, codes: Tensor, d: Tensor, d_min: Tensor) -> Tensor:
    return _scaled(_bit_fields(codes, 2, 32), _float16(d) * (scales & 15), _float16(d_min) * (scales >> 4))


def _q3_k(high: Tensor, low: Tensor, low_scales: Tensor, high_scales: Tensor, d: Tensor) -> Tensor:
    scales = _bit_fields(low_scales, 4, 8) | _bit_fields(high_scales, 2, 4) << 4
    codes = _bit_fields(low, 2, 32) | _bit_fields(high, 1, 32) << 2
    return _scaled(codes.float() - 4, _float16(d) * (scales.float() - 32))


def _with_k_scales(codes: Tensor, d: Tensor, d_min: Tensor, fields: Tensor) -> Tensor:
    """Apply the eight 6-bit scales and minima of Q4_K and Q5_K."""
    scales, minima, rest = fields.split(4, -1)
    scales = torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], -1)
    minima = torch.cat([minima & 63, rest >> 4 | minima >> 6 << 4], -1)
    return _scaled(codes, _float16(d) * scales, _float16(d_min) * minima)


def _q4_k(d: Tensor, d_min: Tensor, scales: Tensor, codes: Tensor) -> Tensor:
    return _with_k_scales(_bit_fields(codes, 4, 32), d, d_min, scales)


def _q5_k(d: Tensor, d_min: Tensor, scales: Tensor, high: Tensor, low: Tensor) -> Tensor:
    return _with_k_scales(_bit_fields(low, 4, 32) | _bit_fields(high, 1, 32) << 4, d, d_min, scales)


def _q6_k(low: Tensor, high: Tensor, scales: Tensor, d: Tensor) -> Tensor:
    codes = _bit_fields(low, 4, 64) | _bit_fields(high, 2, 32) << 4
    return _scaled(codes.float() - 32, _float16(d) * scales.view(torch.int8))


def _iq4_nl(d: Tensor, codes: Tensor) -> Tensor:
    return _float16(d) * _looked_up(_bit_fields(codes, 4, 16), IQ4_VALUES)


def _iq4_xs(d: Tensor, high_scales: Tensor, low_scales: Tensor, codes: Tensor) -> Tensor:
    scales = _bit_fields(low_scales, 4, 1) | _bit_fields(high_scales, 2, 1) << 4
    return _scaled(_looked_up(_bit_fields(codes, 4, 16), IQ4_VALUES), _float16(d) * (scales.float() - 32))


def _mxfp4(exponent: Tensor, codes: Tensor) -> Tensor:
    return (exponent.float() - 128).exp2() * _looked_up(_bit_fields(codes, 4, 16), _DOUBLED_E2M1)


# By their names in GGUF.
BLOCK_FORMATS = {
    "Q8_0": BlockFormat(32, (2, 32), _q8_0),
    "Q4_0": BlockFormat(32, (2, 16), _q4_0),
    "Q4_1": BlockFormat(32, (2, 2, 16), _q4_1),
    "Q5_0": BlockFormat(32, (2, 4, 16), _q5_0),
    "Q5_1": BlockFormat(32, (2, 2, 4, 16), _q5_1),
    "Q2_K": BlockFormat(256, (16, 64, 2, 2), _q2_k),
    "Q3_K": BlockFormat(256, (32, 64, 8, 4, 2), _q3_k),
    "Q4_K": BlockFormat(256, (2, 2, 12, 128), _q4_k),
    "Q5_K": BlockFormat(256, (2, 2, 12, 32, 128), _q5_k),
    "Q6_K": BlockFormat(256, (128, 64, 16, 2), _q6_k),
    "IQ4_NL": BlockFormat(32, (2, 16), _iq4_nl),
    "IQ4_XS": BlockFormat(256, (2, 2, 4, 128), _iq4_xs),
    "MXFP4": BlockFormat(32, (1, 16), _mxfp4),
}
