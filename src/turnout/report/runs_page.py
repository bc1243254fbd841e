"""The page that compares training runs."""

from collections.abc import Callable, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import plotly.graph_objects as go
from plotly.colors import qualitative

from turnout._files import write_text
from turnout.report.charts import labels
from turnout.report.drawing import BLUE, DOTTED, ORANGE, new_figure, render
from turnout.report.runs import ComparedRun, RunComparison

_COLORS = (BLUE, ORANGE, *qualitative.Dark2[:1], *qualitative.Dark2[2:])
_MARK = " runs compared · Turnout</title>"


def check_page_path(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--out names the page to write, such as comparison.html, got {path}")
    if path.exists() and not (path.is_file() and _MARK.encode() in path.read_bytes()):
        raise FileExistsError(f"{path} exists, and is no comparison of runs: move it, or pass another --out")


def write_page(comparison: RunComparison, path: Path) -> None:
    runs, is_in_bits = comparison.runs, comparison.is_in_bits
    unit = "bits per byte" if is_in_bits else "nats per token"

    def losses(run: ComparedRun) -> list[float | None]:
        return [row.val_bits_per_byte if is_in_bits else row.val_loss for row in run.validations]

    def load(run: ComparedRun) -> tuple[Any, Any] | None:
        history = run.history
        return (run.tokens_at(history.steps), history.max_loads.max(0)) if len(history.max_loads) else None

    by_tokens = _lines(runs, lambda run: ([run.tokens_at(row.step) for row in run.validations], losses(run)))
    by_time = _lines(runs, lambda run: ([row.seconds for row in run.validations], losses(run)))
    loads = _lines(runs, load, mode="lines")
    charts = {
        "by_tokens": _figure(by_tokens, "tokens trained on", unit),
        "by_time": _figure(by_time, "seconds", unit),
        "load": loads and _figure(loads, "tokens trained on", "max/mean load").add_hline(y=1, line=DOTTED),
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, render("runs.html", title=f"{len(runs)} runs compared", comparison=comparison, **charts))


def _lines(
    runs: Sequence[ComparedRun],
    points: Callable[[ComparedRun], tuple[Any, Any] | None],
    mode: str = "lines+markers",
) -> list[go.Scatter]:
    """Draw a line for each run that has points. A run has the same colour in every chart."""
    names = labels([run.name for run in runs])
    return [
        go.Scatter(x=found[0], y=found[1], name=name, mode=mode, line={"color": color, "width": 1.5})
        for run, name, color in zip(runs, names, cycle(_COLORS))
        if (found := points(run))
    ]


def _figure(lines: list[go.Scatter], x_label: str, y_label: str) -> go.Figure:
    return new_figure(lines, x_label, y_label, height=340 + 10 * len(lines), showlegend=True)
