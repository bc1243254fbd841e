import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.hf.families import EXPERTS, MAIN, call, tiny_model
from tests.hf.test_families import EXTRA_CHOICES, INSTALLED, MASK, TOKENS
from tests.oracles import megatron
from tests.routers import steered, two_way
from turnout import Balancer, MoE, routers, watch


def submit(balancer, layer, x, mask=None):
    with watch(layer) as seen:
        layer(x, mask)
    if (loss := balancer.loss(seen)).requires_grad:
        loss.backward()


def stepped(layer, *micro_batches, **options):
    balancer = Balancer(layer, **{"coefficient": 0} | options)
    for x in micro_batches:
        submit(balancer, layer, x)
    return balancer.step().layers[0]


def test_counts_that_bfloat16_cannot_tell_apart():
    layer = steered(selection_bias=True).bfloat16()
    assert stepped(layer, two_way(*[0.9] * 41_000, *[0.1] * 40_920).bfloat16()).counts == [41_000, 40_920]
    assert layer.router.selection_bias.tolist() == pytest.approx([-0.001, 0.001])


def test_the_sign_rule_equals_megatrons(monkeypatch):
    layer = steered(8, 2, router="sigmoid")
    before = layer.router.selection_bias.normal_(0, 0.1).clone()
    counts = torch.tensor(stepped(layer, torch.randn(9, 8), torch.randn(7, 8), bias_rate=0.003).counts)
    assert {-1, 0, 1} == set((counts - 4).sign().tolist())
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda *_, **__: None)  # there is one process
    monkeypatch.setattr(megatron().parallel_state, "get_tensor_and_data_parallel_group", lambda **_: None)
    expected = megatron().get_updated_expert_bias(counts, before, 0.003)
    torch.testing.assert_close(layer.router.selection_bias, expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("assign", [False, True])
def test_small_steps_survive_bfloat16_and_a_file(tmp_path, assign):
    layer = steered(selection_bias=True)
    layer.router.selection_bias.copy_(torch.tensor([2.001, 0.5]))
    layer.bfloat16()
    for _ in range(100):
        stepped(layer, two_way(0.9).bfloat16())
    save_file(layer.state_dict(), tmp_path / "layer.safetensors")
    loaded = steered(selection_bias=True, dtype=torch.bfloat16)
    loaded.load_state_dict(load_file(tmp_path / "layer.safetensors"), assign=assign)
    assert loaded.half().router.selection_bias.tolist() == pytest.approx([1.901, 0.6], abs=2e-5)
    loaded.load_state_dict({name: t.bfloat16() for name, t in layer.state_dict().items()}, assign=assign)
    assert loaded.router.selection_bias.dtype == torch.float32


@pytest.mark.parametrize("rule", ["sign", "quantile"])
def test_only_the_submitted_real_tokens_of_a_taken_step_move_a_bias(rule):
    x, results = torch.randn(2, 64, 8), []
    for disturbed in (False, True):
        layer = steered(8, 2, router="sigmoid")
        balancer = Balancer(layer, bias_update=rule)
        skewed = 5 + torch.arange(8.0).expand(500, 8)
        for batch in x:
            if not disturbed:
                submit(balancer, layer, batch)
            else:
                submit(balancer, layer, skewed)
                balancer.step(update=False)
                with watch(layer.eval()):
                    layer(skewed)
                submit(balancer, layer.train(), torch.cat([batch[:9], skewed]), torch.arange(509) < 9)
                submit(balancer, layer, batch[9:])
            balancer.step()
        submit(balancer, layer, skewed, torch.zeros(500).bool())
        balancer.step()
        results.append(layer.router.selection_bias)
    assert results[0].any()
    assert torch.equal(*results)


@pytest.mark.parametrize("router", ["sigmoid", "top_k"])
def test_the_quantile_rule_equals_a_sort(router):
    layer = steered(16, 4, router=router, selection_bias=True)
    bias = layer.router.selection_bias.normal_(0, 0.05).double()
    logits = torch.randn(8000, 16) + torch.linspace(-1, 1, 16)
    scores = logits.double().sigmoid() if router == "sigmoid" else logits.double().softmax(-1)
    bars = (scores + bias).sort(descending=True).values[:, 4:5]
    expected = -(scores - bars).sort(0, descending=True).values[8000 * 4 // 16]
    stepped(layer, logits, bias_update="quantile")
    error = layer.router.selection_bias - (expected - expected.mean())
    assert error.abs().max() < (expected - expected.mean() - bias).abs().max() / 200


@pytest.mark.parametrize(("rule", "steps"), [("sign", 400), ("quantile", 12)])
@pytest.mark.parametrize("groups", [{}, {"groups": 4, "top_groups": 2}], ids=["plain", "grouped"])
def test_a_rule_evens_a_skewed_load(rule, steps, groups):
    layer = MoE(16, 2, 16, 4, router=routers.SigmoidRouter(16, 16, 4, **groups))
    layer.router.weight.data = torch.eye(16)
    logits = torch.randn(2000, 16) + torch.linspace(-1, 1, 16)
    with torch.no_grad():
        loads = [stepped(layer, logits, bias_update=rule).max_load for _ in range(steps)]
    assert loads[0] > 2
    assert loads[-1] < 1.05


def test_quantiles_resolve_the_small_scores_of_many_experts():
    layer, logits = (
        steered(512, 8, selection_bias=True),
        0.6 * torch.randn(8000, 512) + 0.2 * torch.randn(512),
    )
    with torch.no_grad():
        loads = [stepped(layer, logits, bias_update="quantile").max_load for _ in range(8)]
    assert loads[-1] < 1.05 < 2 < loads[0]


def test_the_bias_and_the_loss_combine_and_the_bias_can_be_left_alone():
    layer = steered(router="sigmoid")
    stepped(layer, two_way(0.9), bias_update="none")
    assert not layer.router.selection_bias.any()
    stepped(layer, two_way(0.9), coefficient=0.01)
    assert layer.router.selection_bias.all()
    assert layer.router.weight.grad.any()


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="no layer has one: build an MoE with selection_bias=True"):
        Balancer(steered(), bias_update="quantile")
    with pytest.raises(ValueError, match="unknown bias_update 'mean'"):
        Balancer(steered(), bias_update="mean")
    router = routers.SigmoidRouter(4, 4, 2)
    with pytest.raises(ValueError, match="share one selection bias"):
        Balancer(torch.nn.Sequential(*(MoE(4, 4, 4, 2, router=router) for _ in range(2))))


def biases_of(model):
    endings = ("e_score_correction_bias", "expert_bias", "balancing_biases")
    return {name: value.clone() for name, value in model.state_dict().items() if name.endswith(endings)}


def balanced_pass(model, balancer):
    with torch.no_grad(), watch(model.train()) as seen:
        call(model, TOKENS, MASK)
    balancer.loss(seen)
    return balancer.step()


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name in MAIN else pytest.mark.slow) for name in INSTALLED]
)
def test_a_transformers_familys_biases_move_by_its_counts(family):
    model = tiny_model(family).bfloat16()
    for name, weight in model.named_parameters():
        if family.startswith("inkling2") and name.endswith("mlp.gate.weight"):  # it routes only in float32
            weight.data = weight.data.float()
    before, dtype = biases_of(model), call(model, TOKENS, MASK).dtype
    record = balanced_pass(model, Balancer(model, coefficient=0))
    for name, bias in biases_of(model).items():
        layer = next(layer for layer in record.layers if name.startswith(f"{layer.name}."))
        counts = torch.tensor(layer.counts)
        steps = (counts.float().mean() - counts).sign() / 1000 * (family not in EXTRA_CHOICES)
        torch.testing.assert_close((bias - before[name]).flatten().float(), steps, rtol=0, atol=1e-7)
    assert call(model.eval(), TOKENS, MASK).dtype == dtype


def test_a_transformers_model_is_evened_by_quantiles_and_keeps_that_in_its_files(tmp_path):
    model = tiny_model("deepseek_v3", n_group=1)
    balancer = Balancer(model, coefficient=0, bias_update="quantile")
    loads = [balanced_pass(model, balancer).layers[0].counts for _ in range(10)]
    even = int(MASK.sum()) * 2 / EXPERTS
    assert max(loads[-1]) - min(loads[-1]) <= even / 2 < max(loads[0]) - min(loads[0])
    model.save_pretrained(tmp_path)
    reloaded = type(model).from_pretrained(tmp_path, dtype=torch.bfloat16)
    torch.testing.assert_close(biases_of(reloaded), biases_of(model), rtol=0, atol=0)


def test_a_narrow_transformers_bias_is_wide_before_a_checkpoint_is_loaded():
    model = tiny_model("minimax_m2").bfloat16()
    Balancer(model)
    saved = {name: torch.full((EXPERTS,), 8.01) for name in biases_of(model)}
    model.load_state_dict(saved, strict=False)
    torch.testing.assert_close(biases_of(model), saved, rtol=0, atol=0)


def test_a_watch_keeps_the_ranking_that_ran():
    model = tiny_model("deepseek_v3").train()
    balancer = Balancer(model, coefficient=0, bias_update="quantile")
    with watch(model) as seen:
        call(model, TOKENS, MASK)
    (before,) = seen.routings["model.layers.0.mlp"]
    balancer.loss(seen)
    balancer.step()
    assert torch.equal(seen.routings["model.layers.0.mlp"][0].ranking, before.ranking)
