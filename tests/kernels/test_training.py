"""Attention over whole sequences, RMSNorm and LoRA on dense layers, against their formulas in float64."""

import pytest
import torch
from hypothesis import given, settings

from tests.kernels.training import (
    attention_cases,
    check_attention,
    check_dense_adapter,
    check_norm,
    dense_adapter_cases,
    norm_cases,
)
from turnout.kernels.attention import self_attention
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
