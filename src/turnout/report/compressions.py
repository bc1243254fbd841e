"""Reporting the result of `turnout compress` in the terminal, as JSON, and as an HTML page."""

import json
import shlex
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import plotly.graph_objects as go
from rich.table import Column

from turnout._files import write_text
from turnout._folder import Folder
from turnout._output import is_gguf
from turnout._units import in_bytes
from turnout.compress.metrics import BATCH, Figures
from turnout.compress.outcome import LayerOutcome, Outcome
from turnout.record.layer import short_names
from turnout.report.drawing import BLUE, GREY, ORANGE, new_figure, render
from turnout.report.printing import plain_console, printable, table

_MOST_LISTED = 12
_FIGURES_NOTE = (
    "Perplexity is over every token, in chats the prompts too. The KL divergence is 0 if no prediction "
    "changed. Compare the speeds by their ratio: `turnout generate` may be faster than both."
)
_LARGE_LOSS = 1.1  # a ratio of perplexities
DOMAIN_COLUMNS = ("domain", "tokens", "perplexity before", "perplexity after", "ratio", "KL")


def verdict(outcome: Outcome) -> str:
    """Say in one sentence how much smaller the model is, and how much worse."""
    before, after = outcome.before, outcome.after
    change = after.perplexity / before.perplexity - 1
    quality = f"{abs(change):.1%} {'higher' if change >= 0 else 'lower'}"
    quality = "unchanged" if quality.startswith("0.0%") else quality
    return (
        f"The model is now {after.bytes / before.bytes:.1%} of its size ({in_bytes(after.bytes)}, from "
        f"{in_bytes(before.bytes)}), and its perplexity is {quality} ({after.perplexity:,.2f}, from "
        f"{before.perplexity:,.2f}), with a KL divergence of {after.kl:.4f}."
    )


def advice(outcome: Outcome) -> str:
    """Say what may lose less, if the loss of quality is large."""
    if outcome.after.perplexity <= _LARGE_LOSS * outcome.before.perplexity:
        return ""
    first = "A larger --budget" if outcome.frontier else "A search with --budget SIZE"
    return f"That is a large loss of quality. {first} may lose less" + (
        "." if outcome.unhealed else ", and --heal STEPS wins some of it back."
    )


def figure_rows(outcome: Outcome) -> Iterator[tuple[str, str, str, str]]:
    """Yield a table row for each metric: its label, its values before and after, and their ratio."""
    count: Callable[[float], str] = "{:,.0f}".format
    rows: dict[str, tuple[str, Callable[[float], str]]] = {
        "bytes": ("size of the weights", lambda size: in_bytes(int(size))),
        "total_parameters": ("parameters", count),
        "active_parameters": ("active parameters", count),
        "perplexity": ("perplexity", "{:,.3f}".format),
        "kl": ("KL from the original, nats per token", "{:.4f}".format),
        "tokens_per_second": ("decoding tokens/s, 1 sequence", "{:,.1f}".format),
        "batched_tokens_per_second": (f"decoding tokens/s, {BATCH} sequences", "{:,.1f}".format),
        "cache_bytes": (f"KV cache at {outcome.cache_context:,} tokens", lambda size: in_bytes(int(size))),
        "sequences": (f"such KV caches that fit in {in_bytes(outcome.memory or 0)}", count),
    }
    for name, (label, shown) in rows.items():
        if (after := getattr(outcome.after, name)) is not None:
            before = getattr(outcome.before, name)
            yield label, shown(before), shown(after), f"{after / before:.3f}×" if before else ""


def domain_rows(outcome: Outcome) -> list[tuple[str, ...]]:
    """List each domain's cells under `DOMAIN_COLUMNS`."""
    rows: list[tuple[str, ...]] = []
    for name, after in outcome.after.domains.items():
        before = outcome.before.domains[name].perplexity
        perplexities = (f"{before:,.3f}", f"{after.perplexity:,.3f}", f"{after.perplexity / before:.3f}×")
        rows.append((printable(name), f"{after.tokens:,}", *perplexities, f"{after.kl:.4f}"))
    return rows


def format_name(layer: LayerOutcome) -> str:
    if layer.format != "mixed":
        return layer.format or "unquantised"
    return "/".join(format or "unquantised" for format in layer.formats.values())


def layer_rows(outcome: Outcome) -> list[tuple[str, LayerOutcome]]:
    labels = short_names([layer.name for layer in outcome.layers])
    return [(printable(labels[layer.name]), layer) for layer in outcome.layers]


def notes(outcome: Outcome) -> Iterator[str]:
    if any(layer.format == "mixed" for layer in outcome.layers):
        yield "Formats with slashes are those of the gate, up and down projections."
    if formats := [f"{count} in {name}" for name, count in outcome.dense.items()]:
        yield f"Matrices outside the routed experts: {', '.join(formats)}."
    for name, d_state in outcome.states.items():
        yield f"{name} keeps {d_state} columns of its state." if d_state else f"{name} is removed."
    if unhealed := outcome.unhealed:
        yield f"Before healing, perplexity was {unhealed.perplexity:,.3f} and the KL {unhealed.kl:.4f}."
    calibration = f"Calibration, on {outcome.calibration_tokens:,} tokens,"
    if not (unseen := sum(len(layer.unseen) for layer in outcome.layers)):
        yield f"{calibration} reached every expert."
        return
    gone = sum(len({*layer.unseen} - {*layer.kept}) for layer in outcome.layers)
    missed = f"{calibration} never reached {unseen:,} of the experts."
    pruned = f"Pruning took {gone:,} of those, which other text may need."
    yield f"{missed} {pruned if gone else 'None of those was pruned.'}"


def show_compression(
    outcome: Outcome, out: Path, as_json: bool, note: str = "", can_chat: bool = False
) -> None:
    """Print the figures of the result at `out`. A GGUF file has no page beside it."""
    page = None if is_gguf(out) else Folder(out).report.resolve()
    if as_json:
        paths = {"out": str(out), **({"report": str(page)} if page else {"file_bytes": out.stat().st_size})}
        print(json.dumps(paths | outcome.model_dump(mode="json")))
        return
    console, shapes = plain_console(), Counter(map(_cells, outcome.layers))
    has_unseen = any(layer.unseen for layer in outcome.layers)
    unseen = [Column("unseen in calibration", justify="right")] * has_unseen
    layers = table("layer", "experts kept", "expert width", "top-k", "format", *unseen)
    for label, layer in layer_rows(outcome):
        if len(shapes) > 1 or layer.unseen:
            layers.add_row(label, *_cells(layer), *[_listed(layer.unseen)] * has_unseen)
    if len(shapes) == 1 and layers.row_count < len(outcome.layers):
        layers.add_row("the others" if layers.row_count else "all", *next(iter(shapes)))
    figures = table(f"on {outcome.held_out_tokens:,} held-out tokens", "before", "after", "ratio")
    for row in figure_rows(outcome):
        figures.add_row(*row)
    console.print(verdict(outcome), style="bold")
    console.print(*filter(None, (note, advice(outcome))), "", sep="\n")
    console.print(figures, _FIGURES_NOTE, "", sep="\n")
    if rows := domain_rows(outcome):
        domains = table(*DOMAIN_COLUMNS)
        for cells in rows:
            domains.add_row(*cells)
        console.print(domains, "", sep="\n")
    console.print(layers, "", *map(printable, notes(outcome)), "", sep="\n")
    if not page:
        size = f"{out.stat().st_size:,} bytes in all"
        print(f"Saved in {printable(str(out))}, which llama.cpp and Turnout can load: {size}")
    else:
        loader = "transformers" if outcome.loads_in_transformers else "turnout.load"
        print(f"Saved in {printable(str(out))}, which {loader} loads")
    model = printable(shlex.quote(str(out)))
    print(f"Try it: turnout chat {model}" if can_chat else f'Try it: turnout generate {model} "The "')
    if page:
        print(f"Report: {printable(str(page))}")


def _cells(layer: LayerOutcome) -> tuple[str, ...]:
    experts = f"{len(layer.kept)}/{layer.parent_experts}"
    return experts, str(layer.d_hidden), str(layer.top_k), format_name(layer)


def _listed(experts: list[int]) -> str:
    more = f" and {len(experts) - _MOST_LISTED} more" if len(experts) > _MOST_LISTED else ""
    return " ".join(map(str, experts[:_MOST_LISTED])) + more


def write_compression_page(outcome: Outcome, folder: Path) -> None:
    page = render(
        "compression.html",
        title=f"{printable(outcome.parent)}, compressed",
        outcome=outcome,
        verdict=f"{verdict(outcome)} {advice(outcome)}".rstrip(),
        figures=[("", "before", "after", "ratio"), *figure_rows(outcome)],
        domain_columns=DOMAIN_COLUMNS,
        domains=domain_rows(outcome),
        layers=layer_rows(outcome),
        format_name=format_name,
        notes=list(notes(outcome)),
        kl_chart=_quality_against_size(outcome, "kl", "KL from the original, nats per token"),
        perplexity_chart=_quality_against_size(outcome, "perplexity", "perplexity"),
    )
    write_text(Folder(folder).report, page)


def _quality_against_size(outcome: Outcome, quality: str, label: str) -> go.Figure:
    def point(name: str, size: Figures, measured: object, color: str, symbol: str = "circle") -> go.Scatter:
        marker = {"color": color, "size": 11, "symbol": symbol}
        value = getattr(measured, quality)
        return go.Scatter(x=[size.bytes], y=[value], name=name, mode="markers", marker=marker)

    traces = [
        point("original", outcome.before, outcome.before, GREY),
        point("compressed", outcome.after, outcome.after, BLUE),
    ]
    if outcome.unhealed:
        traces.append(point("before healing", outcome.after, outcome.unhealed, BLUE, "circle-open"))
    figure = new_figure(traces, "size", label, height=340, showlegend=True)
    if quality == "kl" and outcome.frontier:
        sizes, estimates = zip(*outcome.frontier, strict=True)
        line = {"color": ORANGE, "width": 1.5}
        figure.add_scatter(x=sizes, y=estimates, name="the search's estimates", line=line)
        # The smallest models are far worse than any that would be used.
        top = 3 * max(outcome.after.kl, outcome.unhealed.kl if outcome.unhealed else 0, 1e-3)
        figure.update_yaxes(range=[-top / 25, top])
    return figure.update_xaxes(range=[0, outcome.before.bytes * 1.05], tickformat="~s", ticksuffix="B")
