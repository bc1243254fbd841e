"""Loads a transformers model's config, class and tokenizer, by name or folder. No weights are read."""

from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoTokenizer

from turnout.hf.adapters import adapter_settings
from turnout.hf.internals import class_built_by
from turnout.hf.quiet import quietly

_LOADERS = ("AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "AutoModelForImageTextToText", "AutoModel")


def meta_model_of(name: str, *, trust_remote_code: bool, limits: Mapping[str, int]) -> Any:
    """Build a model on the meta device from its config alone, which may be a file. Quantisation is left out.

    `limits` caps each config integer whose name contains its key, since huge values make building slow.
    """
    base = name if Path(name).is_file() else str(adapter_settings(name).get("base_model_name_or_path", name))
    config = open_config(base, trust_remote_code, limits)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    with quietly(f"cannot build {base}"), torch.device("meta"):
        loader = loader_for(config, config.architectures or [])
        return loader.from_config(config, trust_remote_code=trust_remote_code)


def _check_limits(settings: Mapping[str, Any], limits: Mapping[str, int], name: str) -> None:
    for (key, value), (word, limit) in product(settings.items(), limits.items()):
        if isinstance(value, dict):
            _check_limits(value, {word: limit}, name)
        elif word in key and isinstance(value, int) and not -1 <= value <= limit:
            raise ValueError(f"{name} has {key} = {value:,}, and a plan takes at most {limit:,} {word}")


def open_config(name: str, trust_remote_code: bool, limits: Mapping[str, int] | None = None) -> Any:
    is_local = Path(name).exists()
    if Path(name).is_dir() and not Path(name, "config.json").is_file():
        raise FileNotFoundError(f"{name} is not a model: it holds no config.json and no Turnout checkpoint")
    failure = f"cannot read {name}" if is_local else f"there is no folder {name}, and no model of that name"
    with quietly(failure):
        settings = dict(transformers.PreTrainedConfig.get_config_dict(name)[0])
    _check_limits(settings, limits or {}, name)
    family = settings.get("model_type")
    if family is None and settings.keys() >= {"model", "training"}:
        raise FileNotFoundError(f"{name} has only a run's settings: its model is the checkpoint.safetensors")
    if family not in transformers.CONFIG_MAPPING and not (trust_remote_code and "auto_map" in settings):
        if "auto_map" in settings:
            raise ValueError(
                f"{name} needs code of its own: read that code, then pass --trust-remote-code to run it "
                "(in Python, trust_remote_code=True)"
            )
        version = transformers.__version__
        raise ValueError(f"{name} has the model_type {family!r}, which transformers {version} does not know")
    with quietly(f"cannot read the config of {name}"):
        return AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)


def loader_for(config: Any, preferred_classes: list[str]) -> Any:
    built = {}  # by loader, the name of the class that it builds
    for loader in (getattr(transformers, name) for name in _LOADERS):
        if loader.__name__ in getattr(config, "auto_map", {}):
            built[loader] = config.auto_map[loader.__name__].rpartition(".")[2]
        elif (name := class_built_by(loader, config)) is not None:
            built[loader] = name
    if built:
        return max(built, key=lambda loader: built[loader] in preferred_classes)
    raise ValueError(f"transformers cannot run a {config.model_type} model on text alone")


def open_tokenizer(name: str, trust_remote_code: bool) -> Any:
    with quietly(f"cannot load the tokenizer of {name}"):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    # Without its files, transformers builds a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise FileNotFoundError(f"{name} holds no tokenizer: save the model's tokenizer beside it")
    return tokenizer
