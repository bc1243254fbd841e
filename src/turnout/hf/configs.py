"""transformers configs with other numbers of experts, and the MoE configs that dense ones upcycle to."""

import dataclasses
from copy import deepcopy
from typing import Any

from transformers import CONFIG_MAPPING

_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_TOP_KS = ("num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_k", "top_k_experts")
_WIDTHS = ("moe_intermediate_size", "expert_ffn_hidden_size", "intermediate_size")  # the first that it has
# A shared expert that a family insists on starts with an output of zero.
_SPARSE_TWINS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("mixtral", {}),
    "mistral": ("mixtral", {}),
    "granite": ("granitemoe", {}),
    "olmo2": ("flex_olmo", {"norm_topk_prob": True}),
    "qwen2": ("qwen2_moe", {"norm_topk_prob": True, "shared_expert_intermediate_size": 32}),
    "qwen3": ("qwen3_moe", {"norm_topk_prob": True}),
}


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
