"""Choosing devices, and checking that a model fits in their memory."""

import os
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

_CPU = torch.device("cpu")
_SPREADING_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")  # any other map names one device


def available_devices() -> list[str]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return ["cpu"]
    numbered = (f"{accelerator.type}:{index}" for index in range(torch.accelerator.device_count()))
    return [accelerator.type, *numbered, "cpu"]


def resolve_device(name: str) -> torch.device:
    """Return the named device if it is available. "auto" is the accelerator, or else the CPU."""
    devices = available_devices()
    if name != "auto" and name not in devices:
        raise ValueError(f"device {name!r} is not available: choose from auto, {', '.join(devices)}")
    return torch.device(devices[0] if name == "auto" else name)


def devices_for(device: torch.device, device_map: str | None) -> list[torch.device]:
    """List the devices that may get weights of a model loaded with this --device and --device-map."""
    if device_map in _SPREADING_MAPS:
        return [*(torch.device(name) for name in available_devices() if ":" in name), _CPU]
    return [resolve_device(device_map) if device_map else device]


def memory_of(device: torch.device) -> int | None:
    """Return the bytes of a device's memory, or None on Windows for the host's."""
    if not uses_host_memory(device):
        return torch.get_device_module(device).get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else None


def uses_host_memory(device: torch.device) -> bool:
    return device.type in ("cpu", "mps")


def total_memory(devices: Collection[torch.device]) -> int | None:
    """Add up the devices' memory, counting what they share once. Return None if a part is unknown."""
    sizes = [memory_of(one) for one in {_CPU if uses_host_memory(device) else device for device in devices}]
    return None if None in sizes else sum(filter(None, sizes))


def check_fits(size: int, where: torch.device | Collection[torch.device], what: str) -> None:
    """Raise if `size` bytes exceed the memory of a device or of several, rather than be killed later."""
    devices = [where] if isinstance(where, torch.device) else where
    if (memory := total_memory(devices)) and size > memory:
        holder = " and ".join(sorted(map(str, devices))) + (" has" if len(devices) == 1 else " together have")
        raise MemoryError(
            f"{what} needs at least {size // 2**30:,} GiB, and {holder} {memory / 2**30:.0f} GiB"
        )


def devices_of(model: nn.Module) -> set[torch.device]:
    return {parameter.device for parameter in model.parameters()}


def make_changeable(model: Any, name: str) -> None:
    """Give real parameters to a transformers model under a device map, or raise if some are on disk.

    Beside a GPU, accelerate gives the layers in CPU memory meta tensors, and sends their values to the GPU
    for each pass. After this call those layers hold their weights, and run on the CPU.
    """
    if not is_spread(model):
        return
    if "disk" in model.hf_device_map.values():
        raise ValueError(
            f"--device-map left part of {name} on disk, where it cannot be changed: "
            "it needs more free memory, or a 16-bit --dtype"
        )
    from accelerate.hooks import remove_hook_from_module

    remove_hook_from_module(model, recurse=True)  # this puts the values back, one parameter at a time
    model.tie_weights()
    # accelerate and PEFT offload the layers whose place is the string "cpu", and run those of any device.
    _spread(model, {part: _CPU if place == "cpu" else place for part, place in model.hf_device_map.items()})


def is_spread(model: nn.Module) -> bool:
    return hasattr(model, "hf_device_map")


def place_like(model: Any, original: Any) -> Any:
    """Move a model's layers to the devices that `original`'s are on, so that they run the same kernels."""
    from turnout.formats.quantized import PackedWeights
    from turnout.model.running import device_of
    from turnout.model.tensors import put, saved_tensors

    if not is_spread(original):
        return model.to(device_of(original))
    theirs = original.state_dict()
    for names, tensor in saved_tensors(model):
        if isinstance(tensor, PackedWeights):  # accelerate cannot move these
            put(model, names, tensor.to(theirs[names[0]].device))
    _spread(model, original.hf_device_map)
    return model


def _spread(model: nn.Module, places: Mapping[str, Any]) -> None:
    from accelerate import dispatch_model

    from turnout.hf.internals import unmoved_arguments

    dispatch_model(model, places, main_device=_CPU, skip_keys=unmoved_arguments(model))
    vars(model).pop("to", None)  # accelerate's wrapper, which in a copy of the model would move the original
