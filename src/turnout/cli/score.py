"""`turnout score`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from turnout.cli import options
from turnout.cli.audit import check_out, conclude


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
        Option(help="What the numbers are. Scores get normalised. By default inferred from names or values."),
    ] = None,
    axes: Annotated[
        str | None,
        Option(metavar="NAMES", help="An array's leading axes. By default layers,sequences,tokens."),
    ] = None,
    out: options.Out = None,
    fail_on: options.FailOn = None,
    as_json: options.Json = False,
) -> None:
    """Check the load balance in a log of router probabilities or logits, from any framework."""
    check_out(out)

    from turnout.audit.logs.score import score_log

    conclude(score_log(file, top_k, values=values, axes=axes), out, fail_on, as_json)
