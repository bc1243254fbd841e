"""Packs int8 (a scale for each row) and int4 (one for each 32 values). A row's scales follow its values."""

import torch
from jaxtyping import Float, UInt8
from torch import Tensor

from turnout.formats.fp8 import BLOCK, in_blocks

INT4_RANGE = (-8, 7)
_GROUP_BYTES = BLOCK // 2
# Candidate codes for a group's largest magnitude. Past the range it is clipped, for finer steps elsewhere.
_PEAK_CODES = (-9, -8.75, -8.5, -8.25, -7.75, -7.5, -7.25, -7, 7, -8)


def pack_int8(x: Float[Tensor, "*rows width"]) -> UInt8[Tensor, "*rows bytes"]:
    scales = x.abs().amax(-1, keepdim=True) / 127
    codes = (x / scales).nan_to_num_(0).round_().clamp_(-127, 127).to(torch.int8)
    return torch.cat([codes.view(torch.uint8), _as_bytes(scales)], -1)


def unpack_int8(packed: UInt8[Tensor, "*rows bytes"], width: int) -> Float[Tensor, "*rows width"]:
    return packed[..., :width].view(torch.int8) * from_unaligned(packed[..., width:], torch.float32)


def int4_scales(groups: Tensor, axis: int, importance: Tensor | float = 1.0) -> Tensor:
    """Choose each group's scale from a few candidates, by the least weighted squared error along `axis`.

    A scale may be negative, so that the largest magnitude can use the longer (negative) side of int4.
    """
    lowest, highest = groups.amin(axis, keepdim=True), groups.amax(axis, keepdim=True)
    peaks = lowest.where(-lowest > highest, highest)
    best, least = torch.zeros_like(peaks), torch.full_like(peaks, torch.inf)
    for code in _PEAK_CODES:
        scales = (peaks / code).bfloat16().float()
        errors = int4_codes(groups, scales).mul_(scales).sub_(groups).square_().mul_(importance)
        error = errors.sum(axis, keepdim=True)
        best, least = best.where(error > least, scales), torch.minimum(error, least)
    return best


def int4_codes(x: Tensor, scales: Tensor) -> Tensor:
    return (x / scales.where(scales != 0, 1)).round_().clamp_(*INT4_RANGE)


def pack_int4(x: Float[Tensor, "*rows width"]) -> UInt8[Tensor, "*rows bytes"]:
    groups = in_blocks(x)
    scales = int4_scales(groups, -1)
    return int4_bytes(int4_codes(groups, scales), scales[..., 0])


def int4_bytes(
    codes: Float[Tensor, "*rows groups 32"], scales: Float[Tensor, "*rows groups"]
) -> UInt8[Tensor, "*rows bytes"]:
    """Pack groups as four 32-bit words (nibble n of word w is value 4n + w, plus 8), then bf16 scales."""
    low, high = (codes - INT4_RANGE[0]).to(torch.uint8).unflatten(-1, (4, 2, 4)).unbind(-2)
    return torch.cat([(low | high << 4).mT.flatten(-3), _as_bytes(scales.bfloat16())], -1)


def unpack_int4(packed: UInt8[Tensor, "*rows bytes"], width: int) -> Float[Tensor, "*rows width"]:
    groups = -(-width // BLOCK)
    pairs = packed[..., : groups * _GROUP_BYTES].unflatten(-1, (groups, 4, 4)).mT
    codes = torch.stack([pairs & 15, pairs >> 4], -2).flatten(-3).float().add_(INT4_RANGE[0])
    scales = from_unaligned(packed[..., groups * _GROUP_BYTES :], torch.bfloat16)
    return codes.mul_(scales[..., None]).flatten(-2)[..., :width]


def _as_bytes(scales: Tensor) -> Tensor:
    return scales.reshape(-1).view(torch.uint8).view(*scales.shape[:-1], scales.shape[-1] * scales.itemsize)


def from_unaligned(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Read bytes as values of this dtype. It copies them, because they are not aligned."""
    aligned = scales.clone(memory_format=torch.contiguous_format).view(-1).view(dtype)
    return aligned.view(*scales.shape[:-1], scales.shape[-1] // dtype.itemsize)
