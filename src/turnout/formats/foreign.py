"""Weights quantised by other programs, used without a copy: GGUF's block formats, and block FP8."""

from collections.abc import Callable
from typing import Any, Self

import torch
from jaxtyping import Float, UInt8
from torch import Tensor

from turnout.formats.fp8 import BLOCK
from turnout.formats.gguf_blocks import BLOCK_FORMATS
from turnout.formats.layouts import Activations, check_activations
from turnout.formats.quantized import PackedWeights, QuantizedTensor


def from_gguf(
    blocks: UInt8[Tensor, "*experts outputs bytes"],
    format: str,
    *,
    dtype: torch.dtype = torch.float32,
    activations: Activations = "int8",
) -> Float[Tensor, "*experts outputs inputs"]:
    """Use the bytes of a GGUF tensor as weights, without copying them.

    Args:
        format: the name of the tensor's type, such as "Q4_K", "Q8_0" or "MXFP4".
        dtype: that of the activations that the weights will multiply.
        activations: "int8" quantises them, as llama.cpp does. "exact" does not, and is slower.
    """
    if not isinstance(format, str):
        raise TypeError(f"format must be a name, such as tensor.tensor_type.name, got {format!r}")
    if format not in BLOCK_FORMATS:
        raise ValueError(f"cannot read the GGUF type {format!r}: choose from {', '.join(BLOCK_FORMATS)}")
    check_activations(activations, [format])
    _check_weights(blocks, torch.uint8, dtype)
    values, block_bytes = BLOCK_FORMATS[format].values, sum(BLOCK_FORMATS[format].fields)
    if (size := blocks.shape[-1]) % block_bytes:
        raise ValueError(f"a {format} block has {block_bytes} bytes, which does not divide a row of {size}")
    return QuantizedTensor(blocks, format, size // block_bytes * values, dtype, activations=activations)


def from_block_fp8(
    values: Float[Tensor, "*experts outputs inputs"],
    scales: Float[Tensor, "*experts output_blocks input_blocks"],
    *,
    block_shape: tuple[int, int] = (128, 128),
    dtype: torch.dtype = torch.float32,
) -> Float[Tensor, "*experts outputs inputs"]:
    """Use FP8 values with a scale for each block as weights, without copying the values.

    Args:
        values: in `torch.float8_e4m3fn`. They must hold no NaN, which the kernel reads as 480.
        scales: what each block is multiplied by. Checkpoints call them `weight_scale_inv`.
        block_shape: a block's outputs and inputs. The inputs are a multiple of 32, or a whole row.
        dtype: that of the activations that the weights will multiply.
    """
    _check_weights(values, torch.float8_e4m3fn, dtype)
    if not (isinstance(scales, Tensor) and scales.is_floating_point()):
        found = scales.dtype if isinstance(scales, Tensor) else type(scales).__name__
        raise TypeError(f"scales must be a floating-point tensor, got {found}")
    if not isinstance(block_shape, tuple | list) or [type(size) for size in block_shape] != [int, int]:
        raise TypeError(f"block_shape must be two integers, got {block_shape!r}")
    width, (rows, columns) = values.shape[-1], block_shape
    if rows < 1 or columns < 1 or (columns % BLOCK and columns < width):
        needed = f"at least one row, and a multiple of {BLOCK} columns or all {width}"
        raise ValueError(f"block_shape must have {needed}, got {block_shape}")
    packed, scales = values.detach().view(torch.uint8), scales.detach().float()
    return QuantizedTensor(packed, "fp8", width, dtype, block_shape=(rows, columns), scales=scales)


def _check_weights(stored: Tensor, stored_dtype: torch.dtype, dtype: torch.dtype) -> None:
    if not isinstance(stored, Tensor) or stored.dtype != stored_dtype:
        found = stored.dtype if isinstance(stored, Tensor) else type(stored).__name__
        raise TypeError(f"the stored weights must be a tensor of {stored_dtype}, got {found}")
    if stored.dim() < 2 or 0 in stored.shape:
        raise ValueError(f"the weights need two axes or more, and no size of 0, got {list(stored.shape)}")
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be a floating-point torch.dtype, got {dtype!r}")


def join_gate_up(
    gate: Float[Tensor, "num_experts d_hidden d_model"], up: Float[Tensor, "num_experts d_hidden d_model"]
) -> Float[Tensor, "num_experts 2*d_hidden d_model"]:
    """Join quantised gate and up projections into one `w_in`, without a copy. Their formats may differ."""
    if not (isinstance(gate, QuantizedTensor) and isinstance(up, QuantizedTensor)):
        raise TypeError("gate and up must both be quantised: join unquantised weights with torch.cat")
    if gate.is_transposed or up.is_transposed:
        raise ValueError("gate and up must be quantised along d_model, and one of these is transposed")
    if (gate.shape, gate.dtype, gate.device) != (up.shape, up.dtype, up.device):
        raise ValueError(f"gate and up must have the same shape, dtype and device, got {gate} and {up}")
    if gate.activations != up.activations:  # both read the same packed tokens
        gate, up = gate.with_activations("exact"), up.with_activations("exact")
    return GateAndUp(gate, up)


class GateAndUp(PackedWeights):
    """A `w_in` whose gate rows and up rows are stored as two separate quantised tensors."""

    gate: QuantizedTensor
    up: QuantizedTensor

    def __new__(cls, gate: QuantizedTensor, up: QuantizedTensor) -> Self:
        *experts, d_hidden, d_model = gate.shape
        meta = torch.empty(*experts, 2 * d_hidden, d_model, device="meta")
        self = cls._shaped_like(meta, gate.dtype, gate.device)
        self.gate, self.up = gate, up
        return self

    def dequantize(self) -> Tensor:
        return torch.cat([self.gate.dequantize(), self.up.dequantize()], -2)

    def stored(self) -> list[Tensor]:
        return self.gate.stored() + self.up.stored()

    def map(self, change: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None) -> "GateAndUp":
        return GateAndUp(self.gate.map(change, dtype), self.up.map(change, dtype))

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["gate", "up"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, QuantizedTensor], *_: Any) -> "GateAndUp":
        return GateAndUp(**inner)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"GateAndUp({self.gate!r}, {self.up!r})"


class SplitMXFP4(PackedWeights):
    """MXFP4 as safetensors checkpoints hold it. The kernels read only what `repacked` makes of it.

    Attributes:
        codes: two 4-bit values in each byte, the earlier one in the low bits.
        exponents: the scale of each 32 values, as e in 2^(e - 127).
        is_transposed: whether it stands for the transpose of those rows.
    """

    codes: UInt8[Tensor, "*experts rows bytes"]
    exponents: UInt8[Tensor, "*experts rows blocks"]
    is_transposed: bool

    def __new__(cls, codes: Tensor, exponents: Tensor, dtype: torch.dtype, is_transposed: bool) -> Self:
        if codes.dim() < 2 or (*exponents.shape[:-1], exponents.shape[-1] * BLOCK // 2) != codes.shape:
            shapes = f"{list(codes.shape)} bytes and {list(exponents.shape)} scales"
            raise ValueError(f"MXFP4 has a scale for every {BLOCK // 2} bytes, got {shapes}")
        rows = torch.empty(*codes.shape[:-1], 2 * codes.shape[-1], device="meta")
        self = cls._shaped_like(rows.mT if is_transposed else rows, dtype, codes.device)
        self.codes, self.exponents, self.is_transposed = codes, exponents, is_transposed
        return self

    def repacked(self) -> QuantizedTensor:
        """Copy the values into GGUF's blocks: the exponent, then bytes that hold the values j and j + 16."""
        first, second = self.codes.unflatten(-1, (-1, 2, BLOCK // 4)).unbind(-2)
        even, odd = (first & 0x0F) | (second << 4), (first >> 4) | (second & 0xF0)
        blocks = torch.cat([self.exponents[..., None], torch.stack([even, odd], -1).flatten(-2)], -1)
        width = 2 * self.codes.shape[-1]
        return QuantizedTensor(blocks.flatten(-2), "MXFP4", width, self.dtype, self.is_transposed)

    def dequantize(self) -> Tensor:
        return self.repacked().dequantize()

    def stored(self) -> list[Tensor]:
        return [self.codes, self.exponents]

    def map(self, change: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None) -> "SplitMXFP4":
        return SplitMXFP4(change(self.codes), change(self.exponents), dtype or self.dtype, self.is_transposed)
