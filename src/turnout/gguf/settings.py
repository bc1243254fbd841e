"""Reads an architecture's metadata with checks, and notices the keys that nobody has read."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from turnout.gguf.container import GGUFFile

_LARGEST_SIZE = 2**20  # no layer is as wide, and RoPE's tables are allocated from the metadata alone
_REQUIRED: Any = object()
# Keys that change nothing at these values, or at any value.
_NEUTRAL: dict[str, tuple[Any, ...] | None] = {
    "attention.causal": (True,),
    "attention.sliding_window": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.clamp_kqv": (0,),
    "expert_gating_func": (0, 1),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_shared_count": (0,),
    "expert_shared_feed_forward_length": (0,),
    "expert_weights_scale": (0, 1),
    "leading_dense_block_count": (0,),
    "pooling_type": (0,),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "rope.scaling.finetuned": None,
    "rope.scaling.original_context_length": None,
    "vocab_size": None,  # the embedding's shape says it
}
_FOREIGN_PREFIXES = ("prism.",)  # weights that are stored rotated


class Settings:
    """The metadata of one architecture, by keys without its prefix. `shapes` are those of the tensors."""

    def __init__(self, file: GGUFFile, architecture: str) -> None:
        self._path, self._prefix, self._metadata = file.paths[0], f"{architecture}.", file.metadata
        self._read: set[str] = set()
        self.shapes: Mapping[str, tuple[int, ...]] = {name: t.shape for name, t in file.tensors.items()}

    def has_tensor(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.shapes)

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        """Return a checked value. A list that gives every layer the same number counts as that number."""
        self._read.add(key)
        if (value := self._metadata.get(self._prefix + key)) is None:
            if default is _REQUIRED:
                raise ValueError(f"{self._path} lacks {self._prefix}{key}: convert the model again")
            return default
        if kind is int and isinstance(value, list):
            if len(set(value)) != 1:
                raise self.unsupported(key)
            value = value[0]
        if kind is float and type(value) in (int, float) and math.isfinite(value) and 0 <= value < 1e38:
            return float(str(np.float32(value)))  # 1e-6 as it was written, and not 9.99999997e-7
        if kind is float or type(value) is not kind:
            raise self.damaged(key)
        return value

    def size(self, key: str, default: Any = _REQUIRED, *, least: int = 1, most: int = _LARGEST_SIZE) -> Any:
        if (value := self.get(key, int, default)) is not None and not least <= value <= most:
            raise self.damaged(key)
        return value

    def positive(self, key: str, default: Any = _REQUIRED) -> Any:
        if (value := self.get(key, float, default)) == 0:
            raise self.damaged(key)
        return value

    def require(self, key: str, value: Any) -> None:
        """Refuse the file if it gives `key` another value."""
        if self.get(key, type(value), value) != value:
            raise self.unsupported(key)

    def check_all_read(self) -> None:
        for name, value in self._metadata.items():
            key = name.removeprefix(self._prefix)
            is_unread = name.startswith((self._prefix, *_FOREIGN_PREFIXES)) and key not in self._read
            if is_unread and (neutral := _NEUTRAL.get(key, ())) is not None and value not in neutral:
                raise self.unsupported(key)

    def damaged(self, key: str) -> ValueError:
        return ValueError(f"{self._path} is damaged: {self._shown(key)} cannot be right. Download it again")

    def unsupported(self, key: str) -> ValueError:
        return ValueError(
            f"{self._path} has {self._shown(key)}, which Turnout does not implement: "
            "use the model's transformers folder"
        )

    def _shown(self, key: str) -> str:
        name = key if key.startswith(_FOREIGN_PREFIXES) else self._prefix + key
        return f"{name} = {self._metadata.get(name)!r:.60}"
