"""The kernels of training that lie around the GEMMs, against their formulas in float64."""

import pytest
import torch
from hypothesis import given, settings

from tests.kernels.training import (
    attention_cases,
    check_attention,
    check_convolution,
    check_dense_adapter,
    check_norm,
    check_rotary_attention,
    convolution_cases,
    dense_adapter_cases,
    norm_cases,
    rotary_cases,
)
from turnout.kernels.attention import self_attention
from turnout.kernels.convolution import causal_convolution
from turnout.kernels.dense_adapter import add_adapter
from turnout.kernels.rms_norm import rms_norm


@settings(max_examples=40)
@given(case=attention_cases)
def test_attention(variant, set_threads, case):
    set_threads(3)
    check_attention(**case)


@settings(max_examples=30)
@given(case=dense_adapter_cases)
def test_dense_adapters(variant, set_threads, case):
    set_threads(3)
    check_dense_adapter(**case)


@settings(max_examples=15)
@given(case=norm_cases)
def test_norms(variant, set_threads, case):
    set_threads(3)
    check_norm(**case)


@settings(max_examples=20)
@given(case=rotary_cases)
def test_attention_with_rope_and_qk_norm(variant, set_threads, case):
    set_threads(3)
    check_rotary_attention(**case)


@settings(max_examples=20)
@given(case=convolution_cases)
def test_convolutions(variant, set_threads, case):
    set_threads(3)
    check_convolution(**case)


@pytest.mark.parametrize("function", [causal_convolution, lambda x, weights: rms_norm(x, weights[0], 0.1)])
def test_a_weight_s_gradient_has_the_same_bits_on_any_threads(function, set_threads):
    x, weights, gradients = torch.randn(9, 500, 70), torch.randn(3, 70, requires_grad=True), []
    for threads in (1, 5):
        set_threads(threads)
        gradients += torch.autograd.grad(function(x, weights), weights, x)
    assert torch.equal(*gradients)


def test_a_convolution_has_second_derivatives():
    def second(x, weights):
        leaves = x.requires_grad_(), weights.requires_grad_()
        first = torch.autograd.grad(causal_convolution(*leaves).square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(one.square().sum() for one in first), leaves)

    x, weights = torch.randn(2, 5, 4), torch.randn(3, 4)
    expected = second(x.double(), weights.double())  # which the kernel does not take
    torch.testing.assert_close(second(x, weights), expected, rtol=1e-4, atol=1e-3, check_dtype=False)


def test_a_norm_has_second_derivatives():
    x, weight = torch.randn(3, 6, requires_grad=True), torch.randn(6)

    def second(y):
        return torch.autograd.grad(
            torch.autograd.grad(y.square().sum(), x, create_graph=True)[0].square().sum(), x
        )

    expected = second(x * weight / (x.square().mean(-1, keepdim=True) + 0.1).sqrt())
    torch.testing.assert_close(second(rms_norm(x, weight, 0.1)), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("place", range(3))
def test_a_nan_reaches_the_output_and_no_later_call(place):
    inputs = list(torch.randn(3, 1, 1, 70, 8))
    clean = self_attention(*inputs, 1.0)
    broken = [
        one.index_fill(2, torch.tensor([69]), torch.nan) if n == place else one
        for n, one in enumerate(inputs)
    ]
    assert self_attention(*broken, 1.0)[0, 69].isnan().all()
    assert torch.equal(self_attention(*inputs, 1.0), clean)


def test_a_dense_adapter_has_second_derivatives():
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((5, 6), (5, 4), (2, 4), (6, 2))]

    def second(function):
        first = torch.autograd.grad(function(*leaves).square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(one.square().sum() for one in first), leaves)

    expected = second(lambda base, x, a, b: base + 0.5 * x @ a.T @ b.T)
    torch.testing.assert_close(
        second(lambda *given: add_adapter(*given, 0.5)), expected, rtol=1e-4, atol=1e-3
    )
