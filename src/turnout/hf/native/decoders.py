"""Describing the layers of those transformers families whose whole decoding step the kernel can run."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from turnout.formats.quantized import QuantizedTensor
from turnout.formats.rearranged import Reordered
from turnout.hf.attention import stock_attention
from turnout.hf.native.adapters import describe_linear, linear_parts
from turnout.hf.native.blocks import check_family, describe_block, describe_dense, form_of
from turnout.native import describe, structs
from turnout.native.calls import Stack
from turnout.native.describe import require

_ATTENTION_HELPERS = (
    *("apply_rotary_pos_emb", "rotate_half", "repeat_kv", "eager_attention_forward"),
    *("create_causal_mask", "create_sliding_window_causal_mask"),
)


def _by_layer_type(config: Any, layer: int) -> int | None:
    return config.sliding_window if config.layer_types[layer] == "sliding_attention" else None


class Family(NamedTuple):
    """What sets a family's layers apart, where their modules do not show it.

    Attributes:
        window: from (config, layer) to that layer's sliding window, if it has one.
        norms_each_head: whether QK-norm takes each head alone.
        repeats_angles: whether `rotary_emb` gives each angle twice, for both features of a pair.
        has_float32_logits: whether the routers' logits are float32 in a 16-bit model too.
    """

    window: Callable[[Any, int], int | None] = lambda config, layer: None
    feed_forward: str = "mlp"
    norms_each_head: bool = True
    repeats_angles: bool = True
    has_float32_logits: bool = False


FAMILIES = {
    "GraniteMoeModel": Family(feed_forward="block_sparse_moe", has_float32_logits=True),
    "MixtralModel": Family(lambda config, _: config.sliding_window),
    "Qwen2MoeModel": Family(_by_layer_type),
    "Qwen3MoeModel": Family(lambda config, _: config.sliding_window),
    "OlmoeModel": Family(norms_each_head=False),
    "GptOssModel": Family(_by_layer_type, repeats_angles=False),
    "Glm4MoeModel": Family(has_float32_logits=True),
}


def family_of(module: nn.Module) -> Family | None:
    kind = type(module)
    return FAMILIES.get(kind.__name__) if kind.__module__.startswith("transformers.") else None


def shared_code(model: Any) -> list[object]:
    """List the functions that attention looks up as it runs. Experiments often patch them."""
    names, implementation = vars(sys.modules[type(model).__module__]), stock_attention(model.config)
    registries = (ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS)
    return [*map(names.get, _ATTENTION_HELPERS), *(registry.get(implementation) for registry in registries)]


class DescribedModel(NamedTuple):
    """A described model.

    Attributes:
        blocks: the MoE blocks, in the order of `stack.sparse`.
        cache_dtype: that of the keys and values in a new KV cache.
    """

    family: Family
    stack: Stack
    blocks: list[nn.Module]
    d_model: int
    dtype: torch.dtype
    cache_dtype: torch.dtype


def describe_decoder(model: Any) -> DescribedModel:
    family, config = family_of(model), model.config
    require(family, f"its class has become {type(model).__name__}")
    assert family is not None
    require(len(model.layers) == config.num_hidden_layers, "its config names another number of layers")
    implementation = stock_attention(config)
    require(implementation in ("sdpa", "eager"), f"its attention is set to {implementation}")
    check_family(model, model.norm, "RMSNorm")
    layers = [_describe_layer(model, family, number) for number in range(len(model.layers))]
    stack = Stack(layers, _describe_norm(model, model.norm, config.hidden_size))
    blocks = [getattr(model.layers[number], family.feed_forward) for number in stack.sparse]
    weights = linear_parts(model.layers[0].self_attn.k_proj)[0].weight
    keys = weights.matrix if isinstance(weights, Reordered) else weights
    # Keys that come from int8 activations lose nothing more in float16, which is llama.cpp's choice too.
    is_rounded = isinstance(keys, QuantizedTensor) and keys.activations == "int8"
    cache_dtype = torch.float16 if is_rounded and keys.dtype == torch.float32 else keys.dtype
    return DescribedModel(family, stack, blocks, config.hidden_size, keys.dtype, cache_dtype)


def _describe_norm(model: Any, norm: Any, width: int) -> structs.Norm:
    check_family(model, norm, "RMSNorm")
    return structs.Norm(describe.vector(norm.weight, width), norm.variance_epsilon)


def _describe_layer(model: Any, family: Family, number: int) -> structs.Layer:
    layer, d_model = model.layers[number], model.config.hidden_size
    check_family(model, layer, "DecoderLayer")
    if form_of(module := getattr(layer, family.feed_forward)):
        feed_forward = describe_block(module, d_model)
    else:
        check_family(model, module, "MLP")
        feed_forward = structs.FeedForward(shared=describe_dense(module, d_model))
    return structs.Layer(
        _describe_norm(model, layer.input_layernorm, d_model),
        _describe_norm(model, layer.post_attention_layernorm, d_model),
        _describe_attention(model, family, number),
        feed_forward,
        getattr(layer, "residual_multiplier", 1),
    )


def _describe_attention(model: Any, family: Family, number: int) -> structs.Attention:
    module, config = model.layers[number].self_attn, model.config
    check_family(model, module, "Attention")
    require(module.layer_idx == number and module.is_causal, "its attention layers have been rearranged")
    require(not (module.training and module.attention_dropout), "it has dropout in training mode")
    d_model, d_head = config.hidden_size, module.head_dim
    heads, kv_heads = (len(linear_parts(p)[0].weight) // d_head for p in (module.q_proj, module.k_proj))
    require(heads == kv_heads * module.num_key_value_groups > 0, "its attention heads have been changed")
    window = family.window(config, number)
    require(window is None or window > 1, f"it has a sliding window of {window}")
    clip = None if family.norms_each_head else config.clip_qkv
    require(clip is None or clip > 0, f"it clips at {clip}")
    attention = structs.Attention(
        *(heads, kv_heads, d_head, window or 0, family.norms_each_head, module.scaling, clip or 0),
        query=describe_linear(module.q_proj, heads * d_head, d_model),
        key=describe_linear(module.k_proj, kv_heads * d_head, d_model),
        value=describe_linear(module.v_proj, kv_heads * d_head, d_model),
        output=describe_linear(module.o_proj, d_model, heads * d_head),
        sinks=describe.vector(getattr(module, "sinks", None), heads),
    )
    if hasattr(module, "q_norm") and getattr(module, "use_qk_norm", True):
        queries, keys = (1, 1) if family.norms_each_head else (heads, kv_heads)
        attention.query_norm = _describe_norm(model, module.q_norm, queries * d_head)
        attention.key_norm = _describe_norm(model, module.k_norm, keys * d_head)
    return attention
