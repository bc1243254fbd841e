"""Saving a changed transformers model with its parent's tensor names and dtypes, and with all its tensors.

transformers renames and fuses tensors as it loads them, casts them to one dtype, and skips those that
the class has no use for, such as a vision tower or an MTP layer. All of that is undone here.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from turnout._folder import Folder
from turnout.formats.quantized import PackedWeights
from turnout.hf import internals
from turnout.hf.folder import ModelFolder
from turnout.hf.packed import main_dtype
from turnout.model.tensors import saved_tensors

Tensors = dict[str, Tensor]
SHARD_BYTES = 5 * 10**9
_FORMAT = {"format": "pt"}


class ParentWeights:
    """The tensors in a parent's files, matched with those of the model that is being saved.

    Args:
        parent_structure: a meta-device model of the parent's class. It differs only after upcycling.
        structure: the same of the saved model's config.
        kept: by MoE layer, the parent's index of each expert that is left.
        resize: prunes the tensors that the model does not load, if the config's sizes have changed.
        dtype: the dtype that the user asked for. It replaces the parent's main dtype.
    """

    def __init__(
        self,
        parent: ModelFolder,
        parent_structure: nn.Module,
        structure: nn.Module,
        kept: Mapping[str, Tensor],
        resize: Callable[[Tensors], Tensors],
        dtype: torch.dtype | None,
    ) -> None:
        self._structure, self._kept, self._resize, self._dtype = structure, kept, resize, dtype
        self._tensors, notes = parent.tensors(), parent.notes()
        names = list(dict.fromkeys([*json.loads(notes.get("names", "[]")), *self._tensors]))
        self._main_dtype = getattr(torch, notes["dtype"]) if notes else main_dtype(self._tensors)
        self._layout = internals.CheckpointLayout(parent_structure, names)
        self._unloaded_names = [name for name in self._tensors if name not in self._layout.loaded]
        if structure is not parent_structure:
            self._layout = internals.CheckpointLayout(structure, [])

    def write(self, folder: Path, model: nn.Module, on_disk: Callable[[Tensor], Tensor]) -> None:
        """Write the weight files that transformers loads.

        `on_disk` dequantises a tensor into a temporary file, so that a shard need not wait in memory.
        """
        entries = (entry for group in self._in_files(model, on_disk) for entry in group.items())
        _write_shards(folder, ({name: on_disk(tensor)} for name, tensor in entries))

    def set_aside(self, folder: Path, model: nn.Module) -> None:
        """Write what Turnout's own weight file would lose, for a later export. Usually there is nothing."""
        state, tensors = model.state_dict(), self._unloaded()
        for name, file_name in self._layout.renamed.items():
            if name in state and (old := self._original(file_name, name, state[name])) is not None:
                tensors |= (
                    {file_name: old} if self._is_precise(old) and old.shape == state[name].shape else {}
                )
        if tensors:
            # One expert's names show the layout of all.
            names = [name for name in self._layout.loaded if not re.search(r"\.experts\.[1-9]\d*\.", name)]
            notes = {"names": json.dumps(names), "dtype": str(self._main_dtype).removeprefix("torch.")}
            save_file(_separate(tensors), Folder(folder).set_aside, _FORMAT | notes)

    def _in_files(self, model: nn.Module, on_disk: Callable[[Tensor], Tensor]) -> Iterator[Tensors]:
        """Yield the tensors a layer at a time, since splitting fused ones copies them."""
        state, renamed = model.state_dict(), self._layout.renamed
        layers: dict[str, Tensors] = defaultdict(dict)
        tied = getattr(self._structure, "all_tied_weights_keys", {})
        for aliases, _ in saved_tensors(self._structure):
            in_parent = [name for name in aliases if name in renamed]
            for name in in_parent or [min(aliases, key=tied.__contains__)]:
                number = re.search(r"\.\d+\.", name)
                layers[name[: number.end()] if number else ""][name] = state[name]
        for layer in layers.values():
            fused = {name: tensor for name, tensor in layer.items() if name not in renamed}
            fused |= {name: on_disk(new) for name, new in fused.items() if isinstance(new, PackedWeights)}
            block = next((name for name in fused if self._kept_in(name) is not None), "")
            yield {name: self._restored(name, block, new) for name, new in self._layout.split(fused).items()}
            plain = ((renamed[name], name, new) for name, new in layer.items() if name in renamed)
            yield {file_name: self._restored(file_name, name, new) for file_name, name, new in plain}
        yield self._unloaded()

    def _unloaded(self) -> Tensors:
        unloaded = {name: self._tensors[name] for name in self._unloaded_names}
        return {
            name: old.to(self._dtype) if self._dtype and old.dtype == self._main_dtype else old
            for name, old in self._resize(unloaded).items()
        }

    def _restored(self, file_name: str, name: str, new: Tensor) -> Tensor:
        """Give a tensor its dtype in the parent's file, and its exact values if loading only rounded them."""
        new = new.detach().cpu()
        old = self._original(file_name, name, new)
        if old is None or old.dtype == new.dtype or (self._dtype and not self._is_precise(old)):
            return new
        if torch.equal(old.to(new.dtype), new):
            return old
        cast = new.to(old.dtype)
        return cast if torch.equal(cast.to(new.dtype), new) else new  # training may need the extra bits

    def _original(self, file_name: str, name: str, new: Tensor) -> Tensor | None:
        """Find the parent's version of a tensor, pruned to the same experts."""
        kept = self._kept_in(name)
        if kept is not None:
            file_name = re.sub(
                r"(?<=\.experts\.)\d+", lambda number: str(int(kept[int(number[0])])), file_name
            )
        if (old := self._tensors.get(file_name)) is None or old.dim() != new.dim():
            return None
        axes = [axis for axis, size in enumerate(old.shape) if size > new.shape[axis]]
        if axes and kept is not None and (self._is_precise(old) or old.itemsize > new.itemsize):
            is_expert_axis = new.shape[axes[0]] == len(kept) and old.shape[axes[0]] > kept.max()
            return old.index_select(axes[0], kept.cpu()) if is_expert_axis else old
        return old

    def _kept_in(self, name: str) -> Tensor | None:
        return next((kept for layer, kept in self._kept.items() if name.startswith(f"{layer}.")), None)

    def _is_precise(self, old: Tensor) -> bool:
        """Whether the parent keeps this tensor in more bits than most, as it does a router's bias."""
        return old.is_floating_point() and old.itemsize > self._main_dtype.itemsize


def _separate(tensors: Tensors) -> Tensors:
    """Copy the tensors that share memory or are not contiguous, which safetensors refuses."""
    starts = Counter(tensor.untyped_storage().data_ptr() for tensor in tensors.values())
    return {
        name: (tensor.clone() if starts[tensor.untyped_storage().data_ptr()] > 1 else tensor).contiguous()
        for name, tensor in tensors.items()
    }


def _write_shards(folder: Path, groups: Iterable[Tensors]) -> None:
    shards: list[list[str]] = []
    total = 0
    for shard in _packed(groups):
        save_file(_separate(shard), folder / f"{len(shards)}.shard", _FORMAT)
        shards.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    index: dict[str, Any] = {"metadata": {"total_size": total}, "weight_map": {}}
    for number, names in enumerate(shards):
        part = f"-{number + 1:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        file = (folder / f"{number}.shard").rename(folder / f"model{part}.safetensors")
        index["weight_map"] |= dict.fromkeys(names, file.name)
    if len(shards) > 1:
        text = json.dumps(index, indent=2, sort_keys=True) + "\n"
        (folder / "model.safetensors.index.json").write_text(text, encoding="utf-8")


def _packed(groups: Iterable[Tensors]) -> Iterator[Tensors]:
    shard: Tensors = {}
    size = 0
    for name, tensor in (entry for group in groups for entry in group.items()):
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor
        size += tensor.nbytes
    yield shard
