"""Reads a config.json as publishers and editors write it, and finds its family in transformers."""

import json
from contextlib import AbstractContextManager
from copy import deepcopy
from pathlib import Path
from typing import Any

import transformers
from transformers import CONFIG_MAPPING, AutoConfig

from turnout.hf.internals import configs_read_by
from turnout.hf.quiet import quietly

Settings = dict[str, Any]
# Where multimodal models keep their language model's config.
LANGUAGE_PARTS = ("text_config", "llm_config", "language_config", "thinker_config")


def any_encoding() -> AbstractContextManager[None]:
    """Let transformers read configs with a byte-order mark or in UTF-16, inside a `with` block."""
    return configs_read_by(_parsed)


def _parsed(file: str) -> Settings:
    try:
        settings = json.loads(Path(file).read_bytes())
    except ValueError as error:  # transformers would not say where
        raise ValueError(f"{Path(file).name} is not valid JSON: {error}") from error
    if not isinstance(settings, dict):
        raise ValueError(f"{Path(file).name} must hold one JSON object")
    return settings


def read_settings(name: str, trust_remote_code: bool) -> Settings:
    """Read the config of a file, a folder or a Hugging Face name, and run none of its code."""
    is_local = Path(name).exists()
    if Path(name).is_dir() and not Path(name, "config.json").is_file():
        raise FileNotFoundError(f"{name} is not a model: it holds no config.json and no Turnout checkpoint")
    failure = f"cannot read {name}" if is_local else f"there is no folder {name}, and no model of that name"
    with quietly(failure), any_encoding():
        settings = transformers.PreTrainedConfig.get_config_dict(name)[0]
    if "model_type" not in settings and settings.keys() >= {"model", "training"}:
        raise FileNotFoundError(f"{name} has only a run's settings: its model is the checkpoint.safetensors")
    with quietly(f"cannot read the config of {name}"):
        return settings if runs_own_config(settings, trust_remote_code) else _for_transformers(settings)


def runs_own_config(settings: Settings, trust_remote_code: bool) -> bool:
    return trust_remote_code and "AutoConfig" in (settings.get("auto_map") or {})


def has_family(settings: Settings) -> bool:
    return str(settings.get("model_type")) in CONFIG_MAPPING


def _for_transformers(settings: Settings) -> Settings:
    """Restate a config, and those nested in it, for transformers' own classes."""
    restated = {
        key: _for_transformers(value) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in settings.items()
        # Any other attention is a package that the publisher had, or code to fetch from the Hub.
        if not key.endswith("attn_implementation") or value in ("eager", "sdpa")
        if not (key == "auto_map" and value is None)
    }
    family = None if has_family(settings) else _family_of_architecture(settings)
    return restated | {"model_type": family} if family else restated


def _family_of_architecture(settings: Settings) -> str | None:
    """Find the family of the class in `architectures`, as Kimi-K2 names DeepseekV3ForCausalLM there."""
    auto_map = settings.get("auto_map") or {}
    own = [path.rpartition(".")[2] for auto, path in auto_map.items() if auto.startswith("AutoModel")]
    for name in settings.get("architectures") or []:
        config_class = getattr(getattr(transformers, name, None), "config_class", None)
        # Unless its own code is that class too, the entry may be left over from a parent model.
        if config_class and (name in own or (not own and settings.get("model_type") == "kimi_k2")):
            return config_class.model_type
    return None


def config_of(settings: Settings, name: str, trust_remote_code: bool) -> Any:
    """Build the config object of `name`, as if its file held `settings`."""
    if not (has_family(settings) or runs_own_config(settings, trust_remote_code)):
        if "AutoConfig" in settings.get("auto_map", {}):
            raise ValueError(
                f"{name} needs code of its own: read that code, then pass --trust-remote-code to run it "
                "(in Python, trust_remote_code=True)"
            )
        if "model_type" not in settings:
            raise ValueError(f"{name} is not a transformers config: it has no model_type")
        raise ValueError(
            f"{name} has the model_type {settings['model_type']!r}, which transformers "
            f"{transformers.__version__} does not know: check its spelling, or upgrade transformers"
        )
    if trust_remote_code and Path(name).is_file():
        name = _home_of_code(Path(name), settings)
    with quietly(f"cannot read the config of {name}"), configs_read_by(lambda _: deepcopy(settings)):
        config = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    ignored = [key for key in LANGUAGE_PARTS if isinstance(vars(config).get(key), dict)]
    if ignored and "text_config" in config.sub_configs and "text_config" not in settings:
        # transformers would put its default language model in that one's place.
        raise ValueError(f"{name} has {ignored[0]}, where {config.model_type} needs text_config: rename it")
    return config


def _home_of_code(file: Path, settings: Settings) -> str:
    """Name the folder of a config's own code. transformers would take the file's path for a Hub name."""
    if file.name == "config.json":
        return str(file.parent)
    if any("--" not in path for path in settings.get("auto_map", {}).values()):  # "--" follows a Hub name
        raise ValueError(f"the code of {file} is in its model's folder: give that folder, and not the file")
    return str(file)
