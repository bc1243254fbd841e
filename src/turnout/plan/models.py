"""What is being planned: a saved model, a published one, one yet to be trained, or bare numbers."""

import warnings
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

from turnout._folder import Folder
from turnout._validation import reading
from turnout.plan.frontier import FRONTIER, Published, published
from turnout.plan.numbers import Numbers, flag_of
from turnout.plan.scenario import VALUE_BYTES
from turnout.plan.shape import Shape

if TYPE_CHECKING:
    from torch import nn

_ROUTING = ("num_experts", "top_k")


def shape_of(
    model: "str | PathLike[str] | nn.Module | None",
    preset: str | None,
    sizes: dict[str, Any],
    wide_format: str,
    trust_remote_code: bool,
) -> Shape:
    """Only what needs them waits for torch or transformers to load."""
    given = _numbers(sizes).model_dump(exclude_unset=True, exclude_none=True)
    name = fspath(model) if isinstance(model, str | PathLike) else None
    value_bytes = int(VALUE_BYTES[wide_format])
    is_settings = name is not None and name.lower().endswith(".toml")
    if is_settings or (model is None and (preset or "vocabulary" in given)):
        from turnout.plan.meta_models import new_decoder_shape

        return new_decoder_shape(name, preset, given, wide_format)
    if model is None:
        return _numbers(given).shape("The model", value_bytes)
    if preset:
        raise ValueError("a preset describes a new model: pass it or a model, and not both")
    routing = [given.pop(key, None) for key in _ROUTING]
    if name is not None and (known := published(name)):
        folder = Folder(Path(name))
        if not (folder.config.exists() or folder.holds_model()):
            return _published_shape(known, given, value_bytes).with_routing(*routing)
        warnings.warn(f"this plans the model in ./{name}, and not the published {known.name}", stacklevel=1)
    if name is not None and not Path(name).exists() and ("/" not in name or name.lower().endswith(".json")):
        raise FileNotFoundError(
            f"there is no file or folder {name}. A model may also be a Hugging Face name, such as "
            f"owner/model, or one of {', '.join(FRONTIER)}"
        )
    if given:
        raise ValueError(_refusal(name or "the model", next(iter(given))))
    from turnout.plan.meta_models import model_shape

    return model_shape(model, wide_format, trust_remote_code).with_routing(*routing)


def _numbers(sizes: dict[str, Any]) -> Numbers:
    with reading("cannot plan"):
        return Numbers.model_validate(sizes)


def _published_shape(known: Published, given: dict[str, Any], value_bytes: int) -> Shape:
    """Numbers may fill in what was not published."""
    for key, value in given.items():
        if key not in known.missing and known.numbers.get(key) != value:
            raise ValueError(_refusal(known.name, key))
    shape = _numbers(known.numbers | given).shape(known.name, value_bytes)
    return shape.model_copy(update={"notes": [f"The sizes are from {known.source}."]})


def _refusal(name: str, key: str) -> str:
    return f"{flag_of(key)} does not apply to {name}: only --experts and --top-k can change it"
