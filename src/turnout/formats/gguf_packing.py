"""Quantising to llama.cpp's block formats: choosing the scales, and packing. `gguf_blocks.py` reads them.

A value is scale · code − minimum, with a scale and a minimum for each group of 16 or 32 values. In a K type
these are small integers themselves, times two float16 units that a super-block of 256 values shares.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from jaxtyping import Float, UInt8
from torch import Tensor

Values = Float[Tensor, "matrices values outputs"]  # inputs come first, so each step works on whole rows
PerGroup = Float[Tensor, "matrices 1 outputs"]
_SMALLEST_UNIT = 2.0**-24  # float16's


class Scales(NamedTuple):
    """A scale and a minimum, or their units, or the multiples of those."""

    scale: Tensor
    minimum: Tensor


class Grid(NamedTuple):
    """The values that a GGUF type can hold.

    Attributes:
        codes, multiples: the least and the greatest code, and the same for a K type's scales.
        spans: the candidates for how many steps a group's range covers. Above the codes' it is clipped.
        fields: makes a block's bytes from its codes, multiples and units, all along the last axis.
    """

    block: int
    group: int
    codes: tuple[int, int]
    multiples: tuple[int, int] | None
    spans: tuple[float, ...]
    fields: Callable[[Tensor, Scales, Scales], list[Tensor]]

    @property
    def has_minimum(self) -> bool:
        return self.codes[0] == 0

    def units(self, block: Values) -> Scales:
        """Choose a K type's two units, so that the widest group's scale and minimum just fit."""
        assert self.multiples
        low, extent = self._extents(block.unflatten(1, (-1, self.group)), 2)
        largest = self.multiples[1]
        scale = extent.abs().amax(1) / (abs(self.spans[0]) * largest)
        return Scales(*(_float16(unit).clamp(min=_SMALLEST_UNIT) for unit in (scale, -low.amin(1) / largest)))

    def fit(self, group: Values, importance: Tensor, units: Scales | None) -> Scales:
        """Choose the scale and minimum with the least squared error, weighted by `importance`."""
        low, extent = self._extents(group, 1)
        weights = (importance / importance.sum(1, keepdim=True)).mT
        best, least = Scales(extent, low), torch.full_like(low, torch.inf)
        mean = weights @ group
        for span in self.spans:
            step = extent / span
            clipped = (span - self.codes[1]) / 2 * step if self.has_minimum else 0
            codes = self.round(group, Scales(step.where(step != 0, 1), -low - clipped))
            # The least-squares scale and minimum for these codes.
            squares, products = weights @ codes.square(), weights @ (codes * group)
            if self.has_minimum:
                mean_code = weights @ codes
                variance = squares - mean_code.square()
                scale = torch.where(variance > 1e-4, (products - mean_code * mean) / variance, step)
                scale = self._held(scale, units and units.scale)
                minimum = self._held((scale * mean_code - mean).clamp(min=0), units and units.minimum)
                error = minimum * (minimum + 2 * (mean - scale * mean_code))
            else:
                scale = self._held(torch.where(squares > 0, products / squares, step), units and units.scale)
                error = minimum = low
            error = error + scale * (scale * squares - 2 * products)  # less a term that all share
            is_better = error < least
            best = Scales(scale.where(is_better, best.scale), minimum.where(is_better, best.minimum))
            least = torch.minimum(error, least)
        smallest = units.scale if units else _SMALLEST_UNIT  # a scale of 0 would not give codes
        return Scales(best.scale.where(best.scale != 0, smallest), best.minimum)

    def round(self, values: Values, scales: Scales) -> Values:
        shifted = (values + scales.minimum).div_(scales.scale) if self.has_minimum else values / scales.scale
        return shifted.round_().clamp_(*self.codes)

    def pack(
        self, codes: Values, groups: Scales, units: Scales | None
    ) -> UInt8[Tensor, "matrices outputs bytes"]:
        """Pack one block of each output's row. `groups` has each group's scale and minimum, along axis 1."""
        units = units or groups
        multiples = Scales(
            *((part / unit).round().mT.int() for part, unit in zip(groups, units, strict=True))
        )
        halves = Scales(*(unit[:, 0].half().view(torch.uint8).unflatten(1, (-1, 2)) for unit in units))
        fields = self.fields(codes.to(torch.int8).mT, multiples, halves)
        return torch.cat([field.to(torch.uint8) for field in fields], -1)

    def _extents(self, groups: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        """Return each group's lowest value and range. Without a minimum, these are 0 and its peak."""
        low, high = groups.amin(axis, keepdim=True), groups.amax(axis, keepdim=True)
        if self.has_minimum:
            return low.clamp_(max=0), high - low
        return torch.zeros_like(low), low.where(-low > high, high)

    def _held(self, values: Tensor, unit: Tensor | None) -> Tensor:
        """Round scales or minima to what the type can store."""
        if unit is None or self.multiples is None:
            return _float16(values)
        return (values / unit).round_().clamp_(*self.multiples).mul_(unit)


def _float16(values: Tensor) -> Tensor:
    return values.clamp(-65504, 65504).half().float()


def _bit_fields(values: Tensor, bits: int, run: int) -> Tensor:
    """Pack the lowest `bits` of each value. Each `run` bytes get their lowest fields first, then the next."""
    fields = (values.to(torch.uint8) & (1 << bits) - 1).unflatten(-1, (-1, 8 // bits, run)).unbind(-2)
    packed = fields[0].clone()
    for number, field in enumerate(fields[1:], start=1):
        packed |= field << number * bits
    return packed.flatten(-2)


def _q8_0(codes: Tensor, _: Scales, units: Scales) -> list[Tensor]:
    return [units.scale, codes]


def _q4_0(codes: Tensor, _: Scales, units: Scales) -> list[Tensor]:
    return [units.scale, _bit_fields(codes + 8, 4, 16)]


def _q5_0(codes: Tensor, _: Scales, units: Scales) -> list[Tensor]:
    return [units.scale, _bit_fields(codes + 16 >> 4, 1, 1), _bit_fields(codes + 16, 4, 16)]


def _q2_k(codes: Tensor, multiples: Scales, units: Scales) -> list[Tensor]:
    return [multiples.scale | multiples.minimum << 4, _bit_fields(codes, 2, 32), *units]


def _q3_k(codes: Tensor, multiples: Scales, units: Scales) -> list[Tensor]:
    codes, scales = codes + 4, multiples.scale + 32
    values = [_bit_fields(codes >> 2, 1, 32), _bit_fields(codes, 2, 32)]
    return [*values, _bit_fields(scales, 4, 8), _bit_fields(scales >> 4, 2, 4), units.scale]


def _six_bit_scales(multiples: Scales) -> Tensor:
    (scales, later_scales), (minima, later_minima) = (part.split(4, -1) for part in multiples)
    first = [scales | later_scales >> 4 << 6, minima | later_minima >> 4 << 6]
    return torch.cat([*first, later_scales & 15 | (later_minima & 15) << 4], -1)


def _q4_k(codes: Tensor, multiples: Scales, units: Scales) -> list[Tensor]:
    return [*units, _six_bit_scales(multiples), _bit_fields(codes, 4, 32)]


def _q5_k(codes: Tensor, multiples: Scales, units: Scales) -> list[Tensor]:
    return [*units, _six_bit_scales(multiples), _bit_fields(codes >> 4, 1, 32), _bit_fields(codes, 4, 32)]


def _q6_k(codes: Tensor, multiples: Scales, units: Scales) -> list[Tensor]:
    return [_bit_fields(codes + 32, 4, 64), _bit_fields(codes + 32 >> 4, 2, 32), multiples.scale, units.scale]


# From the smallest to the largest. A negative span puts a group's peak on the longer, negative side.
GRIDS = {
    "Q2_K": Grid(256, 16, (0, 3), (0, 15), (3.2, 2.8, 3.6, 4.0, 4.5), _q2_k),
    "Q3_K": Grid(256, 16, (-4, 3), (-32, 31), (-3.9, -3.2, -3.55, -4.3, -4.8, 3.3), _q3_k),
    "Q4_K": Grid(256, 32, (0, 15), (0, 63), (15, 14.2, 14.6, 15.4, 15.8, 16.3), _q4_k),
    "Q4_0": Grid(32, 32, (-8, 7), None, (-8, -7.2, -7.6, -8.4, -8.9, 7.2), _q4_0),
    "Q5_K": Grid(256, 32, (0, 31), (0, 63), (31, 30.2, 30.6, 31.4, 31.8, 32.3), _q5_k),
    "Q5_0": Grid(32, 32, (-16, 15), None, (-16, -15.2, -15.6, -16.4, -16.8, 15.2), _q5_0),
    "Q6_K": Grid(256, 16, (-32, 31), (-128, 127), (-32, -30.5, -31, -31.5, -32.4, 31.2), _q6_k),
    "Q8_0": Grid(32, 32, (-127, 127), None, (127,), _q8_0),
}
