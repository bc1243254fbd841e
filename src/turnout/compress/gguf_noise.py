"""Estimating the KL that each GGUF type would add to a matrix, without quantising it.

Rounding errors are taken for independent noise. An error of variance σ² in the weight between an input x
and an output with gradient g adds ½·g²·x²·σ² to the KL. llama.cpp also rounds the inputs to 8 bits, with
a scale for each block of the weights' type, and that adds ½·g²·w²·σ² in the same way.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int64
from torch import Tensor

from turnout.compress.gptq import lower_factor, rounded_to_gguf
from turnout.formats.gguf_blocks import BLOCK_FORMATS
from turnout.formats.quantized import PackedWeights
from turnout.formats.rearranged import rows_of
from turnout.observe.banks import Bank
from turnout.surgery.experts import block_values

_GROUP, _SUPER_BLOCK = 32, 256
_INT8_VARIANCE = 1 / (12 * 127**2)  # of rounding to 8 bits, over the square of the block's peak
_VALUES_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Noise:
    """A matrix's sensitivity, in nats summed over the tokens that measured it.

    Attributes:
        weights: the KL if each group's error had the variance of its range squared.
        inputs, block_inputs: the KL of rounding the inputs in blocks of 32, and of 256.
    """

    weights: float = 0
    inputs: float = 0
    block_inputs: float = 0

    def __add__(self, other: Self) -> "Noise":
        return Noise(
            *(ours + theirs for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def after_gptq(self, share: float) -> "Noise":
        return replace(self, weights=self.weights * share)

    def of_inputs(self, format: str | None) -> float:
        values = block_values(format) if format else 0
        return self.block_inputs if values > _GROUP else self.inputs if values > 1 else 0

    def kl(self, format: str) -> float:
        return self.weights * _variance(format) + self.of_inputs(format)


@cache
def _variance(format: str) -> float:
    """Measure a type's error variance on normal values, over the square of a group's range."""
    values = torch.randn(1, 64, _SUPER_BLOCK, generator=torch.Generator().manual_seed(0))
    errors = BLOCK_FORMATS[format].unpack(rounded_to_gguf(values, None, format), _SUPER_BLOCK) - values
    return float(errors.square().mean() / _squared_ranges(values).mean())


def gptq_share(hessians: Float[Tensor, "matrices inputs inputs"]) -> float:
    """Return the share of the rounding error that GPTQ cannot make up for."""
    squares = lower_factor(hessians).square()
    return float((squares.diagonal(0, 1, 2).sum(1) / squares.sum((1, 2))).mean())


def in_float32(weights: Tensor) -> Tensor:
    return (weights.dequantize() if isinstance(weights, PackedWeights) else weights).float()


def _grouped(rows: Tensor) -> Tensor:
    return rows.unflatten(-1, (-1, _GROUP))


def _squared_ranges(rows: Tensor) -> Tensor:
    return (_grouped(rows).amax(-1) - _grouped(rows).amin(-1)).square()


def of_matrix(
    weight: Float[Tensor, "outputs inputs"],
    x: Float[Tensor, "tokens inputs"],
    gradient: Float[Tensor, "tokens outputs"],
) -> Noise:
    if weight.shape[1] % _GROUP or not len(x):
        return Noise()
    groups = _grouped(x.float())
    peaks = groups.abs().amax(-1).square()
    size = _SUPER_BLOCK // _GROUP
    block_peaks = F.max_pool1d(peaks, size, ceil_mode=True).repeat_interleave(size, -1)[:, : peaks.shape[1]]
    by_token = torch.stack([groups.square().sum(-1), peaks * _INT8_VARIANCE, block_peaks * _INT8_VARIANCE])
    total, at_once = (
        x.new_zeros(3, dtype=torch.float32),
        max(1, _VALUES_AT_ONCE // max(weight.shape[1], len(x))),
    )
    for first in range(0, len(weight), at_once):
        rows = in_float32(rows_of(weight, slice(first, first + at_once)))
        squares = _grouped(rows).square().sum(-1)
        by_output = gradient[:, first : first + at_once].float().square().T @ by_token
        total += (by_output * torch.stack([_squared_ranges(rows), squares, squares])).sum((1, 2))
    return Noise(*(total / 2).tolist())


def of_embedding(
    weight: Float[Tensor, "vocabulary width"],
    tokens: Int64[Tensor, " tokens"],
    gradient: Float[Tensor, "tokens width"],
) -> Noise:
    if weight.shape[1] % _GROUP:
        return Noise()
    ranges = _squared_ranges(F.embedding(tokens, weight).float())
    return Noise(float((_grouped(gradient.float()).square().sum(-1) * ranges).sum() / 2))


def of_experts(bank: Bank, x: Tensor, experts: Tensor, gates: Tensor, gradient: Tensor) -> list[Noise]:
    """Measure the gate, up and down projections of a layer. `gradient` is that of the experts' output."""
    totals = [Noise()] * 3
    for expert in range(len(bank.w_in)):
        token, slot = torch.where(experts == expert)
        rows, g_out = x[token].float(), gradient[token].float() * gates[token, slot, None].float()
        w_in, w_out, bias = in_float32(bank.w_in[expert]), in_float32(bank.w_out[expert]), bank.biases[0]
        preactivations = F.linear(rows, w_in, None if bias is None else bias[expert].float())
        with torch.enable_grad():
            hidden = bank.activate(preactivations.requires_grad_(), torch.full_like(token, expert))
            (g_in,) = torch.autograd.grad(hidden, preactivations, g_out @ w_out)
        width = w_out.shape[1]
        halves = (
            (slice(0, None, 2), slice(1, None, 2))
            if bank.is_interleaved
            else (slice(width), slice(width, None))
        )
        found = [
            *(of_matrix(w_in[half], rows, g_in[:, half]) for half in halves),
            of_matrix(w_out, hidden.detach(), g_out),
        ]
        totals = [total + noise for total, noise in zip(totals, found, strict=True)]
    return totals
