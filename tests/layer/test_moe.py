import copy
import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from tests.routers import assert_same_gradients, gradients, steered
from turnout import MoE, watch


def test_it_equals_transformers_mixtral_block():
    mixtral = pytest.importorskip("transformers.models.mixtral.modeling_mixtral")
    config = mixtral.MixtralConfig(
        hidden_size=32, intermediate_size=20, num_local_experts=6, experts_implementation="eager"
    )
    theirs, ours = mixtral.MixtralSparseMoeBlock(config), MoE(32, 20, 6, 2)
    names = {
        "gate.weight": "router.weight",
        "experts.gate_up_proj": "experts.w_in",
        "experts.down_proj": "experts.w_out",
    }
    theirs.load_state_dict({name: ours.get_parameter(our_name) for name, our_name in names.items()})
    x = torch.randn(3, 11, 32)
    outputs = [layer(x) for layer in (ours, theirs)]
    torch.testing.assert_close(*outputs, rtol=1e-5, atol=1e-7)
    sum(outputs).square().sum().backward()
    assert_same_gradients(gradients(ours), {names[name]: grad for name, grad in gradients(theirs).items()})


@pytest.mark.parametrize("leading", [(), (0,), (5,), (2, 0), (2, 3, 4)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_any_leading_shape_and_dtype(leading, dtype):
    layer, x = MoE(8, 5, 4, 2, dtype=dtype), torch.randn(*leading, 8, dtype=dtype)
    with watch(layer) as seen:
        y = layer(x)
    y.sum().backward()
    assert (y.shape, y.dtype) == (x.shape, dtype)
    assert seen.routings["moe"][0].experts.shape == (*leading, 2)
    assert all(parameter.grad is not None for parameter in layer.parameters())


def test_the_output_may_be_changed_in_place():
    layer, x = MoE(8, 5, 4, 2), torch.randn(2, 3, 8, requires_grad=True)
    (expected,) = torch.autograd.grad((layer(x) + x).sum(), x)
    assert torch.equal(torch.autograd.grad(layer(x).add_(x).sum(), x)[0], expected)


def test_a_single_choice_still_trains_the_router():
    layer = MoE(8, 5, 4, 1)
    layer(torch.randn(10, 8)).sum().backward()
    assert layer.router.weight.grad.norm() > 1e-3


def test_no_randomness_and_no_coupling_between_tokens():
    layer, x = MoE(8, 5, 4, 2).eval(), torch.randn(16, 8)
    changed = torch.cat([x[:8], torch.randn(8, 8)])
    state = torch.get_rng_state()
    assert torch.equal(layer(x)[:8], layer(changed)[:8])
    assert torch.equal(torch.get_rng_state(), state)


def test_two_layer_experts_with_biases_have_the_known_size():
    layer = MoE(32, 64, 8, 2, activation="gelu", bias=True)
    assert sum(parameter.numel() for parameter in layer.parameters()) == 33_792


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_compilation_for_even_collapsed_and_idle_routing(fresh_compiler, compiler):
    layer, counter = steered(4, 2), CompileCounterWithBackend(compiler)
    compiled = torch.compile(layer, fullgraph=True, backend=counter)
    for tilt in ([0, 0, 0, 0], [9, 9, 0, 0], [0, 0, 0, -9]):
        x, results = torch.randn(32, 4) + torch.tensor(tilt), []
        for run in (compiled, layer):
            layer.zero_grad()
            y = run(x)
            y.square().sum().backward()
            results.append(gradients(layer) | {"y": y.detach()})
        assert_same_gradients(*results)
    assert counter.frame_count == 1


def test_a_copy_made_while_watched_is_independent():
    layer, x = MoE(8, 5, 4, 2), torch.randn(3, 8)
    with watch(layer) as seen:
        y = layer(x)
        torch.save(layer, io.BytesIO())
        assert torch.equal(copy.deepcopy(layer)(x), y)
    assert seen.record().layers[0].tokens == 3


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: MoE(8, 5, 4, 5), "top_k is 5, but there are only 4 experts"),
        (lambda: MoE(8, 5, 4, 0), "top_k must be a whole number of at least 1, got 0"),
        (lambda: MoE(8, 5.5, 4, 2), "d_hidden must be a whole number"),
        (lambda: MoE(8, 5, 4, 2, activation="tanh"), "unknown activation 'tanh'"),
        (lambda: MoE(8, 5, 4, 2, backend="gpu"), "unknown back end 'gpu'"),
        (lambda: MoE(8, 5, 4, 2)(torch.zeros(3, 7)), r"x must be \[..., 8\], got \[3, 7\]"),
        (lambda: MoE(8, 5, 4, 2)(torch.zeros(3, 8), torch.ones(3)), "mask must be torch.bool"),
        (lambda: MoE(8, 5, 4, 2)(torch.zeros(3, 8), torch.ones(4).bool()), r"mask must be \[3\]"),
    ],
)
def test_bad_input_is_named(attempt, message):
    with pytest.raises((ValueError, TypeError), match=message):
        attempt()


def test_decoding_under_autocast_casts_only_the_chosen_experts():
    layer, x = MoE(32, 32, 64, 2, bias=True), torch.randn(3, 32)
    mask = torch.tensor([True, False, True])
    with torch.autocast("cpu", torch.bfloat16):
        expected = layer(x, mask)
        with torch.no_grad(), torch.profiler.profile(profile_memory=True) as profile:
            y = layer(x, mask)
    assert torch.equal(y, expected)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert 0 < allocated < layer.experts.w_in.nbytes / 3


def test_a_vectorised_jacobian_equals_the_looped_one():
    layer, x = MoE(8, 6, 4, 2), torch.randn(3, 8)
    vectorised, looped = (torch.autograd.functional.jacobian(layer, x, vectorize=v) for v in (True, False))
    assert (vectorised - looped).norm() < 1e-5 * looped.norm()
