"""What is particular to the compiled kernel: its bits, its threads and its memory."""

import ctypes
import platform
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from struct import Struct

import pytest
import torch
from torch.utils.data import DataLoader

from tests.kernels.problems import LARGE_PROBLEMS, Problem, solve
from tests.memory import anonymous_bytes_in_use, on_linux
from turnout import MoE, _binding, apply_experts
from turnout._library import _path, load_library
from turnout.kernels import native_calls, shortcut
from turnout.kernels.buffers import BufferPool


def assert_same_bits(actual, expected):
    for name in expected:
        assert torch.equal(actual[name], expected[name]), name


def test_every_variant_was_built():
    # A failed build still installs, so that users without a compiler are served.
    arm = ["neon", "neon_dotprod"]
    for_this_machine = {
        "x86_64": ["avx2", "avx512", "avx512_vnni", "amx_model"],
        "aarch64": arm,
        "arm64": arm,
    }
    for variant in ["portable", *for_this_machine.get(platform.machine(), [])]:
        assert _path(variant), variant
    assert find_spec("turnout._shortcut")


def test_a_struct_of_another_size_is_refused(monkeypatch):
    monkeypatch.setattr(_binding, "_STRUCTS", [("TurnoutGradients", Struct("7P"))])
    with pytest.raises(RuntimeError, match=r"TurnoutGradients has 80 bytes in .* but 56"):
        _binding.bind(_path("portable"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_bits_do_not_depend_on_the_threads(variant, set_threads, dtype):
    one_token = Problem(tokens=1, d_model=512, d_hidden=700, num_experts=4)
    for problem in [one_token, *LARGE_PROBLEMS]:
        problem = replace(problem, dtype=dtype)
        inputs = problem.inputs()
        set_threads(1)
        expected = solve(problem, "native", inputs)
        for threads in (2, 7):
            set_threads(threads)
            assert_same_bits(solve(problem, "native", inputs), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("d_model", "d_hidden"), [(600, 70), (1120, 192)]
)  # the second has whole cache lines
def test_a_token_has_the_same_bits_alone_and_in_a_batch(variant, dtype, d_model, d_hidden):
    inputs = Problem(tokens=300, d_model=d_model, d_hidden=d_hidden, dtype=dtype).inputs()
    together = apply_experts(**inputs, backend="native")
    for tokens in (slice(0, 1), slice(151, 152), slice(160, 170), slice(299, 300)):
        few = {name: inputs[name][tokens] for name in ("x", "experts", "gates")}
        assert torch.equal(apply_experts(**inputs | few, backend="native"), together[tokens])


def test_one_token_on_two_experts_is_spread_over_many_threads(monkeypatch, set_threads):
    inputs = Problem(tokens=1, top_k=2, num_experts=2, d_model=512, d_hidden=1792).inputs()
    inputs["experts"] = torch.tensor([[0, 1]])
    expected, threads_asked_for = apply_experts(**inputs, backend="native"), []
    number, pointer = ctypes.c_int64, ctypes.c_void_p
    body_type = ctypes.CFUNCTYPE(None, number, number, pointer)

    @ctypes.CFUNCTYPE(ctypes.c_int32, number, number, number, body_type, pointer)
    def parallel_for(begin, end, grain, body, context):
        threads_asked_for.append(end - begin)
        body(begin, end, context)
        return 0

    spy = replace(load_library(), parallel_for=ctypes.cast(parallel_for, pointer).value)
    for module in (native_calls, shortcut):
        monkeypatch.setattr(module, "load_library", lambda: spy)
    set_threads(32)
    assert torch.equal(apply_experts(**inputs, backend="native"), expected)
    assert threads_asked_for == [32, 32]  # one for each projection


def test_calls_from_several_threads():
    problems = [Problem(tokens=50 + 40 * seed, d_model=96, d_hidden=80, seed=seed) for seed in range(4)] * 5
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda problem: solve(problem, "native"), problems))
    for problem, result in zip(problems, results, strict=True):
        assert_same_bits(result, solve(problem, "native"))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not fork their workers")
def test_calls_from_forked_data_loader_workers(set_threads):
    """The parent's threads and pooled buffers are in use before the fork, and stay its own."""
    set_threads(2)
    problems = [Problem(tokens=200, d_model=512, d_hidden=256, seed=seed) for seed in range(4)]
    expected = [solve(problem, "native") for problem in problems]
    workers = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
    loader = DataLoader(problems, batch_size=None, collate_fn=partial(solve, backend="native"), **workers)
    for result, own in zip(loader, expected, strict=True):
        assert_same_bits(result, own)
    assert_same_bits(solve(problems[0], "native"), expected[0])


def test_backward_keeps_only_the_inputs_and_the_preactivations():
    problem = Problem(tokens=100, d_model=64, d_hidden=16, top_k=3)
    inputs = problem.inputs()
    inputs["w_in"].requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor), lambda _: None):
        apply_experts(**inputs, backend="native")
    given = {tensor.data_ptr() for tensor in inputs.values() if tensor is not None}
    assert [tensor.shape for tensor in saved if tensor.data_ptr() not in given] == [(100 * 3, 2 * 16)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_batch_large_enough_for_recycled_memory_gives_the_bits_of_its_parts(dtype):
    torch.manual_seed(0)
    tokens, d_model = 17_000, 1001  # y is above 32 MiB, and its float32 sums above 64 MiB
    x, gates = torch.randn(tokens, d_model).to(dtype), torch.rand(tokens, 2)
    weights = torch.randn(3, 8, d_model).to(dtype), torch.randn(3, d_model, 4).to(dtype)
    for _ in range(2):  # the second call finds the first one's values in its buffers
        experts = torch.randint(-1, 3, (tokens, 2))
        parts = zip(x.split(1000), experts.split(1000), gates.split(1000), strict=True)
        expected = torch.cat([apply_experts(*part, *weights) for part in parts])
        assert torch.equal(apply_experts(x, experts, gates, *weights), expected)


@pytest.mark.slow
@on_linux
def test_memory_stays_flat_over_bfloat16_steps_of_varying_size():
    moe, x = MoE(512, 256, 4, 2, dtype=torch.bfloat16), torch.randn(700, 512, dtype=torch.bfloat16)

    def resident_mebibytes_after(sizes):
        for tokens in sizes:
            moe(x[:tokens]).float().square().mean().backward()
            moe.zero_grad()
        return anonymous_bytes_in_use() / 2**20

    before = resident_mebibytes_after([700, 1, 350] * 3)
    assert resident_mebibytes_after(torch.randperm(700)[:500] + 1) - before < 30


def test_the_pool_reuses_memory_only_when_its_last_view_is_gone():
    pool, shape = BufferPool(), (1024, 1024)
    first = pool.empty(shape, torch.float32).fill_(1)
    address, view = first.data_ptr(), first[3:5].detach()
    del first
    second = pool.empty(shape, torch.float32).fill_(2)
    assert second.data_ptr() != address
    assert (view == 1).all()
    del view
    assert pool.empty(shape, torch.float32).data_ptr() == address


def test_the_pool_does_not_grow_with_changing_sizes():
    pool = BufferPool()
    for megabytes in range(2, 200, 3):
        pool.empty((megabytes << 20,), torch.uint8)
    assert sum(map(len, pool._idle)) <= 230 << 20
