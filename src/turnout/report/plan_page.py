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
from turnout.report.plan_details import part_name
from turnout.report.plan_summary import Section, introduction
from turnout.report.plans import sections
from turnout.report.printing import printable

_COLORS = (BLUE, ORANGE, RED, GREY)
_CONTEXTS = [4**power for power in range(3, 11)]
_Points = Iterable[tuple[float, float]]


def write_plan_page(plan: Plan, folder: Path) -> None:
    def with_charts(section: Section) -> tuple[Section, list[go.Figure]]:
        return section, list(
            _CHARTS[section.name](plan)
        ) if section.tables and section.name in _CHARTS else []

    shown, details = (list(map(with_charts, part)) for part in sections(plan))
    texts = {"title": printable(plan.model.name), "verdict": plan.verdict, "introduction": introduction(plan)}
    write_text(Folder(folder).report, render("plan.html", shown=shown, details=details, **texts))


def _lines(curves: Mapping[str, _Points], x_label: str, y_label: str, *, log_x: bool = True) -> go.Figure:
    traces = []
    for (name, points), color in zip(curves.items(), cycle(_COLORS)):
        x, y = zip(*points, strict=True)
        traces.append(go.Scatter(x=x, y=y, name=name, line={"color": color, "width": 1.8}))
    figure = new_figure(traces, x_label, y_label, showlegend=len(traces) > 1)
    if log_x:
        figure.update_xaxes(type="log", tickvals=x, ticktext=[_short(tick) for tick in x])
    return figure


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
    yield _lines(curves, "tokens in a batch", "busiest expert over the mean")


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
    yield _lines({"touched": touched}, "sequences", "experts read").update_yaxes(rangemode="tozero")
    if drafts := plan.decoding[0].speed_ups:
        curves = {
            f"{count} drafted": [(row.sequences, row.speed_ups[count]) for row in plan.decoding]
            for count in drafts
        }
        figure = _lines(curves, "sequences", "speed-up by speculation")
        yield figure.add_hline(y=1, line=DOTTED)


def _scaling(plan: Plan) -> Iterator[go.Figure]:
    devices = [f"{step.devices:,}" for step in plan.scaling]
    parts = dict.fromkeys(part for step in plan.scaling for part, seconds in step.parts.items() if seconds)
    bars = [
        go.Bar(
            x=devices,
            y=[step.parts.get(part, 0) for step in plan.scaling],
            name=part_name(part),
            marker={"color": color, "pattern_shape": "" if number < len(_COLORS) else "/"},
        )
        for (number, part), color in zip(enumerate(parts), cycle(_COLORS))
    ]
    figure = new_figure(bars, "devices", "seconds in a step", height=400, barmode="stack", showlegend=True)
    yield figure.update_xaxes(type="category").update_layout(legend={"traceorder": "normal"})


_CHARTS: dict[str, Callable[[Plan], Iterator[go.Figure]]] = {
    "parameters": _sparsity,
    "cache": _cache,
    "load": _load,
    "capacity": _capacity,
    "decoding": _decoding,
    "scaling": _scaling,
}
