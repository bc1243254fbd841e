"""GGUF's block formats and block FP8, against the `gguf` package and plain arithmetic."""

from copy import deepcopy

import gguf
import numpy as np
import pytest
import torch
from torch import nn

from tests.formats.stored import GGUF_FORMATS, random_blocks, read_by_gguf, stored_like
from tests.kernels.problems import relative_error
from turnout.formats import from_block_fp8, from_gguf, join_gate_up, quantize
from turnout.formats.quantized import stored_bytes
from turnout.kernels.dense import linear


@pytest.mark.parametrize("format", GGUF_FORMATS)
def test_torch_reads_the_values_that_gguf_reads(format):
    blocks = random_blocks((2, 5, 512), format)
    weights = from_gguf(blocks, format)
    assert weights.packed.data_ptr() == blocks.data_ptr()
    assert torch.equal(weights.dequantize(), read_by_gguf(blocks, format))
    tokens = torch.tensor([[4, 0], [4, 2]])
    assert torch.equal(nn.functional.embedding(tokens, weights[1]), read_by_gguf(blocks, format)[1][tokens])


@pytest.mark.parametrize("format", [*GGUF_FORMATS, "fp8"])
def test_the_kernel_reads_those_values_too(variant, format):
    weights, values = stored_like(torch.empty(37, 512), format)
    assert torch.equal(linear(torch.eye(512), weights).T, values.float())
    assert torch.equal(linear(torch.eye(37), weights.T), values.float())


def test_every_exponent_of_mxfp4(variant):
    blocks = random_blocks((252, 32), "MXFP4")
    blocks[:, 0] = torch.arange(252)  # with a larger one, some values are infinite
    weights = from_gguf(blocks, "MXFP4", activations="exact")
    assert torch.equal(weights.dequantize(), read_by_gguf(blocks, "MXFP4"))
    assert torch.equal(linear(torch.eye(32), weights).T, read_by_gguf(blocks, "MXFP4"))


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_tensor_of_a_mapped_file(tmp_path):
    original, kind = (
        np.random.default_rng(0).standard_normal((40, 64), np.float32),
        gguf.GGMLQuantizationType.Q8_0,
    )
    writer = gguf.GGUFWriter(tmp_path / "one.gguf", "llama")
    writer.add_tensor("weight", gguf.quantize(original, kind), raw_dtype=kind)
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    (tensor,) = gguf.GGUFReader(tmp_path / "one.gguf").tensors
    weights, x = from_gguf(torch.from_numpy(tensor.data), tensor.tensor_type.name), torch.randn(3, 64)
    assert relative_error(linear(x, weights), x @ torch.from_numpy(original).T) < 0.02


def test_block_fp8_keeps_its_scales_through_slices_and_copies():
    weights, values = stored_like(torch.empty(3, 50, 100), "fp8")
    assert stored_bytes(weights) == 3 * (50 * 100 + 3 * 2 * 4)
    chosen = torch.tensor([2, 0])
    for ours, expected in [
        (weights[1], values[1]),
        (weights.index_select(0, chosen).mT, values[chosen].mT),
        (deepcopy(nn.Parameter(weights, requires_grad=False)).double()[1:], values[1:]),
    ]:
        assert ours.format == "fp8"
        assert relative_error(ours.dequantize(), expected) < 1e-7


def test_gate_and_up_stay_two_tensors():
    (gate, gate_values), (up, up_values) = (
        stored_like(torch.empty(3, 8, 256), name) for name in ("Q4_K", "fp8")
    )
    joined, values = join_gate_up(gate, up), torch.cat([gate_values, up_values], 1)
    assert joined.shape == (3, 16, 256)
    assert joined.bfloat16()[1:].gate.packed.data_ptr() == gate.packed[1].data_ptr()
    assert stored_bytes(joined) == stored_bytes(gate) + stored_bytes(up)
    assert relative_error(deepcopy(joined).mT * 1, values.mT) < 1e-7
    with pytest.raises(RuntimeError, match="cannot be changed"):
        joined.add_(1)


BYTES, E4M3 = torch.zeros(4, 144, dtype=torch.uint8), torch.zeros(200, 256).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: from_gguf(BYTES, "IQ2_XS"), "cannot read the GGUF type 'IQ2_XS': choose from Q8_0"),
        (lambda: from_gguf(BYTES, "Q6_K"), "210 bytes, which does not divide a row of 144"),
        (lambda: from_gguf(BYTES.float(), "Q4_K"), "must be a tensor of torch.uint8, got torch.float32"),
        (lambda: from_gguf(BYTES.numpy(), "Q4_K"), "got ndarray"),
        (lambda: from_gguf(BYTES[0], "Q4_K"), "two axes or more"),
        (lambda: from_gguf(BYTES, "Q4_K", dtype=torch.int8), "floating-point"),
        (lambda: from_gguf(BYTES, "Q4_K", activations="int4"), "unknown activations 'int4'"),
        (lambda: from_block_fp8(E4M3, torch.ones(1, 2)), r"need float32 scales of \[2, 2\]"),
        (lambda: from_block_fp8(E4M3, torch.ones(2, 2), block_shape=(128, 130)), "a multiple of 32 columns"),
        (lambda: from_block_fp8(E4M3, torch.ones(2, 2).byte()), "floating-point tensor, got torch.uint8"),
        (lambda: from_block_fp8(E4M3, torch.ones(2, 2), block_shape=128), "two integers, got 128"),
        (lambda: from_gguf(BYTES, 12), "format must be a name"),
        (lambda: quantize(torch.ones(2, 256), "Q4_K"), "Q4_K can be read but not written"),
        (lambda: quantize(torch.ones(2, 2), "mxfp8", activations="int8"), "need integer weights.*are mxfp8"),
        (lambda: join_gate_up(from_gguf(BYTES, "Q4_K"), torch.ones(4, 256)), "must both be quantised"),
        (lambda: join_gate_up(from_gguf(BYTES, "Q4_K"), from_gguf(BYTES[:2], "Q4_K")), "the same shape"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
