"""Convert a Turnout decoder's config and weights to transformers' Mixtral or DeepSeek-V3."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from turnout.formats.rearranged import rows_of
from turnout.hf.export import Translation
from turnout.model.block import DenseFFN
from turnout.model.config import DecoderConfig
from turnout.model.decoder import Decoder
from turnout.model.norm import EPSILON

Weights = Iterator[tuple[str, Tensor]]

_PLAIN = {"streams": 1, "activation": "swiglu", "d_latent": None, "global_every": None}
_PLAIN |= {"convolution": 0, "qk_norm": False}


def translate(model: Decoder) -> Translation:
    """Convert a decoder for export. Its MTP modules and any expert capacity limit are left out."""
    config = model.config
    if set(config.mixers) == {"attention"}:
        model_type, settings, block_weights = "mixtral", _mixtral_settings(config), _mixtral_block
    elif set(config.mixers) == {"latent"}:
        model_type, settings, block_weights = "deepseek_v3", _deepseek_settings(config), _deepseek_block
    else:
        raise _refusal(f"transformers has no such model with the mixers {', '.join(config.mixers)}")
    settings |= {
        "vocab_size": model.head.out_features,
        "hidden_size": config.d_model,
        "num_hidden_layers": config.depth,
        "num_attention_heads": config.heads,
        "num_experts_per_tok": config.top_k,
        "max_position_embeddings": config.context,
        "rms_norm_eps": EPSILON,
        "rope_parameters": {"rope_type": "default", "rope_theta": config.rope_base},
        "tie_word_embeddings": False,
    }
    weights: dict[str, Any] = {
        "model.embed_tokens.weight": model.embedding.weight,
        "model.norm.weight": model.norm.weight,
        "lm_head.weight": model.head.weight,
    }
    blocks: Any = model.blocks
    for layer, block in enumerate(blocks):
        prefix = f"model.layers.{layer}."
        weights[prefix + "input_layernorm.weight"] = block.mixer_norm.weight
        weights[prefix + "post_attention_layernorm.weight"] = block.ffn_norm.weight
        weights |= {prefix + name: weight for name, weight in block_weights(block)}
    # Copies, because safetensors refuses tensors that share memory.
    copies = {name: weight.detach().clone() for name, weight in weights.items()}
    return Translation(model_type, settings, copies)


def left_out_of(config: DecoderConfig) -> list[str]:
    return [name for name in ("mtp_modules", "capacity_factor") if getattr(config, name)]


def _mixtral_settings(config: DecoderConfig) -> dict[str, Any]:
    _require("Mixtral", config.model_dump(), **_PLAIN, dense_layers=0, router="top_k", shared_experts=0)
    router = _router_of(config)
    facts = {"renormalize": router.renormalize, "selection_bias": router.selection_bias is not None}
    _require("Mixtral", facts, renormalize=True, selection_bias=False)
    return {
        "head_dim": config.d_head,
        "num_key_value_heads": config.kv_heads,
        "sliding_window": config.window,
        "intermediate_size": config.d_hidden,
        "num_local_experts": config.num_experts,
    }


def _mixtral_block(block: Any) -> Weights:
    mixer = block.mixer
    sizes = [count * mixer.d_head for count in (mixer.heads, mixer.kv_heads, mixer.kv_heads)]
    for name, weight in zip("qkvo", (*_split(mixer.qkv.weight, sizes), mixer.out.weight), strict=True):
        yield f"self_attn.{name}_proj.weight", weight
    yield from _routed(block.ffn)


def _deepseek_settings(config: DecoderConfig) -> dict[str, Any]:
    _require("DeepSeek-V3", config.model_dump(), **_PLAIN, window=None, router="sigmoid")
    router = _router_of(config)
    if not config.shared_experts or config.num_experts < 2 * router.groups:
        raise _refusal("transformers' DeepSeek-V3 needs a shared expert, and two experts in each group")
    return {
        "num_key_value_heads": config.heads,
        "q_lora_rank": config.d_query_latent,
        "kv_lora_rank": config.d_kv_latent,
        "qk_nope_head_dim": config.d_head,
        "qk_rope_head_dim": config.d_rotary,
        "v_head_dim": config.d_head,
        "rope_interleave": True,
        "first_k_dense_replace": config.dense_layers,
        "intermediate_size": config.d_dense,
        "moe_intermediate_size": config.d_hidden,
        "n_routed_experts": config.num_experts,
        "n_shared_experts": config.shared_experts,
        "n_group": router.groups,
        "topk_group": router.top_groups,
        "routed_scaling_factor": float(router.scale),
        "norm_topk_prob": bool(router.renormalize),
        "num_nextn_predict_layers": 0,
        # transformers assumes these, but llama.cpp and vLLM read them, and would route by softmax.
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "moe_layer_freq": 1,
    }


def _deepseek_block(block: Any) -> Weights:
    mixer, ffn = block.mixer, block.ffn
    queries = _interleaved(mixer.query_up.weight, mixer.d_rotary, mixer.heads)
    if hasattr(mixer.query_down, "weight"):
        yield "self_attn.q_a_proj.weight", mixer.query_down.weight
        yield "self_attn.q_a_layernorm.weight", mixer.query_norm.weight
        yield "self_attn.q_b_proj.weight", queries
    else:
        yield "self_attn.q_proj.weight", queries
    yield "self_attn.kv_a_proj_with_mqa.weight", _interleaved(mixer.kv_down.weight, mixer.d_rotary)
    yield "self_attn.kv_a_layernorm.weight", mixer.kv_norm.weight
    yield "self_attn.kv_b_proj.weight", mixer.kv_up.weight
    yield "self_attn.o_proj.weight", mixer.out.weight
    if isinstance(ffn, DenseFFN):
        yield from _gated("mlp", ffn.up.weight, ffn.down.weight)
        return
    yield from _routed(ffn)
    yield from _gated("mlp.shared_experts", ffn.shared.w_in[0], ffn.shared.w_out[0])
    bias = ffn.router.selection_bias
    yield "mlp.gate.e_score_correction_bias", torch.zeros(ffn.num_experts) if bias is None else bias


def _interleaved(weight: Tensor, d_rotary: int, heads: int = 1) -> Tensor:
    """Reorder the RoPE rows into adjacent pairs, as DeepSeek's checkpoints and inference servers expect."""
    plain, rotary = torch.arange(len(weight)).view(heads, -1).tensor_split([-d_rotary], 1)
    return rows_of(weight, torch.cat([plain, torch.stack(rotary.chunk(2, 1), 2).flatten(1)], 1).flatten())


def _split(weight: Tensor, sizes: list[int]) -> list[Tensor]:
    """Split the rows, which stay packed if they are."""
    return [rows_of(weight, rows) for rows in torch.arange(len(weight)).split(sizes)]


def _routed(moe: Any) -> Weights:
    yield "mlp.gate.weight", moe.router.weight
    yield "mlp.experts.gate_up_proj", moe.experts.w_in
    yield "mlp.experts.down_proj", moe.experts.w_out


def _gated(prefix: str, w_in: Tensor, w_out: Tensor) -> Weights:
    for name, weight in zip(
        ("gate", "up", "down"), (*_split(w_in, [len(w_in) // 2] * 2), w_out), strict=True
    ):
        yield f"{prefix}.{name}_proj.weight", weight


def _router_of(config: DecoderConfig) -> Any:
    with torch.device("meta"):
        return config.new_moe().router


def _require(family: str, actual: dict[str, Any], **expected: object) -> None:
    for name, value in expected.items():
        if actual[name] != value:
            raise _refusal(f"this model has {name} = {actual[name]!r}, which transformers' {family} lacks")


def _refusal(reason: str) -> ValueError:
    return ValueError(f"{reason}. The presets mixtral and deepseek-v3 can be exported")
