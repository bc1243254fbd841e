"""Time `apply_experts` on quantised weights beside bfloat16 ones."""

import argparse
from functools import partial
from pathlib import Path

import torch

import turnout
from benchmarks import machine
from benchmarks.tables import Table, milliseconds, replace_section
from benchmarks.timing import medians
from benchmarks.workload import STANDARD_SHAPES, Shape, Workload, random_weights
from turnout.formats.layouts import LAYOUTS
from turnout.formats.quantized import quantize

PAGE = Path("docs/compression.md")
_ROTATED_BYTES = 768 << 20  # in bfloat16. In 4 bits it is still far more than the caches.


def measure(shape: Shape, token_counts: list[int], rounds: int) -> list[list[str]]:
    wide = random_weights(shape, torch.bfloat16)
    count = -(-_ROTATED_BYTES // sum(weights.nbytes for weights in wide))
    forms = {"bfloat16": wide} | {name: [quantize(weights, name) for weights in wide] for name in LAYOUTS}
    copies = {name: [[one.clone() for one in pair] for _ in range(count)] for name, pair in forms.items()}
    rows = []
    for tokens in token_counts:
        runs = {}
        for name, own in copies.items():
            torch.manual_seed(0)  # the same routes for each
            workload = Workload.build(shape, own, tokens, training=False)
            workload.check({name: turnout.apply_experts})
            runs[name] = partial(workload.run, turnout.apply_experts)
        seconds = medians(runs, rounds)
        speedups = (f"{seconds['bfloat16'] / seconds[name]:.2f}×" for name in LAYOUTS)
        rows.append(
            [str(shape), str(tokens), milliseconds(seconds["bfloat16"] / len(workload.calls)), *speedups]
        )
    return rows


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", action="append", type=Shape.parse, metavar="D,H,E,K", help="may repeat")
    parser.add_argument("--tokens", action="append", type=int, help="may repeat")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--write", action="store_true", help=f"put the table in {PAGE}")
    options = parser.parse_args()
    table = Table(["d, h, E, k", "tokens", "bfloat16, ms", *LAYOUTS])
    for shape in options.shape or STANDARD_SHAPES:
        for row in measure(shape, options.tokens or [1, 16, 512], options.rounds):
            table.add(row)
    if options.write:
        replace_section("kernel", f"{table}\n\n{machine.description()}.", PAGE)


if __name__ == "__main__":
    main()
