"""Triton beside the `torch` back end, transformers' `grouped_mm` and a dense FFN of equal FLOPs."""

from collections.abc import Callable, Iterator
from functools import partial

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
FEW_TOKENS = (64, 16, 1)
RIVALS = {
    "torch": lambda _: partial(turnout.apply_experts, backend="torch"),
    "grouped_mm": partial(transformers_experts, implementation="grouped_mm"),
}


def jobs(device: torch.device) -> Iterator[Job]:
    if device.type != "cuda":
        yield "training on 256 tokens", partial(compare, Shape(32, 16, 2, 1), 256, device, rounds=1)
        return
    for shape, many in CELLS.items():
        for tokens in (many, *FEW_TOKENS):
            for name, training in (("training", True), ("forward", False)):
                yield (
                    f"({shape}), {name} on {tokens} tokens",
                    partial(compare, shape, tokens, device, training=training),
                )


def graph_jobs(device: torch.device) -> Iterator[Job]:
    for shape in CELLS if device.type == "cuda" else ():
        for tokens in FEW_TOKENS:
            job = partial(compare, shape, tokens, device, training=False, from_graph=True)
            yield f"({shape}), forward on {tokens} tokens from a CUDA graph", job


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
    ways, entries = {}, {}

    def enter(name: str, workload: Workload, contestant: Contestant) -> None:
        if workload is sparse:
            workload.check({name: contestant})
        way = partial(workload.run, contestant)
        ways[name], entries[name] = captured(way)[0] if from_graph else way, (workload, contestant)

    enter("triton", sparse, partial(turnout.apply_experts, backend="triton"))
    wide = [weight.detach()[0].requires_grad_() for weight in wide]
    enter("dense", Workload([(*call[:3], *wide) for call in sparse.calls], sparse.grad_y), dense)
    lines = []
    for name, new_rival in RIVALS.items():
        try:
            enter(name, sparse, new_rival(shape))
        except Exception as error:  # Triton's figures are still worth having
            lines.append(f"{name:>14} did not run: {error!r}")
    seconds = medians({name: partial(_to_the_end, way, device) for name, way in ways.items()}, rounds)
    flops = 2 * tokens * shape.top_k * shape.weights_per_expert * (3 if training else 1) * len(sparse.calls)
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
