"""Where a model runs, and whether it can fit there."""

import os

import torch


def resolve_device(name: str) -> torch.device:
    """ "auto" is the accelerator, if there is one."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        return accelerator or torch.device("cpu")
    usable = ["cpu"]
    if accelerator is not None:
        usable += [accelerator.type, *(f"{accelerator.type}:{i}" for i in range(torch.accelerator.device_count()))]
    if name not in usable:
        raise ValueError(f"device {name!r} is not available: choose from auto, {', '.join(usable)}")
    return torch.device(name)


def check_fits(size: int, device: torch.device, what: str) -> None:
    """Refuse at once what the system would kill minutes later."""
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    elif hasattr(os, "sysconf"):
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:
        return
    if size > memory:
        raise MemoryError(f"{what} needs at least {size // 2**30:,} GiB, and {device} has {memory / 2**30:.0f} GiB")
