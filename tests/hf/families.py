"""A tiny random model of every transformers family that has experts."""

import dataclasses
import inspect
from copy import deepcopy
from importlib import import_module
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import CONFIG_MAPPING, AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM
from transformers.models.auto.configuration_auto import model_type_to_module_name

VOCABULARY, WIDTH, EXPERTS, TOP_K, DEPTH = 260, 32, 8, 2, 2
# These run with the quick tests, and the others with the slow ones.
MAIN = [
    "deepseek_v3", "glm4_moe", "gpt_oss", "granitemoe", "minimax_m2", "mixtral", "nemotron_h", "olmoe",
    "qwen2_moe", "qwen3_moe", "switch_transformers",
]  # fmt: skip

# A config gets those of these that it knows.
_EXPERT_COUNTS = {"num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"}
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    WIDTH: "hidden_size d_model",
    DEPTH: "num_hidden_layers num_layers num_decoder_layers num_experts_per_tok moe_topk moe_k top_k_experts "
    "num_attention_heads num_key_value_heads num_heads n_group",
    0: "first_k_dense_replace num_dense_layers moe_layer_start_index pad_token_id",
    1: "topk_group n_groups mamba_n_groups bos_token_id",
    3: "eos_token_id",
    4: "linear_num_key_heads linear_num_value_heads mamba_num_heads mamba_n_heads index_n_heads "
    "linear_num_heads",
    8: "qk_rope_head_dim qk_nope_head_dim mamba_d_state ssm_state_size chunk_size mamba_chunk_size "
    "hidden_size_per_layer_input",
    16: "head_dim v_head_dim kv_lora_rank q_lora_rank d_kv linear_key_head_dim linear_value_head_dim "
    "mamba_head_dim mamba_d_head index_head_dim linear_head_dim",
    24: "intermediate_size moe_intermediate_size d_ff shared_expert_intermediate_size "
    "shared_intermediate_size "
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size ffn_hidden_size dense_intermediate_size",
    128: "max_position_embeddings",
}
_ALL_SPARSE = {"mlp_layer_types": ["sparse"] * DEPTH}


def _sections(*sizes):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sizes)}}


_SPECIAL = {
    "switch_transformers": {
        "num_sparse_encoder_layers": 2,
        "num_sparse_decoder_layers": 2,
        "expert_capacity": 2,
        "dropout_rate": 0.0,
        "router_jitter_noise": 0.0,
        "decoder_start_token_id": 0,
    },
    "nemotron_h": {"layers_block_type": ["mamba", "moe", "attention", "moe"], "moe_latent_size": 16},
    "beam": _ALL_SPARSE,
    "deepseek_v4": {"mlp_layer_types": ["hash_moe", "moe"]},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_vision_encoder": None,  # it takes no text
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [24, 24], "head_dim": 16, **_sections(3, 3, 2)},
    "deepseek_ocr2_text": _ALL_SPARSE,
    "flint": {"mlp_only_layers": []},
    "gemma4_text": {"enable_moe_block": True},
    "glm4v_moe_text": _sections(2, 1, 1),
    "glm5_next_text": {"qk_rope_head_dim": 0, **_ALL_SPARSE},
    "hy_v4_vl_text": _sections(2, 1, 1),
    "kolibri1_1": {"index_num_heads": 1, "mlp_only_layers": []},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mimo_v2_flash": {"num_key_value_heads": 1, "head_dim": 24},
    "qwen3_omni_moe_talker_text": None,  # it takes no text
    "step3p5": {"sliding_window": 4, **_ALL_SPARSE},
    "zaya": {"num_experts_per_tok": 1},
    "longcat_flash": {"head_dim": 8, "zero_expert_num": 4},
}


def with_experts_interface():
    """The text configs of the modules that use the interface."""
    sources = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    modules = {path.parent.name for path in sources if b"@use_experts_implementation" in path.read_bytes()}
    configs = (CONFIG_MAPPING[name] for name in CONFIG_MAPPING if model_type_to_module_name(name) in modules)
    names = {
        c.model_type for c in configs if "text_config" not in c.sub_configs and _known(c) & _EXPERT_COUNTS
    }
    return sorted(name for name in names if _SPECIAL.get(name, {}) is not None)


def _known(config_class):
    fields = dataclasses.fields(config_class) if dataclasses.is_dataclass(config_class) else ()
    return {field.name for field in fields} | set(inspect.signature(config_class).parameters)


def tiny_config(family, **settings):
    config_class = CONFIG_MAPPING[family]
    sizes = {name: size for size, names in _SIZES.items() for name in names.split()}
    sizes |= dict.fromkeys(_EXPERT_COUNTS, EXPERTS)
    known = {name: size for name, size in sizes.items() if name in _known(config_class)}
    return config_class(**known | deepcopy(_SPECIAL.get(family, {})) | settings)


def tiny_model(family, **settings):
    """Its weights are large enough for the experts to matter, and its selection biases are not 0."""
    config = tiny_config(family, **settings)
    torch.manual_seed(0)
    model = _builder(type(config))(config)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith(("e_score_correction_bias", "expert_bias", "balancing_biases")):
                tensor.normal_(0, 0.1)
            elif name.endswith("tid2eid"):
                tensor.copy_(torch.rand(len(tensor), EXPERTS).topk(tensor.shape[1]).indices)
            elif {"experts", "router", "gate"} & set(name.split(".")) and tensor.is_floating_point():
                tensor.normal_(1 if "norm" in name or "scale" in name else 0, 0.3)
    return model.eval()


def _builder(config_class):
    for loader in (AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoModel):
        if config_class in loader._model_mapping:
            return loader.from_config
    # The text part of a larger model, which no Auto class builds alone.
    modeling = import_module(config_class.__module__.replace("configuration_", "modeling_"))
    classes = (kind for name, kind in vars(modeling).items() if name.endswith("TextModel"))
    return next(kind for kind in classes if kind.config_class is config_class)._from_config


def call(model, tokens, mask=None, **options):
    """The logits, or the last hidden states of a model that has no head."""
    if model.config.is_encoder_decoder:
        options |= {"decoder_input_ids": tokens, "decoder_attention_mask": mask}
    return model(input_ids=tokens, attention_mask=mask, use_cache=False, **options)[0]


def switch_drops():
    config = tiny_config("switch_transformers", expert_capacity=1)
    outputs = transformers.SwitchTransformersTop1Router(config).eval()(torch.ones(1, 3, WIDTH))
    return next(output for output in outputs if not output.is_floating_point()).sum() < 3


def byte_tokenizer():
    """One token for each byte, after four special ones."""
    alphabet = ["<pad>", "<s>", "<unk>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: number for number, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>"
    )


def saved_model(folder, family="mixtral", **settings):
    model = tiny_model(family, **settings)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model
