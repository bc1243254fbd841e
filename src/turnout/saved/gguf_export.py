"""Exports a model of any origin as a GGUF file, and checks the file by running it."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from turnout._output import Output, check_space
from turnout.gguf.adapter import planned_adapter
from turnout.gguf.encoding import REPACKED, REQUANTIZED
from turnout.gguf.saving import planned
from turnout.gguf.tensors import Parent
from turnout.hf.export import meta_model_of, new_tokenizer
from turnout.model.running import device_of, logits_of, use_kernels
from turnout.model.tensors import dtype_of, put
from turnout.saved.decoder import SavedDecoder
from turnout.saved.gguf import SavedGGUF
from turnout.saved.models import Exported, Loading, SavedModel
from turnout.saved.transformers import SavedTransformersModel
from turnout.saved.translation import left_out_of, translate
from turnout.surgery.changes import expert_shapes

_PROBE_TOKENS = 32
_LARGEST_ERROR, _LARGEST_ROUNDED_ERROR = 1e-3, 0.2


class _Translated(NamedTuple):
    gguf_parent: Parent


@torch.no_grad()
def export_gguf(saved: SavedModel, output: Output) -> Exported:
    """Write the output's draft, or raise before any work with the reason why GGUF cannot hold the model."""
    dtype, left_out = saved.loading.chosen_dtype, []
    loading = Loading("cpu", trust_remote_code=saved.loading.trust_remote_code, activations="exact")
    # Weights are cast as they are written. Only merging an adapter gains from a cast before that.
    saved = saved.changed(
        loading=replace(loading, dtype=dtype or "auto") if getattr(saved, "adapter", None) else loading
    )
    if isinstance(saved, SavedDecoder):
        model, left_out = _loaded_decoder(saved), left_out_of(saved.config)
        plan = planned(*_translated(saved, model), dtype=dtype)
        check_space(output.path, plan.bytes)
    else:
        check_space(
            output.path, planned(saved, saved.meta_model(), dtype=dtype).bytes + saved.scratch_bytes()
        )
        plan = planned(saved, model := use_kernels(saved.load_mapped(output.scratch)), dtype=dtype)
    plan.write(output.draft)
    reloaded = SavedGGUF.open_file(str(output.draft), replace(loading, dtype=dtype_of(model)))
    error = checked_error(reloaded.load(), model, saved, dtype)
    return Exported(reloaded.config.model_type, error, left_out + plan.left_out)


def export_adapter(saved: SavedTransformersModel, output: Output) -> Exported:
    """Write the adapter alone, for a GGUF file of its base model. No weights of that are read."""
    in_base = saved.gguf.file.tensors if isinstance(saved, SavedGGUF) else {}
    try:
        plan = planned_adapter(
            saved.name, saved.structure, saved.updates, in_base, saved.loading.chosen_dtype
        )
    except ValueError as error:
        advice = "Pass --merge for a whole model"
        raise ValueError(f"a GGUF adapter cannot hold {saved.name}: {error}. {advice}") from error
    check_space(output.path, plan.bytes)
    plan.write(output.draft)
    return Exported(saved.config.model_type, 0.0, [])


@torch.no_grad()
def checked_error(loaded: nn.Module, model: nn.Module, saved: SavedModel, dtype: torch.dtype | None) -> float:
    """Raise unless a file, written in `dtype`, gives the logits of `model`, which was made from `saved`."""
    error = _typical_error(loaded, model, saved)
    is_converted = any(format in REPACKED | REQUANTIZED for format in saved.quantized_formats)
    is_rounded = is_converted or {dtype_of(model), dtype or torch.float32} != {torch.float32}
    if not error <= (_LARGEST_ROUNDED_ERROR if is_rounded else _LARGEST_ERROR):
        raise ValueError(f"the logits of {saved.name} differ by {error:.1%} once loaded as GGUF")
    return error


def _loaded_decoder(saved: SavedDecoder) -> Any:
    shapes = set(expert_shapes(saved.meta_model()).values())
    if saved.changes.states or len(shapes) > 1:
        raise ValueError(f"GGUF cannot hold {saved.name}: its layers differ, and llama.cpp needs them alike")
    model: Any = saved.load()
    model.config = saved.resized(*shapes).config if shapes else saved.config
    model.drop_nothing()
    return model


def _translated(saved: SavedDecoder, decoder: Any) -> tuple[_Translated, nn.Module]:
    """Give a decoder's weights to a transformers model, which only serves to be written."""
    definition = saved.tokenizer.saved.definition if saved.tokenizer.saved else None
    translation, tokenizer = translate(decoder), new_tokenizer(definition, saved.tokenizer.end_of_document)
    model = meta_model_of(translation, tokenizer, dtype_of(decoder))
    for name, weights in translation.weights.items():
        put(model, [name], weights)
    return _Translated(Parent(saved.name, model, tokenizer)), model


def _typical_error(model: nn.Module, reference: nn.Module, saved: SavedModel) -> float:
    """Measure the median token's relative logit error. Rounding gives a few tokens other experts."""
    tokens = torch.arange(min(_PROBE_TOKENS, saved.usual_context))[None] % saved.tokenizer.vocabulary
    actual, expected = (
        logits_of(one, tokens.to(device_of(one)))[0].float().cpu() for one in (model, reference)
    )
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)).median())
