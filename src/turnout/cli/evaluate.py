"""`turnout eval`."""

import json
import math
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from turnout.cli.options import TEXT_HELP, Device, Dtype, Json, Model


def evaluate(
    model: Model,
    texts: Annotated[list[Path], Argument(metavar="TEXT", help=TEXT_HELP)],
    max_tokens: Annotated[
        int | None, Option(min=1, help="Take about this many, spread over the text.")
    ] = None,
    device: Device = "auto",
    dtype: Dtype = "float32",
    as_json: Json = False,
) -> None:
    """Measure loss, perplexity and expert load on text."""
    import torch

    from turnout.cli.progress import progress_bar
    from turnout.report.terminal import load_table, loss_table, plain_console
    from turnout.train import evaluation
    from turnout.train.checkpoint import Checkpoint
    from turnout.train.corpus import Corpus
    from turnout.train.devices import resolve_device
    from turnout.train.text import find_domains

    checkpoint = Checkpoint.open(model)
    decoder, tokenizer = checkpoint.load_model(resolve_device(device), getattr(torch, dtype))
    domains = Corpus.build(find_domains(texts), tokenizer).domains
    available = sum(len(tokens) - 1 for tokens in domains.values())
    with progress_bar() as progress:
        task = progress.add_task("tokens,", total=min(available, max_tokens or available))
        result = evaluation.evaluate(
            decoder,
            domains,
            batch_size=checkpoint.state.config.training.batch_size,
            max_tokens=max_tokens,
            on_progress=lambda tokens: progress.advance(task, tokens),
        )
    if not math.isfinite(result.loss.mean):
        raise FloatingPointError(f"the loss is {result.loss.mean} in {dtype}")
    if as_json:
        by_domain = {name: loss.as_json() for name, loss in result.domains.items()}
        record = result.record.model_dump(mode="json")
        print(
            json.dumps(
                result.loss.as_json()
                | {"step": checkpoint.state.step, "domains": by_domain, "record": record}
            )
        )
        return
    console = plain_console()
    console.print(f"The checkpoint of step {checkpoint.state.step:,}:\n")
    console.print(loss_table(result))
    if result.record.layers:
        console.print()
        console.print(load_table(result.record))
