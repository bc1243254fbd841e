"""Absorbed against rebuilt keys, and speculative against plain decoding of trained runs."""

import argparse
from collections.abc import Callable, Sequence
from itertools import cycle, islice, product
from operator import truediv
from pathlib import Path
from statistics import median

import torch

import turnout
from benchmarks import machine
from benchmarks.parts import PAGE
from benchmarks.tables import Table, milliseconds, replace_section
from benchmarks.timing import interleaved, medians
from turnout.model import LatentAttention, Sampler

CONTEXT = 4096
SHAPES = {  # d_model, heads, d_head, d_kv_latent, d_rotary
    "the `deepseek-v3` preset": (128, 4, 32, 64, 16),
    "16 heads, as in DeepSeek-V2-Lite": (2048, 16, 128, 512, 64),
}
TEXTS, TOKENS = 16, 128
SETTINGS = {"greedy": {"temperature": 0.0}, "0.8, top-p 0.95": {"temperature": 0.8, "top_p": 0.95}}


def one_step(shape: Sequence[int], *, absorb: bool) -> Callable[[], torch.Tensor]:
    torch.manual_seed(0)
    mixer = LatentAttention(*shape[:3], d_kv_latent=shape[3], d_rotary=shape[4], absorb=absorb)
    x, cache = torch.randn(1, CONTEXT + 1, shape[0]), mixer.new_cache(CONTEXT + 1, undo=1)
    mixer(x[:, :-1], cache=cache)

    def step() -> torch.Tensor:
        y = mixer(x[:, -1:], cache=cache)
        cache.rewind(1)
        return y

    return step


@torch.no_grad()
def absorption_table() -> Table:
    table = Table(["attention layer", "step without absorption, ms", "step with absorption, ms", "speed-up"])
    for name, shape in SHAPES.items():
        steps = {"rebuilding": one_step(shape, absorb=False), "absorbed": one_step(shape, absorb=True)}
        torch.testing.assert_close(*(step() for step in steps.values()))
        rebuilding, absorbed = medians(steps, 41).values()
        table.add([name, milliseconds(rebuilding), milliseconds(absorbed), f"{rebuilding / absorbed:.1f}×"])
    return table


def writing(sampler: Sampler, prompts: Sequence[Sequence[int]]) -> Callable[[], list[int]]:
    """Each call continues the next prompt."""
    turns = cycle(prompts)
    return lambda: list(islice(sampler(next(turns)), TOKENS))


def speculation_table(runs: Sequence[Path], text: Path) -> Table:
    held_out = text.read_bytes()[-TEXTS * 1000 :]
    prompts = [held_out[start : start + 16] for start in range(0, len(held_out), 1000)]
    per_pass = ["measured tokens per pass", "expected tokens per pass"]
    table = Table(["run", "temperature", "drafts", "drafts accepted", *per_pass, "speed-up"])
    for run in runs:
        model = turnout.load(run)
        for (name, settings), drafts in product(SETTINGS.items(), range(1, len(model.mtp) + 1)):
            samplers = [Sampler(model, **settings, drafts=count) for count in (0, drafts)]
            plain, speculative = (writing(sampler, prompts) for sampler in samplers)
            if name == "greedy" and any(plain() != speculative() for _ in prompts):
                raise SystemExit(f"speculation changed the greedy text of {run}")
            times = interleaved({"plain": plain, "speculative": speculative}, TEXTS)
            tally = samplers[1].speculation
            table.add(
                [
                    f"`{run.name}`",
                    name,
                    str(drafts),
                    f"{tally.acceptance_rate:.0%}",
                    f"{tally.tokens_per_pass:.2f}",
                    f"{tally.expected_tokens_per_pass:.2f}",
                    f"{median(map(truediv, *times.values())):.2f}×",
                ]
            )
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="the prompts come from its end")
    parser.add_argument("runs", type=Path, nargs="*", help="trained on bytes, with MTP modules")
    parser.add_argument("--write", action="store_true", help=f"put the tables into {PAGE}")
    arguments = parser.parse_args()
    sections = {"absorption": absorption_table()}
    if arguments.runs:
        print()
        sections["speculation"] = speculation_table(arguments.runs, arguments.text)
    for name, table in sections.items() if arguments.write else ():
        replace_section(name, f"{table}\n\n{machine.description()}.", PAGE)


if __name__ == "__main__":
    main()
