"""Opening and writing the folder of a compressed, upcycled or distilled model.

Where a transformers config can describe the model, it is a transformers folder. Otherwise the weights
have a name that transformers does not look for, so that it cannot load them as something else.
"""

from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from turnout._folder import Folder
from turnout._validation import FormatNumber, Settings, read_json
from turnout._version import __version__
from turnout.data.tokenizers import SavedTokenizer, restore_tokenizer
from turnout.model.config import DecoderConfig
from turnout.model.running import language_model, logit_error, use_kernels
from turnout.saved.decoder import SavedDecoder
from turnout.saved.models import Exported, Loading, SavedModel
from turnout.saved.weights import read_weights, write_weights
from turnout.surgery.changes import Changes, expert_shapes

_PROBE_TOKENS, _LARGEST_ERROR = 64, 1e-3  # reloading uses the same kernels, so the error is nearly always 0


class Description(Settings):
    """The contents of turnout.json. A transformers model keeps its config and tokenizer in other files."""

    format: FormatNumber = 1
    version: str = __version__
    dtype: Literal["float32", "bfloat16", "float16"]
    decoder: DecoderConfig | None = None
    changes: Changes
    tokenizer: SavedTokenizer | None = None


def open_folder(name: str, loading: Loading) -> SavedModel:
    """Open a model or PEFT adapter, by folder or Hugging Face name, without loading its weights."""
    description = _description(name)
    if description and description.decoder:
        tokenizer, dtype = restore_tokenizer(description.tokenizer), getattr(torch, description.dtype)
        config, weights = description.decoder, _weights(name, description)
        return SavedDecoder(
            name=name, loading=loading, config=config, tokenizer=tokenizer, dtype=dtype, **weights
        )
    saved = open_transformers(name, loading)
    description = _description(saved.base)
    return saved.changed(**_weights(saved.base, description)) if description else saved


def open_transformers(name: str, loading: Loading) -> Any:
    """Open a transformers model. The import is lazy, as that library is optional and slow to import."""
    import_module("turnout.hf")  # without the library, this names the extra to install
    return import_module("turnout.saved.transformers").SavedTransformersModel.open(name, loading)


def _description(name: str) -> Description | None:
    folder = Folder(Path(name))
    description, weights = folder.description, folder.weights
    if weights.is_file() and not description.is_file():
        raise FileNotFoundError(f"{name} holds {weights.name}, but not the {description.name} describing it")
    return read_json(Description, description) if description.is_file() else None


def _weights(name: str, description: Description) -> dict[str, Any]:
    """Return the `SavedModel` fields that load the weights from Turnout's own file."""
    folder = Folder(Path(name))
    if not (path := folder.weights).is_file():
        raise FileNotFoundError(f"{name} holds {folder.description.name}, but not the weights in {path.name}")
    return {"changes": description.changes, "read": partial(read_weights, path)}


def simplest(source: SavedModel, model: nn.Module) -> tuple[SavedModel, Changes]:
    """Fit `source`'s config to a compressed `model`. Also return the changes that it cannot express."""
    if len(shapes := set(expert_shapes(model).values())) == 1:
        (shape,), (before, *_) = shapes, expert_shapes(source.structure).values()
        candidate = source.resized(shape)
        is_comparable = shape != before and shape.top_k == before.top_k  # k may decide how a router is built
        if is_comparable and _shapes(candidate.structure) == _shapes(model):
            source = candidate
    return source, Changes.between(source.structure, model)


def export(saved: SavedModel, out: Path) -> Exported:
    """Write a folder that stock transformers loads, or raise an error that says why it cannot."""
    if simplest(saved, saved.meta_model())[1]:
        reason = "it is quantised" if saved.changes.quantized else "no config describes its layer sizes"
        raise ValueError(f"transformers cannot load {saved.name}, because {reason}: use turnout.load")
    return saved.export(out)


def _shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in model.state_dict().items()}


def save_checked(
    folder: Path, source: SavedModel, model: nn.Module, probe: Tensor, *, for_transformers: bool = True
) -> nn.Module:
    """Save a model into an empty folder, reload it, check that the logits match, and return the reloaded one.

    Without `for_transformers` the weights always go into Turnout's own file.
    """
    _save(folder, source, model, for_transformers)
    is_turnout_file = Folder(folder).weights.exists()
    device_map = None if is_turnout_file else source.loading.device_map
    saved = open_folder(str(folder), replace(source.loading, dtype="auto", device_map=device_map))
    reloaded = saved.load() if is_turnout_file else saved.load_stock(probe)
    for version in (model, reloaded):
        language_model(use_kernels(version)).drop_nothing()
    if not (error := logit_error(reloaded, model, probe[:, :_PROBE_TOKENS])) <= _LARGEST_ERROR:
        raise ValueError(f"the model's logits differ by {error:.1%} once reloaded, so nothing was written")
    return reloaded


def _save(folder: Path, source: SavedModel, model: nn.Module, for_transformers: bool) -> None:
    (source, changes), dtype = simplest(source, model), language_model(model).embedding.weight.dtype
    if for_transformers and not changes and source.save_stock(folder, model):
        return
    fields = {"dtype": str(dtype).removeprefix("torch."), "changes": changes}
    config_fields = source.save_config(folder, dtype)
    write_weights(Folder(folder).weights, model)
    description = Description.model_validate({**fields, **config_fields})
    Folder(folder).description.write_text(description.model_dump_json(indent=1) + "\n", encoding="utf-8")
