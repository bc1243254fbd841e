"""`FlopCounterMode` counts the experts alike on every back end."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.kernels.problems import DIFFERENTIABLE, Problem
from turnout import MoE, apply_experts, formats
from turnout.kernels.dense import linear

PROBLEM = Problem(tokens=11, d_model=32, d_hidden=64, biases=(True, True), empty_share=0.3)


def flops(function):
    """Those of the forward and of the backward pass."""
    with FlopCounterMode(display=False) as counter:
        y = function()
        forward = counter.get_total_flops()
        if y.requires_grad:
            y.sum().backward()
    return forward, counter.get_total_flops() - forward


def expert_flops(backend, trained, convert=lambda weights: weights):
    inputs = PROBLEM.inputs()
    inputs |= {name: convert(inputs[name]) for name in ("w_in", "w_out")}
    for name in trained:
        inputs[name].requires_grad_()
    return flops(lambda: apply_experts(**inputs, backend=backend))


def test_every_filled_slot_costs_its_matmuls(backend):
    forward = 2 * int((PROBLEM.inputs()["experts"] >= 0).sum()) * 3 * 32 * 64
    assert expert_flops(backend, DIFFERENTIABLE) == (forward, 2 * forward)
    assert expert_flops(backend, []) == (forward, 0)


@pytest.mark.parametrize("trained", DIFFERENTIABLE)
@pytest.mark.parametrize("name", ["torch", "auto"])
def test_only_the_wanted_gradients_count(name, trained):
    assert expert_flops(name, [trained]) == expert_flops("reference", [trained])


@pytest.mark.parametrize("name", ["torch", "auto"])
def test_quantised_weights_count_as_their_values(name):
    quantised = expert_flops(name, ["x", "b_in"], lambda weights: formats.quantize(weights, "int4"))
    assert quantised == expert_flops("reference", ["x", "b_in"])


@pytest.mark.parametrize("quantised", [False, True])
def test_a_dense_layer(quantised):
    weight, x = torch.randn(10, 32), torch.randn(7, 32, requires_grad=True)
    weight = formats.quantize(weight, "int8") if quantised else weight
    assert flops(lambda: linear(x, weight)) == (2 * 7 * 10 * 32,) * 2


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "polynorm", "backend": "reference"},
        {"activation": "polynorm", "bias": True},
        {"product_format": "mxfp8"},
        {"device": "meta"},
    ],
    ids=str,
)
def test_a_layer(options):
    layer = MoE(32, 64, 4, 2, shared_experts=1, **options)
    x = torch.ones(9, 32, device=options.get("device"), requires_grad=True)
    forward = 2 * 9 * 32 * (4 + (2 + 1) * 3 * 64)
    assert flops(lambda: layer(x)) == (forward, 2 * forward)
