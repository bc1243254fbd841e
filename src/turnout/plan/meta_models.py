"""Read a model's `Shape` from the model itself, built on the meta device so that no weights are loaded."""

from collections import Counter
from collections.abc import Collection
from contextlib import suppress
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
from turnout.model.tensors import dtype_of
from turnout.observe.layers import WatchedLayer, unwrapped
from turnout.plan.scenario import VALUE_BYTES, Request
from turnout.plan.shape import MOST_EXPERTS, MOST_LAYERS, Attention, ExpertLayers, Shape, Split
from turnout.saved.models import Loading
from turnout.surgery.experts import bank_of
from turnout.train.config import merged, new_config
from turnout.train.presets import with_presets
from turnout.train.settings import read_settings


def model_shape(model: str | PathLike[str] | nn.Module, request: Request) -> Shape:
    if isinstance(model, nn.Module):
        return _shape(module := unwrapped(model), type(module).__name__, request, dtype_of(module))
    if not isinstance(model, str | PathLike):
        raise TypeError(f"a model is a name, a path or a torch.nn.Module, got {type(model).__name__}")
    folder = Folder(Path(name := fspath(model)))
    if is_gguf(name) or folder.checkpoint.exists() or folder.description.exists():
        return _saved_shape(name, request)
    from turnout.hf.adapters import adapter_settings

    adapter = {} if folder.path.is_file() else adapter_settings(name)
    if (base := str(adapter.get("base_model_name_or_path", name))) == name:
        return _config_shape(name, request)
    is_own = is_gguf(base) or Folder(Path(base)).description.exists()
    shape = (_saved_shape if is_own else _config_shape)(base, request)
    notes = [f"This plans {base}, without the adapter in {name}.", *shape.notes]
    return shape.model_copy(update={"name": name, "notes": notes})


def _saved_shape(name: str, request: Request) -> Shape:
    """Read the shape of a model on disk from its files' headers, with each tensor in its real format."""
    saved = open_model(name, Loading("cpu", trust_remote_code=request.trust_remote_code))
    if not is_gguf(name):
        return _shape(saved.meta_model(), name, request, saved.dtype)
    from turnout.gguf.families import FAMILIES

    unadapted = FAMILIES[saved.config.model_type].unadapted
    # Like llama.cpp, the native decoding step keeps its KV cache in 16 bits. Fine-tuning runs in bfloat16.
    shape = _shape(saved.meta_model(), name, request, torch.bfloat16, unadapted)
    return shape.model_copy(update={"saved_formats": saved.quantized_formats})


def _config_shape(name: str, request: Request) -> Shape:
    """Build a transformers model from its config. Its weights are never downloaded."""
    from turnout.hf import packed
    from turnout.hf.config_json import read_settings as read_config
    from turnout.hf.meta_model import meta_model_of

    limits = {"layers": MOST_LAYERS, "experts": MOST_EXPERTS}
    model, notes = meta_model_of(name, trust_remote_code=request.trust_remote_code, limits=limits)
    method = packed.method_of(settings := read_config(name, request.trust_remote_code))
    if method in packed.FORMATS and Folder(Path(name)).holds_model():
        with suppress(OSError, ValueError):  # the config alone still gives an estimate
            return _saved_shape(name, request)
    is_float32 = settings.get("dtype", settings.get("torch_dtype")) == "float32"
    shape = _shape(model, name, request, torch.float32 if is_float32 else torch.bfloat16)
    if method in packed.FORMATS and request.keeps_weights(is_quantized=False):
        shape = _as_published(shape, model, packed.FORMATS[method])
        notes.append("The weights' size is estimated from its quantization_config.")
    elif method and not request.weight_format:
        flag = "--workload decode" if method in packed.FORMATS else "--weight-format"
        notes.append(f"It is published in {method}, but planned unquantised: {flag} changes that.")
    return shape.model_copy(update={"notes": notes})


def _as_published(shape: Shape, model: Any, format: str) -> Shape:
    """Estimate a checkpoint's bytes: MXFP4 is for the experts alone, and FP8 also for the linear layers."""
    linears = {module for module in model.modules() if isinstance(module, nn.Linear)}
    in_fp8 = sum(map(parameters, linears - {model.get_output_embeddings()})) if format == "fp8" else 0
    unquantized = (shape.total_parameters or 0) - shape.routed_parameters - in_fp8
    experts = round(shape.routed_parameters * (1 if format == "fp8" else 4.25 / 8))
    size = experts + in_fp8 + round(unquantized * VALUE_BYTES[shape.dtype])
    saved = {"saved_bytes": size, "saved_expert_bytes": experts, "saved_formats": [format]}
    return shape.model_copy(update=saved)


def new_decoder_shape(file: str | None, preset: str | None, sizes: dict[str, Any], request: Request) -> Shape:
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
    return _shape(meta_model, name, request, torch.bfloat16).model_copy(update={"notes": [note]})


def _implied_by(sizes: dict[str, Any]) -> dict[str, Any]:
    """Derive the attention settings that `sizes` imply, to match a plan made without a vocabulary size."""
    implied: dict[str, Any] = {"mixers": ["latent"]} if "d_kv_latent" in sizes else {}
    if heads := sizes.get("heads"):
        implied["kv_heads"] = heads
        if sizes.get("d_model", 0) >= heads:
            implied["d_head"] = sizes["d_model"] // heads
    return implied


def _shape(
    model: nn.Module, name: str, request: Request, own_dtype: torch.dtype, unadapted: Collection[str] = ()
) -> Shape:
    """Count a model's sizes. `unadapted` names the linear layers that `turnout finetune` would skip."""
    found, active, d_model = _expert_layers(model)
    layers = [
        layer.model_copy(update={"count": count, "parameters": count * (layer.parameters or 0)})
        for layer, count in Counter(found).most_common()
    ]
    saved, dtype = _saved_sizes(model), request.dtype
    if request.keeps_weights(is_quantized=bool(saved)) and own_dtype == torch.float32:
        dtype = "float32"
    growths = language_model(model).cache_growth(getattr(torch, dtype))
    return Shape(
        name=name,
        total_parameters=parameters(model),
        active_parameters=active,
        d_model=d_model,
        layers=layers,
        attention=_attention(model, growths or []),
        cache=_pooled(growths) if growths else None,
        dtype=dtype,
        adapter_per_rank=_adapter(model, name, unadapted) if request.workload == "finetune" else None,
        context=language_model(model).trained_context,
        **saved,
    )


def _saved_sizes(model: nn.Module) -> dict[str, Any]:
    """Count the bytes of a quantised model's weights, as fields of `Shape`. Another model has none."""
    if not (packed := [weights for weights in model.parameters() if isinstance(weights, PackedWeights)]):
        return {}
    banks = (layer.module.get_submodule("experts") for layer in layers_in_use(model))
    return {
        "saved_bytes": weight_bytes(model),
        "saved_expert_bytes": sum(map(weight_bytes, banks)),
        "saved_formats": sorted({getattr(weights, "format", "MXFP4") for weights in packed}),
    }


def _adapter(model: nn.Module, name: str, unadapted: Collection[str]) -> Split:
    """Count a LoRA adapter of rank 1, on the parts that `turnout finetune` adapts by default."""
    if language_model(model).has_turnout_layers:
        raise ValueError(f"{name} is no transformers model, which LoRA needs: plan it with --workload train")
    from turnout.hf.lora_targets import parameters_per_rank

    whole = parameters_per_rank(model, ["attention", "experts", "mlp"], unadapted)
    experts = parameters_per_rank(model, ["experts"]) if layers_in_use(model) else 0
    return Split(experts, whole - experts)


def _expert_layers(model: nn.Module) -> tuple[list[ExpertLayers], int, int | None]:
    """Find each MoE layer's sizes, the model's active parameters, and the width of its hidden states."""
    if language_model(model).has_turnout_layers:
        found = layers_in_use(model)
    else:
        from turnout.hf.expert_sizes import text_layers, unwatched_layers

        if layers := [ExpertLayers(**sizes._asdict()) for sizes in unwatched_layers(model)]:
            idle = sum((layer.parameters or 0) - layer.active_parameters for layer in layers)
            return layers, parameters(model) - idle, layers[0].d_token
        found = text_layers(layers_in_use(model))
    width = next(map(_router_width, found)) if found else _embedding_width(model)
    return list(map(_layer_shape, found)), active_parameters(model), width


def _embedding_width(model: nn.Module) -> int | None:
    return next((one.embedding_dim for one in model.modules() if isinstance(one, nn.Embedding)), None)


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
