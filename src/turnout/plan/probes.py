"""Measure this machine's peak dense GEMM rate and its memory read bandwidth."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from turnout._torch_internals import onednn_has_bfloat16
from turnout.saved.devices import memory_of, resolve_device, uses_host_memory

_ROUNDS = 5
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Probes:
    """Micro-benchmarks that each do `amount` FLOPs or bytes of work. The fastest gives the peak rate."""

    amount: float
    ways: dict[str, Callable[[], object]]

    def best_rate(self, seconds: dict[str, float]) -> float:
        return self.amount / min(seconds[name] for name in self.ways)


def bandwidth_probes(device: torch.device = _CPU) -> Probes:
    memory = torch.ones(1 << 27, device=device)  # 512 MiB, far more than the caches
    rows = memory.view(-1, 1 << 14)
    return Probes(memory.nbytes, {"sum": memory.sum, "matrix-vector": partial(torch.mv, rows, rows[0])})


def matmul_probes(dtype: torch.dtype, device: torch.device = _CPU) -> Probes:
    """Build the GEMMs to time. On a CPU, float32 ones count for any dtype, as values can always be upcast.

    There torch has two libraries: on AMD processors with AVX-512, oneDNN is about twice as fast as MKL.
    """
    size, mm_dtype = (1536, torch.float32) if device == _CPU else (8192, dtype)
    x, weight = torch.randn(2, size, size, generator=torch.Generator()).to(device, mm_dtype)
    ways: dict[str, Callable[[], object]] = {"mm": partial(torch.mm, x, weight.T, out=torch.empty_like(x))}
    if device == _CPU and torch.backends.mkldnn.is_available():
        ways["oneDNN"] = partial(F.linear, x.to_mkldnn(), weight.to_mkldnn())
        if dtype == torch.bfloat16 and onednn_has_bfloat16():
            ways["bfloat16"] = partial(F.linear, x.to(dtype), weight.to(dtype))
    return Probes(2 * size**3, ways)


def measure(device_name: str, dtype: str) -> dict[str, Any]:
    """Time the probes on a device, and return the results as fields of `Hardware`."""
    if dtype not in ("float32", "bfloat16"):
        raise ValueError(f"the dtype must be float32 or bfloat16, got {dtype!r}")
    device = resolve_device(device_name)

    def seconds(way: Callable[[], object]) -> float:
        start = time.perf_counter()
        way()
        if device != _CPU:
            torch.accelerator.synchronize(device)
        return time.perf_counter() - start

    def rate(probes: Probes) -> float:
        fastest = {name: min(map(seconds, [way] * _ROUNDS)) for name, way in probes.ways.items()}
        return probes.best_rate(fastest)

    return {
        "name": f"this machine's {'CPU' if device == _CPU else device}",
        "flops": rate(matmul_probes(getattr(torch, dtype), device)),
        "memory_bandwidth": rate(bandwidth_probes(device)),
        "memory": memory_of(device),
        "uses_host_memory": uses_host_memory(device),
    }
