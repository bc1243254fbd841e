"""What this machine can do at best: its dense product rate and its read bandwidth."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
import torch.nn.functional as F

from turnout._library import load_library


def description() -> str:
    threads = "1 thread" if torch.get_num_threads() == 1 else f"{torch.get_num_threads()} threads"
    return (
        f"{torch.cpu.get_capabilities()['cpu_name']}, {threads}, "
        f"kernel variant `{load_library().variant}`, torch {torch.__version__}"
    )


@dataclass(frozen=True)
class Probes:
    """Rival ways to do one amount of work. They run between the contestants, under the same noise."""

    amount: float
    ways: dict[str, Callable[[], object]]

    def best_rate(self, seconds: dict[str, float]) -> float:
        return self.amount / min(seconds[name] for name in self.ways)


@cache
def bandwidth_probes() -> Probes:
    memory = torch.ones(1 << 27)  # 512 MiB, far more than the caches
    rows = memory.view(-1, 1 << 14)
    return Probes(memory.nbytes, {"sum": memory.sum, "matrix-vector": partial(torch.mv, rows, rows[0])})


@cache
def product_probes(dtype: torch.dtype) -> Probes:
    """torch's two libraries: on AMD processors with AVX-512 oneDNN is about twice as fast as MKL.

    Narrow values can always be widened, so the float32 products count for them too.
    """
    x, weight = torch.randn(2, 1536, 1536)
    ways = {"mm": partial(torch.mm, x, weight.T, out=torch.empty_like(x))}
    if torch.backends.mkldnn.is_available():
        ways["oneDNN"] = partial(F.linear, x.to_mkldnn(), weight.to_mkldnn())
        if dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported():
            ways["bfloat16"] = partial(F.linear, x.to(dtype), weight.to(dtype))
    return Probes(2 * len(x) ** 3, ways)
