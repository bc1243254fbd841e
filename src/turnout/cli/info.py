"""`turnout info`."""

import json
import platform
from importlib import import_module
from typing import Any

from turnout._version import __version__
from turnout.cli.options import Json


def info(as_json: Json = False) -> None:
    """Show versions, devices, and which back ends are usable."""
    facts = _facts()
    if as_json:
        print(json.dumps(facts))
        return
    print(", ".join(f"{name} {number or 'not installed'}" for name, number in facts["versions"].items()))
    print(
        f"Devices: {', '.join(facts['devices'])}. "
        f"The CPU is {facts['processor']}, with {facts['threads']} thread{'s' * (facts['threads'] > 1)}."
    )
    print("Back ends:")
    for name, backend in facts["backends"].items():
        print(f"  {name:<10} {'usable' if backend['usable'] else 'unusable':<9} {backend['reason']}")
    print(f"On the CPU, auto picks {facts['auto']['backend']} for float32: {facts['auto']['reason']}.")


def _version_of(module: str) -> str | None:
    """Ask the module itself: Triton's distribution has other names for ROCm, XPU and Windows."""
    try:
        return import_module(module).__version__
    except (ImportError, AttributeError):  # an uninstalled package may leave an empty folder behind
        return None


def _facts() -> dict[str, Any]:
    import torch

    from turnout._library import load_library, runnable_variants
    from turnout.kernels.backend import BACKENDS
    from turnout.kernels.backends import NATIVE, choose_backend
    from turnout.saved.devices import available_devices

    samples = [torch.zeros(1, device=device) for device in ["cuda"] * torch.cuda.is_available() + ["cpu"]]
    backends: dict[str, dict[str, Any]] = {}
    for name, backend in BACKENDS.items():
        obstacles = [backend.obstacle(x) for x in samples]
        usable = not all(obstacles)
        backends[name] = {"usable": usable, "reason": backend.description if usable else obstacles[0]}
    if backends[NATIVE.name]["usable"]:
        variant = load_library().variant
        variants = [name for name in runnable_variants() if name != "amx_model"]
        reason = f"variant {variant}; this CPU runs {', '.join(variants)}"
        backends[NATIVE.name] |= {"reason": reason, "variant": variant, "variants": variants}
    choice = choose_backend(torch.zeros(1, 1), torch.zeros(1, 1, dtype=torch.int64), torch.zeros(1, 1, 1))
    return {
        "versions": {
            "turnout": __version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            **{name: _version_of(name) for name in ("transformers", "triton")},
        },
        "devices": available_devices(),
        "processor": platform.machine(),
        "threads": torch.get_num_threads(),
        "backends": backends,
        "auto": choice._asdict(),
    }
