"""PEFT adapters: reading their config, and loading them onto their base model."""

import json
from pathlib import Path
from typing import Any

from transformers.utils.peft_utils import find_adapter_config_file

from turnout.hf.quiet import quietly


def adapter_settings(name: str) -> dict[str, Any]:
    """Read a PEFT adapter's config. It is empty for a model that is not an adapter."""
    if Path(name).is_file():
        raise ValueError(f"{name} is a file: a model is a folder, or a Hugging Face name")
    with quietly(f"there is no folder {name}, and no model of that name"):
        adapter = find_adapter_config_file(name)
    if adapter is None:
        return {}
    with quietly(f"cannot read {adapter}"):
        settings = dict(json.loads(Path(adapter).read_text(encoding="utf-8-sig")))
    if settings.get("num_virtual_tokens"):
        method = settings.get("peft_type")
        raise ValueError(f"{name} is a {method} adapter: its added tokens cannot be audited")
    if not settings.get("base_model_name_or_path"):
        raise ValueError(f"{adapter} does not name the model that it adapts, in base_model_name_or_path")
    return settings


def adapted_classes(adapter: dict[str, Any], config: Any) -> list[str]:
    """Name the model classes that suit an adapter: its keys are those of the class it was trained on."""
    trained_on = (adapter.get("auto_mapping") or {}).get("base_model_class")
    return [trained_on] if trained_on else config.architectures or []
