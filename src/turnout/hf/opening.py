"""Loads a transformers model's config, class and tokenizer, by name or folder. No weights are read."""

import re
from collections.abc import Collection
from copy import deepcopy
from typing import Any

import torch
import transformers
from transformers import AutoTokenizer

from turnout.hf.config_json import any_encoding, config_of, read_settings
from turnout.hf.internals import class_built_by
from turnout.hf.quiet import quietly

_LOADERS = ("AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "AutoModelForImageTextToText", "AutoModel")


def open_config(name: str, trust_remote_code: bool) -> Any:
    """Load a model's config. Pass it on to `from_pretrained`, which opens fewer configs than this."""
    return config_of(read_settings(name, trust_remote_code), name, trust_remote_code)


def loader_for(config: Any, preferred_classes: list[str], *, trust_remote_code: bool = False) -> Any:
    """Choose the Auto class for a config. Its `auto_map` counts only where its code may run, or must."""
    loaders, auto_map = [getattr(transformers, name) for name in _LOADERS], getattr(config, "auto_map", {})
    # By loader, the name of the class that it builds.
    built = {loader: name for loader in loaders if (name := class_built_by(loader, config)) is not None}
    if trust_remote_code or not built or not type(config).__module__.startswith("transformers."):
        own = (loader for loader in loaders if loader.__name__ in auto_map)
        built |= {loader: auto_map[loader.__name__].rpartition(".")[2] for loader in own}
    if not built:
        raise ValueError(f"transformers cannot run a {config.model_type} model on text alone")
    return max(sorted(built, key=loaders.index), key=lambda loader: built[loader] in preferred_classes)


def best_fit(
    config: Any, preferred: list[str], tensor_names: Collection[str], name: str, trusted: bool
) -> tuple[Any, Any]:
    """Pick the Auto class whose model has the layers of these tensors. Return it, and the meta model.

    A multimodal family has a class for text alone, whose layers have other names.
    """
    layers = {match[0] for key in tensor_names if (match := re.match(r".*?\.\d+(?=\.)", key))}
    headless = class_built_by(transformers.AutoModel, config)
    classes: list[list[Any]] = [preferred, [], config.architectures or [], [headless]]
    best: tuple[int, Any, Any] = (-1, None, None)
    for loader in dict.fromkeys(loader_for(config, names, trust_remote_code=trusted) for names in classes):
        with quietly(f"cannot build {name}"), torch.device("meta"):
            model = loader.from_config(deepcopy(config), trust_remote_code=trusted)
        model.tie_weights()
        if (found := len(layers.intersection(dict(model.named_modules())))) > best[0]:
            best = (found, loader, model)
        if found == len(layers):
            break
    return best[1:]


def open_tokenizer(name: str, trust_remote_code: bool) -> Any:
    with quietly(f"cannot load the tokenizer of {name}"), any_encoding():
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    # Without its files, transformers builds a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise FileNotFoundError(f"{name} holds no tokenizer: save the model's tokenizer beside it")
    return tokenizer
