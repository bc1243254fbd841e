"""Loading a transformers model for --offload: accelerate leaves the experts on disk, and they are mapped."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import big_modeling
from accelerate.hooks import remove_hook_from_module
from filelock import FileLock
from torch import nn

from turnout.hf import internals
from turnout.model.tensors import put
from turnout.saved.mapped import cache_folder
from turnout.saved.models import Loading
from turnout.saved.offloading import MappedFile, run_experts_on_cpu, stacked_names
from turnout.surgery.experts import expert_layers


def load_offloaded(structure: nn.Module, loading: Loading, from_pretrained: Callable[..., Any]) -> nn.Module:
    """Load all but the experts, which are memory-mapped from the checkpoint or a converted copy."""
    banks = [f"{layer.name}.experts" for layer in expert_layers(structure)]
    devices = dict(_device_map(structure, "", banks, loading.chosen_device))
    with _scratch_for_mapping() as scratch:
        with internals.replaced(big_modeling.logger, "disabled", True):  # it warns of meta tensors
            model = from_pretrained(device_map=devices, offload_folder=scratch)
        index = internals.offload_index(model.get_submodule(banks[0]))
        remove_hook_from_module(model, recurse=True)
        vars(model).pop("hf_device_map", None)
        unloaded = [name for name, tensor in model.state_dict().items() if tensor.is_meta]
        paths = {name: index[name]["safetensors_file"] for name in unloaded}
        files = {path: MappedFile(Path(path)) for path in set(paths.values())}
    on_disk = stacked_names(structure) if loading.offload == "disk" else []
    for name, path in paths.items():
        tensor = files[path].tensor(index[name]["weight_name"])
        put(model, [name], tensor if name in on_disk else tensor.clone())
    run_experts_on_cpu(model, {name: files[paths[name]] for name in on_disk})
    return model


@contextmanager
def _scratch_for_mapping() -> Iterator[str]:
    """Yield a temporary folder on disk, whose files may stay mapped after the block.

    Windows cannot delete such files, so a later call does. Elsewhere they last until they are unmapped.
    """
    home = cache_folder()
    with FileLock(home / ".lock"):
        try:
            yield tempfile.mkdtemp(prefix="experts-", dir=home)
        finally:
            for folder in home.glob("experts-*"):
                shutil.rmtree(folder, ignore_errors=True)


def _device_map(
    module: Any, path: str, on_disk: list[str], device: torch.device
) -> Iterator[tuple[str, Any]]:
    """Yield non-overlapping `device_map` entries: "disk" for the modules `on_disk`, `device` for the rest."""
    if not any(name.startswith(path) and name != path[:-1] for name in on_disk):
        yield path[:-1], "disk" if path[:-1] in on_disk else str(device)
        return
    for name, _ in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        yield path + name, str(device)
    for name, child in module.named_children():
        yield from _device_map(child, f"{path}{name}.", on_disk, device)
