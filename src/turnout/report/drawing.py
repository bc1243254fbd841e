"""The Plotly styling and Jinja rendering that all HTML reports share."""

from collections.abc import Sequence
from typing import Any

import plotly.graph_objects as go
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from turnout._version import __version__
from turnout.report.printing import printable

BLUE, ORANGE, RED, GREY = "#2563a8", "#e08a1e", "#b3261e", "#6b7280"
DOTTED = {"color": GREY, "dash": "dot", "width": 1}


def new_figure(
    traces: Sequence[Any], x_label: str, y_label: str | None, height: int = 300, **layout: Any
) -> go.Figure:
    axis = {"automargin": True, "gridcolor": "#e8e8e6", "zeroline": False}
    return go.Figure(traces, {"template": "none"}).update_layout(
        height=height,
        margin={"l": 8, "r": 8, "t": 8, "b": 8},
        font={"family": "system-ui, sans-serif", "size": 12, "color": "#1f2328"},
        xaxis=axis | {"title": x_label},
        yaxis=axis | {"title": y_label},
        legend={"x": 1, "xanchor": "right", "bgcolor": "rgba(255,255,255,0.7)"}
        if y_label
        else {"orientation": "h", "y": 1, "yanchor": "bottom"},
        hoverlabel={"namelength": -1},
        **layout,
    )


def render(template: str, **values: object) -> str:
    environment = Environment(
        loader=PackageLoader("turnout.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["draw"] = _draw
    environment.filters["printable"] = printable
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    page = environment.get_template(template)
    return page.render(version=__version__, plotly=Markup(get_plotlyjs()), **values)


def _draw(figure: go.Figure) -> Markup:
    """Embed a figure as JSON for the page's script to draw. Plotly escapes "<", so no tag can end early."""
    return Markup(
        '<div class="chart" style="height: {}px"><script type="application/json">{}</script></div>'
    ).format(figure.layout.height, Markup(figure.to_json()))
