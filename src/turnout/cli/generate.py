"""`turnout generate`."""

import json
import math
import sys
import time
from functools import partial
from typing import Annotated

from typer import Argument, Option

from turnout.cli import options


def generate(
    model: options.Model,
    prompt: Annotated[
        str, Argument(metavar="PROMPT", help='The text to continue, or "" for a new document.')
    ],
    max_tokens: Annotated[int, Option(min=1, help="The most tokens to add.")] = 256,
    temperature: Annotated[float, Option(help="0 always takes the likeliest token.")] = 0.8,
    top_p: Annotated[float, Option(help="Nucleus sampling: the probability mass to draw from.")] = 0.95,
    seed: options.Seed = 0,
    drafts: Annotated[
        int | None,
        Option(
            min=0,
            metavar="N",
            help="Speculative decoding: draft N tokens for each pass to verify. By default one for "
            "each multi-token prediction module that the model has. 0 turns it off.",
        ),
    ] = None,
    device: options.Device = "auto",
    dtype: options.SavedDtype = "auto",
    device_map: options.DeviceMap = None,
    offload: options.Offload = None,
    trust_remote_code: options.TrustRemoteCode = False,
    as_json: options.Json = False,
) -> None:
    """Continue a prompt. It stops at the end of a document, or after --max-tokens."""
    if not 0 <= temperature < math.inf:
        raise ValueError(f"--temperature must be a finite number of at least 0, got {temperature}")
    if not 0 < top_p <= 1:
        raise ValueError(f"--top-p must be above 0 and at most 1, got {top_p}")

    from turnout.cli.progress import progress_bar
    from turnout.loading import open_model
    from turnout.model.interface import Completion
    from turnout.model.running import language_model
    from turnout.report.printing import printable
    from turnout.saved.models import Loading

    saved = open_model(model, Loading(device, dtype, device_map, trust_remote_code, offload))
    saved.check_causal()
    tokenizer, loaded = saved.tokenizer, saved.load()
    given = tokenizer.encode(prompt).tolist()
    began = time.perf_counter()
    with progress_bar() as progress:
        task = progress.add_task("tokens,", total=max_tokens)
        end, longest = tokenizer.end_of_document, saved.longest_context
        advance = partial(progress.advance, task)
        settings = Completion(max_tokens, end, longest, temperature, top_p, seed, drafts, advance)
        added, tally = language_model(loaded).complete([*tokenizer.opening, *given] or [end], settings)
    speed = len(added) / (time.perf_counter() - began)
    # Decoded together, because many tokenizers drop the space before a text's first word.
    completion = tokenizer.decode(given + added)[len(tokenizer.decode(given)) :]
    text = prompt + completion
    if as_json:
        result = {"prompt": prompt, "text": text, "completion": completion, "tokens": len(added)}
        rates = ("acceptance_rate", "tokens_per_pass", "expected_tokens_per_pass")
        speculation = vars(tally) | {name: getattr(tally, name) for name in rates} if tally.drafts else None
        print(json.dumps(result | {"tokens_per_second": speed, "speculation": speculation}))
        return
    print(printable(text, keep="\n\t"), flush=True)
    if tally.judged:
        print(
            f"Acceptance rate {tally.acceptance_rate:.0%} ({tally.accepted:,} of {tally.judged:,} drafts): "
            f"{tally.tokens_per_pass:.2f} tokens per pass ({tally.expected_tokens_per_pass:.2f} by formula), "
            f"{speed:,.0f} per second",
            file=sys.stderr,
        )
