"""A file of named tensors that is written one tensor at a time. safetensors needs them all at once."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from pydantic import TypeAdapter
from torch import Tensor

from turnout._files import replacing

# Each tensor's start, dtype and shape. It follows the tensors, and its own start ends the file.
_INDEX = TypeAdapter(dict[str, tuple[int, str, list[int]]])
_POINTER_BYTES = 8


@contextmanager
def writing_records(path: Path) -> Iterator[Callable[[str, Tensor], None]]:
    """Yield a function that appends a tensor to the file, which appears when the block ends."""
    index = {}
    with replacing(path) as draft, draft.open("wb") as file:

        def append(key: str, tensor: Tensor) -> None:
            index[key] = (file.tell(), str(tensor.dtype).removeprefix("torch."), list(tensor.shape))
            file.write(_bytes_of(tensor.detach().cpu().contiguous()))

        yield append
        file.write(_INDEX.dump_json(index) + file.tell().to_bytes(_POINTER_BYTES, "little"))


def read_records(path: Path, prefix: str) -> dict[str, Tensor]:
    """Read the tensors whose keys start with `prefix`, by the rest of their keys."""
    tensors = {}
    with path.open("rb") as file:
        file.seek(-_POINTER_BYTES, io.SEEK_END)
        file.seek(int.from_bytes(file.read(), "little"))
        for key, (start, dtype, shape) in _INDEX.validate_json(file.read()[:-_POINTER_BYTES]).items():
            if key.startswith(prefix):
                tensors[key.removeprefix(prefix)] = tensor = torch.empty(shape, dtype=getattr(torch, dtype))
                file.seek(start)
                file.readinto(_bytes_of(tensor))
    return tensors


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data
