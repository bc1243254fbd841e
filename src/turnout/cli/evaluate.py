"""`turnout eval`."""

import json
import math
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from turnout.cli import options

_BATCH_TOKENS = 2048


def evaluate(
    model: options.Model,
    texts: Annotated[list[Path], Argument(metavar="TEXT", help=options.TEXT_HELP)],
    max_tokens: Annotated[int | None, Option(min=1, help="Use about this many, spread over TEXT.")] = None,
    context: options.Context = None,
    text_field: options.TextField = None,
    device: options.Device = "auto",
    dtype: options.SavedDtype = "auto",
    device_map: options.DeviceMap = None,
    offload: options.Offload = None,
    trust_remote_code: options.TrustRemoteCode = False,
    as_json: options.Json = False,
) -> None:
    """Measure loss, perplexity and expert load on text."""
    from turnout.cli.progress import progress_bar
    from turnout.data import perplexity
    from turnout.data.corpus import Corpus
    from turnout.data.text import check_field, find_domains
    from turnout.loading import open_model
    from turnout.report.printing import plain_console
    from turnout.report.terminal import load_legend, load_table, loss_table
    from turnout.saved.models import Loading

    check_field(texts, text_field)
    saved = open_model(model, Loading(device, dtype, device_map, trust_remote_code, offload))
    saved.check_causal()
    saved.check_context(context := context or saved.usual_context)
    tokenizer, step = saved.tokenizer, saved.run.get("step")
    domains = Corpus.build(find_domains(texts, text_field), tokenizer, takes_shards=True).domains
    available = sum(len(tokens) - 1 for tokens in domains.values())
    with progress_bar() as progress:
        task = progress.add_task("tokens,", total=min(available, max_tokens or available))
        result = perplexity.evaluate(
            saved.load_for_inference(),
            domains,
            context=context,
            opening=tokenizer.opening,
            batch_size=saved.batch_size or max(1, _BATCH_TOKENS // context),
            max_tokens=max_tokens,
            on_progress=lambda tokens: progress.advance(task, tokens),
        )
    if not math.isfinite(result.loss.mean):
        raise FloatingPointError(f"the loss is {result.loss.mean}: try a --dtype of higher precision")
    if as_json:
        by_domain = {name: loss.as_json() for name, loss in result.domains.items()}
        record = result.record.model_dump(mode="json")
        print(json.dumps(result.loss.as_json() | {"step": step, "domains": by_domain, "record": record}))
        return
    console = plain_console()
    checkpoint = "" if step is None else f", at the checkpoint of step {step:,}"
    console.print(
        f"The perplexity is {result.loss.perplexity:,.2f}{checkpoint}. Every token counts: in chats the "
        "prompts too, and also any text that the model was trained on.\n"
    )
    console.print(loss_table(result))
    if result.record.layers:
        console.print()
        console.print(load_legend(result.record), "", load_table(result.record), sep="\n")
