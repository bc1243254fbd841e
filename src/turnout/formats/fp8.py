"""FP8 (E4M3) tensors, with a scale for each block of 32 (MXFP8) or one for the whole tensor."""

from dataclasses import dataclass
from typing import Literal, Self, get_args

import torch
import torch.nn.functional as F
from jaxtyping import Float, Shaped, UInt8
from torch import Tensor

ScaleRule = Literal["ceil", "floor"]
BLOCK = 32
_E4M3, _LARGEST, _LARGEST_EXPONENT = torch.float8_e4m3fn, 448.0, 8
_SMALLEST_NORMAL, _RELATIVE_SPACING = 2.0**-6, 2.0**-3  # of E4M3
_EXPONENT_BITS = 0x7F800000  # of float32
_BIAS, _NAN_SCALE = 127, 255  # of E8M0


@dataclass(frozen=True, eq=False)
class MXFP8:
    """An FP8 tensor with a power-of-two scale for each 32 values of a row (OCP Microscaling Formats 1.0).

    That is 8.25 bits for a value. A width that 32 does not divide ends in a shorter block.

    Attributes:
        values: in `torch.float8_e4m3fn`. On MPS, which lacks that dtype, the same bits in `torch.uint8`.
        scales: each block's exponent plus 127. A block that held a NaN has 255.
    """

    values: Shaped[Tensor, "*rows width"]
    scales: UInt8[Tensor, "*rows blocks"]

    @classmethod
    def quantize(cls, x: Float[Tensor, "*rows width"], *, rule: ScaleRule = "ceil") -> Self:
        """Quantise to the nearest MXFP8 values, with ties to even.

        Args:
            rule: a block's exponent is ceil(log₂(max/448)), NVIDIA's rule. With "floor" it is the
                standard's floor(log₂ max) − 8, which clips the largest values by up to an eighth.
        """
        if rule not in get_args(ScaleRule):
            raise ValueError(f"unknown rule {rule!r}: choose from {', '.join(get_args(ScaleRule))}")
        if x.dim() == 0:
            raise ValueError("MXFP8 needs an axis to cut into blocks, got a tensor of no dimensions")
        blocks = in_blocks(as_float32(x))
        scales, exponents = _scales(blocks.abs().amax(-1), rule)
        values = _to_e4m3(blocks * (-exponents).exp2()[..., None])
        return cls(values.flatten(-2)[..., : x.shape[-1]], scales)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Float[Tensor, "*rows width"]:
        scales = from_float8(self.scales, torch.float8_e8m0fnu)
        blocks = in_blocks(from_float8(self.values)).mul_(scales[..., None])
        return blocks.flatten(-2)[..., : self.values.shape[-1]].to(dtype)

    def to_bytes(self) -> UInt8[Tensor, "*rows bytes"]:
        """Pack each row into bytes: its values, and then its scales."""
        return torch.cat([self.values.view(torch.uint8), self.scales], -1)

    @classmethod
    def from_bytes(cls, packed: UInt8[Tensor, "*rows bytes"]) -> Self:
        size = packed.shape[-1]
        if packed.dtype != torch.uint8 or size % (BLOCK + 1) == 1:
            raise ValueError(f"{packed.dtype} rows of length {size} are not what `to_bytes` gives")
        width = size * BLOCK // (BLOCK + 1)
        values = packed[..., :width]
        return cls(values if packed.is_mps else values.view(_E4M3), packed[..., width:])


@dataclass(frozen=True, eq=False)
class FP8:
    """An FP8 tensor with one scale, which maps its largest value to 448. Far smaller rows round to zero."""

    values: Shaped[Tensor, "*shape"]  # as in `MXFP8`
    scale: Float[Tensor, ""]

    @classmethod
    def quantize(cls, x: Float[Tensor, "*shape"]) -> Self:
        x = as_float32(x)
        peak = x.abs().amax() if x.numel() else x.new_zeros(())
        scale = (peak / _LARGEST).clamp(min=torch.finfo(x.dtype).tiny)
        return cls(_to_e4m3(x / scale), scale)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Float[Tensor, "*shape"]:
        return (from_float8(self.values) * self.scale).to(dtype)


def rounded_to_mxfp8(x: Tensor, axis: int) -> Tensor:
    """Fake-quantise as `MXFP8.quantize(x).dequantize(x.dtype)` does, with the blocks along any axis.

    It rounds in float32, because a CPU casts to float8 one value at a time.
    """
    axis %= x.dim()
    blocks = in_blocks(as_float32(x), axis)
    _, exponents = _scales(blocks.abs().amax(axis + 1, keepdim=True), "ceil")
    scaled = blocks * (-exponents).exp2()
    binades = (scaled.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    spacings = binades.clamp_(min=_SMALLEST_NORMAL).mul_(_RELATIVE_SPACING)
    rounded = scaled.div_(spacings).round_().mul_(spacings).mul_(exponents.exp2()).flatten(axis, axis + 1)
    return rounded.narrow(axis, 0, x.shape[axis]).to(x.dtype)


def _scales(peaks: Tensor, rule: ScaleRule) -> tuple[Tensor, Tensor]:
    """Return each block's E8M0 scale, and the exponent by which its values are scaled down."""
    if rule == "ceil":
        exponents = (peaks / _LARGEST).log2().ceil()
    else:
        exponents = ((peaks.view(torch.int32) >> 23) - (_BIAS + _LARGEST_EXPONENT)).float()
    exponents = exponents.clamp(-_BIAS, _BIAS)
    scales = (exponents + _BIAS).masked_fill(peaks.isnan(), _NAN_SCALE).to(torch.uint8)
    # The smallest scale is subnormal. Such blocks lie below 2⁻¹¹⁸, and get the bits that torchao gives.
    return scales, exponents.masked_fill(scales == 0, 0 if rule == "ceil" else 1 - _BIAS)


def as_float32(x: Tensor) -> Tensor:
    if not x.is_floating_point():
        raise TypeError(f"only floating-point tensors can be quantised, got {x.dtype}")
    return x.detach().float()


def in_blocks(x: Tensor, axis: int = -1) -> Tensor:
    if spare := -x.shape[axis] % BLOCK:
        x = F.pad(x, (0, 0) * (x.dim() - 1 - axis % x.dim()) + (0, spare))
    return x.unflatten(axis, (x.shape[axis] // BLOCK, BLOCK))


def from_float8(bits: Tensor, dtype: torch.dtype = _E4M3) -> Tensor:
    """Read bytes as values of a float8 dtype, and return them in float32."""
    if not bits.is_mps:
        return bits.view(dtype).float()
    every_value = torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).float()
    return every_value.to(bits.device)[bits.int()]


def _to_e4m3(scaled: Tensor) -> Tensor:
    scaled.clamp_(-_LARGEST, _LARGEST)  # before torch 2.12 the cast overflows to NaN
    return scaled.cpu().to(_E4M3).view(torch.uint8).to(scaled.device) if scaled.is_mps else scaled.to(_E4M3)
