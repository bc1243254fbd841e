"""Reading a run's settings from a file and from KEY=VALUE pairs, and merging them with a preset's."""

import difflib
import json
import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from turnout._units import parse_count
from turnout._validation import Settings, reading
from turnout.model.config import DecoderConfig
from turnout.train.config import BUDGETS, BalanceConfig, Overrides, RunConfig, TrainingConfig, merged
from turnout.train.presets import with_presets

_SECTIONS: dict[str, type[Settings]] = {
    "model": DecoderConfig,
    "training": TrainingConfig,
    "balance": BalanceConfig,
}
_SECTION_OF = {key: section for section, schema in _SECTIONS.items() for key in schema.model_fields}
_ABBREVIATIONS = {"lr": "learning_rate", "wd": "weight_decay"}
_TABLES = ("router_options", "domain_weights", "custom_loss_options")


def read_settings(path: Path) -> Overrides:
    """Read and validate a TOML file or a run's config.json, and return only the keys that it sets."""
    parse, kind = (json.loads, "JSON") if path.suffix.lower() == ".json" else (tomllib.loads, "TOML")
    with reading(path):
        try:
            given = parse(path.read_text(encoding="utf-8-sig"))
        except (tomllib.TOMLDecodeError, json.JSONDecodeError) as error:
            raise ValueError(f"{path} is not valid {kind}: {error}") from error
        try:
            RunConfig.model_validate(given)
        except ValidationError as error:
            # Whether the values fit together shows only when the flags have been added.
            if any(fault["type"] != "value_error" for fault in error.errors()):
                raise
    if kind == "TOML":  # a run's config.json also has the `steps` that followed from its budget
        _check_one_budget(given.get("training", {}))
    return given


def _check_one_budget(training: Mapping[str, Any]) -> None:
    if len(budgets := [name for name in BUDGETS if training.get(name) is not None]) > 1:
        raise ValueError(f"{' and '.join(budgets)} both set the length of the run: give one of them")


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse each KEY=VALUE. A value is read as in TOML, "none" unsets it, and any other word is text."""
    values: dict[str, Any] = {}
    for assignment in assignments:
        key, is_assignment, text = (part.strip() for part in assignment.partition("="))
        if not (key and is_assignment and text):
            raise ValueError(f"--set takes KEY=VALUE, such as top_k=4, got {assignment!r}")
        values[key] = _value_of(key, text)
    return values


def _value_of(key: str, text: str) -> Any:
    section, name, entry = _place_of(key)
    if (
        text.lower() in ("none", "null")
        and not entry
        and _SECTIONS[section].model_fields[name].default is None
    ):
        return None
    if name == "tokens":
        return parse_count(text, name)
    with suppress(tomllib.TOMLDecodeError):
        return tomllib.loads(f"value = {text.lower() if text in ('True', 'False') else text}")["value"]
    with suppress(ValueError):
        return float(text)  # such as .01, which TOML lacks
    return text


def _place_of(key: str) -> tuple[str, str, str]:
    """Split a key such as "top_k" or "model.router_options.groups" into its section, name and table entry."""
    first, _, rest = key.partition(".")
    name, _, entry = (rest if first in _SECTIONS else key).partition(".")
    if name not in _SECTION_OF:
        close = difflib.get_close_matches(_ABBREVIATIONS.get(name, name).replace("-", "_"), _SECTION_OF, 1)
        hint = f"did you mean {close[0]}?" if close else "a run's config.json lists them all"
        raise ValueError(f"unknown setting {key!r}: {hint}")
    if first in _SECTIONS and first != _SECTION_OF[name]:
        raise ValueError(f"unknown setting {key!r}: did you mean {_SECTION_OF[name]}.{name}?")
    if entry and name not in _TABLES:
        raise ValueError(f"unknown setting {key!r}: {name} has no parts")
    return _SECTION_OF[name], name, entry


def combined(
    from_file: Overrides,
    values: Mapping[str, Any],
    *,
    preset: str | None = None,
    balancer: str | None = None,
    saved: Overrides | None = None,
) -> Overrides:
    """Merge a preset, a file's settings, the balancer and single `values` by key. Later ones win."""
    places = [(*_place_of(key), value) for key, value in values.items()]
    whole: dict[str, dict[str, Any]] = {section: {} for section in _SECTIONS}
    for section, name, entry, value in places:
        if not entry:
            whole[section][name] = value
    _check_one_budget(whole["training"])
    given = with_presets(merged(from_file, whole), preset=preset, balancer=balancer, saved=saved)
    result = {section: dict(keys) for section, keys in merged(given, {"balance": whole["balance"]}).items()}
    for section, name, entry, value in places:
        if entry and isinstance(table := merged(saved or {}, result)[section].get(name, {}), dict):
            result[section][name] = table | {entry: value}
    return result
