"""A real MoE end to end: transformers' default beside Turnout's kernels, on the same weights."""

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
from benchmarks.timing import medians
from turnout.data.text import find_domains

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
DEFAULT = "transformers' default"
PROMPT, CONTEXT, NEW_TOKENS, PERPLEXITY_WINDOWS = 512, 32, 32, 8


def english(tokenizer: Callable[..., dict[str, list[int]]], windows: int, length: int) -> Tensor:
    """Windows spread over the prose of Python's documentation."""
    text = "\n\n".join("".join(document) for document in find_domains([])[0].documents())
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    rows = tokens[: len(tokens) // length * length].view(-1, length)
    return rows[:: len(rows) // windows][:windows]


def contestants(name: str) -> dict[str, nn.Module]:
    default = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)

    def twin() -> nn.Module:
        model = deepcopy(default, {id(parameter): parameter for parameter in default.parameters()})
        model.set_experts_implementation("turnout")
        return model

    turnout.hf.speed_up(native := twin())
    return {
        DEFAULT: default,
        '`experts_implementation="turnout"`': twin(),
        '`experts_implementation="turnout"` and `speed_up_linears`': turnout.hf.speed_up_linears(twin()),
        "`speed_up`": native,
    }


def floor_rates(model: nn.Module, seconds: dict[str, float]) -> tuple[float, float]:
    """Tokens per second if the weights' products were all the work: at the dense rate, or at bandwidth."""
    share = model.config.num_experts_per_tok / model.config.num_local_experts
    layers = model.model.layers.named_parameters()
    active = sum(weight.numel() * (share if ".experts." in name else 1) for name, weight in layers)
    return (
        machine.matmul_probes(torch.bfloat16).best_rate(seconds) / (2 * active),
        machine.bandwidth_probes().best_rate(seconds) / (2 * (active + model.lm_head.weight.numel())),
    )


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

    jobs = machine.matmul_probes(torch.bfloat16).ways | machine.bandwidth_probes().ways
    for name, model in models.items():
        jobs[name, "prefill"] = partial(model, windows[:1], logits_to_keep=1)
        jobs[name, "first"] = partial(generate, model, 1)
        jobs[name, "all"] = partial(generate, model, 1 + NEW_TOKENS)
    times = medians(jobs, options.rounds)

    rates = {
        name: (PROMPT / times[name, "prefill"], NEW_TOKENS / (times[name, "all"] - times[name, "first"]))
        for name in models
    }

    def cells(pair: tuple[float, float]) -> list[str]:
        return [f"{rate / base:.2f}×" for rate, base in zip(pair, rates[DEFAULT], strict=True)]

    table = Table(["setup", "prefill speed-up", "decoding speed-up", "perplexity"])
    for name, model in models.items():
        loss = statistics.mean(float(model(row[None], labels=row[None]).loss) for row in windows)
        table.add([name, *cells(rates[name]), f"{math.exp(loss):.3f}"])
    table.add(["the floor (roofline bound)", *cells(floor_rates(models[DEFAULT], times)), ""])
    footer = f"{machine.description()}, transformers {transformers.__version__}."
    print(footer)
    for name, (prefill, decoding) in rates.items():
        print(f"{name}: prefill {prefill:.1f} tokens/s, decoding {decoding:.1f} tokens/s")
    if options.write:
        replace_section("granite", f"{table}\n\n{footer}")


if __name__ == "__main__":
    main()
