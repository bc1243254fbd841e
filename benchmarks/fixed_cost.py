"""Time calls so small that their arithmetic hardly counts."""

import argparse
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

import turnout
from benchmarks import machine
from benchmarks.tables import PAGE, Table, replace_section
from benchmarks.timing import medians
from benchmarks.workload import Shape, random_routes, random_weights
from turnout.formats import quantize
from turnout.kernels.dense import linear

SHAPE = Shape(32, 32, 8, 2)
_CALLS = 1000


def repeat(call: Callable[[], object]) -> None:
    for _ in range(_CALLS):
        call()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help=f"put the table in {PAGE}")
    options = parser.parse_args()
    x, weights = torch.randn(1, SHAPE.d_model).bfloat16(), random_weights(SHAPE, torch.bfloat16)
    experts = partial(turnout.apply_experts, x, *random_routes(SHAPE, 1, "even"))
    packed = [quantize(tensor, "int4", activations="int8") for tensor in weights]
    calls = {
        "`apply_experts`": partial(experts, *weights),
        "`apply_experts` on int4 weights": partial(experts, *packed),
        "Turnout's dense linear layer": partial(linear, x, weights[1][0]),
        "torch's `F.linear`": partial(F.linear, x, weights[1][0]),
    }
    seconds = medians({name: partial(repeat, call) for name, call in calls.items()}, rounds=31)
    table = Table(["function", "time of one call, µs"])
    for name in calls:
        table.add([name, f"{seconds[name] / _CALLS * 1e6:.1f}"])
    if options.write:
        replace_section("fixed cost", f"{table}\n\n{machine.description()}.")


if __name__ == "__main__":
    main()
