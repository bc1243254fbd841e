"""The native step and block, against their formulas in float64."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings

from tests.native.problems import EXTRAS, Layer, Problem, problems
from turnout.native.calls import describe_cache

LONG = Problem(batch=1, length=1, past=700, d_model=64, kv_heads=1, group=8, d_head=64, rotary_pairs=32)


@settings(max_examples=60)
@given(problem=problems())
def test_random_layers(variant, problem):
    Layer(problem).check_step()
    Layer(problem).check_block()


@pytest.mark.parametrize("extra", [name for name in EXTRAS if name != "int8"])
def test_each_option_alone(extra):
    Layer(Problem(extras=frozenset({extra, "shared"}))).check_step()


def test_more_tokens_than_one_chunk():
    Layer(
        Problem(batch=3, length=700, window=150, extras=frozenset({"padding", "expert_biases"}))
    ).check_step()


@pytest.mark.parametrize("length", [1, 60])
def test_bits_do_not_depend_on_the_threads(variant, set_threads, length):
    results = []
    for threads in (1, 2, 5):  # with one token, threads share the KV cache
        set_threads(threads)
        results.append(Layer(replace(LONG, length=length, extras=frozenset({"sinks"}))).step()[0])
    assert all(torch.equal(result, results[0]) for result in results)


def test_what_padding_holds_does_not_matter(variant):
    layer = Layer(replace(LONG, batch=2, extras=frozenset({"padding"})))
    expected = layer.step()[0]
    for cached in (layer.keys, layer.values):
        cached.transpose(1, 2)[~layer.positions.mask] = 1e30
    assert torch.equal(layer.step()[0], expected)


def test_a_cache_that_is_too_short_is_refused():
    layer = Layer(Problem())
    short = describe_cache(layer.keys[:, :, :-1], layer.values[:, :, :-1])
    with pytest.raises(RuntimeError, match="status 2"):
        layer.stack.run(layer.x, layer.positions, [short])
