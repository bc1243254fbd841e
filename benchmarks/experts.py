"""Time `apply_experts` beside transformers' experts and the floor that the hardware sets."""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import torch

import turnout
from benchmarks import machine, tables, timing
from benchmarks.workload import (
    OTHER_SHAPES,
    STANDARD_SHAPES,
    Shape,
    Workload,
    random_weights,
    transformers_experts,
)

JOBS = {"train 2048": 2048, "infer 512": 512, "infer 16": 16, "infer 1": 1}
PEERS = ("grouped_mm", "eager")
_SLOW_SECONDS = 5  # a peer that takes longer is timed once
_ROTATED_BYTES = 256 << 20  # small batches rotate over this much, so that weights come from memory


class Cell(NamedTuple):
    shape: Shape
    dtype: str
    job: str
    seconds: dict[str, float]  # of one call, by contestant
    compute_floor: float
    memory_floor: float

    @property
    def floor(self) -> float:
        return max(self.compute_floor, self.memory_floor)

    @property
    def has_peers(self) -> bool:
        return len(self.seconds) > 1

    @property
    def best_peer(self) -> float:
        return min(seconds for name, seconds in self.seconds.items() if name in PEERS)

    @property
    def over_floor(self) -> float:
        return self.seconds["turnout"] / self.floor

    @property
    def speedup(self) -> float:
        return self.best_peer / self.seconds["turnout"]


def measure(shape: Shape, dtype_name: str, routing: str, rounds: int, alone: bool) -> Iterator[Cell]:
    dtype = getattr(torch, dtype_name)
    expert_bytes = shape.weights_per_expert * dtype.itemsize
    copies = [
        random_weights(shape, dtype) for _ in range(-(-_ROTATED_BYTES // (shape.num_experts * expert_bytes)))
    ]
    products, bandwidth = machine.matmul_probes(dtype), machine.bandwidth_probes()
    for job, tokens in JOBS.items():
        training = job.startswith("train")
        workload = Workload.build(shape, copies, tokens, training, routing)
        peers = () if alone else PEERS[:1] if training else PEERS
        contestants = {"turnout": turnout.apply_experts} | {p: transformers_experts(shape, p) for p in peers}
        workload.check(contestants)
        runs = {name: partial(workload.run, contestant) for name, contestant in contestants.items()}
        once = {name: timing.seconds(runs[name]) for name in peers if training}
        slow = {name: seconds for name, seconds in once.items() if seconds > _SLOW_SECONDS}
        quick = {name: run for name, run in runs.items() if name not in slow}
        seconds = slow | timing.medians(quick | products.ways | bandwidth.ways, rounds)
        passes = 3 if training else 1
        flops = 2 * tokens * shape.top_k * shape.weights_per_expert
        yield Cell(
            shape,
            dtype_name,
            job,
            {name: seconds[name] / len(workload.calls) for name in contestants},
            passes * flops / products.best_rate(seconds),
            passes * workload.touched_experts() * expert_bytes / bandwidth.best_rate(seconds),
        )


HEADER = (
    "shape (d, h, E, k)",
    "dtype",
    "job and tokens",
    "Turnout, ms",
    "`grouped_mm`, ms",
    "`eager`, ms",
    "floor, ms",
    "floor set by",
    "Turnout / floor",
    "speed-up",
)


def row(cell: Cell) -> list[str]:
    return [
        str(cell.shape),
        cell.dtype,
        cell.job,
        *(tables.milliseconds(cell.seconds.get(name)) for name in ("turnout", *PEERS)),
        tables.milliseconds(cell.floor),
        "compute" if cell.compute_floor > cell.memory_floor else "memory",
        f"{cell.over_floor:.2f}",
        f"{cell.speedup:.2f}" if cell.has_peers else "",
    ]


def summary(cells: list[Cell]) -> str:
    over_floor = geometric_mean(cell.over_floor for cell in cells)
    text = f"In the geometric mean of {len(cells)} cases, Turnout takes **{over_floor:.2f}× the floor**"
    if speedups := [cell.speedup for cell in cells if cell.has_peers]:
        text += (
            f", and is **{geometric_mean(speedups):.2f}× as fast** as transformers' faster back end. "
            f"The smallest speed-up is {min(speedups):.2f}×"
        )
    return f"{text}.\n{machine.description()}."


def plot(cells: list[Cell], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    for axes, job in zip(figure.subplots(1, len(JOBS), sharex=True, sharey=True), JOBS, strict=True):
        shown = [cell for cell in cells if cell.job == job][::-1]
        labels = [f"({cell.shape}) {cell.dtype}" for cell in shown]
        ours, theirs = [c.over_floor for c in shown], [c.best_peer / c.floor for c in shown]
        axes.axvline(1, color="black", linewidth=0.8, label="the floor")
        axes.hlines(labels, ours, theirs, color="lightgray", zorder=1)
        axes.scatter(ours, labels, color="#0072b2", label="Turnout")
        axes.scatter(theirs, labels, color="#d55e00", marker="s", label="transformers' faster back end")
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}×")
        axes.set_title(job)
    figure.supxlabel("time as a multiple of the floor (less is better)", fontsize="medium")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", action="append", type=Shape.parse, metavar="D,H,E,K", help="may repeat")
    parser.add_argument("--other-shapes", action="store_true", help="odd sizes and those of real models")
    parser.add_argument("--dtype", action="append", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--routing", choices=["even", "skewed", "collapsed"], default="even")
    parser.add_argument("--alone", action="store_true", help="leave transformers out")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--write", action="store_true", help=f"put the table and the plot in {tables.PAGE}")
    options = parser.parse_args()
    if options.write and (
        options.shape or options.other_shapes or options.dtype or options.alone or options.routing != "even"
    ):
        parser.error("--write is for the standard cells")

    torch.manual_seed(0)
    cells = []
    table = tables.Table(HEADER)
    for shape in options.shape or (OTHER_SHAPES if options.other_shapes else STANDARD_SHAPES):
        for dtype in options.dtype or ("float32", "bfloat16"):
            for cell in measure(shape, dtype, options.routing, options.rounds, options.alone):
                cells.append(cell)
                table.add(row(cell))
    print(f"\n{summary(cells)}")
    if options.write:
        tables.replace_section("experts", f"{summary(cells)}\n\n{table}")
        plot(cells, tables.PAGE.with_name("performance.png"))


if __name__ == "__main__":
    main()
