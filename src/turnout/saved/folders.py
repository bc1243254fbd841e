"""Opening and writing the folder of a compressed, upcycled or distilled model.

Where a transformers config can describe the model, it is a transformers folder. Otherwise the weights
have a name that transformers does not look for, so that it cannot load them as something else.
"""

import re
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import SerializerFunctionWrapHandler, model_serializer
from torch import Tensor, nn

from turnout._files import open_tensors
from turnout._folder import Folder
from turnout._output import Output, is_gguf
from turnout._validation import Settings, formats_up_to, read_json
from turnout._version import __version__
from turnout.data.tokenizers import SavedTokenizer, restore_tokenizer
from turnout.model.config import DecoderConfig
from turnout.model.running import device_of, language_model, logit_error, use_kernels
from turnout.model.sizes import weight_bytes
from turnout.model.tensors import dtype_of, on_meta
from turnout.saved.decoder import SavedDecoder
from turnout.saved.devices import is_spread, place_like
from turnout.saved.models import Exported, Kept, Loading, SavedModel, check_utf8
from turnout.saved.weights import read_weights, write_weights
from turnout.surgery.changes import Changes, expert_shapes

_PROBE_TOKENS, _LARGEST_ERROR = 64, 1e-3  # reloading uses the same kernels, so the error is nearly always 0


class Description(Settings):
    """The contents of turnout.json. A transformers model keeps its config and tokenizer in other files."""

    format: Annotated[int, formats_up_to(2)] = 1
    version: str = __version__
    dtype: Literal["float32", "bfloat16", "float16"]
    decoder: DecoderConfig | None = None
    changes: Changes
    tokenizer: SavedTokenizer | None = None

    @model_serializer(mode="wrap")
    def _in_the_oldest_format(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Format 2 adds two of the decoder's settings. A model that uses neither stays in format 1."""
        contents = serialize(self)
        if self.decoder and (self.decoder.convolution or self.decoder.qk_norm):
            return contents | {"format": 2}
        for key in ("convolution", "qk_norm") if self.decoder else ():
            del contents["decoder"][key]
        return contents


def open_folder(name: str, loading: Loading) -> SavedModel:
    """Open a model or PEFT adapter, by folder or Hugging Face name, without loading its weights."""
    description = _description(name)
    if description and description.decoder:
        tokenizer, dtype = restore_tokenizer(description.tokenizer), getattr(torch, description.dtype)
        config, weights = description.decoder, _weights(name, description)
        return SavedDecoder(
            name=name, loading=loading, config=config, tokenizer=tokenizer, dtype=dtype, **weights
        )
    saved = open_transformers(name, loading, _tensor_names(Folder(Path(name)).weights))
    description = None if is_gguf(saved.base) else _description(saved.base)
    return saved.changed(**_weights(saved.base, description)) if description else saved


def open_gguf(name: str, loading: Loading) -> SavedModel:
    """Open a GGUF file. The import is lazy, as for `open_transformers`."""
    if not Path(name).exists():
        raise FileNotFoundError(f"there is no file {name}. A GGUF file on the Hub must be downloaded first")
    import_module("turnout.hf")  # without the library, this names the extra to install
    saved: SavedModel = import_module("turnout.saved.gguf").SavedGGUF.open_file(name, loading)
    return saved


def open_transformers(name: str, loading: Loading, tensor_names: Collection[str] = ()) -> Any:
    """Open a transformers model. The import is lazy, as that library is optional and slow to import."""
    try:
        import_module("turnout.hf")  # without the library, this names the extra to install
    except ModuleNotFoundError as error:
        if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not Path(name).parent.exists():
            raise  # it looks like a Hugging Face name
        if not Path(name).is_dir():
            advice = "If it is a Hugging Face name, install Turnout with its 'hf' extra"
            raise FileNotFoundError(f"there is no folder {name}. {advice}") from error
        if not any(Path(name).glob("*config.json")):
            raise FileNotFoundError(
                f"{name} is not a model: it holds no config.json and no checkpoint"
            ) from error
        raise
    base = str(import_module("turnout.hf.adapters").adapter_settings(name).get("base_model_name_or_path"))
    if is_gguf(base):
        if not Path(base).exists():
            raise FileNotFoundError(
                f"{name} adapts {base}, its base_model_name_or_path: there is no such file"
            )
        adapted: Any = open_gguf(base, loading)
        return adapted.with_adapter(name)
    return import_module("turnout.saved.transformers").SavedTransformersModel.open(
        name, loading, tensor_names
    )


def _tensor_names(path: Path) -> list[str]:
    if not path.is_file():
        return []
    with open_tensors(path) as file:
        return file.offset_keys()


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


def export(saved: SavedModel, output: Output) -> Exported:
    """Write a folder that stock transformers loads, or raise an error that says why it cannot."""
    meta_model, dtype = saved.meta_model(), saved.loading.chosen_dtype
    if saved.quantized_formats or saved.gguf_path:
        meta_model = on_meta(meta_model, dtype or saved.stored_dtype)
    if simplest(saved, meta_model)[1]:
        reason = "no config describes its layer sizes"
        raise ValueError(f"transformers cannot load {saved.name}, because {reason}: use turnout.load")
    if saved.quantized_formats and not dtype:
        advice = "unpack it with --dtype bfloat16, or use turnout.load"
        raise ValueError(f"cannot export {saved.name} as it is, because it is quantised: {advice}")
    check_utf8(output.path)
    saved.check_output(output.path, weight_bytes(meta_model))
    return saved.export(output.draft, partial(save_checked, output.draft))


def export_gguf(saved: SavedModel, output: Output, *, as_adapter: bool = False) -> Exported:
    """Write a file that llama.cpp runs, or raise an error that says why it cannot."""
    import_module("turnout.hf")
    writers = import_module("turnout.saved.gguf_export")
    exported: Exported = (writers.export_adapter if as_adapter else writers.export_gguf)(saved, output)
    return exported


def _shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in model.state_dict().items()}


def save_model(
    folder: Path,
    source: SavedModel,
    model: nn.Module,
    *,
    kept: Kept | None = None,
    for_transformers: bool = True,
) -> None:
    """Save a changed `model` into an empty folder, with all that `source`'s folder holds beside it.

    Without `for_transformers` the weights always go into Turnout's own file.
    """
    (source, changes), dtype = simplest(source, model), dtype_of(model)
    if for_transformers and not changes and source.save_stock(folder, model, kept or {}):
        return
    fields = {"dtype": str(dtype).removeprefix("torch."), "changes": changes}
    config_fields = source.save_all_but_weights(folder, model, kept or {})
    write_weights(Folder(folder).weights, model)
    description = Description.model_validate({**fields, **config_fields})
    Folder(folder).description.write_text(description.model_dump_json(indent=1) + "\n", encoding="utf-8")


def reload_checked(
    folder: Path, loading: Loading, model: nn.Module, probe: Tensor, *, scratch: Path | None = None
) -> nn.Module:
    """Load what `save_model` wrote, and check that it gives `model`'s logits on the same kernels.

    Given a folder for temporary files, `scratch`, the weights stay memory-mapped.
    """
    is_turnout_file = Folder(folder).weights.exists()
    device = torch.device("cpu") if is_spread(model) else device_of(model)
    loading = replace(loading, dtype=dtype_of(model), device=device, device_map=None)
    saved = open_folder(str(folder), loading)
    reloaded = saved.load() if is_turnout_file else saved.load_stock(probe, scratch)
    if is_spread(model):
        place_like(reloaded, model)
    for version in (model, reloaded):
        language_model(use_kernels(version)).drop_nothing()
    if not (error := logit_error(reloaded, model, probe[:, :_PROBE_TOKENS])) <= _LARGEST_ERROR:
        raise ValueError(f"the model's logits differ by {error:.1%} once reloaded: do not use it")
    return reloaded


def save_checked(folder: Path, source: SavedModel, model: nn.Module, probe: Tensor) -> nn.Module:
    """Save a model, and return it reloaded and checked."""
    save_model(folder, source, model)
    return reload_checked(folder, source.loading, model, probe)
