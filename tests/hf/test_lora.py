"""PEFT's LoRA on Turnout's kernels, against stock PEFT."""

from copy import deepcopy
from unittest.mock import patch

import pytest
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from torch.nn.utils import parametrize

import turnout
from tests.hf.families import MAIN, VOCABULARY, byte_tokenizer, call, tiny_model
from tests.hf.test_families import INSTALLED
from tests.hf.test_speed_up import GROUPED, WHOLE
from tests.kernels.problems import relative_error
from tests.native.counting import native_calls
from turnout.hf import attention, speed_up
from turnout.hf.cross_entropy import summed_cross_entropy
from turnout.hf.lora_targets import lora_config, parameters_per_rank
from turnout.hf.native import norms, routers
from turnout.model.generate import TokenChooser
from turnout.model.running import generate, use_backend

TOKENS = torch.randint(4, VOCABULARY, (2, 12), generator=torch.Generator().manual_seed(0))
PARTS = ["attention", "experts", "mlp", "routers"]
FAMILIES = [
    pytest.param(name, marks=() if name in MAIN else pytest.mark.slow)
    for name in INSTALLED
    if name != "switch_transformers"
]


def config_for(model, parts=PARTS, rank=3, skipped=(), **settings):
    config = lora_config(model, parts, rank, skipped)
    vars(config).update(init_lora_weights=False, lora_alpha=1, task_type=None, **settings)
    return config


def twins(family="qwen2_moe", parts=PARTS, **settings):
    model = tiny_model(family, **GROUPED | WHOLE[family] if family in WHOLE else {})
    stock = get_peft_model(model, config_for(model, parts, **settings)).eval()
    account = speed_up(fast := deepcopy(stock))
    assert "LoRA on experts" in account.applied
    return stock, fast


def gradients(model):
    model.zero_grad()
    outputs = call(model, TOKENS)
    (outputs * torch.randn(outputs.shape, generator=torch.Generator().manual_seed(1))).sum().backward()
    return {"outputs": outputs} | {n: p.grad for n, p in model.named_parameters() if p.grad is not None}


def assert_same_gradients(fast, stock, tolerance=1e-4):
    expected = gradients(stock)
    with pytest.MonkeyPatch.context() as patch:
        own = parametrize.register_parametrization

        def refuse_experts(module, name, *arguments, **options):
            assert getattr(module, name).dim() < 3, "W + BA was formed"
            return own(module, name, *arguments, **options)

        patch.setattr(parametrize, "register_parametrization", refuse_experts)
        actual = gradients(fast)
    assert actual.keys() == expected.keys()
    assert any(".experts." in name for name in actual)
    for name, gradient in actual.items():
        assert relative_error(gradient, expected[name]) < tolerance, name


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_are_those_of_stock_peft(family):
    stock, fast = twins(family, ["attention", "experts", "mlp"], use_rslora=True)
    assert_same_gradients(fast, stock)
    trained = sum(p.numel() for p in fast.parameters() if p.requires_grad)
    sizes = GROUPED | WHOLE[family] if family in WHOLE else {}
    assert trained == 3 * parameters_per_rank(tiny_model(family, **sizes), ["attention", "experts", "mlp"])


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_on_the_torch_back_end(family):
    stock, fast = twins(family)
    use_backend(fast, "torch", torch.device("cpu"))
    assert_same_gradients(fast, stock)


def test_several_adapters_together_one_by_one_and_disabled():
    stock, fast = twins(parts=(parts := ["attention", "experts"]))
    for model in (stock, fast):
        torch.manual_seed(1)
        model.add_adapter("other", config_for(tiny_model("qwen2_moe"), parts, rank=5))
    for active in (["other"], ["default", "other"], ["default"]):
        for model in (stock, fast):
            model.base_model.set_adapter(active)
        assert_same_gradients(fast, stock)
        with torch.no_grad():
            assert relative_error(call(fast, TOKENS), call(stock, TOKENS)) < 1e-4
    with torch.no_grad(), stock.disable_adapter(), fast.disable_adapter():
        assert relative_error(call(fast, TOKENS), call(stock, TOKENS)) < 1e-4


def test_an_adapter_that_comes_after_speed_up_is_served_too():
    stock, fast = tiny_model("mixtral"), tiny_model("mixtral")
    speed_up(fast)
    adapted = []
    for model in (fast, stock):
        torch.manual_seed(1)
        adapted.append(get_peft_model(model, config_for(model)))
    assert_same_gradients(*adapted)


def test_state_and_merging_stay_those_of_peft():
    stock, fast = twins()
    assert fast.state_dict().keys() == stock.state_dict().keys()
    torch.testing.assert_close(get_peft_model_state_dict(fast), get_peft_model_state_dict(stock))
    with torch.no_grad():
        expected = call(stock, TOKENS)
        call(fast, TOKENS)
        fast.merge_adapter()
        assert relative_error(call(fast, TOKENS), expected) < 1e-4
        fast.unmerge_adapter()
        assert relative_error(call(fast, TOKENS), expected) < 1e-4
        assert relative_error(call(fast.merge_and_unload(), TOKENS), expected) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("packing", [False, True])
def test_trl_trains_the_same_adapter(tmp_path, monkeypatch, packing):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    monkeypatch.setenv("CI", "1")  # no telemetry
    rows, changes = Dataset.from_dict({"text": ["the next train", "to Leeds", "is late", "again"]}), []
    settings = {"max_steps": 2, "optim": "sgd", "learning_rate": 1.0, "per_device_train_batch_size": 2}
    quiet = {"save_strategy": "no", "disable_tqdm": True, "report_to": []}
    arguments = SFTConfig(tmp_path, use_cpu=True, bf16=False, packing=packing, **settings, **quiet)
    for model in twins("mixtral", ["attention", "experts"]):
        before = deepcopy(get_peft_model_state_dict(model))
        SFTTrainer(model, arguments, train_dataset=rows, processing_class=byte_tokenizer()).train()
        changes.append({name: new - before[name] for name, new in get_peft_model_state_dict(model).items()})
    expected, actual = changes
    assert all(change.any() for change in expected.values())
    assert max(relative_error(actual[name], expected[name]) for name in expected) < 1e-3


def test_checkpointing_and_autocast():
    stock, fast = twins("mixtral", ["attention", "experts"])
    fast.gradient_checkpointing_enable({"use_reentrant": False})
    assert_same_gradients(fast.train(), stock)
    with torch.no_grad(), turnout.watch(stock) as seen:
        call(stock, TOKENS)
    expected = gradients(stock)
    with torch.autocast("cpu", torch.bfloat16), turnout.replay(fast, seen.routes()):
        actual = gradients(fast)
    assert max(relative_error(actual[name], expected[name]) for name in expected) < 0.1


@pytest.mark.parametrize("family", WHOLE)
@torch.no_grad()
def test_decoding_with_an_adapter_is_one_native_call_and_follows_its_changes(family):
    stock, fast = twins(family)
    for _ in range(2):
        call(fast, TOKENS)
        with native_calls() as calls:
            assert relative_error(call(fast, TOKENS), call(stock, TOKENS)) < 1e-4
        assert calls == {"step": 1}
        for module in (*stock.modules(), *fast.modules()):
            if hasattr(module, "lora_B"):
                module.scaling["default"] *= -0.5
                module.lora_B["default"].weight.mul_(1.5)


def test_a_change_between_two_texts_is_followed():
    stock, fast = twins("mixtral")
    texts = []
    for scale in (1.0, -3.0):
        for module in (*stock.modules(), *fast.modules()):
            if hasattr(module, "lora_B"):
                module.scaling["default"] = scale
        actual, expected = (
            generate(model, TOKENS, 6, TokenChooser(torch.Generator())) for model in (fast, stock)
        )
        assert torch.equal(actual, expected)
        texts.append(actual)
    assert not torch.equal(*texts)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "deepseek_v3"])
def test_attention_runs_natively_under_any_mask_and_steps_aside_for_the_rest(family):
    stock, fast = twins(family)
    packed, real = torch.tensor([[*range(5), *range(7)]] * 2), torch.arange(12) >= torch.tensor([[0], [4]])
    biased = torch.randn(2, 1, 12, 12)
    cases = [({}, 2), ({"position_ids": packed}, 2), ({"mask": real.long()}, 2), ({"mask": biased}, 0)]
    for options, count in cases:
        with patch.object(attention, "self_attention", wraps=attention.self_attention) as native:
            assert (
                relative_error(call(fast, TOKENS, **options)[real], call(stock, TOKENS, **options)[real])
                < 1e-4
            )
        assert native.call_count == count


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("trains", [False, True])
def test_a_router_s_gradients_in_float32_change_no_route(family, trains):
    model = twins(family, ["attention", "experts"])[1].bfloat16()
    blocks = [module for module in model.modules() if routers.form_of(module)]
    for block in blocks:
        getattr(block, routers.form_of(block).router).requires_grad_(trains)
    with patch.object(routers._Linear, "backward", wraps=routers._Linear.backward) as backward:
        actual = gradients(model)
    assert backward.call_count == len(blocks) > 0
    with patch.object(routers.RouterPath, "forward", return_value=None):
        expected = gradients(model)
    assert torch.equal(actual["outputs"], expected["outputs"])
    assert actual.keys() == expected.keys()
    assert max(relative_error(actual[name], expected[name]) for name in expected) < 0.02


def test_a_router_gets_an_adapter_after_speed_up():
    model = twins("qwen3_moe", ["experts"])[1].unload().bfloat16()
    adapted = get_peft_model(model, config_for(model, ["routers"]))
    assert all(gradient.any() for gradient in gradients(adapted).values())


def test_norms_run_natively_also_in_training_unless_they_compute_something_else():
    stock, fast = twins("mixtral", ["experts"])
    with patch.object(norms, "rms_norm", wraps=norms.rms_norm) as native:
        gradients(fast), native.reset_mock()
        for model in (stock, fast):
            model.get_decoder().norm.requires_grad_()
        assert_same_gradients(fast, stock)
        assert native.call_count == 2 * fast.config.num_hidden_layers + 1
    with patch.object(type(stock.get_decoder().norm), "forward", lambda self, x: x * self.weight):
        assert_same_gradients(fast, stock)


def test_hooks_on_a_dense_adapter_still_run():
    calls, (_, fast) = [], twins("mixtral")
    fast.get_base_model().model.layers[0].self_attn.q_proj.lora_A["default"].register_forward_hook(
        lambda *_: calls.append(1)
    )
    call(fast, TOKENS)
    assert calls == [1]


@torch.no_grad()
def test_dora_falls_back_and_is_named():
    model = tiny_model("mixtral")
    stock = get_peft_model(
        model, LoraConfig(target_modules=["o_proj"], use_dora=True, init_lora_weights=False)
    )
    assert "DoRA" in speed_up(fast := deepcopy(stock.eval())).skipped["decoding step"]
    assert relative_error(call(fast, TOKENS), call(stock, TOKENS)) < 1e-4


@pytest.mark.parametrize(
    ("family", "settings"),
    [("mixtral", {}), ("granitemoe", {"logits_scaling": 3.0}), ("gemma2", {"final_logit_softcapping": 0.2})],
)
def test_chunked_cross_entropy_is_that_of_the_whole_logits(monkeypatch, family, settings):
    monkeypatch.setattr("turnout.hf.cross_entropy._LOGITS_AT_ONCE", 5 * VOCABULARY)
    monkeypatch.setattr("turnout.hf.cross_entropy._LOGITS_IN_CACHE", 2 * VOCABULARY)
    model = tiny_model(family, **settings)
    model = get_peft_model(model, config_for(model))
    targets = TOKENS.roll(1).masked_fill(TOKENS % 3 == 0, -100)
    whole = torch.nn.functional.cross_entropy(call(model, TOKENS).mT, targets, reduction="sum")
    sizes = []
    with model.get_output_embeddings().register_forward_hook(lambda *call: sizes.append(call[2].numel())):
        chunked = summed_cross_entropy(model, TOKENS, torch.arange(12).expand(2, -1), targets)
    assert max(sizes) == 5 * VOCABULARY
    assert relative_error(chunked, whole) < 1e-6
    trained = [weights for weights in model.parameters() if weights.requires_grad]
    for actual, expected in zip(
        *(torch.autograd.grad(loss, trained) for loss in (chunked, whole)), strict=True
    ):
        assert relative_error(actual, expected) < 1e-4
