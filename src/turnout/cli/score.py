"""`turnout score`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from turnout.cli import options
from turnout.cli.audits import check_out, conclude


def score(
    file: Annotated[
        Path,
        Argument(
            metavar="FILE",
            help="CSV, JSON, NumPy or safetensors, with a row for each token and a column for each expert. "
            "Columns named layer, group, sequence and mask are understood.",
        ),
    ],
    top_k: Annotated[int, Option(min=1, metavar="K", help="The experts that each token takes.")],
    values: Annotated[
        Literal["probabilities", "logits", "scores", "sigmoid-logits"] | None,
        Option(
            help="What the numbers are. Scores are normalised. By default the names or the numbers decide."
        ),
    ] = None,
    axes: Annotated[
        str | None,
        Option(
            metavar="NAMES", help="An array's axes before the experts'. By default layers,sequences,tokens."
        ),
    ] = None,
    out: options.Out = None,
    fail_on: options.FailOn = None,
    as_json: options.Json = False,
) -> None:
    """Judge a log of router probabilities or logits, from any framework."""
    check_out(out)

    from turnout.audit.logs.score import score_log

    conclude(score_log(file, top_k, values=values, axes=axes), out, fail_on, as_json)
