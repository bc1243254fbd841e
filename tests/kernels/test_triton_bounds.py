"""No Triton kernel reads or writes outside its arguments. The interpreter shows every address."""

from functools import partial

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from tests.formats.stored import FORMATS, block_values, stored_like
from tests.kernels.problems import Problem, solve
from turnout.kernels.gpu import calls
from turnout.kernels.gpu.blocks import INTERPRETED
from turnout.kernels.gpu.pairs import sort_pairs

pytestmark = pytest.mark.skipif(not INTERPRETED, reason="on a GPU, use compute-sanitizer")


@pytest.fixture
def launches(monkeypatch):
    """Checks that each load and store stays within one tensor of its launch, and lists the kernels."""
    names, spans = set(), []

    def launch(kernel, *args, run=interpreter.InterpretedFunction.run, **kwargs):
        names.add(kernel.fn.__name__)
        spans[:] = [span_of(value) for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
        return run(kernel, *args, **kwargs)

    def span_of(tensor):
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.data_ptr(), tensor.data_ptr() + last * tensor.itemsize

    def access(original, mask_at, pointers, *args):
        used = pointers.data[np.broadcast_to(args[mask_at].data, pointers.data.shape)]
        if used.size and not any(first <= used.min() and used.max() <= last for first, last in spans):
            raise IndexError("an address is out of bounds")
        return original(pointers, *args)

    builder = interpreter.interpreter_builder
    monkeypatch.setattr(interpreter.InterpretedFunction, "run", launch)
    monkeypatch.setattr(builder, "create_masked_load", partial(access, builder.create_masked_load, 0))
    monkeypatch.setattr(builder, "create_masked_store", partial(access, builder.create_masked_store, 1))
    return names


@triton.jit
def copy_one(values, source, target):
    tl.store(values + target, tl.load(values + source))


@pytest.mark.parametrize(("source", "target"), [(3, 0), (0, 3), (-1, 0)])
def test_one_step_past_an_end_is_caught(launches, source, target):
    values = torch.zeros(9)[3:6]
    copy_one[(1,)](values, 2, 0)
    with pytest.raises(triton.runtime.errors.InterpreterError, match="out of bounds"):
        copy_one[(1,)](values, source, target)


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
def test_the_gemm_on_quantised_weights_stays_in_bounds(launches, format):
    weights, _ = stored_like(
        torch.randn(2, 27, max(block_values(format), 32) + 11 * (block_values(format) == 1)), format
    )
    for matrices in (weights, weights.mT):
        calls.linear(
            torch.randn(5, matrices.shape[2]), matrices, None, torch.tensor([1, 4], dtype=torch.int32)
        )
    assert "_packed_linear" in launches


@pytest.mark.slow
def test_every_kernel_stays_in_bounds(launches):
    ragged = partial(Problem, d_model=67, d_hidden=33, num_experts=3, biases=(True, True))
    for tokens in (1, 33, 520):  # more experts than one block holds, in each of the two sorts
        sort_pairs(torch.randint(-1, 70, (tokens, 2)), 70, torch.float32)
    for problem in (
        ragged(1, top_k=1, activation="gelu"),
        ragged(9, empty_share=1),
        ragged(9, empty_share=0.3, routing="collapsed"),
        ragged(37, empty_share=0.2, routing="skewed", activation="gelu"),
        ragged(131, num_experts=2, dtype=torch.bfloat16),
    ):
        solve(problem, "triton")
    sorts, gemms = (
        {"_place_few", "_count", "_place", "_cut"},
        {"_hidden_units", "_hidden_gradients", "_linear"},
    )
    assert launches == sorts | gemms | {"_outer", "_combine"}
