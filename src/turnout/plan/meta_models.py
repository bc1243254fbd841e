"""Read a model's `Shape` from the model itself, built on the meta device so that no weights are loaded."""

from collections import Counter
from itertools import chain
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import torch
from torch import nn

from turnout._folder import Folder
from turnout._output import is_gguf
from turnout._sizes import CacheGrowth
from turnout.data.tokenizers import tokenizer_named
from turnout.formats.quantized import PackedWeights
from turnout.loading import open_model
from turnout.model.config import DecoderConfig
from turnout.model.decoder import Decoder
from turnout.model.running import language_model
from turnout.model.sizes import active_parameters, layers_in_use, parameters, weight_bytes
from turnout.observe.layers import WatchedLayer, unwrapped
from turnout.plan.shape import MOST_EXPERTS, MOST_LAYERS, Attention, ExpertLayers, Shape
from turnout.saved.models import Loading
from turnout.surgery.experts import bank_of
from turnout.train.config import merged, new_config
from turnout.train.presets import with_presets
from turnout.train.settings import read_settings


def model_shape(model: str | PathLike[str] | nn.Module, dtype: str, trust_remote_code: bool) -> Shape:
    if isinstance(model, nn.Module):
        return _shape(unwrapped(model), type(unwrapped(model)).__name__, dtype)
    if not isinstance(model, str | PathLike):
        raise TypeError(f"a model is a name, a path or a torch.nn.Module, got {type(model).__name__}")
    folder = Folder(Path(name := fspath(model)))
    if is_gguf(name) or folder.checkpoint.exists() or folder.description.exists():
        saved = open_model(name, Loading("cpu", trust_remote_code=trust_remote_code))
        return _shape(saved.meta_model(), name, dtype)
    from turnout.hf.meta_model import meta_model_of

    limits = {"layers": MOST_LAYERS, "experts": MOST_EXPERTS}
    meta_model, notes = meta_model_of(name, trust_remote_code=trust_remote_code, limits=limits)
    return _shape(meta_model, name, dtype, *notes)


def new_decoder_shape(file: str | None, preset: str | None, sizes: dict[str, Any], dtype: str) -> Shape:
    """Find the shape of the decoder that `turnout train` would build from these settings."""
    overrides = {key: size for key, size in sizes.items() if key != "vocabulary"}
    if foreign := sorted(overrides.keys() - DecoderConfig.model_fields.keys()):
        raise ValueError(f"{foreign[0]} is no setting of Turnout's decoder, which is counted from its sizes")
    implied = {} if preset or file else _implied_by(overrides)
    given = merged(read_settings(Path(file)) if file else {}, {"model": implied | overrides})
    config = new_config(with_presets(given, preset=preset))
    decoder = config.decoder(f"{file} names a transformers model: plan that model, and not these settings")
    if overrides.keys() & {"num_experts", "top_k"} and not decoder.moe_layers:
        raise ValueError("this model is dense, so it has no experts to change")
    if (layers := decoder.depth + decoder.mtp_modules) > MOST_LAYERS:
        raise ValueError(f"a plan takes at most {MOST_LAYERS:,} layers, and this model has {layers:,}")
    vocabulary = sizes.get("vocabulary") or tokenizer_named(config.training.tokenizer).vocabulary
    with torch.device("meta"):
        meta_model = Decoder(decoder, vocabulary)
    name = file or (f"The {preset} preset" if preset else "The decoder")
    note = (
        f"It is Turnout's decoder with {decoder.depth} layers of width {decoder.d_model:,}, "
        f"{decoder.heads} heads of {decoder.d_head}, and a vocabulary of {vocabulary:,}."
    )
    return _shape(meta_model, name, dtype, note)


def _implied_by(sizes: dict[str, Any]) -> dict[str, Any]:
    """Derive the attention settings that `sizes` imply, to match a plan made without a vocabulary size."""
    implied: dict[str, Any] = {"mixers": ["latent"]} if "d_kv_latent" in sizes else {}
    if heads := sizes.get("heads"):
        implied["kv_heads"] = heads
        if sizes.get("d_model", 0) >= heads:
            implied["d_head"] = sizes["d_model"] // heads
    return implied


def _shape(model: nn.Module, name: str, dtype: str, *notes: str) -> Shape:
    found, active, d_model = _expert_layers(model)
    layers = [
        layer.model_copy(update={"count": count, "parameters": count * (layer.parameters or 0)})
        for layer, count in Counter(found).most_common()
    ]
    growths = language_model(model).cache_growth(getattr(torch, dtype))
    is_quantized = any(isinstance(parameter, PackedWeights) for parameter in model.parameters())
    return Shape(
        name=name,
        total_parameters=parameters(model),
        active_parameters=active,
        d_model=d_model,
        layers=layers,
        attention=_attention(model, growths or []),
        cache=_pooled(growths) if growths else None,
        context=language_model(model).trained_context,
        saved_bytes=weight_bytes(model) if is_quantized else None,
        notes=list(notes),
    )


def _expert_layers(model: nn.Module) -> tuple[list[ExpertLayers], int, int | None]:
    """Find each MoE layer's sizes, the model's active parameters, and the width of a router's input."""
    if language_model(model).has_turnout_layers:
        found = layers_in_use(model)
    else:
        from turnout.hf.expert_sizes import text_layers, unwatched_layers

        if layers := [ExpertLayers(**sizes._asdict()) for sizes in unwatched_layers(model)]:
            idle = sum((layer.parameters or 0) - layer.active_parameters for layer in layers)
            return layers, parameters(model) - idle, layers[0].d_token
        found = text_layers(layers_in_use(model))
    return list(map(_layer_shape, found)), active_parameters(model), next(map(_router_width, found), None)


def _layer_shape(layer: WatchedLayer) -> ExpertLayers:
    experts = layer.module.get_submodule("experts")
    is_stacked = not isinstance(experts, nn.ModuleDict)  # Switch keeps a module for each
    return ExpertLayers(
        num_experts=layer.num_experts,
        top_k=layer.top_k,
        d_token=bank_of(experts).w_out.shape[1] if is_stacked else _router_width(layer),
        parameters=parameters(experts),
    )


def _router_width(layer: WatchedLayer) -> int | None:
    return next((weight.shape[1] for weight in layer.router.parameters() if weight.dim() == 2), None)


def _pooled(layers: list[list[CacheGrowth]]) -> list[CacheGrowth]:
    """Sum the layers' KV cache sizes into one entry for each attention window."""
    by_window: dict[int | None, list[CacheGrowth]] = {}
    for growth in chain.from_iterable(layers):
        by_window.setdefault(growth.window, []).append(growth)
    return [
        CacheGrowth(sum(growth.state for growth in group), sum(growth.per_token for growth in group), window)
        for window, group in by_window.items()
    ]


def _attention(model: Any, growths: list[list[CacheGrowth]]) -> Attention | None:
    layers = sum(any(growth.per_token for growth in layer) for layer in growths)
    shape = language_model(model).attention_shape() if layers else None
    return Attention(layers=layers, **shape._asdict()) if shape else None
