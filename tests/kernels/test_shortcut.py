"""The way from tensors to the kernel that passes Python by. It must change nothing but the time."""

import sys

import pytest
import torch

from tests.formats.stored import with_packed_weights
from tests.kernels.problems import Problem, exact, relative_error
from turnout import apply_experts
from turnout.kernels import apply, dense
from turnout.kernels.shortcut import usable_shortcuts

pytestmark = pytest.mark.skipif(
    not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"), reason="this torch lacks DLPack's C interface"
)


def shortcut_experts(inputs, activation="swiglu"):
    return usable_shortcuts().experts(*inputs.values(), activation)


@pytest.mark.parametrize("formats", [None, ("int4", "int8"), ("Q4_K", "Q6_K", "Q5_0")], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_it_is_taken_and_gives_the_bits_of_the_ordinary_way(monkeypatch, formats, dtype):
    problem = Problem(dtype=dtype, biases=(True, True), empty_share=0.2)
    inputs = with_packed_weights(problem, *formats, activations="int8")[1] if formats else problem.inputs()
    inputs["gates"] = inputs["gates"].to(torch.bfloat16 if dtype == torch.bfloat16 else torch.float32)
    y = shortcut_experts(inputs)
    arguments = torch.randn(2, 3, inputs["w_out"].shape[-1]).to(dtype), inputs["w_out"][1], inputs["b_out"][1]
    projected = usable_shortcuts().linear(*arguments)
    for module in (apply, dense):
        monkeypatch.setattr(module, "usable_shortcuts", lambda: None)
    assert torch.equal(y, apply_experts(**inputs))
    assert torch.equal(projected, dense.linear(*arguments))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("x", lambda x: x.T.contiguous().T),
        ("x", lambda x: x.requires_grad_()),
        ("gates", lambda gates: gates.double()),
        ("gates", lambda gates: gates[:1].expand(37, 2)),
        ("experts", lambda experts: experts.T.contiguous().T),
        ("w_in", lambda w_in: w_in.mT.contiguous().mT),
        ("w_out", torch.nn.Parameter),
    ],
)
def test_unusual_tensors_are_left_to_python(name, change):
    problem = Problem()
    inputs = problem.inputs()
    inputs[name] = change(inputs[name])
    assert shortcut_experts(inputs) is None
    assert relative_error(apply_experts(**inputs), exact(problem, inputs)["y"]) < 5e-6


@pytest.mark.parametrize("value", [None, 3, "text", torch.zeros(()), torch.zeros(2, 2).to_sparse()], ids=type)
def test_any_argument_may_be_anything(value):
    inputs = Problem(biases=(True, True)).inputs()
    for name in ("x", "experts", "gates", "w_in", "w_out"):
        assert shortcut_experts(inputs | {name: value}) is None
    assert shortcut_experts(inputs, value) is None
    assert shortcut_experts(inputs, []) is None
    assert usable_shortcuts().linear(value, inputs["w_in"][0], None) is None
    assert usable_shortcuts().linear(inputs["x"], value, None) is None


def test_it_keeps_no_reference():
    _, inputs, _ = with_packed_weights(Problem(), "int4", "int8", "int4")
    watched = [inputs["x"], inputs["w_out"], inputs["w_out"].packed, inputs["w_in"].gate]
    before = [sys.getrefcount(tensor) for tensor in watched]
    y = shortcut_experts(inputs)
    assert shortcut_experts(inputs | {"experts": inputs["experts"] + 9}) is None
    assert [sys.getrefcount(tensor) for tensor in watched] == before
    other = torch.empty(1)
    assert sys.getrefcount(y) == sys.getrefcount(other)
