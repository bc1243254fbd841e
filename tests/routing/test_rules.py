"""Each router against a public implementation, or against a float64 loop where there is none."""

import math

import pytest
import torch
import transformers
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter

from tests.hf.families import WIDTH, switch_drops, tiny_config
from tests.kernels.problems import relative_error
from tests.oracles import deepspeed, megatron
from tests.routers import dense_gates, routed, steered
from turnout import MoE, routers


def assert_same_gates(routing, expected, *leaves):
    """In value, and in the gradient that they give the first leaf. The second is the oracle's own."""
    actual = dense_gates(routing)
    assert torch.equal(actual != 0, expected != 0)
    assert relative_error(actual, expected) < 1e-6
    direction = torch.randn_like(actual)
    ours, theirs = (
        torch.autograd.grad(gates, leaf, direction.to(gates), retain_graph=True)[0]
        for gates, leaf in ((actual, leaves[0]), (expected, leaves[-1]))
    )
    assert relative_error(ours, theirs) < 1e-5


@pytest.mark.parametrize("training", [False, True])
def test_switch_with_jitter_and_capacity_equals_transformers(training):
    if not switch_drops():
        pytest.skip("this version of transformers ignores Switch's capacity")
    config = tiny_config("switch_transformers", expert_capacity=10, router_jitter_noise=0.2)
    theirs = transformers.SwitchTransformersTop1Router(config).train(training)
    layer = MoE(WIDTH, 4, 8, 1, router=routers.SwitchRouter(WIDTH, 8, jitter=0.2), capacity_factor=1.25)
    layer.router.weight = theirs.classifier.weight
    x = torch.randn(1, 64, WIDTH)
    torch.manual_seed(1)
    _, routing = routed(layer.train(training), x)
    torch.manual_seed(1)
    seated, gates, _ = theirs(x.clone())
    assert routing.dropped.any()
    assert_same_gates(routing, (seated * gates)[0], layer.router.weight)


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("top_k", [1, 2, 5])
@pytest.mark.filterwarnings("ignore:with top_k=1")
def test_top_k_equals_megatron_under_either_gate_convention(top_k, renormalize):
    logits = torch.randn(50, 16, requires_grad=True)
    expected, _ = megatron().topk_routing_with_score_function(logits, top_k, use_pre_softmax=not renormalize)
    routing = steered(16, top_k, renormalize=renormalize).router(logits)
    if top_k == 1 and renormalize:  # the gate is constant
        assert torch.equal(dense_gates(routing), expected)
    else:
        assert_same_gates(routing, expected, logits)


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize(("groups", "top_groups", "top_k"), [(1, 1, 3), (4, 2, 3), (8, 3, 6), (4, 1, 1)])
@pytest.mark.filterwarnings("ignore:with top_k=1")
def test_group_limited_sigmoid_equals_transformers(groups, top_groups, top_k, renormalize):
    sizes = {
        "n_group": groups,
        "topk_group": top_groups,
        "num_experts_per_tok": top_k,
        "n_routed_experts": 16,
    }
    theirs = DeepseekV3TopkRouter(tiny_config("deepseek_v3", norm_topk_prob=renormalize, **sizes))
    ours = routers.SigmoidRouter(
        WIDTH, 16, top_k, groups=groups, top_groups=top_groups, scale=2.5, renormalize=renormalize
    )
    theirs.weight, theirs.e_score_correction_bias = ours.weight, ours.selection_bias.normal_(0, 0.2)
    x = torch.randn(200, WIDTH)
    _, gates, experts = theirs(x)
    expected = torch.zeros(200, 16).scatter(1, experts, gates)
    if top_k == 1 and renormalize:
        torch.testing.assert_close(dense_gates(ours(x)), expected)
    else:
        assert_same_gates(ours(x), expected, ours.weight)


def test_group_limited_sigmoid_equals_megatron():
    """Megatron-Core scores a group by its k / top_groups best, which is two here as in DeepSeek-V3."""
    router = routers.SigmoidRouter(16, 16, 4, groups=4, top_groups=2, scale=1.5)
    routing = router(torch.randn(200, 16))
    for _ in range(2):
        options = {"score_function": "sigmoid", "expert_bias": router.selection_bias, "scaling_factor": 1.5}
        gates, _ = megatron().topk_routing_with_score_function(routing.logits, 4, False, 4, 2, **options)
        assert_same_gates(routing, gates, router.weight)
        router.selection_bias.normal_(0, 0.2)
        routing = router(torch.randn(200, 16))


def test_negative_biased_scores_stay_within_the_best_group():
    router, scores = routers.SigmoidRouter(1, 4, 2, groups=2), torch.tensor([0.2, 0.6, 0.9, 0.7])
    with torch.no_grad():
        router.weight.copy_(scores.logit()[:, None])
        router.selection_bias.copy_(torch.tensor([-0.1, -0.2, -0.5, -0.6]) - scores)
    routing = router(torch.ones(1))
    assert routing.experts.tolist() == [0, 1]
    assert routing.gates.tolist() == pytest.approx([0.25, 0.75])
    assert routing.probs.tolist() == pytest.approx((scores / 2.4).tolist())


@pytest.mark.parametrize("factor", [0.5, 1.0, 8.0])
def test_gshard_equals_deepspeed(factor):
    logits = (torch.randn(64, 8) + torch.arange(8) / 4).requires_grad_()
    _, combine, _, _ = deepspeed().top2gating(logits, factor, 0, top2_2nd_expert_sampling=False)
    layer = steered(8, 2, router="gshard", capacity_factor=factor, renormalize_after_drop=True).eval()
    assert_same_gates(routed(layer, logits)[1], combine.sum(-1), logits)


def test_gshards_second_expert_runs_twice_as_often_as_its_gate_and_frees_its_seat():
    second_gates = torch.tensor([0.05, 0.25, 0.5])
    logits = torch.stack([1 - second_gates, second_gates], -1).log().repeat(20_000, 1, 1)
    _, routing = routed(steered(2, 2, router="gshard", capacity_factor=1.0), logits)
    runs = ~routing.dropped
    assert runs[..., 0].all()
    assert runs[..., 1].double().mean(0).tolist() == pytest.approx([0.1, 0.5, 1], abs=0.012)
    torch.testing.assert_close(routing.gates, logits.exp() * runs)
    # Expert 1 is wanted 60,000 times, but the lottery leaves about 32,000 for its 36,000 seats.
    torch.manual_seed(1)
    _, limited = routed(steered(2, 2, router="gshard", capacity_factor=0.6), logits)
    assert (~limited.dropped[..., 1]).sum() == pytest.approx(32_000, rel=0.02)


def test_noisy_top_k_equals_a_loop():
    router, x = routers.NoisyTopKRouter(6, 7, 3).double(), torch.randn(20, 6, dtype=torch.float64)
    torch.nn.init.normal_(router.noise_weight)
    torch.manual_seed(1)
    routing = router(x)
    torch.manual_seed(1)
    gates, chances = torch.zeros(2, 20, 7, dtype=torch.float64)
    gates, chances = gates.clone(), chances.clone()
    for token, noise in enumerate(torch.randn(20, 7, dtype=torch.float64)):
        clean, scale = router.weight @ x[token], (1 + (router.noise_weight @ x[token]).exp()).log() + 0.01
        noisy = clean + scale * noise
        order = sorted(range(7), key=lambda expert, noisy=noisy: -noisy[expert].item())
        gates[token, order[:3]] = noisy[order[:3]].softmax(0)
        for expert in range(7):
            bar = noisy[[other for other in order if other != expert][2]]
            chances[token, expert] = (1 + torch.erf((clean[expert] - bar) / scale[expert] / math.sqrt(2))) / 2
    assert_same_gates(routing, gates, router.noise_weight)
    assert relative_error(routing.smooth_load, chances) < 1e-12
    slopes = (
        torch.autograd.grad(s.sum(0).var(), router.noise_weight)[0] for s in (routing.smooth_load, chances)
    )
    assert relative_error(*slopes) < 1e-10


def test_the_smooth_load_is_the_expected_count():
    router = routers.NoisyTopKRouter(6, 7, 3)
    routing = router(2 * torch.randn(6).expand(40_000, 6))
    shares = routing.experts.flatten().bincount() / 40_000
    assert shares.max() > 1.5 * shares.min()
    torch.testing.assert_close(routing.smooth_load.mean(0), shares, rtol=0, atol=0.01)


@pytest.mark.parametrize(
    ("tokens", "top_k", "seats"), [(40, 2, 10), (21, 3, 8), (17, 1, 2), (2, 1, 1), (9, 8, 9)]
)
def test_expert_choice_equals_a_loop(tokens, top_k, seats):
    layer = MoE(6, 5, 8, top_k, router="expert_choice", causal=False, dtype=torch.float64)
    x = torch.randn(tokens, 6, dtype=torch.float64)
    probs, expected = (x @ layer.router.weight.T).softmax(-1), torch.zeros_like(x)
    for expert in range(8):
        for token in sorted(range(tokens), key=lambda token, e=expert: -probs[token, e].item())[:seats]:
            gate, up = (layer.experts.w_in[expert] @ x[token]).chunk(2)
            expected[token] += (
                probs[token, expert] * layer.experts.w_out[expert] @ (gate * gate.sigmoid() * up)
            )
    y, routing = routed(layer, x)
    assert ((routing.experts >= 0).sum(0) == seats).all()
    assert relative_error(y, expected) < 1e-12
    for weight in layer.parameters():
        ours, theirs = (
            torch.autograd.grad(s.square().sum(), weight, retain_graph=True)[0] for s in (y, expected)
        )
        assert relative_error(ours, theirs) < 1e-12
