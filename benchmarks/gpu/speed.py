"""Triton beside the `torch` back end, transformers' `grouped_mm` and a dense FFN of equal FLOPs."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor

import turnout
from benchmarks.gpu.checks import Job
from benchmarks.gpu.graphs import captured
from benchmarks.tables import milliseconds
from benchmarks.timing import medians
from benchmarks.workload import Contestant, Shape, Workload, random_weights, transformers_experts
from turnout.kernels.activations import ACTIVATIONS

CELLS = {Shape(1536, 256, 128, 8): 24576, Shape(2048, 768, 128, 8): 32768, Shape(4096, 512, 128, 8): 32768}
FEW_TOKENS = (1, 16, 64)


def jobs(device: torch.device) -> Iterator[Job]:
    if device.type != "cuda":
        yield "training on 256 tokens", partial(compare, Shape(32, 16, 2, 1), 256, device, rounds=1)
        return
    for shape, many in CELLS.items():
        for tokens in (many, *FEW_TOKENS):
            yield f"({shape}), training on {tokens} tokens", partial(compare, shape, tokens, device)
    # These come last, because a capture that fails can spoil what follows.
    for job in ("decoding", "decoding from a CUDA graph"):
        for shape in CELLS:
            for tokens in FEW_TOKENS:
                options = {"training": False, "from_graph": "graph" in job}
                yield f"({shape}), {job}, {tokens} tokens", partial(compare, shape, tokens, device, **options)


def compare(
    shape: Shape,
    tokens: int,
    device: torch.device,
    *,
    training: bool = True,
    from_graph: bool = False,
    rounds: int = 9,
) -> str:
    with device:
        sparse = Workload.build(shape, [random_weights(shape, torch.bfloat16)], tokens, training)
        wide = random_weights(Shape(shape.d_model, shape.top_k * shape.d_hidden, 1, 1), torch.bfloat16)
    contestants = {name: partial(turnout.apply_experts, backend=name) for name in ("triton", "torch")}
    if find_spec("transformers"):
        contestants["grouped_mm"] = transformers_experts(shape, "grouped_mm")
    sparse.check(contestants)
    entries = {name: (sparse, contestant) for name, contestant in contestants.items()}
    wide = [weight.detach()[0].requires_grad_() for weight in wide]
    entries["dense"] = (Workload([(*call[:3], *wide) for call in sparse.calls], sparse.grad_y), dense)

    ways = {name: partial(workload.run, contestant) for name, (workload, contestant) in entries.items()}
    if from_graph:
        ways = {name: captured(way)[0] for name, way in ways.items()}
    seconds = medians({name: partial(_to_the_end, way, device) for name, way in ways.items()}, rounds)
    flops = 2 * tokens * shape.top_k * shape.weights_per_expert * (3 if training else 1) * len(sparse.calls)
    lines = []
    for name, taken in seconds.items():
        line = (
            f"{name:>14} {milliseconds(taken / len(sparse.calls)):>7} ms {flops / taken / 1e12:6.1f} TFLOPS"
        )
        line += f" {taken / seconds['triton']:6.2f}× Triton's time"
        if training and device.type == "cuda":
            line += "; {:.1f} MiB kept for backward, {:.1f} at the peak".format(*_memory(*entries[name]))
        lines.append(line)
    return "\n".join(["", *lines])


def dense(x: Tensor, experts: Tensor, gates: Tensor, w_in: Tensor, w_out: Tensor) -> Tensor:
    return F.linear(ACTIVATIONS["swiglu"](F.linear(x, w_in)), w_out)


def _to_the_end(way: Callable[[], object], device: torch.device) -> None:
    way()
    torch.get_device_module(device).synchronize()


def _memory(workload: Workload, contestant: Contestant) -> tuple[float, float]:
    """MiB beyond the inputs. The first figure leaves out y, and the second includes the gradients."""
    x, experts, *others = workload.calls[0]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    y = contestant(x, experts, *others)
    kept = torch.cuda.memory_allocated() - before - y.nbytes
    torch.autograd.grad(y, (x, *others), workload.grad_y, allow_unused=True)
    return kept / 2**20, (torch.cuda.max_memory_allocated() - before) / 2**20
