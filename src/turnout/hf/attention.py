"""An attention implementation for transformers that trains on Turnout's CPU kernel.

It stands in for "sdpa" or "eager", takes their masks, and hands them every call that it cannot serve.
"""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from turnout._binding import DTYPE_CODES
from turnout._library import can_bypass_torch, missing_kernel
from turnout.hf.internals import attention_implementation, set_attention_implementation
from turnout.kernels.attention import self_attention

_PREFIX = "turnout_"
# Some other families decide what their attention computes by the implementation's name.
_FAMILIES = {
    "deepseek_v2", "deepseek_v3", "ernie4_5_moe", "glm4_moe", "gpt_oss", "granite", "granitemoe",
    "granitemoehybrid", "granitemoeshared", "lfm2_moe", "llama", "minimax_m2", "mistral", "mixtral",
    "nemotron_h", "olmoe", "phimoe", "qwen2", "qwen2_moe", "qwen3", "qwen3_5_moe_text", "qwen3_moe",
    "qwen3_next",
}  # fmt: skip


def register_attention() -> None:
    for stock in ("sdpa", "eager"):
        AttentionInterface.register(_PREFIX + stock, partial(attention_forward, stock))
        AttentionMaskInterface.register(_PREFIX + stock, ALL_MASK_ATTENTION_FUNCTIONS[stock])


def stock_attention(config: Any) -> str:
    """Name the implementation that a config has, or that Turnout's stands in for."""
    return str(attention_implementation(config)).removeprefix(_PREFIX)


def uses_native_attention(config: Any) -> bool:
    return str(attention_implementation(config)).startswith(_PREFIX)


def use_native_attention(model: nn.Module) -> list[Any]:
    """Switch a model of a known family, if the kernel can run it. Return the configs that changed."""
    switched: list[Any] = []
    if missing_kernel() or not all(weights.is_cpu for weights in model.parameters()):
        return switched
    for config in (vars(module).get("config") for module in model.modules()):
        family = getattr(config, "model_type", None)
        usual = "eager" if family == "gpt_oss" else "sdpa"  # elsewhere, eager attention was someone's choice
        is_known = family in _FAMILIES and type(config).__module__.startswith("transformers.")
        if is_known and attention_implementation(config) == usual:
            set_attention_implementation(config, _PREFIX + usual)
            switched.append(config)
    return switched


def attention_forward(
    stock: str, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """The argument names are transformers'."""
    mask, sinks, is_causal = attention_mask, options.get("s_aux"), options.get("is_causal")
    is_plain = not (
        options.get("dropout") or options.get("output_attentions", module.config.output_attentions)
    )
    is_plain &= options.get("softcap") is None and options.get("position_bias") is None
    is_plain &= _fits(query, key, value, mask, sinks)
    if is_plain and mask is None:
        is_plain = stock == "sdpa" and bool(
            getattr(module, "is_causal", True) if is_causal is None else is_causal
        )
    elif is_plain and mask.is_floating_point():  # it may also hold biases
        is_plain = bool(((mask == 0) | (mask <= torch.finfo(mask.dtype).min)).all())
        mask = mask == 0
    if not is_plain:
        eager: Any = vars(sys.modules[type(module).__module__]).get("eager_attention_forward")
        function = ALL_ATTENTION_FUNCTIONS.get_interface(stock, eager)
        return function(module, query, key, value, attention_mask, **options)
    scale = query.shape[-1] ** -0.5 if options.get("scaling") is None else options["scaling"]
    return self_attention(query, key, value, scale, None if mask is None else mask[:, 0], sinks), None


def _fits(query: Tensor, key: Tensor, value: Tensor, mask: Any, sinks: Tensor | None) -> bool:
    """Whether these are whole sequences on the CPU, with no KV cache before them."""
    if not (can_bypass_torch((query, key, value, mask, sinks)) and query.is_cpu) or missing_kernel():
        return False
    batch, heads, length, d_key = query.shape
    if key.shape != (*value.shape[:3], d_key) or (len(key), key.shape[2]) != (batch, length):
        return False
    has_mask = mask is None or mask.shape in ((1, 1, length, length), (batch, 1, length, length))
    has_mask &= mask is None or mask.dtype == torch.bool or mask.is_floating_point()
    has_sinks = sinks is None or sinks.shape == (heads,)
    is_known = value.dtype in DTYPE_CODES and query.numel() > 0 and heads % key.shape[1] == 0
    return is_known and has_mask and has_sinks
