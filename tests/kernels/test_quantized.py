"""Quantised weights in the kernels, against float64 GEMMs with their values."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.formats.stored import FORMATS, OWN_FORMATS, stored_like, with_packed_weights
from tests.kernels.problems import (
    LARGE_PROBLEMS,
    TOLERANCE,
    Problem,
    assert_agree,
    differentiate,
    exact,
    relative_error,
    solve,
)
from tests.kernels.strategies import problems
from turnout import apply_experts
from turnout.formats import join_gate_up, quantize
from turnout.formats.quantized import QuantizedTensor
from turnout.kernels import native_calls
from turnout.kernels.dense import linear

WITH_GRADIENTS = ["x", "gates", "b_in", "b_out"]


def check(problem, backend, format_in, format_out, format_up=None):
    problem, inputs, values = with_packed_weights(problem, format_in, format_out, format_up)
    expected = exact(problem, values)
    names = WITH_GRADIENTS if format_out else [*WITH_GRADIENTS, "w_out"]
    assert_agree(solve(problem, backend, inputs, names), expected, problem.dtype)
    fused = apply_experts(**inputs, activation=problem.activation, backend=backend)
    assert_agree({"y": fused}, expected, problem.dtype)


@settings(max_examples=30)
@given(
    problem=problems(),
    format_in=st.sampled_from(OWN_FORMATS),
    format_out=st.sampled_from([*OWN_FORMATS, None]),
)
def test_random_problems(variant, problem, format_in, format_out):
    check(problem, "native", format_in, format_out)


@settings(max_examples=30)
@given(problem=problems(), formats=st.tuples(*[st.sampled_from(FORMATS)] * 3))
def test_gate_up_and_down_in_any_three_formats(variant, problem, formats):
    small = replace(problem, num_experts=min(problem.num_experts, 5), activation="swiglu", scale=1.0)
    check(small, "native", *formats)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_block_formats_past_every_block_and_on_many_threads(variant, set_threads, dtype):
    set_threads(5)
    for tokens in (1, 70):
        check(Problem(tokens, 1280, 768, num_experts=2, dtype=dtype), "native", "Q4_K", "Q6_K", "Q5_0")


def test_joined_tensors_may_stand_for_any_weights():
    problem = Problem(d_model=64, d_hidden=32, activation="gelu")
    packed, values = problem.inputs(), problem.inputs()
    for name in ("w_in", "w_out"):
        packed[name] = join_gate_up(*(quantize(half, "int8") for half in packed[name].chunk(2, 1)))
        values[name] = packed[name].dequantize()
    assert_agree(solve(problem, "auto", packed, ["x"]), exact(problem, values), problem.dtype)


def test_gate_and_up_round_their_tokens_only_if_both_may():
    gate, up = (quantize(torch.randn(2, 8, 32), "int8", activations=kind) for kind in ("int8", "exact"))
    assert join_gate_up(gate, up).gate.activations == "exact"
    assert join_gate_up(gate, gate).up.activations == "int8"


def test_backward_is_one_call_that_dequantises_nothing(monkeypatch):
    problem = Problem(d_model=256, d_hidden=32)
    inputs = problem.inputs()
    gate, up = (stored_like(half, "Q4_K")[0] for half in inputs["w_in"].chunk(2, 1))
    inputs |= {"w_in": join_gate_up(gate, up), "w_out": quantize(inputs["w_out"], "int4")}
    monkeypatch.setattr(QuantizedTensor, "dequantize", None)
    with patch.object(native_calls, "backward", wraps=native_calls.backward) as backward:
        solve(problem, "native", inputs, ["x"])
    assert backward.call_count == 1


def test_second_derivatives_through_packed_weights():
    inputs = Problem(d_model=32, d_hidden=32).inputs()
    (w_in, in_values), (w_out, out_values) = (stored_like(inputs[name], "Q8_0") for name in ("w_in", "w_out"))

    def curvature(x, w_in, w_out):
        y = apply_experts(x.requires_grad_(), inputs["experts"], inputs["gates"], w_in, w_out)
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0]

    expected = curvature(inputs["x"].double(), in_values, out_values)
    assert relative_error(curvature(inputs["x"], w_in, w_out), expected) < 1e-5


@pytest.mark.parametrize("format", OWN_FORMATS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_few_tokens_and_sizes_past_every_block(variant, format, dtype):
    few = [
        Problem(tokens=t, d_model=d, d_hidden=h, top_k=5) for t in (1, 2, 3) for d, h in [(256, 96), (301, 7)]
    ]
    past_the_scratch = Problem(tokens=2, d_model=30_000, d_hidden=3, num_experts=2)
    for problem in [*few, past_the_scratch, *LARGE_PROBLEMS[:3]]:
        check(replace(problem, dtype=dtype), "native", format, format)


@pytest.mark.parametrize("format", [*OWN_FORMATS, "fp8", "Q4_K"])
@pytest.mark.parametrize("backend", ["reference", "torch"])
def test_the_other_back_ends(backend, format):
    check(Problem(d_model=70, biases=(True, True), empty_share=0.2), backend, format, format)


@pytest.mark.parametrize("format", OWN_FORMATS)
def test_one_token_of_any_size_keeps_its_precision_and_nan_is_passed_on(variant, format):
    weight = quantize(torch.randn(64, 200).bfloat16(), format)
    for size in (0, 1e-25, 1, 1e30):
        x = (torch.randn(1, 200) * torch.logspace(-3, 0, 200) * size).bfloat16()
        assert relative_error(linear(x, weight), x.double() @ weight.double().dequantize().T) < 2**-8
    x[0, 77] = torch.nan
    assert linear(x, weight).isnan().all()


def test_torch_widens_only_the_chosen_experts_one_at_a_time(monkeypatch):
    upcast, plain = [], QuantizedTensor.dequantize
    monkeypatch.setattr(QuantizedTensor, "dequantize", lambda self: upcast.append(self.shape) or plain(self))
    inputs = Problem(tokens=1).inputs()
    apply_experts(
        **inputs | {name: quantize(inputs[name], "int4") for name in ("w_in", "w_out")}, backend="torch"
    )
    assert upcast == [(32, 24)] * 2 + [(24, 16)] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_dense_layer_keeps_no_wide_weights_for_backward(dtype):
    x, bias = (
        torch.randn(2, 3, 64, dtype=dtype).requires_grad_(),
        torch.randn(40, dtype=dtype).requires_grad_(),
    )
    weight, saved = quantize(torch.randn(40, 64, dtype=dtype), "int4"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda one: saved.append(one) or one, lambda one: one):
        y = linear(x, weight, bias)
    assert not any(one.is_floating_point() for one in saved)
    expected = F.linear(x, weight.dequantize(), bias)
    grads = (torch.autograd.grad(one.square().sum(), (x, bias)) for one in (y, expected))
    for ours, theirs in [(y, expected), *zip(*grads, strict=True)]:
        assert relative_error(ours, theirs) < TOLERANCE[dtype]


def test_under_autocast_inference_mode_and_the_compiler(fresh_compiler, monkeypatch):
    inputs = Problem().inputs()
    inputs |= {name: quantize(inputs[name], "int4") for name in ("w_in", "w_out")}
    dense = quantize(torch.randn(8, 24), "int8")

    def run(inputs, dense):
        return linear(apply_experts(**inputs), dense)

    expected = run(inputs, dense)
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode(), monkeypatch.context() as patch:
        patch.setattr(QuantizedTensor, "dequantize", None)
        narrow = run(inputs | {"w_in": inputs["w_in"].mT.mT}, dense)
    assert narrow.dtype == torch.bfloat16
    assert relative_error(narrow, expected) < TOLERANCE[torch.bfloat16]
    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")(inputs, dense)
    assert relative_error(compiled, expected) < TOLERANCE[torch.float32]


def test_separate_gate_and_up_rows_compile(fresh_compiler):
    problem = Problem(d_model=64, d_hidden=32, biases=(True, True))
    inputs = problem.inputs()
    gate, up = inputs["w_in"].chunk(2, 1)
    inputs["w_in"] = join_gate_up(stored_like(gate, "Q5_0", "int8")[0], stored_like(up, "Q4_0", "int8")[0])
    inputs["w_out"] = stored_like(inputs["w_out"], "fp8")[0]
    compiled = torch.compile(lambda **given: apply_experts(**given), fullgraph=True, backend="aot_eager")
    actual, expected = (
        differentiate(run, inputs, problem.grad_y(), ["x"]) for run in (compiled, apply_experts)
    )
    assert_agree(actual, expected, problem.dtype)
