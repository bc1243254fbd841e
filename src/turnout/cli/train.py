"""`turnout train`."""

import json
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from turnout.cli.options import DEVICE_HELP, Json, TextField, Texts, TrustRemoteCode, given

if TYPE_CHECKING:
    from turnout.train.run import Run


def train(
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the checkpoint, metrics and report.")],
    texts: Texts = None,
    validation: Annotated[
        list[Path] | None,
        Option(metavar="TEXT", help="Validate on this, and not on the last tenth of each TEXT. Repeatable."),
    ] = None,
    text_field: TextField = None,
    preset: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="fast (tuned for the lowest loss in a given time), fast-dense (its dense baseline), dense, "
            "switch, mixtral, deepseek-v3, kimi-k3, motif-3 or hybrid. Of the MoEs, only mixtral, "
            "deepseek-v3 and the default can be exported to transformers or GGUF.",
        ),
    ] = None,
    config: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="A TOML file or a run's config.json. It overrides the preset, and flags override it.",
        ),
    ] = None,
    assignments: Annotated[
        list[str] | None,
        Option(
            "--set", metavar="KEY=VALUE", help="Any setting of config.json, such as qk_norm=true. Repeatable."
        ),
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
    tokens: Annotated[
        str | None, Option(metavar="N", help="Train on so many tokens in all, such as 50M.")
    ] = None,
    minutes: Annotated[
        float | None, Option(help="Train for so long. The schedule follows the clock.")
    ] = None,
    seed: Annotated[int | None, Option(help="Seeds the weights and the order of the text.")] = None,
    depth: Annotated[int | None, Option(help="The number of layers. Widths scale with it.")] = None,
    context: Annotated[int | None, Option(help="The sequence length in tokens.")] = None,
    experts: Annotated[int | None, Option(help="The experts in each MoE layer.")] = None,
    top_k: Annotated[int | None, Option(help="The experts that each token takes.")] = None,
    router: Annotated[
        str | None,
        Option(metavar="NAME", help="top_k, switch, gshard, noisy_top_k, sigmoid or module:Class."),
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
    compile: Annotated[bool | None, Option(help="Run the model through torch.compile.")] = None,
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

    from turnout._units import parse_count
    from turnout.cli.steps import check_finished, take_steps
    from turnout.experiment import opened_run
    from turnout.record.record import Record
    from turnout.report.page import write_report
    from turnout.train.data import Sources
    from turnout.train.folder import RunFolder
    from turnout.train.job import Spread
    from turnout.train.run import Start
    from turnout.train.settings import parse_assignments
    from turnout.train.tensorboard import logging_to, writer_class

    flags = {
        "depth": depth,
        "context": context,
        "num_experts": experts,
        "top_k": top_k,
        "router": router,
        "capacity_factor": capacity_factor,
        "steps": steps,
        "tokens": None if tokens is None else parse_count(tokens, "--tokens"),
        "minutes": minutes,
        "seed": seed,
        "tokenizer": tokenizer,
        "batch_size": batch_size,
        "accumulate": accumulate,
        "learning_rate": learning_rate,
        "save_every": save_every,
        "device": device,
        "dtype": dtype,
        "activation_checkpointing": activation_checkpointing,
        "compile": compile,
        "product_format": product_format,
        "exchange_format": exchange_format,
    }
    values = given(flags) | parse_assignments(assignments or [])
    if tensorboard:
        writer_class()  # if it is missing, say so before anything is written
    folder, sources = RunFolder(out), Sources(texts or [], validation or [], text_field=text_field)
    spread = Spread(expert_parallel, Record.load(placement) if placement else None)
    start = Start(spread, overwrite, trust_remote_code, backend)
    options: dict[str, Any] = {"preset": preset, "balancer": balancer, "config": config}
    with opened_run(out, sources, values, start, **options, init_from=init_from, resume=resume) as run:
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
        + f"\n{_held_out(run, description['validation_tokens'])}"
        + "\nThe lines below validate on a small sample of that, and the final figure on a larger one"
    )


def _held_out(run: "Run", tokens: dict[str, int]) -> str:
    from turnout.data.text import path_of
    from turnout.report.printing import printable

    def listed(names: list[str]) -> str:
        return printable(", ".join(names[:3])) + f" and {len(names) - 3} more" * (len(names) > 3)

    part = "" if run.state.validation_uris else "the last tenth of "
    unused = [path_of(uri).name for uri in run.state.left_out_uris]
    line = f"Held out for validation: {part}{listed(list(tokens))} ({sum(tokens.values()):,} tokens)"
    return line + f". Not used: {listed(unused)}" * bool(unused)
