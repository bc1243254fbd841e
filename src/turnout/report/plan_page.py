"""The HTML report of `turnout plan`, with its charts."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import cycle
from pathlib import Path

import numpy as np
import plotly.graph_objects as go

from turnout._files import write_text
from turnout._folder import Folder
from turnout.plan.plan import Plan
from turnout.report.drawing import BLUE, DOTTED, GREY, ORANGE, RED, new_figure, render
from turnout.report.plans import introduction, part_name, sections
from turnout.report.printing import printable

_COLORS = (BLUE, ORANGE, RED, "#3f8f6b", GREY)
_CONTEXTS = [4**power for power in range(3, 11)]
_Points = Iterable[tuple[float, float]]


def write_plan_page(plan: Plan, folder: Path) -> None:
    drawn = [
        (section, list(_CHARTS[section.name](plan)) if section.tables and section.name in _CHARTS else [])
        for section in sections(plan)
    ]
    title = printable(plan.model.name)
    page = render("plan.html", title=title, introduction=introduction(plan), sections=drawn)
    write_text(Folder(folder).report, page)


def _lines(curves: Mapping[str, _Points], x_label: str, y_label: str, *, log_x: bool = True) -> go.Figure:
    traces = []
    for (name, points), color in zip(curves.items(), cycle(_COLORS)):
        x, y = zip(*points, strict=True)
        traces.append(go.Scatter(x=x, y=y, name=name, line={"color": color, "width": 1.8}))
    figure = new_figure(traces, x_label, y_label, showlegend=len(traces) > 1)
    if log_x:
        figure.update_xaxes(type="log", tickvals=x, ticktext=[_short(tick) for tick in x])
    return figure.update_layout(legend={"orientation": "h", "y": 1, "yanchor": "bottom", "bgcolor": None})


def _short(number: float) -> str:
    unit, size = next(pair for pair in (("M", 2**20), ("K", 2**10), ("", 1)) if number % pair[1] == 0)
    return f"{number // size:,}{unit}"


def _sparsity(plan: Plan) -> Iterator[go.Figure]:
    floor, active = plan.always_on_parameters, plan.active_parameters
    if plan.model.layers and floor is not None and active:
        top_k = plan.model.layers[0].top_k
        taken = np.unique(np.linspace(0, top_k, 17).round())
        curves = {
            "active": [(k, floor + (active - floor) * k / top_k) for k in taken],
            "always on": [(k, floor) for k in taken],
        }
        figure = _lines(curves, "experts that a token takes", "parameters", log_x=False)
        yield figure.update_yaxes(rangemode="tozero")


def _cache(plan: Plan) -> Iterator[go.Figure]:
    if plan.model.cache:
        points = [(tokens, (plan.model.cache_bytes(tokens) or 0) / 2**30) for tokens in _CONTEXTS]
        yield _lines({"its own": points}, "context", "GiB for a sequence").update_yaxes(type="log", dtick=1)


def _load(plan: Plan) -> Iterator[go.Figure]:
    curves: dict[str, _Points] = {
        name: plan.loads[name].straggler_by_tokens.items()
        for name in ("simulated", "measured")
        if name in plan.loads
    }
    yield _lines(curves, "tokens in a batch", "straggler factor, expert")


def _capacity(plan: Plan) -> Iterator[go.Figure]:
    curves = {
        metric + label: [(row.factor, getattr(row, metric)) for row in plan.loads[name].capacities]
        for name, label in (("formula", ""), ("measured", ", measured"))
        if name in plan.loads
        for metric in ("dropped", "padding")
    }
    yield _lines(curves, "capacity factor", "share", log_x=False).update_yaxes(tickformat=".0%")


def _decoding(plan: Plan) -> Iterator[go.Figure]:
    touched = [(row.sequences, row.experts_touched) for row in plan.decoding]
    yield _lines({"touched": touched}, "sequences", "experts touched").update_yaxes(rangemode="tozero")
    if drafts := plan.decoding[0].speed_ups:
        curves = {
            f"{count} drafted": [(row.sequences, row.speed_ups[count]) for row in plan.decoding]
            for count in drafts
        }
        figure = _lines(curves, "sequences", "speed-up by speculation")
        yield figure.add_hline(y=1, line=DOTTED)


def _step(plan: Plan) -> Iterator[go.Figure]:
    devices = [f"{step.devices:,}" for step in plan.scaling]
    bars = [
        go.Bar(x=devices, y=seconds, name=part_name(part), marker={"color": color})
        for part, color in zip(plan.scaling[0].parts, _COLORS, strict=True)
        if any(seconds := [step.parts[part] for step in plan.scaling])
    ]
    figure = new_figure(bars, "devices", "seconds in a step", height=400, barmode="stack", showlegend=True)
    legend = {"orientation": "h", "y": 1, "yanchor": "bottom", "traceorder": "normal"}
    yield figure.update_xaxes(type="category").update_layout(legend=legend)


_CHARTS: dict[str, Callable[[Plan], Iterator[go.Figure]]] = {
    "parameters": _sparsity,
    "cache": _cache,
    "load": _load,
    "capacity": _capacity,
    "decoding": _decoding,
    "step": _step,
}
