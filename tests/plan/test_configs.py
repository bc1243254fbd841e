"""Plans of configs as publishers write them: multimodal, renamed, or of families that `watch` refuses."""

import json

import pytest
import torch
import transformers

from tests.hf.families import DEPTH, EXPERTS, TOP_K, WIDTH, tiny_config
from tests.plan.test_against_the_real import count, real_cache_bytes
from turnout.plan import estimate

OWN_CODE = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.DeepseekV3ForCausalLM"}
KIMI_K2 = tiny_config("deepseek_v3").to_dict() | {
    "model_type": "kimi_k2",
    "architectures": ["DeepseekV3ForCausalLM"],
    "auto_map": OWN_CODE,
    "quantization_config": {"quant_method": "compressed-tensors"},
}
TOWER = {"depth": 1, "num_hidden_layers": 1, "intermediate_size": 8, "out_hidden_size": WIDTH}


@pytest.fixture
def planned(tmp_path):
    def shape(settings):
        (tmp_path / "config.json").write_text(json.dumps(settings))
        return estimate(tmp_path, weight_format="float32").model

    return shape


def built(name, settings):
    if not hasattr(transformers, name):
        pytest.skip(f"this transformers has no {name}")
    cls = getattr(transformers, name)
    return cls(cls.config_class(**json.loads(json.dumps(settings)))).eval()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "text", "settings"),
    [
        ("Gemma4ForConditionalGeneration", "gemma4_text", {"sliding_window": 8}),
        ("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text", {"num_hidden_layers": 4}),
        slow("Glm4vMoeForConditionalGeneration", "glm4v_moe_text", {}),
        slow("Llama4ForConditionalGeneration", "llama4_text", {"attention_chunk_size": 16}),
        slow("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe_text", {}),
    ],
)
def test_a_multimodal_model_has_its_tower_and_its_kv_cache(planned, name, text, settings):
    """No `architectures` says so, and AutoModelForCausalLM would build some without their tower."""
    parts = {"text_config": tiny_config(text, **settings).to_dict(), "vision_config": TOWER}
    model = built(name, parts)
    shape = planned({"model_type": model.config.model_type, **parts})
    assert shape.total_parameters == count(model)
    assert shape.cache_bytes(384) == real_cache_bytes(model, 384)


def test_experts_for_images_are_not_the_text_s_layers(planned):
    sparse = ["sparse"] * DEPTH
    text = tiny_config("ernie4_5_vl_moe_text", moe_intermediate_size=[24, 8], mlp_layer_types=sparse)
    (layers,) = planned(text.to_dict()).layers
    assert (layers.count, layers.parameters) == (DEPTH, DEPTH * EXPERTS * 3 * WIDTH * 24)


@pytest.mark.slow
def test_a_model_that_speaks_has_its_thinker_s_experts_and_kv_cache(planned):
    text = tiny_config("qwen3_omni_moe_text").to_dict()
    speech = {"shared_expert_intermediate_size": 8, "num_hidden_layers": 1}
    settings = {
        "thinker_config": {
            "text_config": text,
            "vision_config": TOWER,
            "audio_config": {"encoder_layers": 1},
        },
        "talker_config": {"spatial_merge_size": 2, "text_config": speech},
    }
    with torch.device("meta"):
        model = built("Qwen3OmniMoeForConditionalGeneration", settings)
    shape = planned({"model_type": "qwen3_omni_moe", **settings})
    assert shape.total_parameters == count(model)
    assert [(one.count, one.num_experts) for one in shape.layers] == [(DEPTH, EXPERTS)]
    thinker = type(model.thinker.model)(model.thinker.model.config)
    assert shape.cache_bytes(384) == real_cache_bytes(thinker, 384)


_DBRX = {"d_model": WIDTH, "n_heads": 4, "n_layers": DEPTH, "vocab_size": 64} | {
    "attn_config": {"kv_n_heads": 2, "clip_qkv": 8, "rope_theta": 5e5},
    "ffn_config": {"ffn_hidden_size": 24, "moe_num_experts": EXPERTS, "moe_top_k": 3},
}
_NLLB = {"d_model": WIDTH, "vocab_size": 64, "num_experts": EXPERTS} | {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in {"layers": 1, "sparse_step": 1, "ffn_dim": 24}.items()
}


@pytest.mark.parametrize(
    ("name", "settings", "top_k", "expert"),
    [
        ("Llama4ForCausalLM", tiny_config("llama4_text", num_experts_per_tok=1).to_dict(), 1, 3 * 24 * WIDTH),
        ("DbrxForCausalLM", _DBRX, 3, 3 * 24 * WIDTH),
        # Its attention has experts too: the queries' and the output's projections, for two heads of 8.
        ("JetMoeForCausalLM", tiny_config("jetmoe", kv_channels=8).to_dict(), TOP_K, (3 * 24 + 32) * WIDTH),
        ("DogeForCausalLM", tiny_config("doge", is_moe=True).to_dict(), TOP_K, 2 * WIDTH),
        ("NllbMoeForConditionalGeneration", _NLLB, 2, 2 * 24 * WIDTH + 24 + WIDTH),
    ],
)
def test_a_family_that_cannot_be_watched_is_planned(planned, name, settings, top_k, expert):
    model = built(name, settings)
    shape = planned(settings | {"model_type": model.config.model_type})
    assert shape.total_parameters == count(model)
    assert shape.active_parameters == count(model) - DEPTH * (EXPERTS - top_k) * expert
    assert {(one.num_experts, one.top_k, one.d_token) for one in shape.layers} == {(EXPERTS, top_k, WIDTH)}
    if model.config.is_encoder_decoder:
        assert (shape.cache, "KV cache is left out" in shape.notes[0]) == (None, True)
    else:
        assert shape.cache_bytes(384) == real_cache_bytes(model, 384)


def test_a_family_under_another_name_is_planned_without_its_code(planned, tmp_path):
    (tmp_path / "own.py").write_text("raise SystemExit('it ran')")
    model = built("DeepseekV3ForCausalLM", tiny_config("deepseek_v3").to_dict())
    unknown_wrapper = {"model_type": "internvl_chat", "auto_map": OWN_CODE, "llm_config": KIMI_K2}
    for settings, note in ((KIMI_K2, "own code was not run"), (unknown_wrapper, "Only its language model")):
        shape = planned(settings)
        assert (shape.total_parameters, shape.cache_bytes(384)) == (
            count(model),
            real_cache_bytes(model, 384),
        )
        assert note in shape.notes[0]


def test_a_wrapper_s_own_code_does_not_choose_a_class_without_a_head(planned):
    parts = {"text_config": tiny_config("deepseek_v3").to_dict(), "vision_config": TOWER}
    model = built("Kimi_K25ForConditionalGeneration", parts | {"tie_word_embeddings": False})
    name = "KimiK25ForConditionalGeneration"
    published = {
        "model_type": "kimi_k25",
        "architectures": [name],
        "auto_map": {"AutoConfig": "own.Config"} | dict.fromkeys(["AutoModel", "AutoModelForCausalLM"], name),
        "text_config": KIMI_K2,
        "vision_config": TOWER | {"_attn_implementation": "flash_attention_2"},
        "tie_word_embeddings": False,
    }
    shape = planned(published)
    assert (shape.total_parameters, shape.cache_bytes(384)) == (count(model), real_cache_bytes(model, 384))


def test_the_class_in_architectures_is_counted(planned):
    settings = tiny_config("mixtral", architectures=["MixtralForSequenceClassification"]).to_dict()
    assert planned(settings).total_parameters == count(built("MixtralForSequenceClassification", settings))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "lfm2_moe"}, "have no value: layer_types"),
        ({"model_type": "llava", "llm_config": KIMI_K2}, "has llm_config, where llava needs text_config"),
        ({"model_type": "new", "text_config": {"model_type": "newer"}}, "'new', which transformers"),
    ],
)
def test_a_config_that_cannot_be_planned_says_why(planned, settings, message):
    with pytest.raises(ValueError, match=message):
        planned(settings)
