"""The table of weight formats: how many bytes a row takes, and how it is packed and unpacked."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from turnout.formats.fp8 import BLOCK, MXFP8, from_float8
from turnout.formats.gguf_blocks import BLOCK_FORMATS
from turnout.formats.integers import pack_int4, pack_int8, unpack_int4, unpack_int8

WeightFormat = Literal["int8", "int4", "mxfp8"]  # those that Turnout can quantise to
Activations = Literal["exact", "int8"]


class Layout(NamedTuple):
    row_bytes: Callable[[int], int]
    unpack: Callable[[Tensor, int], Tensor]
    pack: Callable[[Tensor], Tensor] | None = None
    takes_int8_activations: bool = True
    has_kernel: bool = True  # without one, matrices are unpacked one at a time


# Unquantised rows, by their names in GGUF. As packed weights they stay mapped, whatever dtype they stand for.
FLOAT_FORMATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def _float_layout(dtype: torch.dtype) -> Layout:
    def unpack(packed: Tensor, width: int) -> Tensor:
        return packed.view(dtype).to(torch.float32, copy=True)

    return Layout(
        lambda width: width * dtype.itemsize, unpack, takes_int8_activations=False, has_kernel=False
    )


LAYOUTS: dict[str, Layout] = {
    "int8": Layout(lambda width: width + 4, unpack_int8, pack_int8),
    "int4": Layout(lambda width: -(-width // BLOCK) * (BLOCK // 2 + 2), unpack_int4, pack_int4),
    "mxfp8": Layout(
        lambda width: width + -(-width // BLOCK),
        lambda packed, width: MXFP8.from_bytes(packed).dequantize(),
        lambda x: MXFP8.quantize(x).to_bytes(),
        takes_int8_activations=False,
    ),
    # Its scales are a separate tensor.
    "fp8": Layout(lambda width: width, lambda packed, _: from_float8(packed), takes_int8_activations=False),
    **{name: Layout(blocks.row_bytes, blocks.unpack) for name, blocks in BLOCK_FORMATS.items()},
    **{name: _float_layout(dtype) for name, dtype in FLOAT_FORMATS.items()},
}


def layout_of(format: str) -> Layout:
    if format not in LAYOUTS:
        raise ValueError(f"unknown weight format {format!r}: choose from {', '.join(LAYOUTS)}")
    return LAYOUTS[format]


def packer_of(format: str) -> Callable[[Tensor], Tensor]:
    """Return the function that quantises float32 rows to this format."""
    if format in LAYOUTS and (pack := LAYOUTS[format].pack):
        return pack
    choices = ", ".join(get_args(WeightFormat))
    if format in LAYOUTS:
        raise ValueError(f"{format} can be read but not written: choose from {choices}")
    raise ValueError(f"unknown weight format {format!r}: choose from {choices}")


def check_activations(activations: str, formats: Sequence[str]) -> None:
    """Raise unless `activations` is "exact", or is "int8" and one of these weight formats supports that."""
    if activations not in get_args(Activations):
        raise ValueError(f"unknown activations {activations!r}: choose 'exact' or 'int8'")
    if activations == "int8" and not any(layout_of(format).takes_int8_activations for format in formats):
        found = " and ".join(sorted(set(formats))) or "unquantised"
        raise ValueError(f"int8 activations need integer weights (such as int4), and these are {found}")


def activations_for(format: str, wanted: Activations) -> Activations:
    """Return the activation precision to use: `wanted`, or "exact" if the format has no int8 GEMM.

    For BF16 weights "int8" allows less than it says: inputs may be rounded to bfloat16, as in llama.cpp.
    """
    return wanted if layout_of(format).takes_int8_activations or format == "BF16" else "exact"
