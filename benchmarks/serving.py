"""Whole-model decoding of Granite with quantised weights, and its memory with the experts on disk."""

import argparse
import multiprocessing
import re
import time
from pathlib import Path

import torch
from torch import Tensor

import turnout
from benchmarks import machine
from benchmarks.granite import GRANITE, english
from benchmarks.quantized import PAGE
from benchmarks.tables import Table, replace_section
from turnout.compress.metrics import BATCH, speeds
from turnout.model.generate import TokenChooser
from turnout.model.running import generate
from turnout.model.sizes import weight_bytes
from turnout.model.tensors import copied

FORMS = {
    "experts in int8": {"experts": "int8"},
    "every matrix in int8": {"experts": "int8", "dense": "int8"},
    "experts in int4": {"experts": "int4"},
    "every matrix in int4": {"experts": "int4", "dense": "int4"},
}
PROMPT, NEW_TOKENS = 128, 64


def speed_table(text: Tensor) -> Table:
    wide = turnout.load(GRANITE)
    models = {"bfloat16": wide} | {
        name: turnout.quantize(copied(wide), **form) for name, form in FORMS.items()
    }
    alone, batched = (speeds(list(models.values()), text, batch, turns=3) for batch in (1, BATCH))
    speedups = ("decoding speed-up, one sequence", f"decoding speed-up, batch of {BATCH}")
    table = Table(["weights", "size, GB", *speedups])
    for number, (name, model) in enumerate(models.items()):
        rates = (f"{own[number] / own[0]:.2f}×" for own in (alone, batched))
        table.add([name, f"{weight_bytes(model) / 1e9:.2f}", *rates])
    return table


def peak_resident_bytes() -> int:
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def decode(offload: str | None, prompt: list[int]) -> tuple[list[int], float, int, int, int]:
    """In a process of its own: the tokens, their rate, the weights' bytes, and the peak before and after."""
    turnout.load_tokenizer(GRANITE)  # so that the libraries have been imported
    before, times = peak_resident_bytes(), []
    model = turnout.load(GRANITE, offload=offload)

    def note(tokens: Tensor) -> None:
        times.append(time.perf_counter())

    chooser = TokenChooser(torch.Generator(), temperature=0, should_stop=note)
    tokens = generate(model, torch.tensor([prompt]), NEW_TOKENS, chooser)
    return (
        tokens[0].tolist(),
        (len(times) - 1) / (times[-1] - times[0]),
        weight_bytes(model),
        before,
        peak_resident_bytes(),
    )


def offload_table(text: Tensor) -> Table:
    memory = ("peak memory", "peak memory without the libraries")
    table = Table(["experts", *memory, "relative decoding speed", "generates the same tokens"])
    expected, rates = None, []
    for offload in (None, "disk"):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            tokens, rate, size, before, peak = pool.apply(decode, (offload, text[:PROMPT].tolist()))
        same, expected = "" if expected is None else "yes" if tokens == expected else "no", tokens
        rates.append(rate)
        table.add(
            [
                "on disk" if offload else "in memory",
                f"{peak / size:.0%}",
                f"{(peak - before) / size:.0%}",
                f"{rate / rates[0]:.2f}×",
                same,
            ]
        )
    return table


def main() -> None:
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help=f"put the tables into {PAGE}")
    options = parser.parse_args()
    text = english(AutoTokenizer.from_pretrained(GRANITE), 1, 512)[0]
    for name, measure in (("offload", offload_table), ("decoding", speed_table)):
        table = measure(text)
        if options.write:
            replace_section(name, f"{table}\n\n{machine.description()}.", PAGE)


if __name__ == "__main__":
    main()
