"""Number formats of 8 bits and fewer, for weights and activations."""

from turnout.formats.foreign import from_block_fp8, from_gguf, join_gate_up
from turnout.formats.fp8 import FP8, MXFP8
from turnout.formats.quantized import quantize

__all__ = ["FP8", "MXFP8", "from_block_fp8", "from_gguf", "join_gate_up", "quantize"]
