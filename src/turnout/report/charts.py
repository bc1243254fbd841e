"""The Plotly figures in the report of a run or an audit."""

import html
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go
from numpy.typing import NDArray
from plotly.colors import make_colorscale, sample_colorscale

from turnout.audit.audit import OwnLoss
from turnout.record.layer import LayerRecord
from turnout.report.drawing import BLUE, DOTTED, FAINT, ORANGE, RED, new_figure
from turnout.report.history import History

_MOST_LEGEND_ENTRIES, _MOST_LABELLED_EXPERTS, _LONGEST_LABEL = 8, 16, 32
_MOST_LAYER_TICKS = 32
_LAYER_COLORS = make_colorscale([BLUE, "#2a9d6f", ORANGE])
_MOST_BARS = 128  # more are thinner than a pixel, and slow to draw


def loss_over_time(history: History) -> go.Figure:
    line = {"color": BLUE, "width": 1.5}
    training = go.Scatter(x=history.steps, y=history.losses, name="training", line=line)
    validation = go.Scatter(
        x=list(history.validation),
        y=list(history.validation.values()),
        name="validation",
        mode="markers",
        marker={"color": ORANGE, "size": 7},
    )
    return new_figure([training, validation], "step", "nats per token", height=340)


def layers_over_time(
    history: History, values: NDArray[np.float64], names: Sequence[str], label: str
) -> go.Figure:
    """Plot a per-layer metric against the step, from blue to orange by depth, with a dotted line at 1."""
    colors = sample_colorscale(_LAYER_COLORS, np.linspace(0, 1, len(values)).tolist())
    lines = [
        go.Scatter(x=history.steps, y=row.astype(np.float32), name=name, line={"color": color, "width": 1.5})
        for row, name, color in zip(values, labels(names), colors, strict=True)
    ]
    figure = new_figure(lines, "step", label, height=340, showlegend=len(lines) <= _MOST_LEGEND_ENTRIES)
    return figure.add_hline(y=1, line=DOTTED)


def load_map(names: Sequence[str], layers: Sequence[LayerRecord], row: str = "layer") -> go.Figure:
    """Draw a heat map of expert load. The scale reaches at least 2, so that small differences look small."""
    width = max(layer.num_experts for layer in layers)
    loads = np.full((len(layers), width), np.nan, np.float32)
    for cells, layer in zip(loads, layers, strict=True):
        cells[: layer.num_experts] = layer.loads if layer.tokens else np.nan
    top = max(2.0, *(layer.max_load for layer in layers))
    is_small = width <= _MOST_LABELLED_EXPERTS
    heatmap = go.Heatmap(
        z=loads,
        zmin=0,
        zmax=top,
        colorscale=[(0, BLUE), (1 / top, FAINT), (1, RED)],
        colorbar={"thickness": 10, "tickvals": [0, 1, top], "tickformat": ".3~g"},
        texttemplate="%{z:.2f}" if is_small else None,
        hovertemplate=f"{row} %{{y}}, expert %{{x}}: %{{z:.3f}} × the mean<extra></extra>",
        hoverongaps=False,
        xgap=is_small * 2,
        ygap=2,
    )
    figure = new_figure([heatmap], "expert", row, height=80 + len(layers) * (34 if len(layers) <= 12 else 18))
    figure.update_xaxes(dtick=1 if is_small else None, showgrid=False)
    rows = list(range(len(layers)))
    return figure.update_yaxes(tickvals=rows, ticktext=labels(names), autorange="reversed", showgrid=False)


def layer_scores(names: Sequence[str], layers: Sequence[LayerRecord], loss: OwnLoss | None) -> go.Figure:
    """Plot each layer's load-balancing loss S, and the model's own `loss` scaled to 1 at even load."""
    scores = [layer.score if layer.tokens else None for layer in layers]
    traces = [go.Bar(y=scores, name="each layer's S", marker={"color": BLUE, "line_width": 0})]
    if loss:
        name = f"the model's own loss, {loss.value:.2f} / {loss.even:g}"
        traces.append(_level_line([loss.value / loss.even] * len(layers), name))
    return _by_layer(traces, names).add_hline(y=1, line=DOTTED)


def domain_specialisation(
    names: Sequence[str], measured: Sequence[float], by_chance: Sequence[float]
) -> go.Figure:
    marker = {"color": BLUE, "line_width": 0}
    bars = go.Bar(y=measured, name="choices that depend on the domain", marker=marker)
    return _by_layer([bars, _level_line(by_chance, "random routing")], names).update_yaxes(tickformat=".3~%")


def bars_by_layer(
    series: Mapping[str, Sequence[float]], colors: Sequence[str], names: Sequence[str]
) -> go.Figure:
    pairs = zip(series.items(), colors, strict=True)
    bars = [
        go.Bar(y=values, name=name, marker={"color": color, "line_width": 0})
        for (name, values), color in pairs
    ]
    return _by_layer(bars, names)


def _level_line(values: Sequence[float], name: str) -> go.Scatter:
    """Draw a step line that spans the whole width of each bar."""
    edges = np.arange(len(values) + 1) - 0.5
    line = {"color": ORANGE, "width": 2.5, "shape": "hv"}
    heights = [*values, values[-1]]
    return go.Scatter(x=edges, y=heights, name=name, mode="lines", line=line, hoverinfo="y+name")


def _by_layer(traces: Sequence[Any], names: Sequence[str]) -> go.Figure:
    stride = -(-len(names) // _MOST_LAYER_TICKS)
    figure = new_figure(traces, "layer", None, height=250, showlegend=True)
    figure.update_traces(hovertext=labels(names), hoverinfo="text+y", selector={"type": "bar"})
    return figure.update_xaxes(
        tickvals=list(range(0, len(names), stride)), ticktext=labels(names)[::stride], showgrid=False
    )


def counts_beside_probs(layer: LayerRecord) -> go.Figure:
    shares = np.array(layer.loads) / layer.num_experts

    def series(values: Any, name: str, color: str, **options: Any) -> Any:
        if layer.num_experts <= _MOST_BARS:
            return go.Bar(y=values, name=name, marker={"color": color, "line_width": 0}, **options)
        return go.Scatter(y=values, name=name, line={"color": color, "width": 1, "shape": "hvh"}, **options)

    count_hover = "expert %{x}: %{customdata:,} choices, %{y:.2%}<extra></extra>"
    prob_hover = "expert %{x}: mean probability %{y:.2%}<extra></extra>"
    bars = [series(shares, "share of choices, f", BLUE, customdata=layer.counts, hovertemplate=count_hover)]
    if layer.mean_probs:
        bars.append(series(layer.mean_probs, "mean probability, P", ORANGE, hovertemplate=prob_hover))
    figure = new_figure(bars, "expert", None, height=230, yaxis_tickformat=".3~%")
    figure.update_xaxes(dtick=1 if layer.num_experts <= _MOST_LABELLED_EXPERTS else None, showgrid=False)
    return figure.add_hline(y=1 / layer.num_experts, line=DOTTED)


def labels(names: Sequence[str]) -> list[str]:
    """Shorten and escape names, because Plotly interprets HTML tags and links in its labels."""
    short = (name if len(name) <= _LONGEST_LABEL else "…" + name[1 - _LONGEST_LABEL :] for name in names)
    return [html.escape(name, quote=False) for name in short]
