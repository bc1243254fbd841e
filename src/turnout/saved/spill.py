"""Moving tensors from anonymous memory to temporary files, whose pages the system can drop at any time."""

import mmap
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from turnout._files import errors_name
from turnout.formats.quantized import PackedWeights, QuantizedTensor

_VALUES_AT_ONCE = 1 << 22


def spilled(tensor: Tensor, folder: Path) -> Tensor:
    """Write a plain or packed CPU tensor to a temporary file in `folder`, and return it memory-mapped.

    The file goes when the last view of the result does, or when the process ends. A tensor on another
    device is returned as it is.
    """
    if not tensor.is_cpu or not tensor.numel():
        return tensor
    if isinstance(tensor, PackedWeights):
        return tensor.map(lambda part: spilled(part, folder))
    if tensor.dim() > 1 and not tensor.is_contiguous() and tensor.mT.is_contiguous():
        return spilled(tensor.mT, folder).mT  # the kernels read either layout, and may round differently
    return concatenated_on_disk([torch.atleast_1d(tensor)], folder).view(tensor.shape)


def concatenated_on_disk(pieces: Iterable[Tensor], folder: Path) -> Tensor:
    """Like `spilled(torch.cat(pieces), folder)` for plain tensors, with one piece in memory at a time."""
    # It has no name, or on Windows is deleted on closing: a mapped file cannot be deleted there.
    with errors_name(folder), tempfile.TemporaryFile(dir=folder) as file:
        for piece in pieces:
            # A write through the map would meet a full disk with SIGBUS, and not with an error.
            flat = piece.detach().contiguous().as_strided([piece.numel()], [1])
            file.write(flat.view(torch.uint8).numpy().data)
            dtype, row_shape = piece.dtype, piece.shape[1:]
        file.flush()
        return _mapped(file).view(dtype).view(-1, *row_shape)


def unpacked_on_disk(tensor: Tensor, folder: Path) -> Tensor:
    """Like `spilled`, but dequantise a packed tensor on the way, an expert at a time."""
    if not isinstance(tensor, PackedWeights):
        return spilled(tensor, folder)
    return concatenated_on_disk(plain_pieces(tensor, tensor.dtype), folder).view(tensor.shape)


def plain_pieces(tensor: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
    """Yield a tensor's values in order, dequantised and cast, as flat pieces of moderate size."""
    if not isinstance(tensor, PackedWeights):
        yield from (piece.to(dtype) for piece in tensor.reshape(-1).split(_VALUES_AT_ONCE))
        return
    for matrix in matrices_of(tensor.to(dtype)):
        if isinstance(matrix, QuantizedTensor) and matrix.scales is None and not matrix.is_transposed:
            rows = matrix.packed.split(-(-_VALUES_AT_ONCE // matrix.width))  # it may be a large vocabulary's
            yield from (matrix.with_bytes(packed).dequantize().flatten() for packed in rows)
        else:
            yield matrix.dequantize().flatten()


def matrices_of(tensor: Tensor) -> Iterator[Tensor]:
    """Yield each matrix of a stack. Iterating over packed weights would dequantise them all."""
    if tensor.dim() <= 2:
        yield tensor
    for index in range(len(tensor)) if tensor.dim() > 2 else ():
        yield from matrices_of(tensor[index])


def _mapped(file: IO[bytes]) -> Tensor:
    if os.name == "nt":
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
    # Python's mmap would hold a descriptor for each tensor, and a process may have as few as 256.
    return torch.from_file(f"/dev/fd/{file.fileno()}", shared=True, size=file.tell(), dtype=torch.uint8)
