"""Pruned, narrowed and quantised layers, in Turnout's decoder and in transformers' families."""

from copy import deepcopy

import pytest
import torch
from torch import nn

import turnout
from tests.hf.families import MAIN, VOCABULARY, call, tiny_model, with_experts_interface
from tests.kernels.problems import relative_error
from tests.surgery.oracles import Masked
from turnout.formats.quantized import QuantizedTensor, stored_bytes
from turnout.model import Decoder
from turnout.model.generate import TokenChooser
from turnout.model.running import generate, use_kernels
from turnout.model.sizes import active_parameters, cache_bytes, parameters
from turnout.model.tensors import copied, on_meta
from turnout.surgery.changes import Changes
from turnout.surgery.experts import expert_layers
from turnout.surgery.mixers import mixer_layers
from turnout.train.config import new_config
from turnout.train.presets import PRESETS, with_presets

SPARSE = [name for name in PRESETS if "dense" not in name]
FAMILIES = [
    pytest.param(name, marks=() if name in MAIN else pytest.mark.slow) for name in with_experts_interface()
]
# Their routers have entries that are not experts, or a table of experts' numbers.
UNPRUNABLE = {
    "deepseek_v4",
    "ernie4_5_vl_moe_text",
    "inkling_text",
    "inkling2_text",
    "inkling2_loop_text",
    "longcat_flash",
    "zaya",
}
TOKENS = torch.randint(4, 250, (2, 12), generator=torch.Generator().manual_seed(0))


def own_model(preset):
    model = Decoder(new_config(with_presets({"model": {"depth": 2}}, preset=preset)).model, VOCABULARY).eval()
    model.drop_nothing()
    return model


def model_of(name):
    return own_model(name.removeprefix("own ")) if name.startswith("own ") else tiny_model(name)


@torch.no_grad()
def logits(model):
    return model(TOKENS) if isinstance(model, Decoder) else call(model, TOKENS)


@pytest.mark.parametrize("name", [*(f"own {preset}" for preset in SPARSE), *FAMILIES])
def test_surgery_equals_the_parent_with_parts_switched_off(name):
    parent = model_of(name)
    whole, child, oracle, kept = logits(parent), copied(parent), deepcopy(parent), []
    for layer, twin in zip(expert_layers(parent), expert_layers(oracle), strict=True):
        units = torch.rand(layer.num_experts, layer.d_hidden).argsort(1)
        if name != "own motif-3":  # PolyNorm sees all the hidden units
            twin.bank.w_out.data.scatter_(2, units[:, None, 16:].expand(-1, twin.bank.w_out.shape[1], -1), 0)
            layer = layer.with_channels(units[:, :16])
        kept.append(own := torch.tensor([one for one in range(layer.num_experts) if one % 4 != 1]))
        try:
            layer = layer.with_experts(own)
        except ValueError:
            assert name in UNPRUNABLE
            kept[-1] = torch.arange(turnout.observe.layers.find_layers(parent)[0].num_experts)
        layer.install(child)
    with Masked(oracle, kept):
        expected = logits(oracle)
    assert relative_error(logits(use_kernels(child)), expected) < 1e-5 < relative_error(whole, expected) / 10
    assert torch.equal(logits(parent), whole)

    wide = deepcopy(child)
    turnout.quantize(child, experts="int4", dense="int8")
    for rounded, one in zip(child.parameters(), wide.parameters(), strict=True):
        assert relative_error(rounded + 0, one) < 0.12
        one.data.copy_(rounded)
    assert relative_error(logits(child), logits(wide)) < 1e-4 < relative_error(logits(child), expected)
    Changes.between(parent, child).apply(skeleton := on_meta(parent))
    assert [one.shape for one in skeleton.parameters()] == [one.shape for one in child.parameters()]


@pytest.mark.parametrize("name", ["own mixtral", "qwen3_moe"])
def test_a_smaller_k(name):
    parent = model_of(name)
    first, second = expert_layers(parent)
    first.with_experts(torch.arange(8), top_k=1).install(child := copied(parent))
    with turnout.watch(use_kernels(child)) as seen:
        logits(child)
    assert [sum(layer.counts) for layer in seen.record().layers] == [24, 48]
    assert active_parameters(parent) - active_parameters(child) == parameters(second.bank.module) // 8


@pytest.mark.parametrize("preset", PRESETS)
def test_sizes_equal_the_config_s(preset):
    model = own_model(preset)
    assert parameters(model) == model.config.parameters(VOCABULARY)
    assert active_parameters(model) == model.config.parameters(VOCABULARY, active=True)


HYBRIDS = {
    "own": lambda: Decoder(new_config(with_presets({}, preset="hybrid")).model, VOCABULARY).eval(),
    "nemotron_h": lambda: tiny_model(
        "nemotron_h", layers_block_type=["mamba", "mamba", "moe", "mamba", "attention"], n_groups=2
    ),
    "granitemoehybrid": lambda: tiny_model(
        "granitemoehybrid", num_hidden_layers=4, layer_types=["mamba"] * 3 + ["attention"]
    ),
}


@pytest.mark.parametrize("name", HYBRIDS)
def test_a_smaller_mamba_state_and_a_removed_mixer(name):
    parent = HYBRIDS[name]()
    for key, tensor in parent.named_parameters():
        if "conv" in key or "in_proj" in key:
            tensor.data.normal_(0, 0.5)
    (first, second, *_), child, oracle = mixer_layers(parent), copied(parent), deepcopy(parent)
    kept = torch.rand(first.groups, first.d_state).argsort(1)[:, :3]
    first.with_state(kept).install(child)
    assert second.is_removable
    second.removed().install(child)

    conv = next(part for part in oracle.get_submodule(first.name).modules() if isinstance(part, nn.Conv1d))
    is_gone = torch.ones(first.groups, first.d_state, dtype=torch.bool).scatter(1, kept, False).flatten()
    for tensor in (conv.weight, conv.bias):  # C comes last, and SiLU(0) is 0
        tensor.data[-len(is_gone) :][is_gone] = 0
    oracle.get_submodule(second.name).register_forward_hook(lambda _, __, output: output * 0)
    assert (
        relative_error(logits(child), logits(oracle))
        < 1e-5
        < relative_error(logits(parent), logits(oracle)) / 10
    )

    added = generate(child, TOKENS[:, :4], 6, TokenChooser(torch.Generator(), temperature=0))
    text = torch.cat([TOKENS[:, :4], added], 1)
    assert torch.equal((child(text) if name == "own" else call(child, text))[:, 3:-1].argmax(-1), added)
    before, after = cache_bytes(parent, 64), cache_bytes(child, 64)
    assert (after[0] < before[0], after[1], after[2:]) == (True, 0, before[2:])


def test_a_transformers_cache_has_the_bytes_of_the_formula():
    assert cache_bytes(tiny_model("mixtral"), 100) == [100 * 2 * 2 * 16 * 4] * 2
    assert cache_bytes(tiny_model("gpt_oss", sliding_window=8), 100) == [7 * 256, 100 * 256]


def test_4_bit_experts_take_under_30_percent_and_leave_the_router_alone():
    moe = turnout.MoE(64, 96, 8, 2, router="sigmoid", bias=True, dtype=torch.bfloat16)
    moe.router.selection_bias.normal_()
    before, x = deepcopy(moe), torch.randn(50, 64).bfloat16()
    assert turnout.quantize(moe, dense="int8") is moe
    for name, tensor in moe.state_dict().items():
        if name in ("experts.w_in", "experts.w_out"):
            assert stored_bytes(tensor) < 0.3 * before.get_parameter(name).nbytes
        else:
            assert type(tensor) is torch.Tensor
            assert torch.equal(tensor, before.state_dict()[name])
    assert 0.02 < relative_error(moe(x), before(x)) < 0.2
    with pytest.raises(ValueError, match="holds no MoE layer"):
        turnout.quantize(nn.Linear(64, 64))


def test_adapters_train_over_a_4_bit_model():
    from peft import LoraConfig, get_peft_model

    model = turnout.quantize(tiny_model("mixtral"), dense="int4")
    wide = tiny_model("mixtral")
    wide.load_state_dict({name: one + 0 for name, one in model.state_dict().items()})
    gradients = []
    for own in (model, wide):
        torch.manual_seed(0)
        adapted = get_peft_model(
            own, LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        )
        adapted(TOKENS, labels=TOKENS).loss.backward()
        gradients.append(torch.cat([one.grad.flatten() for one in adapted.parameters() if one.requires_grad]))
    assert relative_error(*gradients) < 1e-4
    assert isinstance(model.model.layers[0].self_attn.q_proj.base_layer.weight, QuantizedTensor)
