"""LoRA adapters beside frozen experts, against the merged weights."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.formats.stored import FORMATS, with_packed_weights
from tests.kernels.adapters import FACTORS, adapters_in, exact_adapted, factors_for, ranks
from tests.kernels.problems import LARGE_PROBLEMS, Problem, assert_agree, differentiate
from tests.kernels.strategies import problems
from turnout.kernels.adapted import apply_adapted


def solve(problem, inputs, factors, backend="native", names=("x", "gates", *FACTORS)):
    def function(**tensors):
        operands = [tensors[name] for name in inputs]
        return apply_adapted(operands, adapters_in(tensors), activation=problem.activation, backend=backend)

    return differentiate(function, inputs | factors, problem.grad_y(), names)


def check(problem, ranks, interleaved=True, **options):
    factors = factors_for(inputs := problem.inputs(), ranks, interleaved)
    assert_agree(
        solve(problem, inputs, factors, **options), exact_adapted(problem, inputs, factors), problem.dtype
    )


@settings(max_examples=40)
@given(problem=problems(), ranks=ranks, interleaved=st.booleans())
def test_random_problems(variant, problem, ranks, interleaved):
    check(replace(problem, scale=1.0), ranks, interleaved)


@settings(max_examples=15)
@given(problem=problems(), ranks=ranks, backend=st.sampled_from(["torch", "reference"]))
def test_the_other_back_ends(problem, ranks, backend):
    check(replace(problem, scale=1.0), ranks, backend=backend)


@pytest.mark.parametrize("problem", LARGE_PROBLEMS[:5])
def test_sizes_past_the_blocks(set_threads, problem):
    set_threads(3)
    check(problem, (8, 5))


@pytest.mark.parametrize("format", FORMATS)
def test_any_format_of_the_frozen_weights(format):
    problem, packed, values = with_packed_weights(Problem(num_experts=3), format, format, "int8")
    factors = factors_for(values, (4, 4))
    assert_agree(solve(problem, packed, factors), exact_adapted(problem, values, factors), problem.dtype)


@pytest.mark.parametrize("names", [["lora_in_a"], ["lora_out_b"], ["x"], ["w_in", "lora_in_b"]], ids=str)
def test_only_some_tensors_learn(names):
    check(Problem(), (2, 3), names=names)


def test_bits_do_not_depend_on_the_threads(set_threads):
    factors, results = factors_for(inputs := LARGE_PROBLEMS[3].inputs(), (8, 8)), []
    for threads in (1, 3):
        set_threads(threads)
        results.append(solve(LARGE_PROBLEMS[3], inputs, factors))
    assert all(torch.equal(value, results[1][name]) for name, value in results[0].items())


def test_factors_of_another_shape_are_refused():
    factors = factors_for(Problem(d_model=25).inputs(), (2, 0))
    with pytest.raises(ValueError, match="do not fit experts"):
        solve(Problem(), Problem().inputs(), factors)
