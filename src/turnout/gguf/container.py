"""The GGUF container: typed metadata, and memory-mapped tensors in one file or several parts.

Headers are parsed here. The `gguf` package's reader trusts their counts, and takes seconds over a vocabulary.
"""

import errno
import io
import math
import mmap
import re
import struct
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from gguf import (
    GGML_QUANT_SIZES,
    GGUF_DEFAULT_ALIGNMENT,
    GGMLQuantizationType,
    GGUFValueType,
    GGUFWriter,
    WriterState,
)
from jaxtyping import UInt8
from torch import Tensor

from turnout._files import errors_name
from turnout._units import in_bytes

_NUMBERS = "UINT8 INT8 UINT16 INT16 UINT32 INT32 UINT64 INT64 FLOAT32 FLOAT64 BOOL"
_CODES = {GGUFValueType[name]: code for name, code in zip(_NUMBERS.split(), "BbHhIiQqfd?", strict=True)}
# A wrong count often fits a large file, so there are limits. Real headers have up to 1.3M values in 16 MB.
_MOST_ENTRIES, _MOST_VALUES, _MOST_HEADER_BYTES = 2**17, 2**22, 2**27
_MOST_AXES, _MOST_NAME_BYTES = 4, 63  # of a tensor, in llama.cpp
_SPLIT_KEYS = ("split.no", "split.count", "split.tensors.count")
_PART = re.compile(r"(.*)-\d{5}-of-\d{5}(\.gguf)", re.IGNORECASE | re.DOTALL)
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)  # named in 3.13


class Value(NamedTuple):
    """A metadata value with its GGUF type. An array also has the type of its elements."""

    value: Any
    type: GGUFValueType
    element_type: GGUFValueType | None = None


class Stored(NamedTuple):
    """A tensor in a file: its type, such as "Q4_K" or "F32", its shape in torch's order, and its bytes."""

    type: str
    shape: tuple[int, ...]
    data: UInt8[Tensor, "*rows bytes"]


class Planned(NamedTuple):
    """A tensor to write. When its turn comes, `produce()` yields its bytes as tensors of any dtype."""

    name: str
    type: str
    shape: tuple[int, ...]
    produce: Callable[[], Iterable[Tensor]]


@dataclass(frozen=True, eq=False)
class GGUFFile:
    """An open GGUF file, or all parts of a split one, without the keys that describe the split."""

    paths: list[Path]
    metadata: dict[str, Any] = field(repr=False)
    types: dict[str, tuple[GGUFValueType, GGUFValueType | None]] = field(repr=False)
    tensors: dict[str, Stored] = field(repr=False)

    @classmethod
    def open(cls, path: str | Path) -> Self:
        """Read and check the header, and map the tensors. `path` may be any part of a split file."""
        path = Path(path)
        given = _Part(path)
        parts = [given if other == path else _Part(other) for other in given.siblings()]
        tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
        if len(parts) > 1:
            counts = (len(parts), sum(len(part.tensors) for part in parts))
            for number, part in enumerate(parts):
                if part.split != (number, *counts) or len(tensors) != counts[1]:
                    raise ValueError(
                        f"{part.path} and the files beside it are not the parts of one GGUF file: "
                        "download all of them again"
                    )
        values = parts[0].values
        metadata = {key: value.value for key, value in values.items()}
        types = {key: (value.type, value.element_type) for key, value in values.items()}
        return cls([part.path for part in parts], metadata, types, tensors)

    def values(self) -> dict[str, Value]:
        """Return the metadata with its types, as `write` takes it."""
        return {key: Value(value, *self.types[key]) for key, value in self.metadata.items()}


def row_bytes(type: str, width: int) -> int:
    """Count the bytes of `width` values of a GGUF type."""
    values, size = GGML_QUANT_SIZES[GGMLQuantizationType[type]]
    if width % values:
        raise ValueError(f"a row of {width} values does not split into {type}'s blocks of {values}")
    return width // values * size


class _Part:
    """One file: its header, parsed and checked, and its tensors."""

    def __init__(self, path: Path) -> None:
        self.path, self._map = path, _mapped(path)
        self._position, self._values_left = 8, _MOST_VALUES
        num_tensors, num_keys = self._numbers("Q", 2)
        if max(num_tensors, num_keys) > _MOST_ENTRIES:
            raise self._damaged(f"it claims {num_tensors:,} tensors and {num_keys:,} keys")
        self.values = self._named(num_keys, self._value)
        self.split = tuple(self.values.pop(key, [None])[0] for key in _SPLIT_KEYS)
        self.tensors = self._located(self._named(num_tensors, self._entry))

    def siblings(self) -> list[Path]:
        """List the parts of the split file, in order. A whole file is its only part."""
        count = self.split[1]
        if count in (None, 0, 1):  # llama-gguf-split --merge leaves 0
            return [self.path]
        if not (isinstance(count, int) and 0 < count < 2**16):
            raise self._damaged("its split.count is no number of parts")
        ending = f"-of-{count:05}"
        if not (match := _PART.fullmatch(self.path.name)) or not self.path.stem.endswith(ending):
            raise ValueError(
                f"{self.path} is one of {count} parts: they must keep their names, NAME-00001{ending}.gguf "
                "and so on"
            )
        paths = [self.path.with_name(f"{match[1]}-{n + 1:05}{ending}{match[2]}") for n in range(count)]
        if missing := [path.name for path in paths if not path.exists()]:
            more = f" and {len(missing) - 1} more" if missing[1:] else ""
            raise FileNotFoundError(
                f"{self.path} is one of {count} parts: download {missing[0]}{more} into the same folder"
            )
        return paths

    def _damaged(self, reason: str) -> ValueError:
        return ValueError(f"{self.path} is damaged: {reason}. Download or convert it again")

    def _truncated(self, needed: str) -> ValueError:
        size = f"it has {len(self._map):,} bytes, and {needed}"
        return ValueError(f"{self.path} is truncated or damaged: {size}. Download it again")

    def _take(self, size: int) -> bytes:
        start, self._position = self._position, self._position + size
        if self._position > _MOST_HEADER_BYTES:
            raise self._damaged(f"its header claims more than {in_bytes(_MOST_HEADER_BYTES)}")
        if self._position > len(self._map):
            raise self._truncated("its header needs more")
        return self._map[start : self._position]

    def _numbers(self, code: str, count: int = 1) -> list[Any]:
        return list(struct.unpack(f"<{count}{code}", self._take(count * struct.calcsize(code))))

    def _string(self) -> str:
        # Some vocabularies hold parts of characters, which are written back as they were.
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="surrogateescape")

    def _named(self, count: int, read: Callable[[str], Any]) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        for _ in range(count):
            if not (name := self._string()) or len(name) > 255:
                raise self._damaged(f"its header holds a name of {len(name):,} characters")
            if name in entries:
                raise self._damaged(f"it holds {name!r} twice")
            entries[name] = read(name)
        return entries

    def _value(self, key: str) -> Value:
        (kind,), count = self._numbers("I"), 1
        if is_array := kind == GGUFValueType.ARRAY:
            kind, count = self._numbers("I") + self._numbers("Q")
        if kind not in _CODES and kind != GGUFValueType.STRING:  # llama.cpp reads no nested arrays either
            raise self._damaged(f"{key!r} has values of the unknown type {kind}")
        self._values_left -= count
        if self._values_left < 0:
            raise self._damaged(f"{key!r} claims {count:,} values")
        items = (
            self._numbers(_CODES[kind], count) if kind in _CODES else [self._string() for _ in range(count)]
        )
        if is_array:
            return Value(items, GGUFValueType.ARRAY, GGUFValueType(kind))
        return Value(items[0], GGUFValueType(kind))

    def _entry(self, name: str) -> tuple[int, str, tuple[int, ...]]:
        """Read a tensor's offset, type and shape."""
        (axes,) = self._numbers("I")
        if axes > _MOST_AXES:
            raise self._damaged(f"{name!r} claims {axes:,} axes")
        shape = tuple(self._numbers("Q", axes)[::-1]) or (1,)
        kind, offset = self._numbers("I") + self._numbers("Q")
        if kind not in GGML_QUANT_SIZES:
            raise ValueError(
                f"{self.path} holds {name!r} in the unknown type {kind}, of an old, a newer or a forked "
                "llama.cpp: upgrade the gguf package, or take a file of another type, such as Q4_K_M"
            )
        type = GGMLQuantizationType(kind)
        if shape[-1] % GGML_QUANT_SIZES[type][0] or math.prod(filter(None, shape)) >= 2**56:
            raise self._damaged(f"{name!r} claims the shape {list(shape)} in {type.name}")
        return offset, type.name, shape

    def _located(self, entries: dict[str, tuple[int, str, tuple[int, ...]]]) -> dict[str, Stored]:
        try:
            alignment = _alignment(self.values)
        except ValueError as error:
            raise self._damaged(str(error)) from None
        start, end = _padded(self._position, alignment), 0
        sizes = {name: _bytes_of(*entry[1:]) for name, entry in entries.items()}
        for name in sorted(entries, key=lambda name: (entries[name][0], sizes[name])):
            offset = entries[name][0]
            if offset < end or offset % alignment:
                raise self._damaged(
                    f"{name!r} {'overlaps another tensor' if offset < end else 'is not aligned'}"
                )
            end = offset + sizes[name]
        if end and start + end > len(self._map):
            raise self._truncated(f"its tensors need {start + end:,}")
        tensors = {}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            for name, (offset, type, shape) in entries.items():
                # Each has a storage of its own, or copying or saving one would take the whole file.
                data = torch.empty(0, dtype=torch.uint8, device="cpu")
                if sizes[name]:
                    data = torch.frombuffer(
                        self._map, dtype=torch.uint8, count=sizes[name], offset=start + offset
                    )
                tensors[name] = Stored(type, shape, data.view(*shape[:-1], row_bytes(type, shape[-1])))
        return tensors


def _mapped(path: Path) -> mmap.mmap:
    """Map a GGUF file copy-on-write, so that changing a tensor never changes the file."""
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is a folder or a pipe: a GGUF file must be a regular file")
    with path.open("rb") as file:
        if problem := _why_foreign(file.read(64)):
            raise ValueError(f"{path} {problem}")
        try:
            if not _MAP_NORESERVE:
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            # Linux would otherwise refuse a file that is larger than its memory.
            return mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
        except OSError as error:
            if error.errno != errno.ENOMEM:
                raise
        # Strict overcommit and `ulimit -d` count every page that could be written.
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _why_foreign(start: bytes) -> str | None:
    """Say what a file is, if its first bytes are not those of a GGUF file that can be read."""
    version = int.from_bytes(start[4:8], "little")
    if start.startswith(b"version https://git-lfs"):
        return "is only a Git LFS pointer: fetch the file with `git lfs pull` or `hf download`"
    if start[:4] in (b"lmgg", b"fmgg", b"tjgg"):
        return "is in GGML, the format before GGUF: convert the model again with today's llama.cpp"
    if len(start) < 8 and b"GGUF".startswith(start[:4]):
        return f"is truncated: it has {len(start)} bytes. Download it again"
    if start[:4] != b"GGUF":
        return f"is not a GGUF file: it starts with {start[:16]!r}"
    if version and not version & 0xFFFF:
        return "is a big-endian GGUF file: convert it with `gguf-convert-endian FILE little`"
    if version not in (2, 3):
        return f"has GGUF version {version}, and Turnout reads 2 and 3: convert the model again"
    return None


def size_of(metadata: Mapping[str, Any], tensors: Sequence[Planned]) -> int:
    """Count the bytes of the file that `write` would write. No tensor is produced."""
    header, alignment = _header(metadata, tensors)
    return len(header) + sum(_padded(_bytes_of(t.type, t.shape), alignment) for t in tensors)


def write(path: str | Path, metadata: Mapping[str, Any], tensors: Sequence[Planned]) -> None:
    """Write a GGUF file, holding one piece of one tensor at a time. `path` should be a draft.

    Args:
        metadata: each a `Value`, or a plain value. Then an integer is a UINT32, or an INT32 if negative or in
            a list, and a float is a FLOAT32. Empty lists are left out, as llama.cpp's converter does.
    """
    header, alignment = _header(metadata, tensors)
    with errors_name(Path(path)), Path(path).open("wb") as file:
        file.write(header)
        for tensor in tensors:
            size, written = _bytes_of(tensor.type, tensor.shape), 0
            for piece in tensor.produce():
                flat = piece.detach().cpu().contiguous().view(-1)
                written += file.write(flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data)
            if written != size:
                needed = f"{list(tensor.shape)} in {tensor.type} takes {size:,}"
                raise ValueError(f"{tensor.name} came to {written:,} bytes, but {needed}")
            file.write(bytes(-size % alignment))


def _header(metadata: Mapping[str, Any], tensors: Sequence[Planned]) -> tuple[bytes, int]:
    """Return all that comes before the first tensor's bytes, and the alignment."""
    values = {key: value if isinstance(value, Value) else _typed(value) for key, value in metadata.items()}
    writer = GGUFWriter(None, arch="")
    writer.data_alignment = _alignment(values)
    for key, (value, type, element_type) in values.items():
        if element_type == GGUFValueType.STRING:
            value = [text.encode(errors="surrogateescape") for text in value]
        elif type == GGUFValueType.STRING:
            value = value.encode(errors="surrogateescape")
        if type != GGUFValueType.ARRAY or value:
            writer.add_key_value(key, value, type, element_type)
    for name, kind, shape, _ in tensors:
        if len(name.encode()) > _MOST_NAME_BYTES or not 0 < len(shape) <= _MOST_AXES:
            limits = f"names have at most {_MOST_NAME_BYTES} bytes, and tensors 1 to {_MOST_AXES} axes"
            raise ValueError(f"llama.cpp cannot read {name} of shape {list(shape)}: {limits}")
        # With any dtype but uint8, the shape is taken to count values.
        writer.add_tensor_info(
            name, shape, np.dtype("f4"), _bytes_of(kind, shape), GGMLQuantizationType[kind]
        )
    buffer: Any = io.BytesIO()
    writer.fout, writer.state = [buffer], WriterState.EMPTY
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.write_padding(buffer, buffer.tell())
    return buffer.getvalue(), writer.data_alignment


def _typed(value: Any) -> Value:
    if isinstance(value, list | tuple):
        types = {GGUFValueType.get_type(item) for item in value}
        if len(types) > 1:
            raise TypeError(f"the items of a GGUF array must have one type, got {value[:8]}")
        return Value(list(value), GGUFValueType.ARRAY, next(iter(types), None))
    if type(value) is int and value >= 0:
        return Value(value, GGUFValueType.UINT32 if value < 2**32 else GGUFValueType.UINT64)
    return Value(value, GGUFValueType.get_type(value))


def _alignment(values: Mapping[str, Value]) -> int:
    alignment, type, _ = values.get("general.alignment", Value(GGUF_DEFAULT_ALIGNMENT, GGUFValueType.UINT32))
    if type != GGUFValueType.UINT32 or alignment.bit_count() != 1:
        raise ValueError("general.alignment must be a UINT32, and a power of 2")
    return alignment


def _bytes_of(type: str, shape: Sequence[int]) -> int:
    return math.prod(shape[:-1]) * row_bytes(type, shape[-1])


def _padded(size: int, alignment: int) -> int:
    return size + -size % alignment
