"""Choosing a device, and checking that a model fits in its memory."""

import os

import torch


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


def memory_of(device: torch.device) -> int | None:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else None


def check_fits(size: int, device: torch.device, what: str) -> None:
    """Raise if `size` bytes exceed the device's memory, rather than be killed minutes later."""
    if (memory := memory_of(device)) and size > memory:
        needed, present = size // 2**30, memory / 2**30
        raise MemoryError(f"{what} needs at least {needed:,} GiB, and {device} has {present:.0f} GiB")
