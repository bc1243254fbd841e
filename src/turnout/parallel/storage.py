"""Tensors on disk: plain ones in one safetensors file, and DTensors in a folder that the file names.

Each rank writes its shards there. The file is renamed into place last, so it never names a partial save.
"""

import math
import secrets
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import torch
from pydantic import Field
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageReader, HuggingFaceStorageWriter
from torch.distributed.tensor import DTensor

from turnout._files import open_tensors, remove_drafts, replacing, shard_folder, shard_folders
from turnout._validation import FormatNumber, Settings, reading
from turnout.parallel.ranks import Ranks

_KEY = "turnout.storage"


class _Contents(Settings):
    format: FormatNumber = 1
    tag: Annotated[str, Field(pattern="^[0-9a-f]{8}$")] | None = None  # of the folder
    shapes: dict[str, list[int]] = Field(default_factory=dict)  # of the tensors in it


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str], ranks: Ranks) -> None:
    """Write a checkpoint atomically. All the ranks call it, and plain tensors are taken from the first."""
    with ranks.together():
        if not path.parent.is_dir():
            raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
        if path.is_dir():
            raise IsADirectoryError(f"cannot write {path}: it is a folder, so give a file's name instead")
    spread = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, DTensor)}
    tag = ranks.gather(secrets.token_hex(4))[0]
    folder, is_committed = shard_folder(path, tag), False
    contents = _Contents(tag=tag if spread else None, shapes={n: list(t.shape) for n, t in spread.items()})
    try:
        if spread:
            with _failures_as(OSError, f"cannot write {path}"):
                writer = HuggingFaceStorageWriter(str(folder), save_distributed=True)
                state_dict_saver.save(spread, storage_writer=writer, process_group=ranks.group)
        with ranks.together():
            if ranks.is_first:
                _check_whole(path, contents)  # it is not, if the ranks do not share a file system
                plain = _unshared({name: tensor for name, tensor in tensors.items() if name not in spread})
                remove_drafts(path)
                with replacing(path) as draft, _failures_as(OSError, f"cannot write {path}"):
                    save_file(plain, draft, metadata={**metadata, _KEY: contents.model_dump_json()})
                is_committed = True
                for earlier in set(shard_folders(path)) - {folder}:
                    shutil.rmtree(earlier, ignore_errors=True)  # the next save tries again
    except Exception:
        if ranks.is_first and not is_committed:
            shutil.rmtree(folder, ignore_errors=True)
        raise


class Stored:
    """A reader of the checkpoints that `write_tensors` writes. It needs no other rank."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_file():
            raise FileNotFoundError(f"there is no checkpoint file {path}")
        with open_tensors(path) as file:
            self.metadata: dict[str, str] = file.metadata() or {}
            self._plain = {name: file.get_slice(name).get_shape() for name in file.offset_keys()}
        if _KEY not in self.metadata:
            raise ValueError(f"{path} is not a checkpoint that Turnout wrote")
        with reading(path):
            self._contents = _Contents.model_validate_json(self.metadata.pop(_KEY))
        self.shapes: dict[str, list[int]] = self._plain | self._contents.shapes

    def check_whole(self) -> None:
        _check_whole(self.path, self._contents)

    def whole(self, name: str) -> Tensor:
        """Read a tensor that was saved unsharded, in the dtype it was saved in."""
        with open_tensors(self.path) as file:
            return file.get_tensor(name).clone()

    @torch.no_grad()
    def read_into(self, targets: Mapping[str, Tensor]) -> None:
        """Fill `targets` in place. Of a DTensor, only this rank's piece is read."""
        with open_tensors(self.path) as file:
            for name in targets.keys() & self._plain.keys():
                if isinstance(target := targets[name], DTensor):
                    (piece,) = target.__create_chunk_list__()
                    bounds = zip(piece.offsets, piece.sizes, strict=True)
                    index = tuple(slice(start, start + size) for start, size in bounds)
                    if math.prod(piece.sizes):
                        target.to_local().copy_(file.get_slice(name)[index])
                else:
                    target.copy_(file.get_tensor(name))
        if tag := self._contents.tag:
            reader = HuggingFaceStorageReader(str(shard_folder(self.path, tag)))
            spread = {name: target for name, target in targets.items() if name not in self._plain}
            with _failures_as(ValueError, f"{self.path} is damaged"), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is disabled")
                state_dict_loader.load(spread, storage_reader=reader, no_dist=True)


def _check_whole(path: Path, contents: _Contents) -> None:
    """Raise if a rank's shard is missing, which torch's reader would silently leave unfilled."""
    if contents.tag is None:
        return
    folder = shard_folder(path, contents.tag)
    if not folder.is_dir():
        raise FileNotFoundError(f"{path} needs the folder {folder.name} beside it, which holds its experts")
    with _failures_as(ValueError, f"{folder} is damaged"):
        found = HuggingFaceStorageReader(str(folder)).read_metadata().state_dict_metadata
    for name, shape in contents.shapes.items():
        pieces = {piece.offsets: piece.sizes for piece in getattr(found.get(name), "chunks", ())}
        if sum(map(math.prod, pieces.values())) != math.prod(shape):
            raise ValueError(f"{folder} lacks a rank's file: part of {name} is missing")


def _unshared(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copy tied and non-contiguous tensors, which safetensors refuses."""
    storages, copies = set(), {}
    for name, tensor in tensors.items():
        storage = tensor.untyped_storage().data_ptr()
        copies[name] = (tensor.clone() if storage in storages else tensor).contiguous()
        storages.add(storage)
    return copies


@contextmanager
def _failures_as(error_class: type[Exception], what: str) -> Iterator[None]:
    try:
        yield
    except SafetensorError as error:
        raise error_class(f"{what}: {error}") from error
    except CheckpointException as error:  # it is no Exception, and its message is every rank's traceback
        cause, _ = next(iter(error.failures.values()))
        raise error_class(f"{what}: {cause}") from error
