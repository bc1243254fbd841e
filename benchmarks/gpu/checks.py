"""Each check raises if it fails, and may return a figure to print."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

import turnout
from benchmarks.gpu.graphs import captured
from tests.kernels.candidates import MOST_CANDIDATES, only_candidate
from tests.kernels.problems import Problem, assert_agree, exact, relative_error, solve

Job = tuple[str, Callable[[], str | None]]
_BIASES = {"biases": (True, True), "empty_share": 0.2}
# Every activation, dtype and height of tile.
SMALL_PROBLEMS = [
    Problem(37, 32, 16),
    Problem(1, 33, 7, 5, 2, "gelu", torch.bfloat16, biases=(True, True)),
    Problem(1100, 100, 129, 3, 2, "capped_swiglu", torch.bfloat16, routing="skewed", **_BIASES),
    Problem(200, 64, 48, 8, 2, "geglu", torch.float16, routing="repeated", **_BIASES),
    Problem(205, 7, 33, 9, 3, "relu2", torch.float32, routing="collapsed", **_BIASES),
    Problem(0, 32, 16, activation="relu", **_BIASES),
    Problem(700, 48, 80, 4, 1, "relu", torch.float16, biases=(False, True), empty_share=0.2),
    # These suit `grouped_mm`, but for the number of experts in the last.
    Problem(300, 64, 48, 9, 2, dtype=torch.bfloat16, routing="collapsed", **_BIASES),
    Problem(300, 64, 48, 9, 2, dtype=torch.bfloat16, biases=(True, True), empty_share=1.0),
    Problem(300, 64, 48, 1030, 2, dtype=torch.bfloat16),
]
TUNED_PROBLEM = Problem(0, 512, 256, 32, 8, dtype=torch.bfloat16, routing="skewed", empty_share=0.1)


def jobs(device: torch.device) -> Iterator[Job]:
    for problem in SMALL_PROBLEMS if device.type == "cuda" else SMALL_PROBLEMS[:2]:
        title = f"{problem.activation}, {problem.dtype}, {problem.tokens} tokens"
        for backend in ("triton", "torch", "reference"):
            yield f"{backend}, {title}", partial(agrees_with_float64, backend, problem, device)
    yield "PolyNorm on the unfused products", partial(unfused_products_agree, device)
    if device.type == "cuda":
        for tokens in (40, 300, 3000):
            problem = replace(TUNED_PROBLEM, tokens=tokens)
            yield f"all block sizes give the same bits on {tokens} tokens", partial(bits_repeat, problem)
        yield "no host synchronisation", never_waits
        yield "tensors past 2³¹ elements", offsets_are_wide


def graph_jobs(device: torch.device) -> Iterator[Job]:
    if device.type == "cuda":
        yield "torch.compile(fullgraph=True)", compiles_whole
        yield "a CUDA graph, replayed on other tokens", replays_from_a_graph


def agrees_with_float64(backend: str, problem: Problem, device: torch.device) -> str:
    actual, expected = solve(problem, backend, device=device), exact(problem)
    assert_agree(actual, expected, problem.dtype)
    return f"the largest error is {max(relative_error(actual[name], expected[name]) for name in actual):.1e}"


def unfused_products_agree(device: torch.device) -> None:
    layer = turnout.MoE(32, 16, 4, 2, activation="polynorm", bias=True, backend="triton", device=device)
    reference, x = copy.deepcopy(layer), torch.randn(20, 32, device=device)
    reference.experts.backend = "reference"
    _assert_close(_step(layer, x), _step(reference, x), 1e-5)


def bits_repeat(problem: Problem) -> None:
    inputs = problem.inputs()
    tuned = solve(problem, "triton", inputs)
    assert_agree(tuned, exact(problem, inputs), problem.dtype)
    for number in range(MOST_CANDIDATES):
        with only_candidate(number):
            for name, value in solve(problem, "triton", inputs).items():
                assert torch.equal(value, tuned[name]), f"candidate {number} changes {name}"


def offsets_are_wide() -> None:
    layer = _layer(4224, 32, 16, 8)
    x = torch.randn(1 << 16, 4224, device="cuda", dtype=torch.bfloat16)
    y, grad_x, *_ = _step(layer, x)
    layer.experts.backend = "reference"
    _assert_close([y[-256:], grad_x[-256:]], _step(layer, x[-256:])[:2], 3e-2)


def never_waits() -> str:
    layer, x = _layer(shared_experts=1, capacity_factor=1.25, router="sigmoid"), _tokens()
    mask = torch.rand(len(x), device="cuda") < 0.9
    balancer = turnout.Balancer(layer) if find_spec("pydantic") else None

    def step() -> None:
        if balancer:
            with turnout.watch(layer) as seen:
                y = layer(x, mask)
            loss = balancer.loss(seen)
        else:
            y, routing = layer(x, mask), layer.router(x, mask)
            loss = turnout.balance_loss(routing.probs, routing.experts) + turnout.z_loss(routing.logits)
        (y.sum() + loss).backward()

    step()  # tuning does wait
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return "passed" if balancer else "passed, without watch and Balancer, which need pydantic"


def compiles_whole() -> None:
    layer, x = _layer(), _tokens()
    _assert_close(_step(torch.compile(layer, fullgraph=True), x), _step(layer, x), 2e-2)


def replays_from_a_graph() -> None:
    layer = _layer()
    for tokens in (16, 3000):
        x = _tokens(tokens)
        replay, results = captured(partial(_step, layer, x))
        x.normal_()
        replay()
        _assert_close(results, _step(layer, x), 1e-3)


def _layer(*sizes: int, **options: object) -> turnout.MoE:
    sizes = sizes or (512, 256, 32, 8)
    return turnout.MoE(*sizes, backend="triton", device="cuda", dtype=torch.bfloat16, **options)


def _tokens(count: int = 3000) -> Tensor:
    return torch.randn(count, 512, device="cuda", dtype=torch.bfloat16)


def _step(layer: torch.nn.Module, x: Tensor) -> list[Tensor]:
    y = layer(leaf := x.detach().requires_grad_())
    return [y.detach(), *torch.autograd.grad(y, [leaf, *layer.parameters()], x)]


def _assert_close(actual: list[Tensor], expected: list[Tensor], tolerance: float) -> None:
    errors = [relative_error(*pair) for pair in zip(actual, expected, strict=True)]
    assert all(error < tolerance for error in errors), errors
