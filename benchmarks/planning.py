"""The planner's predictions for this machine, beside what is measured. `commands` needs Linux.

python -m benchmarks.planning experts              # the time of a layer's experts
python -m benchmarks.planning commands MODEL...    # the speed and memory of `generate` and `finetune`
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path
from pydoc_data.topics import topics

import torch

import turnout
from benchmarks import machine
from benchmarks.granite import GRANITE
from benchmarks.tables import Table, replace_section
from benchmarks.timing import medians
from benchmarks.workload import STANDARD_SHAPES, Shape, Workload, random_weights
from turnout.plan import Hardware, Plan, estimate

PAGE = Path("docs/planning.md")
CELLS = [("decode", 1), ("decode", 16), ("prefill", 256), ("prefill", 2048), ("train", 256), ("train", 2048)]
DTYPES = ("float32", "bfloat16")
UNCACHED_BYTES = 1 << 29
TEXT, PROMPT_CHARACTERS, NEW_TOKENS = "\n".join(topics.values()), 2200, 64


def ratios(shape: Shape, dtype: str) -> list[float]:
    """The rates are measured just before, as `--hardware local` does it."""
    first = random_weights(shape, getattr(torch, dtype))
    spare = range(UNCACHED_BYTES // sum(one.nbytes for one in first))
    copies = [first, *(random_weights(shape, getattr(torch, dtype)) for _ in spare)]
    loads = {cell: Workload.build(shape, copies, cell[1], cell[0] == "train") for cell in CELLS}
    plan = partial(estimate, hardware=Hardware.measured("cpu", dtype=dtype), weight_format=dtype)
    seconds = medians({cell: partial(load.run, turnout.apply_experts) for cell, load in loads.items()}, 5)
    return [
        seconds[kind, tokens]
        / len(load.calls)
        / plan(workload=kind, tokens=tokens, **shape._asdict()).step.expert_seconds
        for (kind, tokens), load in loads.items()
    ]


def experts(options: argparse.Namespace) -> Table:
    table = Table(["d, h, E, k", "weights", *(f"{kind} {tokens:,}" for kind, tokens in CELLS)])
    for shape, dtype in product(options.shape or STANDARD_SHAPES, DTYPES):
        table.add([str(shape), dtype, *(f"{ratio:.2f}×" for ratio in ratios(shape, dtype))])
    return table


def run(*arguments: object) -> tuple[dict, int]:
    """Run a command on the CPU. Return its JSON, and its peak resident bytes, mapped files included."""
    command, peak = [sys.executable, "-m", "turnout", *map(str, arguments), "--device", "cpu", "--json"], 0
    with tempfile.TemporaryFile() as printed:
        with subprocess.Popen(command, stdout=printed) as process:
            while process.poll() is None:
                found = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
                peak = max([peak, *map(int, found)])
                time.sleep(0.05)
        if process.returncode:
            raise SystemExit(f"turnout {arguments[0]} failed")
        printed.seek(0)
        return json.load(printed), 1024 * peak


def compared(model: str, rounds: int) -> Iterator[tuple[str, Plan, float, int | None]]:
    """Yield each workload's plan, its measured tokens/s, and the peak bytes of the command that ran it."""
    plan = partial(estimate, model, hardware=Hardware.measured("cpu"))
    generate = partial(run, "generate", model, TEXT[:PROMPT_CHARACTERS], "--max-tokens", NEW_TOKENS)
    answers, peaks = zip(*(generate() for _ in range(rounds)), strict=True)
    prefill, decoding = (
        statistics.median(answer[f"{kind}_tokens_per_second"] for answer in answers)
        for kind in ("prefill", "decoding")
    )
    prompt, added = answers[0]["prefill_tokens"], answers[0]["tokens"]
    yield "prefill", plan(workload="prefill", batch_size=1, context=prompt), prefill, max(peaks)
    yield "decode", plan(workload="decode", context=prompt + added // 2), decoding, None
    with tempfile.TemporaryDirectory() as scratch:
        (text := Path(scratch, "text.txt")).write_text(TEXT[:60_000], encoding="utf-8")
        _, peak = run("finetune", model, text, "--out", f"{scratch}/tuned", "--steps", 2, "--eval-tokens", 16)
        last = json.loads(Path(scratch, "tuned/metrics.jsonl").read_text(encoding="utf-8").splitlines()[-1])
    yield "finetune", plan(workload="finetune"), last["tokens_per_second"], peak


def commands(options: argparse.Namespace) -> Table:
    table = Table(
        ["model", "workload", "speed, over the plan's", "planned GiB", "peak GiB", "peak, over the plan's"]
    )
    for model in options.models:
        for workload, plan, rate, peak in compared(model, options.rounds):
            planned, size = plan.step.tokens / plan.step.seconds, plan.step.needed_bytes
            memory = (
                [f"{size / 2**30:.2f}", f"{peak / 2**30:.2f}", f"{peak / size:.2f}×"] if peak else [""] * 3
            )
            table.add([Path(model).name, workload, f"{rate / planned:.2f}×", *memory])
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["experts", "commands"], nargs="?", default="experts")
    parser.add_argument(
        "models", nargs="*", default=[GRANITE], help="for commands: names, folders or GGUF files"
    )
    parser.add_argument(
        "--rounds", type=int, default=3, help="of `generate`, whose first may wait for the disk"
    )
    parser.add_argument("--shape", type=Shape.parse, action="append", help="for experts: d,h,E,k")
    parser.add_argument("--write", action="store_true", help=f"put the table in {PAGE}")
    options = parser.parse_args()
    table = {"experts": experts, "commands": commands}[options.part](options)
    if options.write:
        replace_section(options.part, f"{table}\n\n{machine.description()}.", PAGE)


if __name__ == "__main__":
    main()
