"""Builds a transformers model on the meta device from its config alone, to count its parameters."""

from collections.abc import Mapping
from importlib import import_module
from itertools import product
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from turnout.hf.adapters import adapter_settings
from turnout.hf.config_json import (
    LANGUAGE_PARTS,
    Settings,
    config_of,
    has_family,
    read_settings,
    runs_own_config,
)
from turnout.hf.opening import loader_for
from turnout.hf.quiet import quietly


def meta_model_of(name: str, *, trust_remote_code: bool, limits: Mapping[str, int]) -> tuple[Any, list[str]]:
    """Build the model of a config, which may be a file, and note how it differs from the published one.

    Quantisation is left out. `limits` caps each config integer whose name contains its key, since huge
    values make building slow.
    """
    base = name if Path(name).is_file() else str(adapter_settings(name).get("base_model_name_or_path", name))
    settings = _unquantized(read_settings(base, trust_remote_code))
    _check_limits(settings, limits, base)
    notes = []
    if not runs_own_config(settings, trust_remote_code) and (part := _known_part(settings)) is not settings:
        wrapper, settings, trust_remote_code = settings.get("model_type"), part, False
        notes.append(f"Only its language model is counted, as transformers does not have {wrapper!r}.")
    config = config_of(settings, base, trust_remote_code)
    try:
        with quietly(f"cannot build {base}"), torch.device("meta"):
            model = _built(config, trust_remote_code)
    except ValueError as error:
        # Some families have no default for a size, and fail far from the cause when it is left out.
        if isinstance(error.__cause__, TypeError) and (unset := _unset(config.get_text_config())):
            raise ValueError(f"{error}. These settings have no value: {', '.join(unset)}") from error
        raise
    if (named := config.architectures) and (built := type(model).__name__) not in named:
        notes.append(f"It is counted as {built}, where its config names {named[0]}.")
    elif hasattr(config, "auto_map") and not trust_remote_code:
        notes.append(f"It is counted as transformers' {type(model).__name__}. Its own code was not run.")
    if config.is_encoder_decoder:
        notes.append("Its KV cache is left out: an encoder-decoder's depends on two lengths.")
    return model, notes


def _unset(config: Any) -> list[str]:
    """List the settings of a config's own family that are None."""
    settings = vars(config) | (getattr(config, "rope_parameters", None) or {})
    own = (key for key in settings if not hasattr(PreTrainedConfig, key) and not key.startswith("_"))
    return [key for key in own if settings[key] is None and not key.endswith("_token_id")]


def _unquantized(settings: Settings) -> Settings:
    return {
        key: _unquantized(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if key != "quantization_config"
    }


def _check_limits(settings: Settings, limits: Mapping[str, int], name: str) -> None:
    for (key, value), (word, limit) in product(settings.items(), limits.items()):
        if isinstance(value, dict):
            _check_limits(value, {word: limit}, name)
        elif word in key and isinstance(value, int) and not -1 <= value <= limit:
            raise ValueError(f"{name} has {key} = {value:,}, and a plan takes at most {limit:,} {word}")


def _known_part(settings: Settings) -> Settings:
    """Find the outermost config that transformers has: the whole, or else that of its language model."""
    if has_family(settings):
        return settings
    parts = (_known_part(part) for key in LANGUAGE_PARTS if isinstance(part := settings.get(key), dict))
    return next(filter(has_family, parts), settings)


def _built(config: Any, trust_remote_code: bool) -> Any:
    """Build the class that the config names, or else the one that holds all its parts, towers included."""
    named = config.architectures or []
    if trust_remote_code and hasattr(config, "auto_map"):
        return loader_for(config, named, trust_remote_code=True).from_config(config, trust_remote_code=True)
    family = import_module(type(config).__module__.rpartition(".")[0] or type(config).__module__)
    exported = (name for name in getattr(family, "__all__", ()) if "Model" in name or "For" in name)
    classes = {
        name: cls
        for name in sorted(exported)
        if "PreTrained" not in name
        and getattr(cls := getattr(family, name), "config_class", None) is type(config)
    }
    if name := next((name for name in named if name in classes), None):
        return classes[name](config)
    try:
        loader = loader_for(config, [*named, *classes])
    except ValueError:
        if not classes:
            raise
        # No Auto class builds a model that speaks, or the text part of a multimodal one.
        return max(classes.values(), key=lambda cls: cls.can_generate())(config)
    return loader.from_config(config, trust_remote_code=False)
