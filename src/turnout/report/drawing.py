"""The Plotly styling and Jinja rendering that all HTML reports share."""

from collections.abc import Sequence
from typing import Any

import plotly.graph_objects as go
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from turnout._version import __version__
from turnout.report.printing import printable

# These show on a light page and on a dark one. Text takes the page's colour, through its style sheet.
BLUE, ORANGE, RED, GREY = "#3b7fd0", "#e08a1e", "#d9483f", "#7d8590"
FAINT, _CLEAR = "rgba(128,128,128,0.18)", "rgba(0,0,0,0)"
DOTTED = {"color": GREY, "dash": "dot", "width": 1}


def new_figure(
    traces: Sequence[Any], x_label: str, y_label: str | None, height: int = 300, **layout: Any
) -> go.Figure:
    axis = {"automargin": True, "gridcolor": FAINT, "zeroline": False}
    return go.Figure(traces, {"template": "none"}).update_layout(
        height=height,
        margin={"l": 8, "r": 8, "t": 8, "b": 8},
        font={"family": "system-ui, sans-serif", "size": 12},
        paper_bgcolor=_CLEAR,
        plot_bgcolor=_CLEAR,
        xaxis=axis | {"title": x_label},
        yaxis=axis | {"title": {"text": y_label, "standoff": 10}},
        legend={"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom"},  # above, so it hides no point
        hoverlabel={"namelength": -1, "bgcolor": "white", "font_color": "black"},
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
