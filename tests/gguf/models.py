"""Tiny random models of every family that GGUF files may hold, saved as their publishers save them."""

import json

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCABULARY = 320
TOKENS = torch.randint(256, (1, 48), generator=torch.Generator().manual_seed(0))
YARN = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 4.0, "original_max_position_embeddings": 64}

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,  # a block of the K types
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "bos_token_id": 257,
    "eos_token_id": 257,
    "pad_token_id": None,
}
_QWEN = {"num_experts": 8, "moe_intermediate_size": 32}
_SHARED = {
    "n_routed_experts": 8,
    "moe_intermediate_size": 64,
    "first_k_dense_replace": 1,
    "n_shared_experts": 1,
}
_GROUPED = {"n_group": 2, "topk_group": 1, "routed_scaling_factor": 1.5, "num_nextn_predict_layers": 0}
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "q_lora_rank": 96,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 64,
    "rms_norm_eps": 1e-6,
}
SETTINGS = {
    "granitemoe": {
        "tie_word_embeddings": True,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.1,
        "residual_multiplier": 0.6,
        "logits_scaling": 2.0,
    },
    "mixtral": {"head_dim": 32, "rope_parameters": {"rope_type": "linear", "rope_theta": 1e3, "factor": 2.0}},
    "qwen2_moe": _QWEN | {"shared_expert_intermediate_size": 96},
    "qwen3_moe": _QWEN | {"head_dim": 32, "norm_topk_prob": True, "rope_parameters": YARN},
    "olmoe": {"num_experts": 8, "num_key_value_heads": 4},
    "gpt_oss": {"num_local_experts": 8, "sliding_window": 16, "rope_parameters": YARN | {"truncate": True}},
    "glm4_moe": _SHARED | _GROUPED | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    "deepseek_v2": _SHARED | _LATENT | {"rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
    "deepseek_v3": _SHARED | _GROUPED | _LATENT | {"scoring_func": "sigmoid"},
    "qwen3_5_moe_text": _QWEN
    | {
        "head_dim": 64,
        "shared_expert_intermediate_size": 64,
        "layer_types": ["linear_attention", "full_attention"],
        "full_attention_interval": 2,
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e3, "mrope_section": [3, 3, 2]},
    },
}


def random_model(family, **settings):
    """Every tensor is random, and large enough that a wrong place for it shows in the logits."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        family, **json.loads(json.dumps(_COMMON | SETTINGS.get(family, {}) | settings))
    )
    model = AutoModelForCausalLM.from_config(config).eval()
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 1 or "bias" in name:
            tensor.add_(0.2 * torch.randn_like(tensor))
        else:
            tensor.normal_(std=0.4 if "conv" in name else 0.06)
    return model


def tokenizer():
    vocabulary = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "he"]
    backend = Tokenizer(models.BPE({token: n for n, token in enumerate(vocabulary)}, [("h", "e")]))
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    specials = ["<|user|>", "<|observation|>", "[gMASK]"]  # the converter looks for them in GLM
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|endoftext|>", additional_special_tokens=specials
    )


def saved(folder, family, *, dtype=torch.float32, **settings):
    """Save a model and its tokenizer, and return the model."""
    model = random_model(family, **settings).to(dtype)
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return model


def add_mtp_layer(folder):
    """Give a GLM or Qwen3.5 folder an MTP layer, which is like its last layer but for the values."""
    config, tensors = (
        json.loads((folder / "config.json").read_text()),
        load_file(folder / "model.safetensors"),
    )
    is_glm = config["model_type"] == "glm4_moe"
    prefix = "model.layers.2." if is_glm else "mtp.layers.0."
    new = {prefix + name.partition("layers.1.")[2]: t for name, t in tensors.items() if "layers.1." in name}
    own = (
        [prefix + name for name in ("eh_proj", "enorm", "hnorm", "shared_head.norm")]
        if is_glm
        else [f"mtp.{name}" for name in ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")]
    )
    new |= {f"{name}.weight": torch.empty(256 if n else (256, 512)) for n, name in enumerate(own)}
    new = {name: torch.randn_like(tensor) * 0.06 for name, tensor in new.items()}
    save_file(tensors | new, folder / "model.safetensors", {"format": "pt"})
    config["num_nextn_predict_layers" if is_glm else "mtp_num_hidden_layers"] = 1
    (folder / "config.json").write_text(json.dumps(config))


@torch.no_grad()
def logits(model):
    return model(TOKENS).logits[0].float()


def token_errors(actual, expected):
    return (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
