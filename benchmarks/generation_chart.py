"""Draws the results of `benchmarks.generation` as SVG: a panel for each case, two bars for each file."""

from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import Any

# Middle tones on a clear background, which can be read on a white page and on a dark one.
TEXT, OURS, THEIRS = "#747c86", "#2f7fe0", "#9aa2ac"
COLUMNS, PANEL_WIDTH = 2, 390
LEGEND, TITLE, ROW, BAR, GAP = 30, 26, 36, 13, 14  # heights
LABEL, LONGEST_BAR, RATIO = 66, 205, 358  # places within a panel

Result = Mapping[str, Any]


def svg(results: Sequence[Result]) -> str:
    panels: dict[str, list[Result]] = {}
    for result in results:
        panels.setdefault(result["title"], []).append(result)
    panel_height = TITLE + ROW * max(map(len, panels.values())) + GAP
    width = PANEL_WIDTH * min(len(panels), COLUMNS)
    height = LEGEND + panel_height * -(-len(panels) // COLUMNS) - GAP
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" '
        f'font-family="Helvetica, Arial, sans-serif" font-size="13" fill="{TEXT}">',
        "<title>Tokens per second of Turnout and of llama.cpp</title>",
        _bar(0, 3, BAR, OURS),
        _text(19, 14, "Turnout"),
        _bar(86, 3, BAR, THEIRS),
        _text(105, 14, "llama.cpp"),
        _text(186, 14, "in tokens/s"),
    ]
    for number, (title, rows) in enumerate(panels.items()):
        x, y = number % COLUMNS * PANEL_WIDTH, LEGEND + number // COLUMNS * panel_height
        lines += [f'<g transform="translate({x} {y})">', *_panel(title, rows), "</g>"]
    return "\n".join([*lines, "</svg>\n"])


def _panel(title: str, rows: Sequence[Result]) -> Iterator[str]:
    yield _text(0, 15, title[0].upper() + title[1:], 'font-size="14" font-weight="bold"')
    scale = LONGEST_BAR / max(max(row["turnout"], row["llama.cpp"]) for row in rows)
    for number, row in enumerate(rows):
        top, ours, theirs = TITLE + number * ROW, row["turnout"], row["llama.cpp"]
        yield _text(0, top + BAR + 5, row["file"])
        for y, rate, colour in ((top, ours, OURS), (top + BAR + 1, theirs, THEIRS)):
            yield _bar(LABEL, y, rate * scale, colour)
            figure = f"{rate:,.0f}" if rate >= 100 else f"{rate:.1f}"
            yield _text(LABEL + rate * scale + 5, y + BAR - 2, figure, 'font-size="12"')
        style = (
            f'text-anchor="end" font-size="14" font-weight="bold" fill="{OURS if ours >= theirs else TEXT}"'
        )
        yield _text(RATIO, top + BAR + 5, f"{ours / theirs:.2f}×", style)


def _bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{BAR}" rx="2" fill="{colour}"/>'


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}"{style and " "}{style}>{escape(text)}</text>'
