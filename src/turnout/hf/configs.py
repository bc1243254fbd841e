"""Changing transformers configs: other MoE sizes, the MoE twin of a dense model, and the file they go to."""

import dataclasses
from collections.abc import Mapping
from copy import deepcopy
from typing import Any, NamedTuple

from transformers import CONFIG_MAPPING

from turnout.hf.config_json import LANGUAGE_PARTS

_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_TOP_KS = ("num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_k", "top_k_experts")
_WIDTHS = ("moe_intermediate_size", "expert_ffn_hidden_size", "intermediate_size")  # the first that it has
_DTYPE_KEYS = ("dtype", "torch_dtype")
# A shared expert that a family insists on starts with an output of zero.
_SPARSE_TWINS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("mixtral", {}),
    "mistral": ("mixtral", {}),
    "granite": ("granitemoe", {}),
    "olmo2": ("flex_olmo", {"norm_topk_prob": True}),
    "qwen2": ("qwen2_moe", {"norm_topk_prob": True, "shared_expert_intermediate_size": 32}),
    "qwen3": ("qwen3_moe", {"norm_topk_prob": True}),
}


class MoESizes(NamedTuple):
    num_experts: int
    d_hidden: int | None


def sizes_of(config: Any) -> MoESizes:
    settings = vars(config.get_text_config())
    count, width = (
        [settings[n] for n in names if isinstance(settings.get(n), int)] for names in (_COUNTS, _WIDTHS)
    )
    return MoESizes(next(iter(count), 0), next(iter(width), None))


def resized(config: Any, *, num_experts: int, top_k: int, d_hidden: int | None = None) -> Any:
    """Copy a config with new MoE sizes. Only building the model shows whether its family honours them."""
    config = deepcopy(config)
    text = config.get_text_config()

    def present(names: tuple[str, ...]) -> list[str]:
        return [name for name in names if isinstance(vars(text).get(name), int)]

    sizes = [(present(_COUNTS), num_experts), (present(_TOP_KS), top_k), (present(_WIDTHS)[:1], d_hidden)]
    for names, size in sizes:
        for name in names if size else ():
            setattr(text, name, size)
    return config


def sparse_config(dense: Any, *, num_experts: int, top_k: int, d_hidden: int) -> Any:
    if dense.model_type not in _SPARSE_TWINS:
        known_types = ", ".join(_SPARSE_TWINS)
        raise ValueError(f"no MoE family to upcycle {dense.model_type} into. Supported: {known_types}")
    family, settings = _SPARSE_TWINS[dense.model_type]
    cls: Any = CONFIG_MAPPING[family]
    known = {field.name for field in dataclasses.fields(cls)} - {"architectures", "transformers_version"}
    same = {name: getattr(dense, name) for name in known if hasattr(dense, name)}
    if head_dim := getattr(dense, "head_dim", None):
        same["head_dim"] = head_dim
    return resized(cls(**same | settings), num_experts=num_experts, top_k=top_k, d_hidden=d_hidden)


def updated_settings(settings: dict[str, Any], before: Any, after: Any, dtype: str) -> dict[str, Any]:
    """Edit the `settings` of a config.json, which gave the config `before`, so that they give `after`.

    Saving `after` itself would rename and drop keys, which llama.cpp and vLLM read from the file.
    """
    settings = deepcopy(settings)
    if after.model_type != before.model_type:  # upcycled
        settings.pop("auto_map", None)
        settings |= after.to_diff_dict()
    else:
        old, new = (config.get_text_config().to_dict() for config in (before, after))
        changes = {key: value for key, value in new.items() if value != old.get(key) and key != "dtype"}
        nested = (settings[key] for key in LANGUAGE_PARTS if isinstance(settings.get(key), dict))
        _update(text := next(nested, settings), changes, after.get_text_config().attribute_map, old)
        if "tie_word_embeddings" in changes and text is not settings:
            settings["tie_word_embeddings"] = changes["tie_word_embeddings"]
    if dtype != str(before.dtype).removeprefix("torch."):
        for section in (settings, *(part for part in settings.values() if isinstance(part, dict))):
            section.update({key: dtype for key in _DTYPE_KEYS if section.get(key)})
    if not any(settings.get(key) for key in _DTYPE_KEYS):
        settings["dtype"] = dtype
    return settings


def _update(
    section: dict[str, Any], changes: Mapping[str, Any], aliases: Mapping[str, str], old: Mapping[str, Any]
) -> None:
    """Set each change under every spelling that the section has for it."""
    for key, value in changes.items():
        synonyms = next((names for names in (_COUNTS, _TOP_KS) if key in names), ())
        spellings = [
            name
            for name, present in section.items()
            if aliases.get(name, name) == key or (name in synonyms and present == old[key])
        ]
        section.update(dict.fromkeys(spellings or [key], value))
