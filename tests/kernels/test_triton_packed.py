"""The Triton GEMM on quantised weights, against their values as an independent reader sees them."""

import pytest
import torch

from tests.formats.stored import FORMATS, block_values, stored_like, with_packed_weights
from tests.kernels.candidates import only_candidate
from tests.kernels.problems import TOLERANCE, Problem, assert_agree, device_for, exact, relative_error, solve
from turnout import apply_experts
from turnout.formats import from_block_fp8, from_gguf
from turnout.formats.layouts import FLOAT_FORMATS
from turnout.formats.quantized import QuantizedTensor
from turnout.kernels.gpu import calls
from turnout.kernels.gpu.tuning import GEMM_PACKED

DEVICE = device_for("triton")


def linear(x, weights, bias=None):
    """Multiply as a single group."""
    ends, bias = torch.tensor([len(x)], dtype=torch.int32), None if bias is None else bias[None].to(DEVICE)
    return calls.linear(x.to(DEVICE), weights[None].to(DEVICE), bias, ends.to(DEVICE)).cpu()


def values_of(weights):
    """Read every weight, by multiplying an identity matrix."""
    return linear(torch.eye(weights.shape[1]), weights).T


@pytest.mark.parametrize("format", FORMATS)
def test_every_weight_is_read_in_both_directions(format):
    width = {1: 75, 32: 96, 256: 256}[block_values(format)]
    weights, values = stored_like(torch.randn(27, width), format)
    torch.testing.assert_close(
        values_of(weights.mT).T.double(), values, rtol=0, atol=2e-7 * values.abs().max()
    )
    x = torch.randn(3, width)
    assert relative_error(linear(x, weights), x.double() @ values.T) < TOLERANCE[torch.float32]


@pytest.mark.parametrize("format", FLOAT_FORMATS)
def test_unquantised_rows_of_a_gguf_file(format):
    values = torch.randn(5, 37).to(FLOAT_FORMATS[format])
    weights = QuantizedTensor(values.view(torch.uint8), format, 37, torch.float32)
    assert torch.equal(values_of(weights), values.float())


def test_every_finite_fp8_value():
    values = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num().view(8, 32)
    weights = from_block_fp8(values.to(torch.float8_e4m3fn), torch.ones(1, 1))
    assert torch.equal(values_of(weights), values)


def test_blocks_at_an_odd_address_and_with_any_strides():
    weights, values = stored_like(torch.randn(4, 64), "Q8_0")
    memory = torch.zeros(4, 2 * 68 + 1, dtype=torch.uint8, device=DEVICE)
    for blocks in (memory[:, 1:69], memory[:, 1::2]):
        assert torch.equal(values_of(from_gguf(blocks.copy_(weights.packed), "Q8_0")), values.float())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("problem", "formats"),
    [
        (Problem(3, num_experts=3, dtype=torch.bfloat16), ("Q4_K", "Q6_K", "Q5_0")),
        (Problem(40, 75, 37, 3, biases=(True, True), empty_share=0.2), ("fp8", "int4", "mxfp8")),
        (Problem(9, 40, 33, activation="gelu", dtype=torch.float16, biases=(True, True)), ("int8", None)),
        (Problem(0), ("int8", "int8")),
    ],
    ids=["GGUF", "ragged", "ungated", "empty"],
)
def test_experts_in_mixed_formats_dequantise_no_matrix(problem, formats, monkeypatch):
    problem, inputs, values = with_packed_weights(problem, *formats)
    expected = exact(problem, values)
    monkeypatch.setattr(QuantizedTensor, "dequantize", None)
    assert_agree(solve(problem, "triton", inputs, ["x", "gates", "b_in", "b_out"]), expected, problem.dtype)
    moved = {name: tensor if tensor is None else tensor.to(DEVICE) for name, tensor in inputs.items()}
    fused = apply_experts(**moved, activation=problem.activation, backend="triton")
    assert_agree({"y": fused.cpu()}, expected, problem.dtype)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tokens", "number"),
    [
        (rows, n)
        for rows, height in ((9, 16), (70, 64), (150, 128))
        for n in range(len(GEMM_PACKED[2, height]))
    ],
)
def test_every_candidate_with_sizes_past_its_blocks(tokens, number):
    weights, values = stored_like(torch.randn(150, 544).bfloat16(), "Q4_0")
    for packed, matrix in ((weights, values), (weights.mT, values.T)):
        x, bias = torch.randn(tokens, matrix.shape[1]).bfloat16(), torch.randn(len(matrix)).bfloat16()
        with only_candidate(number):
            y = linear(x, packed, bias)
        assert relative_error(y, x.double() @ matrix.T + bias) < TOLERANCE[torch.bfloat16] / 2
