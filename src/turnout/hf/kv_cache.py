"""Measures the size of a transformers model's KV cache, by running the model on the meta device."""

import warnings
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from turnout._sizes import CacheGrowth
from turnout.hf.quiet import quietly
from turnout.model.tensors import on_meta
from turnout.observe.layers import find_layers, has_moe_layers

_BLOCK = 128  # some families keep one entry for each block of tokens, of up to this many


@torch.no_grad()
def measured_growth(model: Any, dtype: torch.dtype) -> list[list[CacheGrowth]]:
    """Measure each layer's KV cache at two lengths. Past the longest sliding window it grows linearly."""
    meta_model = on_meta(model, dtype)
    for module in meta_model.modules():
        vars(module).pop("forward", None)  # a device_map's hook, which would move the tokens
    for layer in find_layers(meta_model) if has_moe_layers(meta_model) else ():
        # Skip the experts: they need real values, and cache nothing.
        layer.module.get_submodule("experts").forward = lambda tokens, *_, **__: tokens
    try:
        with quietly("the size of the KV cache is unknown"):
            meta_model.eval().set_attn_implementation("eager")
            # The load-balancing loss needs real values.
            vars(meta_model.config.get_text_config())["output_router_logits"] = False
            for module in meta_model.modules():
                # Some RoPE types read the positions' values, to choose their frequencies.
                if rope := getattr(module, "rope_type", None):
                    module.rope_type = dict.fromkeys(rope, "default") if isinstance(rope, dict) else "default"
            layers = _probe(meta_model, length := _BLOCK)
            if (widest := max(map(_window, layers), default=0)) > length:
                layers = _probe(meta_model, length := -(-widest // _BLOCK) * _BLOCK)
            doubled = _probe(meta_model, 2 * length)
    except ValueError as error:
        warnings.warn(str(error), stacklevel=1)
        return []
    return [_growth(*pair, length) for pair in zip(layers, doubled, strict=True)]


def _probe(meta_model: Any, length: int) -> list[Any]:
    output = meta_model(input_ids=torch.ones(1, length, dtype=torch.int64, device="meta"), use_cache=True)
    return next((value.layers for value in output.values() if isinstance(value, Cache)), [])


def _growth(layer: Any, doubled: Any, length: int) -> list[CacheGrowth]:
    size, twice = _bytes(vars(layer)), _bytes(vars(doubled))
    kept = max(_window(layer) - 1, 0)  # the last token of a window is the query
    windowed = _bytes({name: getattr(layer, name) for name in ("keys", "values")}) if kept else 0
    unbounded = CacheGrowth(2 * size - twice - windowed, (twice - size) / length, None)
    return [unbounded, CacheGrowth(0, windowed / kept, kept)] if kept else [unbounded]


def _window(layer: Any) -> int:
    return getattr(layer, "sliding_window", None) or 0


def _bytes(holder: object) -> int:
    if isinstance(holder, Tensor):
        return holder.nbytes if holder.dim() else 0
    return sum(map(_bytes, holder.values())) if isinstance(holder, dict) else 0
