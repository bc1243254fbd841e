"""Find the `Shape` of the model to plan for: saved, published, a new decoder, or given only by its sizes."""

import warnings
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from turnout._folder import Folder
from turnout._validation import reading
from turnout.plan.numbers import Numbers, flag_of
from turnout.plan.scenario import Dtype, Request
from turnout.plan.shape import Shape

if TYPE_CHECKING:
    from torch import nn


class Published(NamedTuple):
    name: str
    source: str
    numbers: dict[str, Any]
    missing: tuple[str, ...] = ()  # the numbers that a user may add


# The published sizes of some large models. What has no source is left out.
FRONTIER = {
    "mixtral-8x7b": Published(
        "Mixtral 8x7B",
        "its config.json, and arXiv:2401.04088",
        {"total_parameters": 46_702_792_704, "num_experts": 8, "top_k": 2}
        | {"depth": 32, "d_model": 4096, "d_hidden": 14_336, "heads": 32, "kv_heads": 8, "d_head": 128},
    ),
    "deepseek-v3": Published(
        "DeepSeek-V3",
        "its config.json, and arXiv:2412.19437. The MTP module is left out",
        {"total_parameters": 671_026_404_352, "num_experts": 256, "top_k": 8, "shared_experts": 1}
        | {"depth": 61, "dense_layers": 3, "d_model": 7168, "d_hidden": 2048}
        | {"heads": 128, "d_head": 128, "d_kv_latent": 512, "d_rotary": 64},
    ),
    "kimi-k3": Published(
        "Kimi K3",
        "its makers' figures, whose parameter counts are rounded",
        {"total_parameters": 2.8e12, "active_parameters": 104e9, "num_experts": 896, "top_k": 16}
        | {"depth": 93, "dense_layers": 1, "d_model": 7168, "d_latent": 3584, "d_hidden": 3072}
        | {"shared_experts": 2},
        ("heads", "kv_heads", "d_head", "d_kv_latent", "d_rotary", "window", "global_every"),
    ),
    "motif-3": Published(
        "Motif 3",
        "its makers' figures, whose parameter counts are rounded",
        {"total_parameters": 314e9, "active_parameters": 13.2e9, "num_experts": 384, "top_k": 8}
        | {"depth": 53, "dense_layers": 2, "d_model": 4096, "d_hidden": 1280, "shared_experts": 1}
        | {"heads": 80, "d_kv_latent": 512, "d_rotary": 64, "window": 129, "global_every": 4},
        ("d_head",),
    ),
}


def published(name: str) -> Published | None:
    """Look up a published model, ignoring case, spaces, hyphens and underscores."""
    by_name = {"mixtral": FRONTIER["mixtral-8x7b"]} | {_plain(key): model for key, model in FRONTIER.items()}
    return by_name.get(_plain(name))


def _plain(name: str) -> str:
    return name.lower().translate(dict.fromkeys(map(ord, " -_")))


def shape_of(
    model: "str | PathLike[str] | nn.Module | None",
    preset: str | None,
    sizes: dict[str, Any],
    request: Request,
) -> Shape:
    """Find the model's shape. torch and transformers are imported only if it has to be built."""
    given = _numbers(sizes).model_dump(exclude_unset=True, exclude_none=True)
    name = fspath(model) if isinstance(model, str | PathLike) else None
    is_settings = name is not None and name.lower().endswith(".toml")
    if is_settings or (model is None and (preset or "vocabulary" in given)):
        from turnout.plan.meta_models import new_decoder_shape

        return new_decoder_shape(name, preset, given, request)
    if model is None:
        return _numbers(given).shape("The model", request.dtype)
    if preset:
        raise ValueError("a preset describes a new model: pass it or a model, and not both")
    routing = [given.pop(key, None) for key in ("num_experts", "top_k")]
    if name is not None and (known := published(name)):
        folder = Folder(Path(name))
        if not (folder.config.exists() or folder.holds_model()):
            return _published_shape(known, given, request.dtype).with_routing(*routing)
        warnings.warn(f"this plans the model in ./{name}, and not the published {known.name}", stacklevel=1)
    if name is not None and not Path(name).exists() and ("/" not in name or name.lower().endswith(".json")):
        raise FileNotFoundError(
            f"there is no file or folder {name}. A model may also be a Hugging Face name, such as "
            f"owner/model, or one of {', '.join(FRONTIER)}"
        )
    if given:
        raise ValueError(_refusal(name or "the model", next(iter(given))))
    from turnout.plan.meta_models import model_shape

    return model_shape(model, request).with_routing(*routing)


def _numbers(sizes: dict[str, Any]) -> Numbers:
    with reading("cannot plan"):
        return Numbers.model_validate(sizes)


def _published_shape(known: Published, given: dict[str, Any], dtype: Dtype) -> Shape:
    """Build a published model's shape. `given` may only fill in sizes that were not published."""
    for key, value in given.items():
        if key not in known.missing and known.numbers.get(key) != value:
            raise ValueError(_refusal(known.name, key))
    shape = _numbers(known.numbers | given).shape(known.name, dtype)
    return shape.model_copy(update={"notes": [f"The sizes are from {known.source}."]})


def _refusal(name: str, key: str) -> str:
    return f"{flag_of(key)} does not apply to {name}: only --experts and --top-k can change it"
