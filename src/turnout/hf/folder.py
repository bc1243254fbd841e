"""`ModelFolder`: the files of a transformers model, as they are on disk."""

import json
import re
import shutil
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from torch import Tensor
from transformers.utils.hub import cached_file, cached_files, has_file

from turnout._files import open_tensors
from turnout._folder import Folder
from turnout.hf.packed import quantization_of, with_packed_weights
from turnout.hf.quiet import quietly

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # in transformers' order of preference
_WEIGHT_SUFFIXES = ("safetensors", "bin", "pt", "pth", "h5", "msgpack", "gguf", "onnx", "onnx_data")
# What would be out of date beside changed weights: the same model in other formats, and a Trainer's state.
_STALE = re.compile(
    rf"""(?x)
      ((pytorch_|tf_|flax_|adapter_)?model|consolidated|optimizer|scheduler|scaler|rng_state|training_args)
      .*\.({"|".join(_WEIGHT_SUFFIXES)})(\.index\.json)?
    | .*\.(gguf|onnx) | params\.json | trainer_state\.json
    """
)


@dataclass(frozen=True)
class ModelFolder:
    """A local folder, or a Hugging Face model's snapshot in the cache."""

    name: str

    @cached_property
    def path(self) -> Path:
        return Path(str(cached_file(self.name, "config.json"))).parent

    def settings(self) -> dict[str, Any]:
        """Read config.json as it is written, with the keys that transformers would rename or drop."""
        return json.loads(Folder(self.path).config.read_bytes())

    def weight_files(self) -> list[Path]:
        """List the files that transformers loads. A run or a folder in Turnout's format has none."""
        for name in _WEIGHTS:
            if (single := self.path / name).is_file():
                return [single]
            if (index := self.path / f"{name}.index.json").is_file():
                shards = json.loads(index.read_text(encoding="utf-8"))["weight_map"].values()
                return [self.path / shard for shard in sorted(set(shards))]
        return []

    def download_weights(self) -> None:
        """Fetch the weight files of a model on the Hub, unless they are in the cache."""
        if not self.weight_files():
            names = (file for name in _WEIGHTS for file in (name, f"{name}.index.json"))
            if not (first := next((file for file in names if has_file(self.name, file)), None)):
                raise FileNotFoundError(f"it holds no {_WEIGHTS[0]}")
            cached_file(self.name, first, revision=self.path.name)
        if missing := [str(file.relative_to(self.path)) for file in self.weight_files() if not file.exists()]:
            cached_files(self.name, missing, revision=self.path.name)

    def tensors(self) -> dict[str, Tensor]:
        """Memory-map the tensors of the weight files, or those that Turnout has set aside.

        MXFP4 and FP8 weights come as packed tensors, which hold their scales.
        """
        tensors: dict[str, Tensor] = {}
        for file in self.weight_files() or filter(Path.exists, [Folder(self.path).set_aside]):
            is_pickle = file.suffix == ".bin"
            tensors |= torch.load(file, "cpu", weights_only=True, mmap=True) if is_pickle else load_file(file)
        quantization = quantization_of(self.settings())
        return with_packed_weights(tensors, quantization) if quantization else tensors

    def notes(self) -> dict[str, str]:
        """Read the metadata of the tensors that Turnout has set aside."""
        if self.weight_files() or not (path := Folder(self.path).set_aside).exists():
            return {}
        with open_tensors(path) as file:
            return file.metadata() or {}

    def side_files(self) -> tuple[list[Path], list[Path]]:
        """List the other files that a changed model keeps, such as its licence, and those that it cannot."""
        folder, weights = Folder(self.path), self.weight_files()
        replaced = {
            folder.config,
            folder.set_aside,
            *weights,
            *folder.written(),
            folder.weights,
            folder.description,
        }
        replaced |= {self.path / f"{name}.index.json" for name in _WEIGHTS}
        kept, stale = [], []
        for entry in _entries(self.path):
            files = list(_files_under(entry)) if entry not in replaced else []
            if any(_STALE.fullmatch(file.name) for file in files) or Folder(entry).holds_model():
                stale.append(entry)
            else:
                kept += files
        return kept, stale

    def copy_side_files(self, target: Path) -> None:
        if not Path(self.name).is_dir():
            self._download_side_files()
        kept, stale = self.side_files()
        for file in kept:
            (copy := target / file.relative_to(self.path)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        if stale:
            names = ", ".join(entry.name for entry in stale)
            message = (
                f"left out of the result, as they belong to the unchanged weights of {self.name}: {names}"
            )
            warnings.warn(message, stacklevel=1)

    def _download_side_files(self) -> None:
        """Fetch the small files, such as an image processor's, that loading a model does not."""
        unwanted = ["*/*", *(f"*.{suffix}" for suffix in _WEIGHT_SUFFIXES)]
        try:
            with quietly(f"only the cached side files of {self.name} are kept"):
                snapshot_download(self.name, revision=self.path.name, ignore_patterns=unwanted)
        except ValueError as error:
            warnings.warn(str(error), stacklevel=1)


def _entries(folder: Path) -> list[Path]:
    """List a folder, without the hidden folders and locks that tools keep there."""
    return [
        entry
        for entry in sorted(folder.iterdir())
        if entry.name not in (".git", ".lock", "__pycache__")
        and not (entry.is_dir() and entry.name.startswith("."))
    ]


def _files_under(entry: Path) -> Iterator[Path]:
    if entry.is_file():
        yield entry
    elif entry.is_dir() and not (
        entry.is_symlink() and entry.parent.resolve().is_relative_to(entry.resolve())
    ):
        for child in _entries(entry):
            yield from _files_under(child)
