"""Measures the size of a transformers model's KV cache, by running the model on the meta device."""

import warnings
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from turnout._sizes import CacheGrowth
from turnout.hf.quiet import quietly
from turnout.model.tensors import on_meta

_BLOCK = 128  # some families keep one entry for each block of tokens, of up to this many


@torch.no_grad()
def measured_growth(model: Any, dtype: torch.dtype) -> list[list[CacheGrowth]]:
    """Measure each layer's KV cache, for text. If the model cannot run, warn and return nothing."""
    meta_model: Any = on_meta(model, dtype).eval()
    # The buffers too: MiniMax multiplies by some. Under a device map, `meta_model.to` would cast `model`.
    torch.nn.Module.to(meta_model, dtype)
    for name, module in meta_model.named_modules():
        _need_no_values(name, module)
    text_config = meta_model.config.get_text_config()
    vars(text_config)["output_router_logits"] = False  # the load-balancing loss needs real values
    # A multimodal model may look for images among the tokens' values. Its language model does not.
    inner = [part for part in meta_model.modules() if isinstance(part, PreTrainedModel)]
    for part in dict.fromkeys([meta_model, *(part for part in inner if part.config is text_config)]):
        try:
            with quietly("the size of the KV cache is unknown, as transformers cannot run this config"):
                return _measured(part)
        except ValueError as error:
            failure = str(error)
    warnings.warn(failure, stacklevel=1)
    return []


def _need_no_values(name: str, module: Any) -> None:
    """Keep a module from reading the values of tensors, which the meta device does not have."""
    vars(module).pop("forward", None)  # a device_map's hook, which would move the tokens
    if name.endswith(".experts"):  # they cache nothing
        module.forward = lambda tokens, *_, **__: tokens
    elif type(module).__name__ == "JetMoeTopKGating":  # it also chooses the attention's projections
        module.forward = partial(_all_to_first_expert, module)
    # Some RoPE types read the positions, to choose their frequencies.
    if rope := getattr(module, "rope_type", None):
        module.rope_type = dict.fromkeys(rope, "default") if isinstance(rope, dict) else "default"


def _all_to_first_expert(router: Any, tokens: Tensor) -> tuple[Any, ...]:
    pairs = len(tokens) * router.top_k
    order, counts = tokens.new_empty(pairs, dtype=torch.int64), [pairs] + [0] * (router.num_experts - 1)
    return order, order, tokens.new_empty(pairs), counts, router.layer(tokens)


def _measured(meta_model: Any) -> list[list[CacheGrowth]]:
    """Run the model at two lengths. Past the longest sliding window its KV cache grows linearly."""
    meta_model.set_attn_implementation("eager")
    layers = _probe(meta_model, length := _BLOCK)
    if (widest := max(map(_window, layers), default=0)) > length:
        layers = _probe(meta_model, length := -(-widest // _BLOCK) * _BLOCK)
    return [_growth(*pair, length) for pair in zip(layers, _probe(meta_model, 2 * length), strict=True)]


def _probe(meta_model: Any, length: int) -> list[dict[str, Any]]:
    """Run `length` tokens, and return the attributes of each layer's KV cache."""
    output = meta_model(input_ids=torch.ones(1, length, dtype=torch.int64, device="meta"), use_cache=True)
    cache: Any = next((value for value in output.values() if isinstance(value, Cache)), None)
    # MiniMax keeps the states of its linear attention beside the layers.
    layers = zip_longest(map(vars, getattr(cache, "layers", ())), getattr(cache, "linear_cache", ()))
    return [(layer or {}) | {"linear_cache": state} for layer, state in layers]


def _growth(layer: dict[str, Any], doubled: dict[str, Any], length: int) -> list[CacheGrowth]:
    size, twice = _bytes(layer), _bytes(doubled)
    kept = max(_window(layer) - 1, 0)  # the last token of a window is the query
    windowed = _bytes(layer["keys"]) + _bytes(layer["values"]) if kept else 0
    unbounded = CacheGrowth(2 * size - twice - windowed, (twice - size) / length, None)
    return [unbounded, CacheGrowth(0, windowed / kept, kept)] if kept else [unbounded]


def _window(layer: dict[str, Any]) -> int:
    return layer.get("sliding_window") or 0


def _bytes(holder: object) -> int:
    if isinstance(holder, Tensor):
        return holder.nbytes if holder.dim() else 0
    return sum(map(_bytes, holder.values())) if isinstance(holder, dict) else 0
