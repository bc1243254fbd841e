"""Turns weights, plain or packed, into the bytes of a GGUF type, a few rows at a time."""

from collections.abc import Iterator

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants
from torch import Tensor

from turnout.formats.fp8 import BLOCK
from turnout.formats.integers import from_unaligned
from turnout.formats.layouts import FLOAT_FORMATS
from turnout.formats.quantized import PackedWeights, QuantizedTensor
from turnout.formats.rearranged import rows_of

FLOAT_TYPES = {dtype: name for name, dtype in FLOAT_FORMATS.items()}
REPACKED = {"int4": "Q4_0", "int8": "Q8_0"}  # with the same codes
REQUANTIZED = {"fp8": "Q8_0", "mxfp8": "Q8_0"}
_VALUES_AT_ONCE = 1 << 22


def block_values(type: str) -> int:
    return GGML_QUANT_SIZES[GGMLQuantizationType[type]][0]


def packed_type(weights: Tensor) -> str | None:
    """Name the GGUF type that takes these weights' rows, if they are packed and there is one."""
    if not isinstance(weights, QuantizedTensor) or weights.is_transposed:
        return None
    if type := (REPACKED | REQUANTIZED).get(weights.format):
        return None if weights.width % BLOCK else type
    return weights.format


def encoded(matrix: Tensor, type: str, order: Tensor | None = None) -> Iterator[Tensor]:
    """Yield the rows of a matrix, in that `order`, as [rows, bytes] of its `packed_type` or a float type."""
    if isinstance(matrix, PackedWeights) and (
        not isinstance(matrix, QuantizedTensor) or matrix.is_transposed
    ):
        matrix = _unpacked(matrix)
    step = -(-_VALUES_AT_ONCE // matrix.shape[1])
    for start in range(0, len(matrix), step):
        part = slice(start, start + step)
        yield _encoded(rows_of(matrix, part if order is None else order[part].to(matrix.device)).cpu(), type)


def _encoded(rows: Tensor, type: str) -> Tensor:
    if isinstance(rows, QuantizedTensor):
        if rows.format == type:
            return rows.packed
        if REPACKED.get(rows.format) == type:
            return (_q4_0 if type == "Q4_0" else _q8_0)(rows.packed, rows.width)
        rows = _unpacked(rows)
    if type in FLOAT_FORMATS:
        return _cast(rows, FLOAT_FORMATS[type]).view(torch.uint8)
    return torch.from_numpy(quants.quantize(rows.float().numpy(), GGMLQuantizationType[type]))


def _unpacked(weights: PackedWeights) -> Tensor:
    return weights.map(lambda part: part, torch.float32).dequantize()


def _cast(values: Tensor, dtype: torch.dtype) -> Tensor:
    cast = values.to(dtype).contiguous()
    if dtype == torch.float16 != values.dtype and (cast.isinf() & values.isfinite()).any():
        raise ValueError("some weights are too large for float16: pass --dtype bfloat16")
    return cast


def _q4_0(packed: Tensor, width: int) -> Tensor:
    pairs = packed[:, : width // 2].unflatten(-1, (-1, 4, 4)).mT
    low, high = torch.stack([pairs & 15, pairs >> 4], -2).flatten(-3).chunk(2, -1)
    return _blocks(from_unaligned(packed[:, width // 2 :], torch.bfloat16), low | high << 4)


def _q8_0(packed: Tensor, width: int) -> Tensor:
    scales = from_unaligned(packed[:, width:], torch.float32).expand(-1, width // BLOCK)
    return _blocks(scales, packed[:, :width].unflatten(-1, (-1, BLOCK)))


def _blocks(scales: Tensor, codes: Tensor) -> Tensor:
    halves = _cast(scales, torch.float16).view(-1).view(torch.uint8).view(*scales.shape, 2)
    return torch.cat([halves, codes], -1).flatten(-2)
