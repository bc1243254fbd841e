"""`turnout score`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, BadParameter, Option

from turnout.cli import options
from turnout.cli.audit import check_out, conclude


def score(
    file: Annotated[
        Path,
        Argument(
            metavar="FILE",
            help="CSV, JSON, NumPy or safetensors, with each token's scores of all experts, each token's "
            "chosen experts, or each expert's count of tokens. "
            "Columns named layer, group, sequence and mask are understood. "
            "Or an imatrix GGUF of llama.cpp.",
        ),
    ],
    top_k: Annotated[
        int | None,
        Option(
            min=1, metavar="K", help="The experts that each token takes. Only an imatrix shows it itself."
        ),
    ] = None,
    values: Annotated[
        Literal["probabilities", "logits", "scores", "sigmoid-logits", "counts", "expert-ids"] | None,
        Option(help="What the numbers are. Scores get normalised. By default inferred from names or values."),
    ] = None,
    axes: Annotated[
        str | None,
        Option(metavar="NAMES", help="An array's leading axes, such as tokens,layers or steps,layers."),
    ] = None,
    experts: Annotated[
        int | None,
        Option(min=2, metavar="E", help="The experts in a layer, for a log that names only the chosen ones."),
    ] = None,
    out: options.Out = None,
    fail_on: options.FailOn = None,
    as_json: options.Json = False,
) -> None:
    """Check the load balance in a log of router scores, chosen experts or counts, from any framework."""
    check_out(out)

    from turnout.audit.logs.imatrix import is_imatrix
    from turnout.audit.logs.score import score_log

    if top_k is None and not is_imatrix(file):
        raise BadParameter("pass --top-k K, the number of experts that each token takes")
    conclude(score_log(file, top_k, values=values, axes=axes, num_experts=experts), out, fail_on, as_json)
