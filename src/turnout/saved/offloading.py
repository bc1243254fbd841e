"""Expert offloading: the experts stay on the CPU or on disk, whatever device runs the rest."""

import json
import mmap
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from turnout._files import open_tensors
from turnout.formats.quantized import QuantizedTensor
from turnout.model.tensors import put, saved_tensors
from turnout.surgery.experts import expert_layers

Offload = Literal["cpu", "disk"]


class MappedFile:
    """A memory-mapped safetensors file, for `madvise` on its pages. The library keeps its map private."""

    def __init__(self, path: Path) -> None:
        with open_tensors(path) as checked, path.open("rb") as file:
            self._meta = {name: checked.get_tensor(name).to("meta") for name in checked.offset_keys()}
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))  # its length comes first
            self._starts = {name: file.tell() + header[name]["data_offsets"][0] for name in self._meta}
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        self._madvise("MADV_RANDOM")  # reading ahead would fetch experts that were not chosen

    def tensor(self, name: str) -> Tensor:
        meta = self._meta[name]
        flat = torch.frombuffer(self._map, dtype=meta.dtype, count=meta.numel(), offset=self._starts[name])
        return flat.view(meta.shape)

    def advise(self, advice: str, tensor: Tensor) -> None:
        """Call `madvise` on the pages of `tensor`, a contiguous slice of a tensor in this file."""
        start = tensor.data_ptr() - torch.frombuffer(self._map, dtype=torch.uint8, count=1).data_ptr()
        self._madvise(advice, start - start % mmap.PAGESIZE, tensor.nbytes + start % mmap.PAGESIZE)

    def _madvise(self, advice: str, *span: int) -> None:
        if hasattr(mmap, advice):  # Windows takes no such hints
            self._map.madvise(getattr(mmap, advice), *span)


def stacked_names(model: nn.Module) -> list[str]:
    """List the parameter names of the routed experts' stacked weight matrices."""
    return [f"{layer.name}.experts.{name}" for layer in expert_layers(model) for name in layer.bank.names[:2]]


def placed(model: nn.Module, device: torch.device, offload: Offload | None) -> nn.Module:
    """Move a memory-mapped model to `device`. Offloaded experts stay on the CPU, and with "disk" mapped."""
    offloaded = set(stacked_names(model)) if offload else set()
    for names, tensor in saved_tensors(model):
        if names[0] not in offloaded:
            put(model, names, tensor.to(device))
        elif offload == "cpu":
            put(model, names, tensor.clone())
    for name, buffer in model.named_buffers(remove_duplicate=False):  # some are not saved
        put(model, [name], buffer.to(device))
    if offload:
        run_experts_on_cpu(model, {})
    return model


def run_experts_on_cpu(model: nn.Module, files: Mapping[str, MappedFile]) -> None:
    """Run the experts on the CPU, as tokens move faster than weights. `files` maps the weights on disk."""
    for layer in expert_layers(model):
        bank, mapped = layer.bank.module.cpu(), []
        for name in layer.bank.names[:2]:
            if file := files.get(f"{layer.name}.experts.{name}"):
                weight = getattr(bank, name).requires_grad_(False)  # an update would be lost with its page
                mapped.append((file, weight.packed if isinstance(weight, QuantizedTensor) else weight.data))
        bank.forward = partial(_on_cpu, bank.forward, layer.bank.w_in.dtype, mapped)


def _on_cpu(
    forward: Callable[..., Tensor],
    dtype: torch.dtype,
    mapped: list[tuple[MappedFile, Tensor]],
    x: Tensor,
    experts: Tensor,
    gates: Tensor,
    **options: Any,
) -> Tensor:
    experts = experts.cpu()
    for expert in experts.unique().tolist() if mapped else ():
        for file, stacked in mapped:
            if 0 <= expert < len(stacked):
                file.advise("MADV_WILLNEED", stacked[expert])
    try:
        return forward(x.to("cpu", dtype), experts, gates.cpu(), **options).to(x.device, x.dtype)
    finally:
        for file, stacked in mapped:  # the system may still cache the pages, until it needs the room
            file.advise("MADV_DONTNEED", stacked)
