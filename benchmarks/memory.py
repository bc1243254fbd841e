"""Measure the experts' memory beside transformers', and how memory and time grow. Needs Linux and glibc."""

import argparse
import ctypes
import multiprocessing
import re
from pathlib import Path
from statistics import median

import torch

import turnout
from benchmarks import machine, tables
from benchmarks.timing import seconds
from benchmarks.workload import (
    STANDARD_SHAPES,
    Contestant,
    Shape,
    Workload,
    random_weights,
    transformers_experts,
)

TOKENS = 2048
MANY_THREADS = 16


def contestant_named(name: str, shape: Shape) -> Contestant:
    return turnout.apply_experts if name == "turnout" else transformers_experts(shape, name)


def workload(shape: Shape, tokens: int, training: bool) -> Workload:
    torch.manual_seed(0)
    return Workload.build(shape, [random_weights(shape, torch.float32)], tokens, training)


def kept_for_backward(name: str, shape: Shape) -> int:
    """The bytes that autograd holds after forward, apart from the weights."""
    x, experts, gates, *weights = workload(shape, TOKENS, training=True).calls[0]
    storages = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        contestant_named(name, shape)(x, experts, gates, *weights)
    return sum(size for address, size in storages.items() if address not in [w.data_ptr() for w in weights])


def least_for_backward(shape: Shape) -> int:
    """x, and for each choice its pre-activations, its expert's number and its gate."""
    return TOKENS * (4 * shape.d_model + shape.top_k * (4 * 2 * shape.d_hidden + 8 + 4))


def peak(name: str, shape: Shape, tokens: int, training: bool, threads: int) -> int:
    """How far one call raises the resident memory of a fresh process, results included."""
    torch.set_num_threads(threads)
    tiny = Shape(16, 16, shape.num_experts, shape.top_k)
    workload(tiny, 64, training).run(contestant_named(name, tiny))  # so that imports do not count
    job, contestant = workload(shape, tokens, training), contestant_named(name, shape)
    ctypes.CDLL(None).malloc_trim(0)  # or the call could hide in memory that was freed earlier
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _high_water_mark()
    job.run(contestant)
    return _high_water_mark() - before


def _high_water_mark() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def time_growth(shape: Shape, training: bool) -> float:
    """One large call against ten small ones, which take as long and so meet as much noise."""
    large, small = (workload(shape, tokens, training) for tokens in (10 * TOKENS, TOKENS))

    def per_call(job: Workload, calls: int) -> float:
        job.run(turnout.apply_experts)  # a loop that repeats one size finds its buffers ready
        return sum(seconds(lambda: job.run(turnout.apply_experts)) for _ in range(calls)) / calls

    return median(per_call(large, 1) / per_call(small, 10) for _ in range(5))


def figures(shape: Shape) -> dict[str, str]:
    threads = torch.get_num_threads()
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh:

        def peak_of(name: str = "turnout", scale: int = 1, training: bool = False, on: int = threads) -> int:
            return fresh.apply(peak, (name, shape, scale * TOKENS, training, on))

        inference, training = peak_of(), peak_of(training=True)
        larger, larger_on_many = peak_of(scale=10), peak_of(scale=10, on=MANY_THREADS)
        sizes = {
            "saved for backward: Turnout": kept_for_backward("turnout", shape),
            "saved for backward: x, pre-activations, indices and gates alone": least_for_backward(shape),
            "saved for backward: transformers' `grouped_mm`": kept_for_backward("grouped_mm", shape),
            "inference peak: Turnout": inference,
            f"inference peak: Turnout on {MANY_THREADS} threads": peak_of(on=MANY_THREADS),
            "inference peak: transformers' `grouped_mm`": peak_of("grouped_mm"),
            "for scale: k copies of every token": 4 * TOKENS * shape.top_k * shape.d_model,
            "inference peak at 10× the tokens: Turnout": larger,
            f"inference peak at 10× the tokens: Turnout on {MANY_THREADS} threads": larger_on_many,
        }
        growth = {
            "inference peak": larger / inference,
            "training peak": peak_of(scale=10, training=True) / training,
        }
    growth |= {"inference time": time_growth(shape, False), "training time": time_growth(shape, True)}
    return {f"{name}, MiB": f"{size / 2**20:.1f}" for name, size in sizes.items()} | {
        f"growth at 10× the tokens: {name}": f"{ratio:.1f}×" for name, ratio in growth.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", action="append", type=Shape.parse, metavar="D,H,E,K", help="may repeat")
    parser.add_argument("--write", action="store_true", help=f"put the table in {tables.PAGE}")
    options = parser.parse_args()

    shapes = options.shape or STANDARD_SHAPES
    columns = [figures(shape) for shape in shapes]
    table = tables.Table(
        [f"measure, in float32 on {TOKENS:,} tokens", *(f"shape {shape}" for shape in shapes)]
    )
    for name in columns[0]:
        table.add([name, *(column[name] for column in columns)])
    if options.write:
        tables.replace_section("memory", f"{table}\n\n{machine.description()}.")


if __name__ == "__main__":
    main()
