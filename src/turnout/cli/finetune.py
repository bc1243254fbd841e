"""`turnout finetune`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from turnout.cli import options

if TYPE_CHECKING:
    from turnout.finetune.run import Finetuning

_MODULES = ("attention", "experts", "mlp", "routers")


def finetune(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A GGUF file, a transformers folder, or a Hugging Face name.")
    ],
    data: Annotated[
        list[Path],
        Argument(
            metavar="DATA", help="Files or folders of chats, whose answers are learnt, or of plain text."
        ),
    ],
    out: Annotated[
        Path,
        Option(
            metavar="DIR", callback=options.folder, help="The folder for the PEFT adapter and the report."
        ),
    ],
    validation: Annotated[
        Path | None, Option(metavar="DATA", help="Held-out data. By default up to a tenth of DATA.")
    ] = None,
    general: Annotated[
        Path | None,
        Option(metavar="TEXT", help="Text on which to measure forgetting. By default Python's docs."),
    ] = None,
    # These default to None, so that a resumed run can supply them.
    steps: Annotated[
        int | None, Option(min=1, metavar="N", help="Optimiser steps. By default one epoch, or up to three.")
    ] = None,
    rank: Annotated[
        int | None,
        Option(min=1, max=1024, metavar="R", help="LoRA's rank. By default 8, or less for a large model."),
    ] = None,
    context: Annotated[
        int | None,
        Option(min=2, metavar="N", help="Tokens in a row. By default the longest chat's, from 512 to 2,048."),
    ] = None,
    batch_size: Annotated[
        int | None, Option(min=1, metavar="N", help="Rows in a micro-batch. By default one for each rank.")
    ] = None,
    accumulate: Annotated[int | None, Option(min=1, metavar="N", help="Micro-batches in a step.")] = None,
    learning_rate: Annotated[float | None, Option(help="The peak of the schedule. By default 3e-4.")] = None,
    modules: Annotated[
        str | None,
        Option(
            metavar="A,B",
            help="What to adapt: attention, experts, mlp (shared experts and dense FFNs) and routers. "
            "By default all but the routers, which stay frozen.",
        ),
    ] = None,
    esft: Annotated[
        float | None,
        Option(metavar="SHARE", help="Train only the experts that get this share of the data, such as 0.5."),
    ] = None,
    coefficient: Annotated[
        float | None, Option(min=0, help="The load-balancing loss's weight, such as 0.01. By default 0.")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in DIR, bit for bit.")] = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace the run in DIR, at the new one's first checkpoint.")
    ] = False,
    seed: Annotated[
        int | None, Option(metavar="N", help="Seeds the adapter and the order of the data.")
    ] = None,
    eval_tokens: Annotated[
        int | None, Option(min=4, metavar="N", help="The most tokens to validate on. By default 8,192.")
    ] = None,
    eval_every: Annotated[int | None, Option(min=1, metavar="N", help="Steps between validations.")] = None,
    save_every: Annotated[
        int | None, Option(min=1, metavar="N", help="Steps between checkpoints. By default 50, or 5 minutes.")
    ] = None,
    text_field: options.TextField = None,
    device: options.Device = "auto",
    offload: options.Offload = None,
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16"] | None,
        Option(help="What the model computes in. auto is the checkpoint's dtype, or if quantised bfloat16."),
    ] = None,
    activations: Annotated[
        Literal["exact", "int8"] | None,
        Option(help="Whether quantised weights take int8 inputs. By default only those of a GGUF file do."),
    ] = None,
    activation_checkpointing: Annotated[
        bool | None, Option(help="Recompute layers in backward. By default only if memory is short.")
    ] = None,
    trust_remote_code: options.TrustRemoteCode = False,
    as_json: options.Json = False,
) -> None:
    """Fine-tune a model with LoRA, even a 4-bit one, and see what that does to its routing."""
    if resume and overwrite:
        raise ValueError("--resume continues a run and --overwrite replaces it: pass one of them")
    parts = None if modules is None else _parts(modules)

    from importlib import import_module

    import_module("turnout.hf")  # without the library, this names the extra to install

    from turnout._progress import silently
    from turnout.cli.progress import logged_stage
    from turnout.cli.steps import check_finished, take_steps
    from turnout.data.text import uri_of
    from turnout.finetune.folder import AdapterFolder
    from turnout.finetune.run import Request, finetuning
    from turnout.report.finetuning import report_finetuning, write_finetuning_page
    from turnout.report.printing import plain_console
    from turnout.saved.models import Loading

    flags = {
        "modules": parts,
        "rank": rank,
        "esft": esft,
        "context": context,
        "batch_size": batch_size,
        "accumulate": accumulate,
        "steps": steps,
        "learning_rate": learning_rate,
        "coefficient": coefficient,
        "seed": seed,
        "text_field": text_field,
        "validation": validation and uri_of(validation),
        "general": general and uri_of(general),
        "eval_tokens": eval_tokens,
        "eval_every": eval_every,
        "save_every": save_every,
        "dtype": dtype,
        "activations": activations,
    }
    loading = Loading(device, trust_remote_code=trust_remote_code, offload=offload)
    request = Request(model, data, options.given(flags), loading, resume, overwrite, activation_checkpointing)
    folder = AdapterFolder(out)
    with finetuning(request, folder, plain_console(stderr=True).print, logged_stage) as run:
        try:
            signals = take_steps(run, _time_left(run))
        except FloatingPointError:
            if run.is_first and not run.replaced:
                write_finetuning_page(folder)
            raise
        if run.state.step == run.trainer.training.steps:
            run.measure_effects(logged_stage if run.is_first else silently)
            if run.is_first:
                report_finetuning(folder, as_json)
        elif run.is_first:
            write_finetuning_page(folder)
            check_finished(run, signals)


def _parts(modules: str) -> list[str]:
    names = {name.strip() for name in modules.split(",")}
    if unknown := names - {*_MODULES}:
        raise ValueError(f"--modules takes {', '.join(_MODULES)}, with commas between: got {min(unknown)!r}")
    return sorted(names)


def _time_left(run: "Finetuning") -> str:
    from turnout._units import in_duration

    training, rows = run.trainer.training, len(run.trainer.rows.rows)
    epochs = training.steps * training.batch_size * training.accumulate / rows
    return (
        f"It will take about {in_duration(run.seconds_left)}: {in_duration(run.step_seconds)} a step, up to "
        f"step {training.steps:,} (epoch {epochs:.2g}), and the validations"
    )
