"""Time `apply_experts` on quantised weights beside bfloat16 ones."""

import argparse
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import turnout
from benchmarks import machine
from benchmarks.tables import Table, milliseconds, replace_section
from benchmarks.timing import medians
from benchmarks.workload import Shape, Workload, random_weights
from tests.formats.stored import GGUF_FORMATS, INTEGER_FORMATS, OWN_FORMATS, random_blocks
from turnout.formats import from_gguf, quantize
from turnout.formats.quantized import stored_bytes

PAGE = Path("docs/quantisation.md")
SHAPES = [Shape(1024, 512, 32, 8), Shape(2048, 768, 128, 8)]  # Granite 3.1 1B-A400M, and Qwen3-30B-A3B
FORMATS = ["int8", "int4", "mxfp8", "Q8_0", "Q4_0", "Q4_K", "Q6_K", "MXFP4"]
BASELINE = ("bfloat16", "exact")
_ROTATED_BYTES = 768 << 20  # in bfloat16. In 4 bits it is still far more than the caches.


def stored_as(weights: Tensor, format: str) -> Tensor:
    """Turnout cannot round to GGUF's types, so those get random blocks."""
    if format in GGUF_FORMATS:
        return from_gguf(random_blocks(weights.shape, format), format, dtype=weights.dtype)
    return quantize(weights, format)


def rotated_copies(shape: Shape, formats: list[str]) -> dict[tuple[str, str], list[list[Tensor]]]:
    """Copies of w_in and w_out for each format and kind of activations."""
    unquantised = random_weights(shape, torch.bfloat16)
    count = -(-_ROTATED_BYTES // sum(weights.nbytes for weights in unquantised))
    copies = {BASELINE: [[weights.clone() for weights in unquantised] for _ in range(count)]}
    for format in formats:
        pair = [stored_as(weights, format) for weights in unquantised]
        pairs = [[weights.clone() for weights in pair] for _ in range(count)]
        for activations in ["exact"] * (format in OWN_FORMATS) + ["int8"] * (format in INTEGER_FORMATS):
            copies[format, activations] = [[w.with_activations(activations) for w in pair] for pair in pairs]
    return copies


def measure(shape: Shape, formats: list[str], token_counts: list[int], rounds: int) -> dict[tuple, list[str]]:
    """For each contestant, its speed-up at each token count, and its share of the bandwidth at the first."""
    copies, bandwidth = rotated_copies(shape, formats), machine.bandwidth_probes()
    cells: dict[tuple, list[str]] = {name: [] for name in copies}
    for tokens in token_counts:
        runs = {}
        for name, own in copies.items():
            torch.manual_seed(0)  # the same routes for each
            workload = Workload.build(shape, own, tokens, training=False)
            workload.check({" ".join(name): turnout.apply_experts})
            runs[name] = partial(workload.run, turnout.apply_experts)
        seconds = medians(runs | bandwidth.ways, rounds)
        for name, own in copies.items():
            one_call = seconds[name] / len(workload.calls)
            if tokens == token_counts[0]:
                bytes_read = sum(map(stored_bytes, own[0])) * workload.touched_experts() / shape.num_experts
                cells[name].append(f"{bytes_read / one_call / bandwidth.best_rate(seconds):.0%}")
            speedup = seconds[BASELINE] / seconds[name]
            cells[name].append(f"{milliseconds(one_call)} ms" if name == BASELINE else f"{speedup:.2f}×")
    return cells


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", action="append", type=Shape.parse, metavar="D,H,E,K", help="may repeat")
    parser.add_argument("--format", action="append", choices=OWN_FORMATS + GGUF_FORMATS, help="may repeat")
    parser.add_argument("--tokens", action="append", type=int, help="may repeat")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--write", action="store_true", help=f"put the tables in {PAGE}")
    options = parser.parse_args()
    token_counts, tables = options.tokens or [1, 16, 512], []
    columns = [f"{tokens} token{'s' * (tokens != 1)}" for tokens in token_counts]
    for shape in options.shape or SHAPES:
        cells = measure(shape, options.format or FORMATS, token_counts, options.rounds)
        experts = f"{shape.top_k} of {shape.num_experts} experts of width {shape.d_hidden}"
        header = [f"weights (`d_model` {shape.d_model}, {experts})", "activations"]
        table = Table([*header, f"share of bandwidth, {columns[0]}", *(f"speed-up, {n}" for n in columns)])
        for name, row in cells.items():
            table.add([*name, *row])
        tables.append(str(table))
    if options.write:
        replace_section("kernel", "\n\n".join([*tables, f"{machine.description()}."]), PAGE)


if __name__ == "__main__":
    main()
