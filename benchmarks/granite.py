"""A real MoE end to end: transformers' default beside Turnout's kernels, in one process on the same weights."""

import argparse
import math
import statistics
from collections.abc import Callable
from copy import deepcopy
from functools import partial

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import turnout.hf
from benchmarks import machine
from benchmarks.tables import Table, replace_section
from benchmarks.timing import interleaved
from turnout.train.text import find_domains

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT, CONTEXT, NEW_TOKENS, PERPLEXITY_WINDOWS = 512, 32, 32, 8


def english(tokenizer: Callable[..., dict[str, list[int]]], windows: int, length: int) -> Tensor:
    """Windows spread over the prose of Python's documentation."""
    text = "\n\n".join("".join(document) for document in find_domains([])[0].documents())
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    rows = tokens[: len(tokens) // length * length].view(-1, length)
    return rows[:: len(rows) // windows][:windows]


def contestants(name: str) -> dict[str, nn.Module]:
    default = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    # Loading maps the file. Copies lie in ordinary memory for all, whatever the disk cache does.
    for parameter in default.parameters():
        parameter.data = parameter.data.clone()

    def twin() -> nn.Module:
        model = deepcopy(default, {id(parameter): parameter for parameter in default.parameters()})
        model.set_experts_implementation("turnout")
        return model

    return {
        "transformers' default": default,
        '`experts_implementation="turnout"`': twin(),
        "… and `speed_up_linears`": turnout.hf.speed_up_linears(twin()),
    }


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--write", action="store_true", help="put the table in docs/performance.md")
    options = parser.parse_args()
    models = contestants(options.model)
    windows = english(AutoTokenizer.from_pretrained(options.model), PERPLEXITY_WINDOWS, PROMPT)

    def generate(model: nn.Module, count: int) -> None:
        model.generate(windows[:1, :CONTEXT], min_new_tokens=count, max_new_tokens=count, do_sample=False)

    jobs = {}
    for name, model in models.items():
        jobs[name, "prefill"] = partial(model, windows[:1], logits_to_keep=1)
        jobs[name, "first"] = partial(generate, model, 1)
        jobs[name, "all"] = partial(generate, model, 1 + NEW_TOKENS)
    times = {job: statistics.median(seconds) for job, seconds in interleaved(jobs, options.rounds).items()}

    table = Table(["", "prefill, tokens/s", "speed-up", "decoding, tokens/s", "speed-up", "perplexity"])
    baseline = None
    for name, model in models.items():
        rates = (PROMPT / times[name, "prefill"], NEW_TOKENS / (times[name, "all"] - times[name, "first"]))
        baseline = baseline or rates
        cells = [
            cell for rate, base in zip(rates, baseline) for cell in (f"{rate:.1f}", f"{rate / base:.2f}×")
        ]
        loss = statistics.mean(float(model(row[None], labels=row[None]).loss) for row in windows)
        table.add([name, *cells, f"{math.exp(loss):.3f}"])
    footer = f"{machine.description()}, transformers {transformers.__version__}."
    print(footer)
    if options.write:
        replace_section("granite", f"{table}\n\n{footer}")


if __name__ == "__main__":
    main()
