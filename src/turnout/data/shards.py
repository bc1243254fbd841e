"""Pre-tokenised .bin files, as nanoGPT and llm.c write them. They are memory-mapped where they lie."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

SUFFIX = ".bin"
# llm.c's header is 256 int32 values: one of these numbers, a version, and the count of tokens.
_HEADER_BYTES, _DTYPES = 1024, {20240520: "<u2", 20240801: "<u4"}
_SAMPLES, _SAMPLE_TOKENS = 64, 1024


class Joined:
    """Several arrays of tokens, end to end, without a copy. It can be sliced, and `np.asarray` copies it."""

    def __init__(self, parts: Sequence[NDArray[np.integer]]) -> None:
        self._parts, self._starts = parts, np.cumsum([0, *map(len, parts)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, span: slice) -> Any:
        begin, end, _ = span.indices(len(self))
        first, last = np.searchsorted(self._starts[1:-1], [begin, max(begin, end - 1)], side="right")
        pieces = zip(self._parts[first : last + 1], self._starts[first:], strict=False)
        slices = [part[max(begin - start, 0) : end - start] for part, start in pieces]
        return slices[0] if len(slices) == 1 else Joined(slices)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[np.integer]:
        return np.concatenate(self._parts, dtype=dtype)


def is_shard(path: Path) -> bool:
    return path.suffix.lower() == SUFFIX


def mapped_bytes(path: Path) -> NDArray[np.uint8]:
    """Map a file. Unlike NumPy, torch then closes it, so a thousand shards do not use up the descriptors."""
    return torch.from_file(str(path), size=path.stat().st_size, dtype=torch.uint8).numpy()


def read_shard(path: Path, vocabulary: int) -> NDArray[np.integer]:
    """Map a shard's tokens. Without a header they have 16 bits, or 32 if the vocabulary needs more."""
    if not path.is_file():
        raise ValueError(f"{path} cannot be memory-mapped: a {SUFFIX} shard must be a regular file")
    data = mapped_bytes(path)
    magic, _, count = data[:12].view("<i4").tolist() if len(data) >= _HEADER_BYTES else (0, 0, 0)
    dtype = np.dtype(_DTYPES.get(magic, "<u2" if vocabulary <= 1 << 16 else "<u4"))
    if magic in _DTYPES:
        data = data[_HEADER_BYTES:]
        if len(data) != count * dtype.itemsize:
            found = len(data) // dtype.itemsize
            raise ValueError(
                f"{path} is cut short or damaged: it has {found:,} of its header's {count:,} tokens"
            )
    if not len(data) or len(data) % dtype.itemsize:
        raise ValueError(f"{path} is no file of {8 * dtype.itemsize}-bit tokens: it has {len(data):,} bytes")
    sample = sample_of(tokens := data.view(dtype))
    check_tokens(int(sample.max()), vocabulary, path)
    if dtype.itemsize == 2 and len(tokens) > 16 and not tokens[1 : _SAMPLES * _SAMPLE_TOKENS : 2].any():
        raise ValueError(f"every second token of {path} is 0, so it seems to have 32 bits: save it as uint16")
    return tokens


def sample_of(tokens: NDArray[np.integer]) -> NDArray[np.integer]:
    """Take evenly spread runs of a shard, which stand for it where reading it all would take too long."""
    if len(tokens) <= _SAMPLES * _SAMPLE_TOKENS:
        return tokens
    starts = np.linspace(0, len(tokens) - _SAMPLE_TOKENS, _SAMPLES).astype(np.int64)
    return tokens[starts[:, None] + np.arange(_SAMPLE_TOKENS)]


def check_tokens(highest: int, vocabulary: int, source: object) -> None:
    if highest >= vocabulary:
        raise ValueError(
            f"{source} holds token {highest:,}, but the tokenizer has only {vocabulary:,}: "
            "it must be the --tokenizer that made the file"
        )
