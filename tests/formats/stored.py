"""Weights in every format, and their values as an independent reader sees them."""

from dataclasses import replace

import gguf
import torch

from turnout.formats import from_block_fp8, from_gguf, join_gate_up, quantize

OWN_FORMATS = ["int8", "int4", "mxfp8"]
# Where a block keeps its float16 factors, and about how large a weight is if they are 1.
_FACTORS = {
    "Q8_0": ([0], 74),
    "Q4_0": ([0], 5),
    "Q4_1": ([0, 2], 5),
    "Q5_0": ([0], 9),
    "Q5_1": ([0, 2], 9),
    "Q2_K": ([80, 82], 15),
    "Q3_K": ([108], 43),
    "Q4_K": ([0, 2], 250),
    "Q5_K": ([0, 2], 500),
    "Q6_K": ([208], 1400),
    "IQ4_NL": ([0], 68),
    "IQ4_XS": ([0], 1250),
    "MXFP4": ([], 6),
}
GGUF_FORMATS = list(_FACTORS)
INTEGER_FORMATS = ["int8", "int4", *GGUF_FORMATS]
FORMATS = [*OWN_FORMATS, "fp8", *GGUF_FORMATS]
_MINIMUM_OVER_SCALE = {"Q4_1": -7.5, "Q5_1": -15.5, "Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5}  # for a mean of 0


def block_values(format):
    """What must divide the width of a row."""
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]][0] if format in GGUF_FORMATS else 1


def random_blocks(shape, format):
    """Random bytes with sound factors, for weights of about 1/√width. `gguf` cannot round to most types."""
    *rows, width = shape
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]]
    blocks = torch.randint(256, (*rows, width // values, size), dtype=torch.uint8)
    places, typical = _FACTORS[format]
    scale = (0.5 + torch.rand(*blocks.shape[:-1], 1)) * width**-0.5 / typical
    if format == "MXFP4":
        blocks[..., :1] = scale.log2().round() + 128
    scale *= torch.randn_like(scale).sign()
    for place, factor in zip(places, (1, _MINIMUM_OVER_SCALE.get(format)), strict=False):
        blocks[..., place : place + 2] = (scale * factor).half().view(torch.uint8)
    return blocks.flatten(-2)


def read_by_gguf(blocks, format):
    return torch.from_numpy(gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType[format]))


def stored_like(weights, format, activations="exact"):
    """Packed weights of this shape and dtype, and their values in float64."""
    if format in OWN_FORMATS:
        packed = quantize(weights, format, activations=activations)
        return packed, packed.double().dequantize()
    if format == "fp8":
        *experts, rows, width = weights.shape
        values = (torch.randn(weights.shape) * 64).clamp(-448, 448).to(torch.float8_e4m3fn)
        scales = (0.5 + torch.rand(*experts, -(-rows // 24), -(-width // 64))) * width**-0.5 / 64
        spread = scales.double().repeat_interleave(24, -2).repeat_interleave(64, -1)[..., :rows, :width]
        return from_block_fp8(
            values, scales, block_shape=(24, 64), dtype=weights.dtype
        ), values.double() * spread
    blocks = random_blocks(weights.shape, format)
    packed = from_gguf(blocks, format, dtype=weights.dtype, activations=activations)
    return packed, read_by_gguf(blocks, format).double()


def with_packed_weights(problem, format_in, format_out, format_up=None, activations="exact"):
    """The problem upcast to whole blocks, its inputs with packed weights, and those with their values.

    With `format_up`, the gate and the up rows are two tensors. With no `format_out`, w_out is unquantised.
    """
    unit_in, unit_out = max(block_values(format_in), block_values(format_up)), block_values(format_out)
    d_model, d_hidden = -(-problem.d_model // unit_in) * unit_in, -(-problem.d_hidden // unit_out) * unit_out
    problem = replace(problem, d_model=d_model, d_hidden=d_hidden)
    packed = problem.inputs()
    values = dict(packed)
    if format_up:
        halves = zip(packed["w_in"].chunk(2, 1), (format_in, format_up), strict=True)
        parts, part_values = zip(*(stored_like(*half, activations) for half in halves), strict=True)
        packed["w_in"], values["w_in"] = join_gate_up(*parts), torch.cat(part_values, 1)
    else:
        packed["w_in"], values["w_in"] = stored_like(packed["w_in"], format_in, activations)
    if format_out:
        packed["w_out"], values["w_out"] = stored_like(packed["w_out"], format_out, activations)
    return problem, packed, values
