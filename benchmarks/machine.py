"""This machine, and the probes of its limits. Those run between the contestants, under the same noise."""

from functools import cache

import torch

from turnout._library import load_library
from turnout.plan import probes

bandwidth_probes, matmul_probes = cache(probes.bandwidth_probes), cache(probes.matmul_probes)


def description() -> str:
    threads = "1 thread" if torch.get_num_threads() == 1 else f"{torch.get_num_threads()} threads"
    return (
        f"{torch.cpu.get_capabilities()['cpu_name']}, {threads}, "
        f"kernel variant `{load_library().variant}`, torch {torch.__version__}"
    )
