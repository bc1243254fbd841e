"""`turnout distill`."""

import json
import math
from statistics import fmean
from typing import Annotated, Literal

from typer import Argument, Option

from turnout.cli import options
from turnout.cli.signals import Stopped, deferred_signals, writing_to

_USUAL_CONTEXT = 128


def distill(
    model: Annotated[str, Argument(metavar="MODEL", help=f"The student. {options.MODEL_HELP}")],
    teachers: Annotated[list[str], Option("--teacher", metavar="MODEL", help="Repeat for several teachers.")],
    out: options.NewFolder,
    texts: options.Texts = None,
    by_domain: Annotated[
        bool, Option("--by-domain", help="The first teacher teaches on the first TEXT alone, and so on.")
    ] = False,
    weights: Annotated[
        list[float] | None, Option("--weight", metavar="W", help="Each teacher's weight. By default equal.")
    ] = None,
    divergence: Annotated[
        Literal["reverse", "forward"],
        Option(help="Reverse KL targets the teachers' geometric mean, forward KL their arithmetic mean."),
    ] = "reverse",
    off_policy: Annotated[
        bool, Option("--off-policy", help="Teach on the text itself, and not on the student's samples.")
    ] = False,
    steps: Annotated[int, Option(min=1, help="Optimiser steps.")] = 200,
    batch_size: Annotated[int, Option(min=1, help="Sequences in a step.")] = 16,
    context: Annotated[
        int | None,
        Option(
            min=2,
            metavar="N",
            help=f"Sequence length. By default {_USUAL_CONTEXT}, or less if a model needs it.",
        ),
    ] = None,
    prompt_tokens: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Text tokens before the student samples. By default half."),
    ] = None,
    learning_rate: options.DistillationRate = None,
    coefficient: Annotated[float, Option(min=0, help="The load-balancing loss's weight.")] = 0.0,
    freeze_experts: Annotated[
        bool,
        Option("--freeze-experts", help="Do not train the routed experts. It needs far less memory."),
    ] = False,
    rank: Annotated[
        int,
        Option(
            min=0,
            max=1024,
            metavar="R",
            help="Train the experts and linear layers through LoRA of this rank, and merge it.",
        ),
    ] = 0,
    eval_tokens: options.EvalTokens = 4096,
    seed: options.Seed = 0,
    text_field: options.TextField = None,
    device: options.Device = "auto",
    dtype: options.SavedDtype = "auto",
    device_map: options.DeviceMap = None,
    trust_remote_code: options.TrustRemoteCode = False,
    as_json: options.Json = False,
) -> None:
    """Distil one or several teachers into a student, by default on text that the student samples."""
    if weights and by_domain:
        raise ValueError("--weight combines the teachers and --by-domain keeps them apart: pass one of them")
    if weights and (len(weights) != len(teachers) or not all(0 < weight < math.inf for weight in weights)):
        raise ValueError(f"--weight needs a finite number above 0 for each of the {len(teachers)} teachers")
    if rank and freeze_experts:
        raise ValueError("--rank trains the experts and --freeze-experts does not: pass one of them")
    if off_policy and prompt_tokens:
        raise ValueError("with --off-policy all tokens come from the text: leave --prompt-tokens out")

    with writing_to(out, model, *teachers) as output:
        from turnout.cli.progress import logged_stage
        from turnout.data.text import check_field, find_domains
        from turnout.loading import open_model
        from turnout.report.printing import plain_console, printable, table
        from turnout.saved.models import Loading
        from turnout.train.distill import teach
        from turnout.train.distillation import Distillation, usual_learning_rate

        check_field(texts or [], text_field)
        domains = find_domains(texts or [], text_field)
        loading = Loading(device, dtype, device_map, trust_remote_code)
        student, *others = (open_model(name, loading) for name in (model, *teachers))
        context = context or min(_USUAL_CONTEXT, *(saved.usual_context for saved in (student, *others)))
        settings = Distillation(
            steps=steps,
            batch_size=batch_size,
            context=context,
            learning_rate=usual_learning_rate(student, learning_rate),
            prompt_tokens=None if off_policy else prompt_tokens or context // 2,
            divergence=divergence,
            freeze_experts=freeze_experts or bool(rank),
            rank=rank,
            coefficient=coefficient,
            seed=seed,
        )
        shares = None if by_domain else weights or [1] * len(others)
        taught = teach(
            student, others, shares, domains, settings, output, logged_stage, deferred_signals, eval_tokens
        )
    if (done := len(taught.divergences)) < steps:
        raise Stopped(f"stopped after step {done}, and saved that student in {out}", taught.signals[0])
    tenth = max(1, steps // 10)
    first, last = fmean(taught.divergences[:tenth]), fmean(taught.divergences[-tenth:])
    if as_json:
        result = {"out": str(out), "first_kl": first, "last_kl": last, "held_out_loss": taught.losses}
        print(json.dumps(result))
        return
    rows = table("held-out loss, nats", "before", "after", *(f"teacher {n + 1}" for n in range(len(others))))
    for domain, losses in taught.losses.items():
        cells = (f"{loss:.3f}" for loss in (losses["before"], losses["after"], *losses["teachers"]))
        rows.add_row(printable(domain), *cells)
    plain_console().print(rows)
    change = f"went from {first:.3f} to" if steps > 1 else "was"
    print(f"\nThe {divergence} KL to the teachers {change} {last:.3f} nats per token")
    print(f"Saved in {printable(str(out))}")
