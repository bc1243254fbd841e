"""The same problems on builds that Python cannot load: sanitized ones, and NEON under qemu."""

import os
import shlex
import struct
import subprocess
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from filelock import FileLock
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.formats.stored import FORMATS, INTEGER_FORMATS, block_values, stored_like, with_packed_weights
from tests.kernels import training
from tests.kernels.adapters import FACTORS, exact_adapted, factors_for, ranks
from tests.kernels.problems import (
    DIFFERENTIABLE,
    INT8_TOLERANCE,
    LARGE_PROBLEMS,
    Problem,
    assert_agree,
    exact,
    relative_error,
)
from tests.kernels.strategies import linear_maps, problems
from tests.native import problems as layers
from tests.native.remote import calls_sent, training_calls_sent
from tests.routers import exact_tally, routings
from turnout._binding import DTYPE_CODES
from turnout._library import load_library, runnable_variants
from turnout.formats.foreign import GateAndUp
from turnout.formats.quantized import PackedWeights, QuantizedTensor
from turnout.kernels.activations import ACTIVATIONS

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
THREADS = 3
QEMU = ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu")


class Toolchain(NamedTuple):
    name: str
    compiler: str
    flags: tuple[str, ...]
    emulator: tuple[str, ...] = ()


SANITIZED = Toolchain(
    "sanitized", "g++", ("-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
)
FOR_ARM = Toolchain("arm", "aarch64-linux-gnu-g++", ("-O2",), QEMU)
_MODEL_FLAGS = "-std=c++20 -mavx2 -mfma -mf16c -Wno-psabi -include"
AS_AVX512 = Toolchain(
    "as_avx512", "g++", (*SANITIZED.flags, *_MODEL_FLAGS.split(), str(HERE / "avx512_model.hpp"))
)
AS_AVX512_VNNI = AS_AVX512._replace(name="as_avx512_vnni", flags=(*AS_AVX512.flags, "-DWITHOUT_BF16"))


def builds():
    """Each takes minutes, so only the exhaustive tests have those that differ in single instructions."""
    runnable = runnable_variants()
    usual = [(SANITIZED, name) for name in runnable if name in (runnable[0], "amx_model")]
    usual += [(FOR_ARM, "neon"), (FOR_ARM, "neon_dotprod")]
    others = [(SANITIZED, name) for name in runnable]
    if "avx2" in runnable:
        others += [(AS_AVX512, "avx2"), (AS_AVX512, "amx_model"), (AS_AVX512_VNNI, "avx2")]
    for toolchain, variant in dict.fromkeys(usual + others):
        marks = () if (toolchain, variant) in usual else pytest.mark.exhaustive
        yield pytest.param((toolchain, variant), id=f"{toolchain.name}-{variant}", marks=marks)


def build_runner(toolchain, variant, tmp_path_factory):
    """Build with the project's CMake file, in a folder that all workers share, as variants share objects."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / toolchain.name
    options = [
        f"-DCMAKE_CXX_COMPILER={toolchain.compiler}",
        f"-DCMAKE_CXX_FLAGS={shlex.join(toolchain.flags)}",
    ]
    if toolchain == FOR_ARM:
        options += ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"]
    program, compiler = (
        folder / f"run_{variant}",
        [toolchain.compiler, *toolchain.flags, "-std=c++20", "-pthread"],
    )
    sources = [HERE / "runner.cpp", folder / f"libturnout_{variant}.so", "-I", HERE.parents[1] / "csrc"]
    with FileLock(f"{folder}.lock"):
        if not program.exists():
            subprocess.run(["cmake", "-S", HERE.parents[1], "-B", folder, *options], check=True)
            subprocess.run(["cmake", "--build", folder, "--parallel", "2", "--target", variant], check=True)
            subprocess.run([*compiler, *sources, "-o", program], check=True)
    return program


def start(*command):
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


@pytest.fixture(scope="module", params=list(builds()))
def runner(request, tmp_path_factory):
    toolchain, variant = request.param
    with start(*toolchain.emulator, build_runner(toolchain, variant, tmp_path_factory)) as process:
        yield process
    assert process.returncode == 0  # leaks are reported at exit


def as_arrays(weights):
    """What the runner reads for one weight tensor: four numbers, the values and the scales."""
    if not isinstance(weights, QuantizedTensor):
        return torch.zeros(4, dtype=torch.int64), weights, None
    format = load_library().functions.turnout_format_number(weights.format.encode())
    numbers = torch.tensor([format, weights.activations == "int8", *weights.block_shape])
    return numbers, weights.packed, weights.scales


def exchange(runner, numbers, tensors):
    """Return the kernel's status."""
    runner.stdin.write(struct.pack(f"{len(numbers)}q", *numbers))
    for tensor in tensors:
        data = b"" if tensor is None or not tensor.numel() else tensor.view(torch.uint8).numpy().tobytes()
        runner.stdin.write(struct.pack("q", len(data)) + data)
    runner.stdin.flush()
    status = runner.stdout.read(1)
    assert status, "the runner died"
    return status[0]


def receive(runner, like):
    result = torch.empty(like.shape, dtype=like.dtype)
    if result.numel():
        assert runner.stdout.readinto(result.view(torch.uint8).numpy()) == result.nbytes
    return result


def arrays_of(problem, inputs):
    w_in = inputs["w_in"]
    weights = (*((w_in.gate, w_in.up) if isinstance(w_in, GateAndUp) else (w_in, None)), inputs["w_out"])
    return (
        *(inputs[name] for name in ("x", "experts", "gates")),
        *(array for tensor in weights for array in as_arrays(tensor)),
        *(inputs["b_in"], inputs["b_out"], problem.grad_y()),
        *(array for side in ("in", "out") for array in adapter_arrays(inputs, side)),
    )


def adapter_arrays(inputs, side):
    if (b := inputs.get(f"lora_{side}_b")) is None:
        return torch.zeros(4, dtype=torch.int64), None, None
    return torch.tensor([b.shape[2], *b.stride()]), inputs[f"lora_{side}_a"], b.as_strided([b.numel()], [1])


def send(runner, problem, inputs, threads=THREADS):
    codes = DTYPE_CODES[problem.dtype], ACTIVATIONS[problem.activation].native_code
    numbers = (0, *inputs["experts"].shape, *inputs["w_out"].shape, *codes, threads)
    return exchange(runner, numbers, arrays_of(problem, inputs))


def solve(runner, problem, inputs, threads=THREADS):
    """The output as "y", and the gradient of every input that can have one."""
    assert send(runner, problem, inputs, threads) == 0
    likes = {"y": inputs["x"]} | {name: inputs.get(name) for name in (*DIFFERENTIABLE, *FACTORS)}
    return {
        name: receive(runner, like.mT).mT if name.endswith("_b") else receive(runner, like)
        for name, like in likes.items()
        if like is not None and not isinstance(like, PackedWeights)
    }


def check(runner, problem):
    assert_agree(solve(runner, problem, problem.inputs()), exact(problem), problem.dtype)


def send_linear_map(runner, problem, x, weights, *rest):
    sizes = (len(x), len(problem.sizes) - 1, problem.width_in, problem.width_out)
    numbers = (2, *sizes, DTYPE_CODES[x.dtype], problem.transposed, THREADS)
    return exchange(runner, numbers, (x, *as_arrays(weights), *rest))


def with_whole_blocks(problem, format):
    """The linear map, with the rows of its weights as wide as the format needs."""
    name, unit = "width_out" if problem.transposed else "width_in", block_values(format)
    return replace(problem, **{name: -(-getattr(problem, name) // unit) * unit})


@settings(max_examples=200)
@given(problem=problems())
def test_random_problems(runner, problem):
    check(runner, problem)


@settings(max_examples=60)
@given(problem=problems(), ranks=ranks, interleaved=st.booleans())
def test_lora_adapters(runner, problem, ranks, interleaved):
    problem = replace(problem, scale=1.0)
    factors = factors_for(inputs := problem.inputs(), ranks, interleaved)
    assert_agree(
        solve(runner, problem, inputs | factors), exact_adapted(problem, inputs, factors), problem.dtype
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_sizes_past_every_block(runner, dtype):
    for problem in LARGE_PROBLEMS:
        check(runner, replace(problem, dtype=dtype))


@pytest.mark.parametrize("number", [-2, 5, 2**62, -(2**63)])
def test_a_bad_expert_number_is_refused_before_it_is_used(runner, number):
    inputs = Problem().inputs()
    inputs["experts"][-1, -1] = number
    assert send(runner, Problem(), inputs) == 1


@settings(max_examples=60)
@given(problem=problems(), formats=st.tuples(*[st.sampled_from(FORMATS)] * 3))
def test_gate_up_and_down_in_any_three_formats(runner, problem, formats):
    small = replace(problem, tokens=problem.tokens % 40, num_experts=min(problem.num_experts, 5))
    small, packed, values = with_packed_weights(replace(small, activation="swiglu", scale=1.0), *formats)
    assert_agree(solve(runner, small, packed), exact(small, values), small.dtype)


@pytest.mark.parametrize("format", INTEGER_FORMATS)
def test_int8_activations(runner, format):
    for tokens, dtype in [(1, torch.bfloat16), (4, torch.float16), (23, torch.float32)]:
        problem = Problem(tokens, d_model=300, d_hidden=45, num_experts=2, dtype=dtype)
        problem, packed, values = with_packed_weights(problem, format, format, activations="int8")
        assert (
            relative_error(solve(runner, problem, packed)["y"], exact(problem, values)["y"]) < INT8_TOLERANCE
        )


@pytest.mark.parametrize("format", [None, "int4", "Q4_K"])
def test_a_second_call_of_one_size_allocates_nothing(runner, format):
    if runner.args[0] == QEMU[0]:
        pytest.skip("AddressSanitizer does the counting")
    problem = Problem(tokens=20, dtype=torch.bfloat16)
    inputs = problem.inputs()
    if format:
        problem, inputs, _ = with_packed_weights(problem, format, format, activations="int8")
    with start(*runner.args) as fresh:
        for expected in (True, False):
            solve(fresh, problem, inputs, threads=1)  # the runner's own threads would count
            assert exchange(fresh, [4], []) == expected


@pytest.mark.parametrize(("processor", "expected"), [("cortex-a53", False), ("neoverse-n1", True)])
def test_the_dot_product_of_arm_is_detected(tmp_path_factory, processor, expected):
    with start(*QEMU, "-cpu", processor, build_runner(FOR_ARM, "neon", tmp_path_factory)) as runner:
        assert exchange(runner, [3], [torch.tensor([*b"neon_dotprod\0"], dtype=torch.uint8)]) == expected


@settings(max_examples=40)
@given(problem=linear_maps())
def test_linear_maps(runner, problem):
    x, weights, bias, ends = problem.inputs()
    stored = (weights.mT if problem.transposed else weights).flatten()
    assert send_linear_map(runner, problem, x, stored, bias, ends, problem.grad_y()) == 0
    results = {"y": receive(runner, problem.grad_y()), "weights": receive(runner, weights)}
    assert_agree(results, problem.exact(), x.dtype)


@settings(max_examples=100)
@given(problem=linear_maps(widest=520, most_rows=100), format=st.sampled_from(FORMATS), few=st.booleans())
def test_quantised_linear_maps(runner, problem, format, few):
    problem = replace(problem, sizes=[size % 3 for size in problem.sizes]) if few else problem
    problem = with_whole_blocks(problem, format)
    x, weights, bias, ends = problem.inputs()
    stored, values = stored_like(weights.mT if problem.transposed else weights, format)
    assert send_linear_map(runner, problem, x, stored, bias, ends, problem.grad_y()) == 0
    y, _ = receive(runner, problem.grad_y()), receive(runner, weights)
    values = values if problem.transposed else values.mT
    parts = (rows.double() @ w + b for rows, w, b in zip(x.split(problem.sizes), values, bias, strict=False))
    assert_agree(
        {"y": y}, {"y": torch.cat([*parts, x.new_zeros(problem.sizes[-1], problem.width_out)])}, x.dtype
    )


@given(routing=routings(padding=False))
def test_choosing_and_counting(runner, routing):
    numbers = (1, *routing.experts.shape, routing.num_experts, THREADS)
    assert exchange(runner, numbers, (routing.logits, routing.probs)) == 0
    assert torch.equal(receive(runner, routing.experts), routing.experts)
    sums = exact_tally(routing)
    torch.testing.assert_close(receive(runner, sums), sums, rtol=1e-6, atol=1e-9)


def noise_like(tensor, seed):
    """Any bits at all: NaN, infinities and subnormal numbers among them."""
    if tensor is None or not tensor.numel():
        return tensor
    bits = torch.randint(256, (tensor.nbytes,), generator=torch.Generator().manual_seed(seed))
    return bits.to(torch.uint8).view(tensor.dtype).view(tensor.shape)


@settings(max_examples=60)
@given(problem=problems())
def test_experts_survive_any_bits(runner, problem):
    inputs = problem.inputs()
    inputs |= {name: noise_like(inputs[name], problem.seed) for name in DIFFERENTIABLE}
    solve(runner, problem, inputs)
    check(runner, Problem())  # nothing of it stays in the scratch memory


def test_nan_from_an_earlier_call_does_not_reach_the_odd_end_of_separate_up_rows(runner):
    problem = Problem(d_model=32, d_hidden=33, dtype=torch.bfloat16)
    earlier = replace(problem, d_hidden=48)
    inputs = earlier.inputs()
    solve(runner, earlier, inputs | {"x": inputs["x"] * torch.nan}, threads=1)
    problem, packed, values = with_packed_weights(problem, "int8", "int8", "int4")
    assert_agree(solve(runner, problem, packed, threads=1), exact(problem, values), problem.dtype)


@settings(max_examples=100)
@given(
    problem=linear_maps(widest=130, most_rows=16),
    format=st.sampled_from([None, *FORMATS]),
    int8=st.booleans(),
    shift=st.sampled_from([0, 0, -1, 1, 2**31 - 100, -(2**31)]),
    data=st.data(),
)
def test_linear_maps_survive_any_bits_and_refuse_bad_groups(runner, problem, format, int8, shift, data):
    problem = with_whole_blocks(problem, format)
    x, weights, bias, ends = problem.inputs()
    stored = weights.mT if problem.transposed else weights
    if format:
        stored, _ = stored_like(stored, format, "int8" if int8 and format in INTEGER_FORMATS else "exact")
        stored = stored.map(lambda part: noise_like(part, len(x)))
    else:
        stored = noise_like(stored.flatten(), len(x))
    ends[data.draw(st.integers(0, len(ends) - 1))] += shift
    x, bias, grad_y = (noise_like(one, len(x)) for one in (x, bias, problem.grad_y()))
    bounds = [0, *ends.tolist(), len(x)]
    status = send_linear_map(runner, problem, x, stored, bias, ends, grad_y)
    assert status == (0 if bounds == sorted(bounds) else 2)
    for like in () if status else (grad_y, weights):
        receive(runner, like)


@given(tokens=st.integers(0, 300), experts=st.integers(1, 70), top_k=st.integers(-1, 9))
def test_any_logits_choose_different_experts(runner, tokens, experts, top_k):
    logits = noise_like(torch.empty(tokens, experts), tokens)
    status = exchange(runner, (1, tokens, top_k, experts, THREADS), (logits, logits))
    assert status == (0 if 0 < top_k <= experts else 2)
    if not status:
        chosen = receive(runner, torch.empty(tokens, top_k, dtype=torch.int64))
        counts = receive(runner, torch.empty(2 + 5 * experts, dtype=torch.float64))[2 : 2 + experts]
        assert (chosen.sort().values.diff() > 0).all()
        assert counts.tolist() == chosen.flatten().bincount(minlength=experts).tolist()


@given(field=st.integers(1, 8), value=st.sampled_from([-1, -7, -(2**31)]))
def test_a_bad_size_or_code_is_refused(runner, field, value):
    inputs = (problem := Problem()).inputs()
    numbers = [0, *inputs["experts"].shape, *inputs["w_out"].shape, 0, 0, THREADS]
    numbers[field] = value
    assert exchange(runner, numbers, arrays_of(problem, inputs)) == 2


@settings(max_examples=30)
@given(
    attention=training.attention_cases,
    adapter=training.dense_adapter_cases,
    norm=training.norm_cases,
    rotary=training.rotary_cases,
    convolution=training.convolution_cases,
)
def test_the_kernels_of_training(runner, set_threads, attention, adapter, norm, rotary, convolution):
    set_threads(THREADS)
    with training_calls_sent(partial(exchange, runner), runner.stdout.read):
        training.check_attention(**attention)
        training.check_dense_adapter(**adapter)
        training.check_norm(**norm)
        training.check_rotary_attention(**rotary)
        training.check_convolution(**convolution)


def sent_to(runner, layer):
    return calls_sent(layer, partial(exchange, runner), runner.stdout.read)


@settings(max_examples=100)
@given(problem=layers.problems(), threads=st.sampled_from([1, THREADS]))
def test_random_decoder_layers(runner, set_threads, problem, threads):
    set_threads(threads)
    with sent_to(runner, layer := layers.Layer(problem)):
        layer.check_step()
        layer.check_block()


@settings(max_examples=40)
@given(problem=layers.problems())
def test_decoder_layers_survive_any_bits(runner, set_threads, problem):
    set_threads(THREADS)
    layer = layers.Layer(problem)
    for seed, tensor in enumerate([layer.x, *layer.tensors]):
        if tensor.dtype != torch.bool:
            tensor.copy_(noise_like(tensor, seed))
    with sent_to(runner, layer):
        _, choices = layer.step()
    assert choices is None or -1 <= choices.experts.min() <= choices.experts.max() < problem.num_experts


@pytest.mark.parametrize("number", [-2, 4, 2**62])
def test_a_bad_dictated_expert_is_refused_before_it_is_used(runner, set_threads, number):
    set_threads(THREADS)
    layer = layers.Layer(layers.Problem(extras=frozenset({"dictated"})))
    (choices := layer.new_choices()).dictated[0, -1, -1] = number
    layer.new_choices = lambda: choices
    with sent_to(runner, layer), pytest.raises(RuntimeError, match="status 1"):
        layer.step()
