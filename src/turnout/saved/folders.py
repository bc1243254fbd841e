"""The folder of a model that Turnout has made from another.

Where a transformers config can describe the model, it is a transformers folder. Otherwise the weights
have a name that transformers does not look for, so that it cannot load them as something else.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, cast

import torch
from torch import Tensor, nn

from turnout._folder import Folder
from turnout._validation import FormatNumber, Settings, read_json
from turnout._version import __version__
from turnout.model.config import DecoderConfig
from turnout.model.running import dropping_nothing, embedding_of, logit_error
from turnout.saved.families import DecoderFamily, Family, TransformersFamily
from turnout.saved.models import Loading, SavedModel
from turnout.saved.tokenizers import SavedTokenizer, restore_tokenizer
from turnout.saved.weights import read_weights, write_weights
from turnout.surgery.changes import Changes, expert_shapes
from turnout.surgery.quantizing import on_kernels
from turnout.surgery.tensors import put, saved_tensors

_PROBE_TOKENS, _LARGEST_ERROR = 64, 1e-3  # the same kernels run both, so it is nearly always 0


class Description(Settings):
    """A transformers model has its config and tokenizer beside this, in their own files."""

    format: FormatNumber = 1
    version: str = __version__
    dtype: Literal["float32", "bfloat16", "float16"]
    decoder: DecoderConfig | None = None
    changes: Changes
    tokenizer: SavedTokenizer | None = None


def open_folder(name: str, loading: Loading) -> SavedModel:
    """A folder or a Hugging Face name. It may be a PEFT adapter."""
    description = _description(name)
    if description and description.decoder:
        tokenizer, dtype = restore_tokenizer(description.tokenizer), getattr(torch, description.dtype)
        return _described(
            name, name, DecoderFamily(description.decoder, tokenizer, dtype), loading, description
        )
    from turnout.hf.loading import Pretrained

    pretrained = Pretrained.open(
        name, trust_remote_code=loading.trust_remote_code, needs_head=loading.needs_head
    )
    family = TransformersFamily(pretrained)
    if description := _description(base := pretrained.base):
        return _described(name, base, family, loading, description)
    return SavedModel(name, family, loading)


def _description(name: str) -> Description | None:
    folder = Folder(Path(name))
    description, weights = folder.description, folder.weights
    if weights.is_file() and not description.is_file():
        raise FileNotFoundError(
            f"{name} holds {weights.name}, but not the {description.name} that describes it"
        )
    return read_json(Description, description) if description.is_file() else None


def _described(
    name: str, base: str, family: Family, loading: Loading, description: Description
) -> SavedModel:
    folder = Folder(Path(base))
    if not (weights := folder.weights).is_file():
        raise FileNotFoundError(
            f"{base} holds {folder.description.name}, but not the weights in {weights.name}"
        )
    return SavedModel(name, family, loading, description.changes, partial(read_weights, weights))


def simplest(family: Family, model: nn.Module) -> tuple[Family, Changes]:
    """The family takes the layers' shape into its config, if they all have one and it can."""
    if len(shapes := set(expert_shapes(model).values())) == 1:
        (shape,), (own, *_) = shapes, expert_shapes(family.skeleton()).values()
        candidate = family.resized(shape)
        is_comparable = shape != own and shape.top_k == own.top_k  # k may decide how a router is built
        if is_comparable and _shapes(skeleton := candidate.skeleton()) == _shapes(model):
            return candidate, Changes.between(skeleton, model)
    return family, Changes.between(family.skeleton(), model)


def _shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in model.state_dict().items()}


def save_checked(
    folder: Path, source: SavedModel, model: nn.Module, probe: Tensor, *, for_transformers: bool = True
) -> nn.Module:
    """Fill an empty folder, and give the model as it loads from there, once its logits have proved the same.

    Without `for_transformers` the weights always go into Turnout's own file.
    """
    _save(folder, source.family, model, for_transformers)
    in_one_file = Folder(folder).weights.exists()
    loading = replace(
        source.loading, dtype="auto", device_map=None if in_one_file else source.loading.device_map
    )
    saved = open_folder(str(folder), loading)
    if in_one_file:
        reloaded = saved.load()
    else:
        reloaded = cast(TransformersFamily, saved.family).stock(
            loading.chosen_device, loading.device_map, probe
        )
    for one in (model, reloaded):
        dropping_nothing(on_kernels(one))
    if not (error := logit_error(reloaded, model, probe[:, :_PROBE_TOKENS])) <= _LARGEST_ERROR:
        raise ValueError(
            f"the saved model's logits differ by {error:.1%} when it is loaded, so nothing was written"
        )
    return reloaded


def _save(folder: Path, family: Family, model: nn.Module, for_transformers: bool) -> None:
    (family, changes), dtype = simplest(family, model), embedding_of(model).weight.dtype
    own: dict[str, object] = {}
    if isinstance(family, DecoderFamily):
        own = {"decoder": family.config, "tokenizer": family.tokenizer.saved}
    elif isinstance(family, TransformersFamily):
        if for_transformers and not changes:
            stock, state = family.skeleton(dtype), model.state_dict()
            for names, _ in saved_tensors(stock):
                put(stock, names, state[names[0]])
            family.pretrained.save_weights(folder, stock)
            family.save(folder, dtype)
            return
        family.save(folder, dtype)
    write_weights(Folder(folder).weights, model)
    description = Description.model_validate(
        {"dtype": str(dtype).removeprefix("torch."), "changes": changes, **own}
    )
    Folder(folder).description.write_text(description.model_dump_json(indent=1) + "\n", encoding="utf-8")
