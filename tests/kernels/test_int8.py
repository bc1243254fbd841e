"""int8 activations, against float64 GEMMs with the exact tokens."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.formats.stored import INTEGER_FORMATS, block_values, read_by_gguf, stored_like, with_packed_weights
from tests.kernels.problems import INT8_TOLERANCE, Problem, exact, relative_error, solve
from turnout import apply_experts
from turnout.formats import from_gguf, quantize
from turnout.kernels.dense import linear

COMMONEST = ["int8", "int4", "Q4_K", "Q6_K"]
SUMMING_IN_16_BITS = ("avx2", "avx512", "amx_model")
WITH_8_BIT_CODES = ("int8", "Q8_0", "IQ4_NL", "IQ4_XS")


@pytest.mark.parametrize("format", INTEGER_FORMATS)
def test_tokens_that_int8_holds_exactly_lose_nothing(variant, format):
    weights, values = stored_like(torch.randn(53, 768), format, "int8")
    for tokens in (1, 2, 7):
        # One value of each block sets its scale. With no neighbours, no variant takes a coarser one.
        x = torch.randint(-31, 32, (tokens, 24, 32)).float()
        x[..., [0, 1, 16, 17]] = 0
        x[..., 0] = 126 if variant in SUMMING_IN_16_BITS and format in WITH_8_BIT_CODES else 127
        x = (x * 2.0 ** torch.randint(-3, 4, (tokens, 24, 1))).flatten(1)
        assert relative_error(linear(x, weights), x.double() @ values.T) < 3e-6


@pytest.mark.parametrize("format", INTEGER_FORMATS)
def test_the_error_is_that_of_rounding_the_tokens(variant, format):
    weights, values = stored_like(torch.randn(70, 512), format, "int8")
    x = torch.randn(9, 512)
    assert 0.003 < relative_error(linear(x, weights), x.double() @ values.T) < 0.012


@pytest.mark.parametrize("format", ["Q8_0", "Q4_0", "Q5_0", "Q6_K", "IQ4_NL"])
def test_the_largest_codes_and_tokens_do_not_overflow_a_sum(variant, format):
    weights, _ = stored_like(torch.randn(16, 256), format, "int8")
    blocks = weights.packed.view(16, 256 // block_values(format), -1)
    blocks[..., slice(192) if format == "Q6_K" else slice(2, None)] = 127 if format == "Q8_0" else 255
    weights, values = from_gguf(blocks.flatten(1), format), read_by_gguf(blocks.flatten(1), format).double()
    x = torch.cat([torch.ones(1, 256), -torch.ones(1, 256), torch.rand(9, 256), -torch.rand(3, 256)])
    error = (linear(x, weights) - x.double() @ values.T).abs()
    assert (error < 0.02 * x.abs().double() @ values.abs().T).all()


@settings(max_examples=25)
@given(
    formats=st.tuples(*[st.sampled_from(INTEGER_FORMATS)] * 3),
    tokens=st.sampled_from([1, 2, 5, 40, 300]),
    d_model=st.sampled_from([45, 300]),
    d_hidden=st.sampled_from([33, 200]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    biases=st.booleans(),
)
def test_experts_and_their_gradients(variant, formats, tokens, d_model, d_hidden, dtype, biases):
    problem = Problem(tokens, d_model, d_hidden, num_experts=3, dtype=dtype, biases=(biases, biases))
    problem, packed, values = with_packed_weights(problem, *formats, activations="int8")
    actual, expected = solve(problem, "native", packed, ["x", "b_in"]), exact(problem, values)
    assert torch.equal(apply_experts(**packed), actual["y"])
    for name, result in actual.items():
        assert relative_error(result, expected[name]) < INT8_TOLERANCE, name


@pytest.mark.parametrize("format", COMMONEST)
def test_bits_depend_on_neither_the_threads_nor_the_batch(variant, set_threads, format):
    problem = Problem(tokens=300, d_model=512, d_hidden=256, num_experts=3)
    _, inputs, _ = with_packed_weights(problem, *[format] * 3, activations="int8")
    together = apply_experts(**inputs)
    for threads in (1, 7):
        set_threads(threads)
        assert torch.equal(apply_experts(**inputs), together)
        for tokens in (slice(0, 1), slice(151, 154)):
            few = {name: inputs[name][tokens] for name in ("x", "experts", "gates")}
            assert torch.equal(apply_experts(**inputs | few), together[tokens])


@pytest.mark.parametrize("format", COMMONEST)
def test_channels_a_hundred_times_larger_coarsen_only_their_own_blocks(variant, format):
    weights, values = stored_like(torch.randn(64, 1024), format, "int8")
    x, large = torch.randn(9, 1024), [5, 700]
    x[:, large] = 100
    error = (linear(x, weights) - x.double() @ values.T).norm()
    assert error < INT8_TOLERANCE * (x.double() @ values.T).norm()
    # Two blocks of the 32 are rounded in steps of 100/127: an error of 0.057 of the small channels.
    # One scale for the whole token would give 0.23.
    x[:, large] = 0
    assert error < 0.07 * (x.double() @ values.T).norm()


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_tokens_of_any_size_and_what_is_not_finite(variant, format):
    weights = quantize(torch.randn(20, 100), format, activations="int8")
    x = torch.randn(6, 100) * torch.tensor([0, 1e-25, 1, 1e30, 1, 1])[:, None]
    x[4, 77], x[5, 3] = torch.nan, torch.inf
    y, expected = linear(x, weights), x.double() @ weights.double().dequantize().T
    assert all(relative_error(y[token], expected[token]) < INT8_TOLERANCE for token in range(4))
    assert not y[4:].isfinite().any()


def test_the_gradient_is_not_rounded():
    weights, values = stored_like(torch.randn(64, 256), "Q4_K", "int8")
    x, grad_y = torch.randn(5, 256, requires_grad=True), torch.randn(5, 64)
    assert (
        relative_error(torch.autograd.grad(linear(x, weights), x, grad_y)[0], grad_y.double() @ values) < 1e-6
    )


@pytest.mark.parametrize("backend", ["reference", "torch"])
def test_the_other_back_ends_keep_the_tokens_exact(backend):
    problem = Problem(d_model=256, d_hidden=32, biases=(True, True))
    _, packed, values = with_packed_weights(problem, "Q4_K", "Q8_0", "Q6_K", activations="int8")
    assert relative_error(apply_experts(**packed, backend=backend), exact(problem, values)["y"]) < 5e-6
