"""Each convention against the library that it is named after, and the losses of noisy top-k."""

import math
from itertools import permutations

import pytest
import torch
from torch import nn
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from tests.hf.families import switch_drops, tiny_model
from tests.hf.test_families import MASK, TOKENS
from tests.kernels.problems import relative_error
from tests.oracles import deepspeed, megatron
from tests.routers import dense_gates, steered, two_way
from turnout import Balancer, MoE, Record, convert_coefficient, watch

NAMES = ["turnout", "megatron", "deepspeed", "transformers"]


def skewed_logits(*shape):
    """For three layers, each with its own skew."""
    return (torch.randn(3, *shape, 8) + torch.randn(3, *[1] * len(shape), 8)).requires_grad_()


def balanced(logits, top_k, mask=None, biased=False, **options):
    layers = nn.ModuleList(
        steered(logits.shape[-1], top_k, router="sigmoid" if biased else "top_k") for _ in logits
    )
    for layer in layers if biased else ():
        layer.router.selection_bias.copy_(torch.linspace(-0.3, 0.3, 8))
    balancer = Balancer(layers, **{"coefficient": 1} | options)
    with watch(layers) as seen:
        for layer, own in zip(layers, logits, strict=True):
            layer(own, mask)
    return balancer.loss(seen), balancer.step(update=False)


def assert_same_loss(result, expected, leaf):
    loss, record = result
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert record.weighted_loss + record.weighted_z_loss == pytest.approx(expected.item(), rel=1e-5)
    assert relative_error(*(torch.autograd.grad(side, leaf)[0] for side in (loss, expected))) < 1e-4


def megatron_loss(logits, top_k, function):
    chosen, scores = megatron().compute_routing_scores_for_aux_loss(logits, top_k, function)
    return megatron().switch_load_balancing_loss_func(scores, chosen.sum(0), len(logits), top_k, 8, 0.3)


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("scope", ["sequence", "micro_batch", "global"])
def test_megatron(scope, biased):
    logits, function = skewed_logits(4, 25), "sigmoid" if biased else "softmax"
    groups = logits if scope == "sequence" else logits.view(3, 1, 100, 8)
    expected = sum(megatron_loss(group, 3, function) / len(own) for own in groups for group in own)
    expected = expected + sum(megatron().z_loss_func(own, 0.02) for own in logits)
    options = {"coefficient": 0.3, "z_coefficient": 0.02, "scope": scope, "convention": "megatron"}
    assert_same_loss(balanced(logits, 3, biased=biased, **options), expected, logits)


@pytest.mark.parametrize("top_k", [1, 2, 3])
def test_deepspeed(top_k):
    gating = {
        1: lambda own: deepspeed().top1gating(own, 1.0, 0),
        2: lambda own: deepspeed().top2gating(own, 1.0, 0, top2_2nd_expert_sampling=False),
        3: lambda own: deepspeed().topkgating(own, 3, 1.0, 0),
    }[top_k]
    logits = skewed_logits(100)
    expected = sum(gating(own)[0] for own in logits)
    assert_same_loss(balanced(logits, top_k, convention="deepspeed"), expected, logits)
    assert_same_loss(
        balanced(logits[:, None], top_k, convention="deepspeed", scope="sequence"),
        expected := sum(gating(own)[0] for own in logits),
        logits,
    )
    assert balanced(logits, top_k)[1].loss_in("deepspeed") == pytest.approx(expected.item())


@pytest.mark.parametrize("scope", ["micro_batch", "global"])
@pytest.mark.parametrize("top_k", [1, 2, 4])
def test_transformers_in_mixtrals_style(top_k, scope):
    logits, mask = skewed_logits(4, 25), torch.rand(4, 25) < 0.7
    expected = load_balancing_loss_func(tuple(logits.flatten(1, 2)), 8, top_k, mask)
    assert_same_loss(balanced(logits, top_k, mask, convention="transformers", scope=scope), expected, logits)


def test_a_whole_mixtral_and_its_audit_figure():
    model = tiny_model("mixtral")
    balancer = Balancer(model, coefficient=1, convention="transformers")
    with watch(model) as seen:
        expected = model(TOKENS, MASK, output_router_logits=True).aux_loss
    assert seen.record().loss_in("transformers") == pytest.approx(expected.item())
    ours, weight = balancer.loss(seen), model.model.layers[0].mlp.gate.weight
    assert (
        relative_error(*(torch.autograd.grad(s, weight, retain_graph=True)[0] for s in (ours, expected)))
        < 1e-4
    )


def test_transformers_switch_is_that_convention_at_sequence_scope():
    if not switch_drops():
        pytest.skip("Switch's own loss raises in this version of transformers")
    model = tiny_model("switch_transformers", num_layers=4, num_decoder_layers=4)
    balancer = Balancer(model, coefficient=1, z_coefficient=0.1, convention="transformers", scope="sequence")
    with watch(model) as seen:
        output = model(TOKENS, labels=TOKENS[:, :7].contiguous(), output_router_logits=True)
    expected = output.encoder_aux_loss + output.decoder_aux_loss
    expected = expected + 0.1 * (output.encoder_z_loss + output.decoder_z_loss)
    assert balancer.loss(seen).item() == pytest.approx(expected.item())
    record = balancer.step(update=False)
    assert record.weighted_loss + record.weighted_z_loss == pytest.approx(expected.item())


def test_opposite_layers_cancel_only_in_transformers():
    _, record = balanced(torch.stack([two_way(*[0.9] * 4), two_way(*[0.1] * 4)]), 1)
    assert [record.loss_in(name) for name in NAMES] == pytest.approx([1.8, 3.6, 3.6, 1])


@pytest.mark.parametrize("top_k", [1, 2, 4])
def test_even_routing(top_k):
    _, record = balanced(torch.stack([torch.arange(8.0).roll(shift) for shift in range(8)])[None], top_k)
    assert (record.loss_in("turnout"), record.loss_in("transformers")) == pytest.approx((1, top_k))
    assert record.even_loss_in("transformers") == top_k


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("top_k", [1, 2, 3])
@pytest.mark.parametrize("layers", [1, 3])
def test_a_conversion_is_called_exact_just_when_the_losses_are_equal(layers, top_k, biased):
    logits = skewed_logits(100)[:layers]
    losses = {name: balanced(logits, top_k, biased=biased, convention=name)[0].item() for name in NAMES}
    even = {name: balanced(0 * logits, top_k, convention=name)[0].item() for name in NAMES}
    for source, target in permutations(NAMES, 2):
        conversion = convert_coefficient(0.02, source, target, layers=layers, top_k=top_k, biased=biased)
        assert conversion.coefficient * even[target] == pytest.approx(0.02 * even[source])
        is_equal = math.isclose(conversion.coefficient * losses[target], 0.02 * losses[source], rel_tol=1e-5)
        assert conversion.exact == is_equal, (source, target, conversion.caveats)


def test_a_record_from_another_program_says_what_it_cannot_know():
    layer = {"name": "a", "num_experts": 2, "top_k": 1, "tokens": 4, "counts": [4, 0], "kept": [4, 0]}
    record = Record.model_validate({"layers": [layer | {"mean_probs": [0.9, 0.1]}]})
    assert record.loss_in("turnout") == pytest.approx(1.8)
    assert math.isnan(record.loss_in("megatron"))


@pytest.mark.parametrize("scope", ["micro_batch", "global"])
def test_the_importance_and_load_losses_are_squared_coefficients_of_variation(scope):
    layer, x = MoE(6, 4, 8, 2, router="noisy_top_k").double(), torch.randn(50, 6).double() + 1
    balancer = Balancer(layer, coefficient=0, importance_coefficient=0.3, load_coefficient=0.7, scope=scope)
    with watch(layer) as seen:
        layer(x, torch.arange(50) < 40)
    (routing,) = seen.routings["moe"]
    sums = (dense_gates(routing)[:40].sum(0), routing.smooth_load[:40].sum(0))
    importance, load = (sum((value / own.mean() - 1) ** 2 for value in own) / 8 for own in sums)
    expected, loss = 0.3 * importance + 0.7 * load, balancer.loss(seen)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-12)
    for weight in layer.router.parameters():
        slopes = (torch.autograd.grad(side, weight, retain_graph=True)[0] for side in (loss, expected))
        assert relative_error(*slopes) < 1e-12


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="unknown convention 'fairseq': choose from turnout, megatron"):
        Balancer(steered(), convention="fairseq")
    with pytest.raises(ValueError, match="need the scope"):
        Balancer(steered(), importance_coefficient=1, scope="sequence")
    with pytest.raises(ValueError, match="needs router='noisy_top_k'"):
        balanced(skewed_logits(5), 2, load_coefficient=1)
    with pytest.raises(ValueError, match="layers must be a whole number"):
        convert_coefficient(0.01, "megatron", layers=0, top_k=2)
