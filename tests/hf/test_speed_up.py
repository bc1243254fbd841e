"""`speed_up` against the same model on transformers' own code."""

import gc
import io
import pickle
import sys
import weakref
from copy import deepcopy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import DynamicCache, StaticCache
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import turnout
from tests.hf.families import EXPERTS, MAIN, VOCABULARY, WIDTH, call, saved_model, tiny_model
from tests.hf.test_families import INSTALLED
from tests.kernels.problems import relative_error
from tests.memory import anonymous_bytes_in_use, on_linux
from tests.native.counting import native_calls
from turnout.hf import speed_up
from turnout.hf.fast_paths import attach_fast_paths
from turnout.hf.native.block_forms import FORMS
from turnout.model.running import use_kernels

GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2}
WHOLE = {
    "granitemoe": {"residual_multiplier": 0.5, "embedding_multiplier": 3.0, "attention_multiplier": 0.3},
    "mixtral": {"sliding_window": 5},
    "qwen2_moe": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen3_moe": {"mlp_only_layers": [0], "norm_topk_prob": True},
    "olmoe": {"clip_qkv": 1.0},
    "gpt_oss": {"sliding_window": 5},
    "glm4_moe": {"use_qk_norm": True, "attention_bias": True, "routed_scaling_factor": 2.0},
}
TOKENS = torch.randint(4, VOCABULARY, (3, 12), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(12) >= torch.tensor([[0], [7], [3]])).long()
REAL, TOLERANCE = MASK.bool(), 2e-5
EACH_WHOLE = pytest.mark.parametrize("family", WHOLE)


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def twins(family="qwen3_moe", **settings):
    """A stock model and a sped-up copy. All their weights are large enough to matter."""
    stock = tiny_model(family, **(GROUPED | WHOLE[family] if family in WHOLE else {}) | settings)
    for name, tensor in stock.named_parameters():
        if family in WHOLE and ("attn" in name or "norm" in name):
            tensor.normal_(1 if "norm" in name else 0, 0.3)
    speed_up(fast := deepcopy(stock))
    return stock, fast


def assert_same_logits(fast, stock, **expected_calls):
    call(fast, TOKENS)  # a changed model is described again
    with native_calls() as calls:
        actual = call(fast, TOKENS, MASK)
    assert relative_error(actual[REAL], call(stock, TOKENS, MASK)[REAL]) < TOLERANCE
    assert calls == expected_calls


def generated(model, tokens=TOKENS, mask=MASK, **options):
    torch.manual_seed(0)
    return model.generate(
        tokens, attention_mask=mask, **{"max_new_tokens": 10, "eos_token_id": None} | options
    )


@EACH_WHOLE
def test_a_whole_pass_is_one_call_with_the_same_logits_and_greedy_tokens(family):
    stock, fast = twins(family)
    assert_same_logits(fast, stock, step=1)
    with native_calls() as calls:
        assert torch.equal(generated(fast), generated(stock))
    assert calls == {"step": 10}


@EACH_WHOLE
def test_cached_decoding_equals_the_full_pass(family):
    _, fast = twins(family, max_position_embeddings=512)
    tokens, cache = torch.randint(VOCABULARY, (2, 400)), DynamicCache(config=fast.config)
    parts = [
        fast(part, past_key_values=cache).logits for part in tokens.split([3, 1, 1, 290, *[1] * 5, 100], 1)
    ]
    assert relative_error(torch.cat(parts, 1), call(fast, tokens)) < 1e-6


@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss"])
def test_a_cache_passes_between_native_and_stock_code(family):
    stock, fast = twins(family)
    cache, turns = DynamicCache(config=fast.config), zip([fast, stock] * 3, TOKENS.split(2, 1), strict=True)
    with native_calls() as calls:
        parts = [model(part, past_key_values=cache).logits for model, part in turns]
    assert relative_error(torch.cat(parts, 1), call(stock, TOKENS)) < TOLERANCE
    assert calls == {"step": 3}


def test_a_copied_or_cropped_cache_goes_its_own_way():
    stock, fast = twins()
    cache = fast(TOKENS[:, :8]).past_key_values
    copy, held = deepcopy(cache), cache.layers[0].keys
    before = held.clone()
    cache.crop(-3)
    fast(TOKENS[:, :4], past_key_values=cache)
    assert torch.equal(held, before)
    assert (
        relative_error(fast(TOKENS[:, 8:], past_key_values=copy).logits, call(stock, TOKENS)[:, 8:])
        < TOLERANCE
    )


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.3},
        {"num_beams": 3},
        {"eos_token_id": list(range(100))},
        {"use_cache": False},
        {"cache_implementation": "static"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_options_of_generate(options):
    stock, fast = twins()
    assert torch.equal(generated(fast, **options), generated(stock, **options))


def test_outputs_that_are_asked_for():
    stock, fast = twins("mixtral")
    for wanted in ("output_router_logits", "output_hidden_states"):
        actual, expected = (
            model(TOKENS, labels=TOKENS, use_cache=False, **{wanted: True}) for model in (fast, stock)
        )
        torch.testing.assert_close(dict(actual), dict(expected), rtol=1e-4, atol=1e-5)
    assert_same_logits(fast, stock, step=1)  # transformers has left its hooks behind


def test_packed_sequences_and_other_caches_are_left_to_transformers():
    stock, fast = twins()
    positions = torch.arange(12)[None] % 5
    actual, expected = (call(model, TOKENS[:1], position_ids=positions) for model in (fast, stock))
    assert relative_error(actual, expected) < TOLERANCE
    static = fast(TOKENS, past_key_values=StaticCache(fast.config, 20)).logits
    assert relative_error(static, call(stock, TOKENS)) < TOLERANCE


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_models_are_no_less_accurate_than_on_transformers(dtype):
    stock, fast = (model.to(dtype) for model in twins())
    with turnout.watch(exact := deepcopy(stock).float()) as seen:
        expected = call(exact, TOKENS)
    call(fast, TOKENS)
    with native_calls() as calls, turnout.replay(fast, seen.routes()), turnout.replay(stock, seen.routes()):
        errors = [relative_error(call(model, TOKENS), expected) for model in (fast, stock)]
    assert errors[0] < errors[1]
    assert calls == {"step": 1}


@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss"])
def test_quantised_weights(family):
    fast = turnout.quantize(twins(family)[1], experts="int4", dense="int8")
    with torch.enable_grad():  # which takes the model's own code
        expected = call(fast, TOKENS)
    with native_calls() as calls:
        assert relative_error(call(fast, TOKENS), expected) < TOLERANCE
    assert calls == {"step": 1}


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def _doubled_output(module):
    module.register_forward_hook(lambda _, __, output: 2 * output)


def _own_forward(module):
    forward = module.forward
    module.forward = lambda x: 2 * forward(x)


# Each is applied to the last layer, with the native calls that are still made afterwards.
CHANGES = {
    "in place": (lambda layer: layer.self_attn.o_proj.weight.mul_(2), {"step": 1}),
    "data": (lambda layer: setattr(w := layer.mlp.experts.down_proj, "data", 2 * w), {"step": 1}),
    "parameter": (
        lambda layer: setattr(layer.input_layernorm, "weight", nn.Parameter(torch.ones(WIDTH))),
        {"step": 1},
    ),
    "bias": (
        lambda layer: setattr(layer.self_attn.o_proj, "bias", nn.Parameter(torch.ones(WIDTH))),
        {"step": 1},
    ),
    "top-k": (lambda layer: setattr(layer.mlp.gate, "top_k", 3), {"step": 1}),
    "scaling": (lambda layer: setattr(layer.self_attn, "scaling", 1.0), {"step": 1}),
    "class": (lambda layer: setattr(layer.self_attn.o_proj, "__class__", Doubled), {"block": 1}),
    "hook": (lambda layer: _doubled_output(layer.self_attn.v_proj), {"block": 1}),
    "forward": (lambda layer: _own_forward(layer.self_attn.v_proj), {"block": 1}),
    "experts' hook": (lambda layer: _doubled_output(layer.mlp.experts), {}),
    "method": (
        lambda layer: setattr(layer.mlp.experts, "_apply_gate", lambda rows: rows.chunk(2, -1)[0].tanh()),
        {},
    ),
    "activation": (lambda layer: setattr(layer.mlp.experts, "act_fn", nn.Tanh()), {}),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_later_change_is_never_ignored(name):
    (change, calls), (stock, fast) = CHANGES[name], twins()
    before = call(fast, TOKENS)
    for model in (stock, fast):
        change(model.model.layers[-1])
    assert relative_error(call(fast, TOKENS), before) > 1e-3
    assert_same_logits(fast, stock, **calls)


def test_a_patched_class_is_not_ignored(monkeypatch):
    stock, fast = twins()
    monkeypatch.setattr(type(stock.model.norm), "forward", lambda self, x: x.tanh())
    assert_same_logits(fast, stock, block=1)


def _doubled_attention(*args, **kwargs):
    return 2 * sdpa_attention_forward(*args, **kwargs)[0], None


@pytest.mark.parametrize("patched", ["function", "registry", "layer types"])
def test_a_patch_outside_the_modules_is_not_ignored(monkeypatch, patched):
    stock, fast = twins("qwen2_moe")
    before = call(fast, TOKENS)
    if patched == "function":
        monkeypatch.setattr(sys.modules[type(stock).__module__], "rotate_half", lambda x: x)
    elif patched == "registry":
        monkeypatch.setitem(type(ALL_ATTENTION_FUNCTIONS)._global_mapping, "sdpa", _doubled_attention)
    else:
        stock.config.layer_types[0] = fast.config.layer_types[0] = "full_attention"
    assert relative_error(call(fast, TOKENS), before) > 1e-3
    assert_same_logits(fast, stock, **{"step": 1} if patched == "layer types" else {"block": 2})


def _traced(owner, name):
    setattr(owner, name, torch.jit.trace(getattr(owner, name), torch.ones(1, 1, WIDTH)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.layers[0].self_attn.v_proj, "config", {"rank": 4}),
        lambda model: nn.utils.parametrizations.weight_norm(model.embed_tokens),
        lambda model: setattr(model, "__class__", type("Sharded", (type(model),), {})),
        lambda model: _traced(model.layers[0], "input_layernorm"),
        lambda model: model.norm.register_buffer("sparse", torch.eye(2).to_sparse_csr()),
    ],
    ids=["config", "parametrised", "subclass", "traced", "sparse"],
)
def test_unusual_parts_never_stop_a_model(change):
    stock, _ = twins()
    attach_fast_paths(fast := use_kernels(deepcopy(stock)))
    change(fast.model)
    assert relative_error(call(fast, TOKENS), call(stock, TOKENS)) < TOLERANCE


def test_a_model_on_disk_is_not_read_for_a_check(tmp_path):
    saved_model(tmp_path, "gpt_oss")
    with native_calls() as calls:
        call(model := turnout.load(tmp_path, device="cpu", offload="disk"), TOKENS)
        assert "decoding step" in speed_up(model).skipped
    assert not calls


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_the_first_call_may_be_a_replay():
    stock, _ = twins("deepseek_v3", n_group=4)
    with turnout.watch(stock) as seen:
        expected = call(stock, TOKENS)
    attach_fast_paths(fast := use_kernels(deepcopy(stock)))
    with turnout.replay(fast, seen.routes()):
        assert relative_error(call(fast, TOKENS), expected) < TOLERANCE
    assert_same_logits(fast, stock, block=2)


def test_quantising_frees_the_old_weights_and_moved_bytes_are_followed():
    _, fast = twins()
    call(fast, TOKENS, output_hidden_states=True)  # which describes the blocks too
    weights = weakref.ref((experts := fast.model.layers[1].mlp.experts).down_proj)
    expected = call(turnout.quantize(fast, experts="int8"), TOKENS)
    assert weights() is None
    old = experts.down_proj.packed.data
    experts.down_proj.packed.data = old.clone()  # as sharing memory with another process does
    old.zero_()
    assert torch.equal(call(fast, TOKENS), expected)


def test_a_kernel_that_differs_from_the_model_is_not_used(monkeypatch):
    stock, _ = twins()
    monkeypatch.setattr(nn.functional, "scaled_dot_product_attention", lambda queries, *_, **__: queries)
    with pytest.warns(RuntimeWarning, match="layer 0 differs from the model's own"):
        account = speed_up(fast := deepcopy(stock))
    assert "differs" in account.skipped["decoding step"]
    assert_same_logits(fast, stock, block=1)


def test_an_adapter_that_the_kernel_lacks_runs_until_it_is_merged():
    config = LoraConfig(target_modules=["v_proj"], init_lora_weights=False, use_dora=True)
    stock = get_peft_model(twins()[0], config).eval()
    fast = deepcopy(stock)
    assert ["DoRA" in reason for reason in speed_up(fast).skipped.values()] == [True, True]
    assert_same_logits(fast, stock, block=1)
    assert_same_logits(fast.merge_and_unload(), stock, step=1)


def test_training_is_unchanged():
    stock, fast = twins()
    with torch.enable_grad(), native_calls() as calls:
        for model in (stock, fast):
            model.train()(TOKENS, labels=TOKENS).loss.backward()
        with torch.no_grad():  # as for the old policy's log-probabilities in GRPO
            call(fast, TOKENS)
    assert not calls
    for ours, theirs in zip(fast.parameters(), stock.parameters(), strict=True):
        assert relative_error(ours.grad, theirs.grad) < 1e-4


def test_a_copy_reads_its_own_weights_and_the_original_is_freed():
    stock, fast = twins()
    torch.save(fast, file := io.BytesIO())
    copies = [
        deepcopy(fast),
        pickle.loads(pickle.dumps(fast)),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ]
    weights = weakref.ref(fast.model.norm.weight.zero_())
    gc.disable()
    try:
        del fast
        assert weights() is None
    finally:
        gc.enable()
    for copy in copies:
        assert_same_logits(copy, stock, step=1)


def test_load_speeds_a_model_up_and_it_is_saved_as_before(tmp_path):
    stock = saved_model(tmp_path / "stock", "qwen3_moe")
    assert_same_logits(fast := turnout.load(tmp_path / "stock", device="cpu"), stock, step=1)
    fast.save_pretrained(tmp_path / "again")
    for name in ("config.json", "model.safetensors"):
        assert (tmp_path / "again" / name).read_bytes() == (tmp_path / "stock" / name).read_bytes()


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "glm4_moe", "deepseek_v3"])
def test_watching_and_replaying(family):
    stock, fast = twins(family)
    with native_calls() as calls, turnout.watch(fast) as ours, turnout.watch(stock) as theirs:
        tokens = generated(fast)
        generated(stock)
    assert calls == ({"step": 10} if family in WHOLE else {"block": 20})
    for actual, expected in zip(ours.record().layers, theirs.record().layers, strict=True):
        assert (actual.tokens, actual.counts) == (expected.tokens, expected.counts)
        assert actual.score == pytest.approx(expected.score, rel=1e-5)
    own, stocks = ours.routes().experts, theirs.routes().experts
    assert all(torch.equal(own[name].sort().values, stocks[name].sort().values) for name in stocks)

    others = turnout.Routes({name: ((own[name] + 3) % EXPERTS).where(own[name] >= 0, -1) for name in own})
    mask = nn.functional.pad(MASK, (0, 9), value=1)
    with native_calls() as calls, turnout.replay(fast, others), turnout.replay(stock, others):
        with turnout.watch(fast) as seen:
            actual = call(fast, tokens[:, :-1], mask)
        assert relative_error(actual[mask.bool()], call(stock, tokens[:, :-1], mask)[mask.bool()]) < TOLERANCE
    assert calls == ({"step": 1} if family in WHOLE else {"block": 2})
    torch.testing.assert_close(dict(seen.routes().experts), dict(others.experts))


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=() if name in MAIN else pytest.mark.slow)
        for name in INSTALLED
        if name not in WHOLE
    ],
)
def test_any_other_family_keeps_its_logits_and_gets_native_blocks_if_known(family):
    stock, fast = twins(family, **{"moe_latent_size": None} if family == "nemotron_h" else {})
    known = sum(type(module).__name__ in FORMS for module in stock.modules())
    assert_same_logits(fast, stock, **({"block": known} if known else {}))


def test_the_account_says_what_was_done_and_why_not():
    assert str(speed_up(tiny_model("olmoe"))).startswith("on   decoding step: one native call")
    account = speed_up(tiny_model("deepseek_v3"))
    assert account.skipped == {"decoding step": "the kernel does not know the layers of deepseek_v3"}
    assert account.applied["MoE blocks"].startswith("2 of 2")
    assert not speed_up(tiny_model("olmoe").to("meta")).applied
    with pytest.raises(TypeError, match="got str"):
        speed_up("olmoe")


@on_linux
@pytest.mark.slow
def test_memory_is_flat_over_10000_steps():
    _, fast = twins("mixtral", max_position_embeddings=20_000)  # its sliding window bounds the KV cache
    cache, sizes = DynamicCache(config=fast.config), []
    for steps in (500, 10_000):
        for _ in range(steps):
            fast(TOKENS[:, :1], past_key_values=cache)
        gc.collect()
        sizes.append(anonymous_bytes_in_use())
    assert cache.get_seq_length() == 10_500
    assert sizes[1] - sizes[0] < 2**20  # 100 bytes a step
