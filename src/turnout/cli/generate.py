"""`turnout generate`."""

import json
import math
from itertools import islice, takewhile
from typing import Annotated

from typer import Argument, Option

from turnout.cli.options import Device, Dtype, Json, Model


def generate(
    model: Model,
    prompt: Annotated[
        str, Argument(metavar="PROMPT", help='The text to continue, or "" for a new document.')
    ],
    max_tokens: Annotated[int, Option(min=1, help="The most tokens to add.")] = 256,
    temperature: Annotated[float, Option(help="0 always takes the likeliest token.")] = 0.8,
    top_p: Annotated[float, Option(help="Draw from the likeliest tokens that hold this share.")] = 0.95,
    seed: Annotated[
        int, Option(min=0, max=2**63 - 1, metavar="N", help="The same seed gives the same text.")
    ] = 0,
    device: Device = "auto",
    dtype: Dtype = "float32",
    as_json: Json = False,
) -> None:
    """Continue a prompt. It stops at the end of a document, or after --max-tokens."""
    if not 0 <= temperature < math.inf:
        raise ValueError(f"--temperature must be a finite number of at least 0, got {temperature}")
    if not 0 < top_p <= 1:
        raise ValueError(f"--top-p must be above 0 and at most 1, got {top_p}")

    import torch

    from turnout.cli.progress import progress_bar
    from turnout.layer.moe import MoE
    from turnout.model.sampling import sample
    from turnout.report.terminal import printable
    from turnout.train.checkpoint import Checkpoint
    from turnout.train.devices import resolve_device

    decoder, tokenizer = Checkpoint.open(model).load_model(resolve_device(device), getattr(torch, dtype))
    for layer in decoder.modules():
        if isinstance(layer, MoE):
            layer.capacity_factor = None  # a short prompt would lose many of its choices
    end = tokenizer.end_of_document
    given = tokenizer.encode(prompt).tolist()
    endless = sample(decoder, given or [end], temperature=temperature, top_p=top_p, seed=seed)
    with progress_bar() as progress:
        drawn = islice(takewhile(lambda token: token != end, endless), max_tokens)
        added = list(progress.track(drawn, total=max_tokens, description="tokens,"))
    # Decoded together, because many tokenizers drop the space before a text's first word.
    completion = tokenizer.decode(given + added)[len(tokenizer.decode(given)) :]
    if as_json:
        print(
            json.dumps(
                {
                    "prompt": prompt,
                    "text": prompt + completion,
                    "completion": completion,
                    "tokens": len(added),
                }
            )
        )
    else:
        print(printable(prompt + completion, keep="\n\t"))
