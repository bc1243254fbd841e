"""The grouped linear map and its gradients against a float64 loop."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings

from tests.kernels.problems import assert_agree, device_for
from tests.kernels.strategies import linear_maps
from turnout.kernels.dense import linear
from turnout.kernels.gemm import grouped_linear


@settings(max_examples=80)
@given(problem=linear_maps())
def test_random_maps(variant, problem):
    assert_right("native", problem)


@pytest.mark.slow
@settings(max_examples=20)
@given(problem=linear_maps(widest=133, most_rows=210))  # the interpreter is slow
def test_random_maps_in_triton(problem):
    assert_right("triton", problem)


def assert_right(kernel, problem):
    *leaves, ends = (tensor.requires_grad_(tensor.is_floating_point()) for tensor in problem.inputs())
    y = grouped_linear(*(tensor.to(device_for(kernel)) for tensor in (*leaves, ends)), kernel).cpu()
    grads = torch.autograd.grad(y, leaves, problem.grad_y())
    assert_agree(
        dict(zip(("y", "x", "weights", "bias"), (y, *grads), strict=True)), problem.exact(), problem.dtype
    )


def test_threads_do_not_change_the_bits(set_threads):
    x, weight, results = torch.randn(300, 700), torch.randn(900, 700), []
    for threads in (1, 2, 7):
        set_threads(threads)
        results.append(linear(x, weight))
    assert all(torch.equal(*pair) for pair in pairwise(results))


@pytest.mark.parametrize("ends", [[3, 2], [-1, 4], [2, 5]])
def test_groups_past_the_rows_are_refused(ends):
    with pytest.raises(RuntimeError, match="status 2"):
        grouped_linear(torch.ones(4, 3), torch.ones(2, 5, 3), None, torch.tensor(ends).int(), "native")


def test_operands_that_do_not_match_are_refused():
    with pytest.raises(ValueError, match=r"\[4, 3\] on cpu, torch.float32 \[2, 5, 4\]"):
        grouped_linear(torch.ones(4, 3), torch.ones(2, 5, 4), None, torch.tensor([1, 4]).int(), "native")
