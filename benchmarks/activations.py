"""What int8 activations add to Granite's KL divergence from its parent, and what they gain in prefill."""

import argparse
from functools import partial
from pathlib import Path

import torch

import turnout
from benchmarks import machine
from benchmarks.granite import GRANITE, english
from benchmarks.protocol import CONTEXT, in_float32
from benchmarks.quantized import PAGE
from benchmarks.serving import FORMS
from benchmarks.tables import Table, replace_section
from benchmarks.timing import medians
from turnout.compress.metrics import qualities
from turnout.model.tensors import copied
from turnout.surgery.quantize import set_activations


@torch.no_grad()
def main() -> None:
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="by default the prose of Python's documentation")
    parser.add_argument("--windows", type=int, default=4, help=f"of {CONTEXT} tokens")
    parser.add_argument("--write", action="store_true", help=f"put the table in {PAGE}")
    options = parser.parse_args()
    tokenizer, parent = AutoTokenizer.from_pretrained(GRANITE), turnout.load(GRANITE)
    if options.text:
        tokens = tokenizer(options.text.read_text(encoding="utf-8"), verbose=False)["input_ids"]
        windows = torch.tensor(tokens[: options.windows * CONTEXT]).view(-1, CONTEXT)
    else:
        windows = english(tokenizer, options.windows, CONTEXT)

    models = {"parent": parent}
    for name, form in FORMS.items():
        models[name, "exact"] = turnout.quantize(copied(parent), **form)
        models[name, "int8"] = copied(models[name, "exact"])
        set_activations(models[name, "int8"], "int8")
    measured = qualities([*map(in_float32, models.values())], windows.split(1), lambda tokens: None)
    kl = {name: quality.kl for name, quality in zip(models, measured, strict=True)}
    seconds = medians(
        {name: partial(model, windows[:1], logits_to_keep=1) for name, model in models.items()}, 3
    )

    header = ["weights", "KL, exact activations", "KL, int8 activations", "KL added by int8 activations"]
    table = Table([*header, "prefill speed-up, exact activations", "prefill speed-up, int8 activations"])
    for name in FORMS:
        exact, rounded = kl[name, "exact"], kl[name, "int8"]
        speedups = (f"{seconds['parent'] / seconds[name, kind]:.2f}×" for kind in ("exact", "int8"))
        table.add([name, f"{exact:.4f}", f"{rounded:.4f}", f"{rounded - exact:.4f}", *speedups])
    print(note := f"{machine.description()}.")
    if options.write:
        replace_section("activations", f"{table}\n\n{note}", PAGE)


if __name__ == "__main__":
    main()
