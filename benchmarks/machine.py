"""This machine, and the probes of its limits. Those run between the contestants, under the same noise."""

import re
from functools import cache
from pathlib import Path

import torch

from turnout._library import load_library
from turnout.plan import probes

bandwidth_probes, matmul_probes = cache(probes.bandwidth_probes), cache(probes.matmul_probes)

# (CPUID family, first model, last model) of AMD's server processors.
_EPYC_GENERATIONS = {
    (0x17, 0x00, 0x0F): "Zen 1",
    (0x17, 0x30, 0x3F): "Zen 2",
    (0x19, 0x00, 0x0F): "Zen 3",
    (0x19, 0x10, 0x1F): "Zen 4",
    (0x19, 0xA0, 0xAF): "Zen 4",
    (0x1A, 0x00, 0x1F): "Zen 5",
}


def processor(name: str, cpuinfo: str) -> str:
    """Name the microarchitecture where a virtual machine reports only "AMD EPYC", whatever its generation."""
    numbers = dict(re.findall(r"^(cpu family|model)\s*: (\d+)$", cpuinfo, re.MULTILINE))
    if name.removesuffix(" Processor") != "AMD EPYC" or len(numbers) < 2:
        return name
    family, model = int(numbers["cpu family"]), int(numbers["model"])
    for (known_family, first, last), generation in _EPYC_GENERATIONS.items():
        if family == known_family and first <= model <= last:
            return f"AMD {generation}"
    return f"{name} (family {family}, model {model})"


def description() -> str:
    threads = "1 thread" if torch.get_num_threads() == 1 else f"{torch.get_num_threads()} threads"
    cpuinfo = Path("/proc/cpuinfo")
    name = processor(
        torch.cpu.get_capabilities()["cpu_name"], cpuinfo.read_text() if cpuinfo.exists() else ""
    )
    return f"{name}, {threads}, kernel variant `{load_library().variant}`, torch {torch.__version__}"
