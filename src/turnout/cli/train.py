"""`turnout train`."""

import json
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from turnout.cli.options import DEVICE_HELP, Json, TextField, Texts, TrustRemoteCode, given

if TYPE_CHECKING:
    from turnout.train.run import Run


def train(
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the checkpoint, metrics and report.")],
    texts: Texts = None,
    text_field: TextField = None,
    preset: Annotated[
        str | None,
        Option(metavar="NAME", help="dense, switch, mixtral, deepseek-v3, kimi-k3, motif-3 or hybrid."),
    ] = None,
    config: Annotated[
        Path | None,
        Option(metavar="FILE", help="A TOML file. It overrides the preset, and flags override it."),
    ] = None,
    init_from: Annotated[
        str | None,
        Option(metavar="MODEL", help="Start from this model (upcycled or pruned, say) and its tokenizer."),
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in DIR, bit for bit.")] = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace the run in DIR, at the new one's first checkpoint.")
    ] = False,
    tensorboard: Annotated[bool, Option("--tensorboard", help="Also log to DIR/tensorboard.")] = False,
    trust_remote_code: TrustRemoteCode = False,
    as_json: Json = False,
    # These default to None, so that the config file or the resumed run can supply them.
    steps: Annotated[int | None, Option(help="Optimiser steps in all.")] = None,
    seed: Annotated[int | None, Option(help="Seeds the weights and the order of the text.")] = None,
    depth: Annotated[int | None, Option(help="The number of layers. Widths scale with it.")] = None,
    context: Annotated[int | None, Option(help="The sequence length in tokens.")] = None,
    router: Annotated[
        str | None, Option(metavar="NAME", help="top_k, switch, gshard, noisy_top_k or sigmoid.")
    ] = None,
    balancer: Annotated[
        str | None,
        Option(metavar="NAME", help="none, loss (load-balancing loss), bias or quantile (aux-loss-free)."),
    ] = None,
    capacity_factor: Annotated[
        float | None, Option(help="Drop an expert's tokens past this many times the even share.")
    ] = None,
    tokenizer: Annotated[str | None, Option(help="bytes, or a Hugging Face name or path.")] = None,
    batch_size: Annotated[int | None, Option(help="Sequences in a micro-batch.")] = None,
    accumulate: Annotated[int | None, Option(help="Micro-batches in a step.")] = None,
    learning_rate: Annotated[float | None, Option(help="The peak of the schedule.")] = None,
    save_every: Annotated[int | None, Option(help="Steps between checkpoints.")] = None,
    device: Annotated[str | None, Option(help=DEVICE_HELP)] = None,
    backend: Annotated[
        str, Option(metavar="NAME", help="Run the experts on reference, torch, native or triton, this time.")
    ] = "auto",
    dtype: Annotated[
        Literal["float32", "bfloat16"] | None, Option(help="The dtype of the matmuls. Weights stay float32.")
    ] = None,
    activation_checkpointing: Annotated[
        bool | None, Option(help="Recompute blocks in backward, to save memory.")
    ] = None,
    product_format: Annotated[
        Literal["none", "mxfp8"] | None,
        Option(help="Quantise the operands of the experts' GEMMs. It is emulated, and slower."),
    ] = None,
    expert_parallel: Annotated[
        int, Option(metavar="N", help="Under torchrun, spread the experts over N ranks.")
    ] = 1,
    placement: Annotated[
        Path | None, Option(metavar="RECORD", help="Place the experts so that this record's load is even.")
    ] = None,
    exchange_format: Annotated[
        Literal["none", "mxfp8"] | None, Option(help="Quantise the tokens in the all-to-all between ranks.")
    ] = None,
) -> None:
    """Train a sparse language model, and see where its tokens go."""
    if exchange_format == "mxfp8" and expert_parallel == 1:
        raise ValueError("--exchange-format needs --expert-parallel of 2 or more: otherwise no token travels")
    if resume and overwrite:
        raise ValueError("--resume continues a run and --overwrite replaces it: pass one of them")
    if init_from and preset:
        raise ValueError("--init-from loads a model and --preset makes a new one: pass one of them")
    if init_from and resume:
        raise ValueError("--resume continues the run's own model: leave --init-from out")

    from turnout._output import check_outside
    from turnout.cli.steps import check_finished, take_steps
    from turnout.loading import open_model
    from turnout.record.record import Record
    from turnout.report.page import write_report
    from turnout.saved.models import Loading
    from turnout.train.checkpoint import Checkpoint
    from turnout.train.config import merged, read_toml
    from turnout.train.folder import RunFolder
    from turnout.train.job import Spread
    from turnout.train.presets import with_presets
    from turnout.train.run import new_run, resumed_run
    from turnout.train.tensorboard import logging_to, writer_class

    training = {
        "steps": steps,
        "seed": seed,
        "tokenizer": tokenizer,
        "batch_size": batch_size,
        "accumulate": accumulate,
        "learning_rate": learning_rate,
        "save_every": save_every,
        "device": device,
        "dtype": dtype,
        "activation_checkpointing": activation_checkpointing,
        "product_format": product_format,
        "exchange_format": exchange_format,
    }
    model = {"depth": depth, "context": context, "router": router, "capacity_factor": capacity_factor}
    flags = {"model": given(model), "training": given(training)}
    requested = merged(read_toml(config) if config else {}, flags)
    saved = Checkpoint.open(out).state.config.model_dump() if resume else None
    overrides = with_presets(requested, preset=preset, balancer=balancer, saved=saved)
    if tensorboard:
        writer_class()  # if it is missing, say so before anything is written
    folder, texts = RunFolder(out), texts or []
    spread = Spread(expert_parallel, Record.load(placement) if placement else None)
    check_outside(out, *filter(None, [init_from]))
    loading = Loading("cpu", trust_remote_code=trust_remote_code)
    origin = open_model(init_from, loading) if init_from else None
    start = resumed_run if resume else partial(new_run, overwrite=overwrite, origin=origin)
    begin = partial(start, backend=backend)
    with begin(folder, texts, text_field, overrides, spread, trust_remote_code=trust_remote_code) as run:
        description = run.description()
        logs = tensorboard and run.is_first
        logging = logging_to(folder.tensorboard, lambda: not run.replaced) if logs else nullcontext()
        with logging as log:
            signals = take_steps(run, _opening(run, description), log)
        if not run.is_first:
            return
        summary = write_report(folder)

    check_finished(run, signals)
    if as_json:
        print(json.dumps(description | summary.as_json()))
    else:
        summary.show()


def _opening(run: "Run", description: dict[str, Any]) -> str:
    return (
        "Training {total_parameters:,} parameters ({active_parameters:,} active) on "
        "{training_tokens:,} tokens, on {device}".format(**description)
        + (f" with the {description['backend']} back end" if description["backend"] else "")
        + (f", on {description['ranks']} ranks" if description["ranks"] > 1 else "")
        + (f" with the experts spread over {spread}" if (spread := run.job.spread.ranks) > 1 else "")
    )
