"""`apply_experts` as a torch operation: its errors, its choice of back end, and compilation."""

import warnings

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from tests.kernels.problems import (
    Problem,
    assert_agree,
    device_for,
    differentiate,
    exact,
    relative_error,
    solve,
)
from turnout import _library as library
from turnout import apply_experts, choose_backend
from turnout.kernels import backends
from turnout.kernels.fused import experts_backward, experts_forward
from turnout.kernels.gemm import grouped_linear


def chosen(inputs):
    return choose_backend(inputs["x"], inputs["experts"], inputs["w_out"]).backend


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("x", lambda x: x[None], r"x must be \[tokens, d_model\], got \[1, 37, 24\]"),
        ("x", lambda x: x[:, :-1], r"w_out must be \[num_experts, 23, d_hidden\]"),
        ("x", lambda x: x.bfloat16(), "x is torch.bfloat16 but w_in is torch.float32"),
        ("experts", lambda experts: experts[1:], r"experts must be \[37, top_k\]"),
        ("experts", lambda experts: experts.int(), "experts must be torch.int64, got torch.int32"),
        ("experts", lambda experts: experts * 0 + 5, "expert number 5 is out of range: expected 0 to 4"),
        ("experts", lambda experts: experts * 0 - 2, "expert number -2 is out of range"),
        ("experts", lambda experts: experts * 0 + 2**40, "is out of range"),
        ("gates", lambda gates: gates[:, :1], r"gates must be \[37, 2\]"),
        ("w_in", lambda w_in: w_in[:, :16], r"w_in must be \[5, 32, 24\] for swiglu"),
        ("w_in", lambda w_in: w_in.to("meta"), "x is on cpu but w_in is on meta"),
        ("b_out", lambda _: torch.zeros(24), r"b_out must be \[5, 24\]"),
        ("activation", lambda _: "tanh", "unknown activation 'tanh'"),
        ("backend", lambda _: "fast", "unknown back end 'fast'"),
    ],
)
@pytest.mark.parametrize(
    "backend_name", ["reference", "torch", "native", *["triton"] * (not torch.cuda.is_available())]
)
def test_bad_input_is_named(backend_name, name, change, message):
    inputs = Problem().inputs() | {"backend": backend_name}
    with pytest.raises((ValueError, TypeError), match=message):
        apply_experts(**inputs | {name: change(inputs.get(name))})


def test_auto_is_native_on_the_cpu_and_falls_back_for_float64():
    wide = Problem(dtype=torch.float64)
    assert chosen(Problem().inputs()) == "native"
    assert chosen(wide.inputs()) == "torch"
    assert_agree(solve(wide, "auto"), exact(wide), torch.float64)
    with pytest.raises(RuntimeError, match=r"native back end cannot run: .*float64"):
        solve(wide, "native")


def test_large_bfloat16_groups_stay_on_the_native_kernel():
    x, w_out = torch.empty(512, 1024, dtype=torch.bfloat16), torch.empty(8, 1024, 512, dtype=torch.bfloat16)
    assert chosen({"x": x, "experts": torch.zeros(512, 2, dtype=torch.int64), "w_out": w_out}) == "native"


def test_auto_works_under_torch_func():
    problem = Problem()
    inputs = problem.inputs()
    grad = torch.func.grad(lambda x: (apply_experts(**inputs | {"x": x}) * problem.grad_y()).sum())
    assert relative_error(grad(inputs["x"]), exact(problem)["x"]) < 5e-6


def test_a_missing_kernel_is_mentioned_once(monkeypatch, reload_library):
    monkeypatch.setattr(library, "_path", lambda variant: None)
    backends._warn_once.cache_clear()
    problem = Problem()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        solve(problem, "auto")
        assert_agree(solve(problem, "auto"), exact(problem), problem.dtype)
    assert ["slower 'torch' back end" in str(warning.message) for warning in caught] == [True]
    with pytest.raises(RuntimeError, match="was not built"):
        solve(problem, "native")


def test_an_unknown_variant_is_refused(monkeypatch, reload_library):
    monkeypatch.setenv(library.VARIANT_VARIABLE, "avx1024")
    with pytest.raises(ValueError, match=r"'avx1024', but this machine runs: .*portable"):
        solve(Problem(), "auto")


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("native", torch.float32),
        ("native", torch.bfloat16),
        pytest.param("triton", torch.bfloat16, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_opcheck(name, dtype):
    # Triton leaves the pre-activations of empty slots unwritten, and opcheck would compare those.
    problem = Problem(
        6, num_experts=3, dtype=dtype, biases=(True, True), empty_share=0.2 * (name == "native")
    )
    ends = torch.tensor([2, 2, 5], dtype=torch.int32)
    *plain, grad_y, ends = (
        t.to(device_for(name)) for t in (*problem.inputs().values(), problem.grad_y(), ends)
    )
    leaves = [tensor.clone().requires_grad_(tensor.is_floating_point()) for tensor in plain]
    _, preactivations = experts_forward(*plain, "swiglu", name, True)
    for operation, arguments in [
        (experts_forward, (*leaves, "swiglu", name, True)),
        (experts_forward, (*plain, "swiglu", name, False)),
        (experts_backward, (grad_y, preactivations, *plain, "swiglu", name, [True] * 6)),
        (grouped_linear, (leaves[0], leaves[3], leaves[5], ends, "torch")),
        (grouped_linear, (leaves[0], leaves[3], leaves[5], ends, name)),
    ]:
        assert set(torch.library.opcheck(operation, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend_name", ["auto", "torch"])
def test_one_compilation_serves_every_routing(fresh_compiler, backend_name):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(
        lambda **inputs: apply_experts(**inputs, backend=backend_name), fullgraph=True, backend=counter
    )
    for problem in (Problem(), Problem(routing="collapsed"), Problem(empty_share=0.5)):
        assert_agree(
            differentiate(compiled, problem.inputs(), problem.grad_y()), exact(problem), problem.dtype
        )
    assert counter.frame_count == 1
