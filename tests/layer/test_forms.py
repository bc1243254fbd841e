"""Shared and latent experts, the capped activation and PolyNorm."""

import copy
from unittest.mock import patch

import pytest
import torch
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHMoE

from tests.hf.families import WIDTH, tiny_config
from tests.kernels.problems import device_for, relative_error
from tests.routers import assert_same_gradients, gradients
from turnout import MoE, apply_experts, routers
from turnout.kernels.backends import BACKENDS


def assert_same_function(ours, theirs, their_names):
    """`their_names` gives, for each of our parameters, those that are joined to make it."""

    def joined(name, of):
        return torch.cat([of(theirs.get_parameter(part)) for part in their_names[name].split()])

    with torch.no_grad():
        for weight in theirs.parameters():
            weight.normal_(0, 0.3)
        for name, weight in ours.named_parameters():
            weight.copy_(joined(name, lambda parameter: parameter).view_as(weight))
        theirs.gate.e_score_correction_bias.copy_(ours.router.selection_bias.normal_(0, 0.1))
    x, direction = torch.randn(2, 3, 20, WIDTH)
    y, expected = ours(x), theirs(x)
    assert relative_error(y, expected) < 1e-5
    ((y + expected) * direction).sum().backward()
    wanted = {
        name: joined(name, lambda p: p.grad).view_as(weight) for name, weight in ours.named_parameters()
    }
    assert_same_gradients(gradients(ours), wanted)


def test_shared_experts_equal_deepseeks_block():
    router = routers.SigmoidRouter(WIDTH, 8, 2, groups=2, scale=2.5)
    names = {
        "router.weight": "gate.weight",
        "experts.w_in": "experts.gate_up_proj",
        "experts.w_out": "experts.down_proj",
        "shared.w_in": "shared_experts.gate_proj.weight shared_experts.up_proj.weight",
        "shared.w_out": "shared_experts.down_proj.weight",
    }
    theirs = DeepseekV3MoE(tiny_config("deepseek_v3", n_shared_experts=2))
    assert_same_function(MoE(WIDTH, 24, 8, 2, router=router, shared_experts=2), theirs, names)


def test_latent_experts_equal_nemotrons_block():
    router = routers.SigmoidRouter(WIDTH, 8, 2, groups=2)
    names = {
        "router.weight": "gate.weight",
        "down.weight": "fc1_latent_proj.weight",
        "up.weight": "fc2_latent_proj.weight",
        "experts.w_in": "experts.up_proj",
        "experts.w_out": "experts.down_proj",
        "shared.w_in": "shared_experts.up_proj.weight",
        "shared.w_out": "shared_experts.down_proj.weight",
    }
    ours = MoE(WIDTH, 24, 8, 2, router=router, shared_experts=1, d_latent=16, activation="relu2")
    assert_same_function(ours, NemotronHMoE(tiny_config("nemotron_h")), names)


def rms(v):
    return v / (v.square().mean() + 1e-6).sqrt()


def one_expert(bank, number, x, *, is_shared):
    a, up = (bank.w_in[number] @ x).chunk(2)
    if bank.activation == "capped_swiglu":
        return bank.w_out[number] @ (4 * (a / 4).tanh() * a.sigmoid() * 25 * (up / 25).tanh())
    c, b = bank.polynorm.weight[number].sigmoid(), bank.polynorm.bias[number]
    poly = c[2] * rms(a**3) + c[1] * rms(a**2) + c[0] * rms(a) + (b if is_shared else b.clamp(-0.5, 0.5))
    return bank.w_out[number] @ (poly * up / 2)


def one_token(layer, x):
    scores = (layer.router.weight @ x).sigmoid()
    chosen = (scores + layer.router.selection_bias).topk(layer.top_k).indices
    latent = x if layer.down is None else layer.down.weight @ x
    y = sum(
        scores[e] / scores[chosen].sum() * one_expert(layer.experts, e, latent, is_shared=False)
        for e in chosen
    )
    y = y if layer.up is None else layer.up.weight @ (layer.norm.weight * rms(y))
    return y + sum(one_expert(layer.shared, e, x, is_shared=True) for e in range(len(layer.shared.w_in)))


@pytest.mark.parametrize("latent", [{}, {"d_latent": 7, "latent_norm": True}], ids=["full", "stable latent"])
@pytest.mark.parametrize("activation", ["capped_swiglu", "polynorm"])
def test_a_form_equals_a_float64_loop(backend, activation, latent):
    layer = MoE(
        12, 9, 6, 2, router="sigmoid", shared_experts=2, activation=activation, backend=backend, **latent
    )
    with torch.no_grad():
        for name, tensor in layer.state_dict().items():
            tensor.normal_(0, 0.1 if "selection" in name else 1)
        if activation == "polynorm":
            layer.shared.polynorm.bias.copy_(torch.tensor([0.9, -0.2]))
            layer.experts.polynorm.bias.copy_(torch.tensor([0.1, -0.3, 0.9, -2, 0.4, 0]))
    exact, x, direction = copy.deepcopy(layer).double(), 2 * torch.randn(40, 12), torch.randn(40, 12)
    with (
        torch.profiler.profile(acc_events=True) as profile,
        patch.object(BACKENDS[backend], "kernels", wraps=BACKENDS[backend].kernels) as asked,
    ):
        y = layer.to(device_for(backend))(x.to(device_for(backend))).cpu()
    expected = torch.stack([one_token(exact, token) for token in x.double()])
    assert relative_error(y, expected) < 5e-6
    ((y + expected) * direction).sum().backward()
    assert_same_gradients(gradients(layer.cpu()), gradients(exact))
    if backend in ("native", "triton"):
        calls = [event for event in profile.events() if event.name.startswith("turnout::")]
        if activation == "polynorm":  # two GEMMs for the routed experts and two for the shared
            assert asked.call_count == 4
        else:
            assert [call.name for call in calls] == ["turnout::experts_forward"] * 2


@pytest.mark.parametrize("size", [1e-6, 1e-2, 0.9, 1.1, 6.2, 6.3, 100, 1e30])
def test_the_capped_activation_is_accurate_and_bounded_at_any_size(backend, size):
    x = (size * torch.tensor([[1.0, 1], [-1, 1], [1, -1]])).requires_grad_()
    bank = (torch.eye(2)[None], torch.tensor([[[1.0], [0]]]))
    inputs = (t.to(device_for(backend)) for t in (x, torch.zeros(3, 1).long(), torch.ones(3, 1), *bank))
    y = apply_experts(*inputs, activation="capped_swiglu", backend=backend).cpu()
    a, up = x.double().T
    expected = 4 * (a / 4).tanh() * a.sigmoid() * 25 * (up / 25).tanh()
    assert relative_error(y[:, 0], expected) < 1e-6
    assert y.abs().max() <= 100
    assert relative_error(*(torch.autograd.grad(side.sum(), x)[0] for side in (y, expected))) < (
        1e-5 if size < 100 else 1e-3
    )


def test_polynorm_finds_its_experts_coefficients_when_autocast_casts_only_a_few():
    layer, x = MoE(12, 9, 64, 2, activation="polynorm"), torch.randn(3, 12)
    with torch.no_grad():
        layer.experts.polynorm.weight.normal_(0, 3)
        with torch.autocast("cpu", torch.bfloat16):
            y = layer(x)
        assert relative_error(y, layer(x)) < 3e-2
