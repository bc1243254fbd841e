"""A record's tables and findings, for the terminal."""

import math
from typing import TYPE_CHECKING, NamedTuple, get_args

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from turnout.record.advice import BALANCE_MORE
from turnout.record.conventions import CONVENTIONS, ConventionName, convert_coefficient
from turnout.record.finding import by_topic, listed
from turnout.record.layer import LayerRecord, short_names
from turnout.record.record import Record
from turnout.report.printing import printable, table

if TYPE_CHECKING:  # they would load scipy and torch
    from turnout.data.perplexity import Evaluation
    from turnout.record.judgement import Judgement

_BALANCING_FLAGS = "--set coefficient=N sets that coefficient, and --balancer bias balances without a loss."
_BARS = "▁▂▃▄▅▆▇█"
_MOST_NUMBERS, _MOST_BARS = 8, 32
_LEVEL_STYLES = {"critical": "bold red", "warning": "yellow", "info": "blue"}


def load_legend(record: Record) -> str:
    score = "S is a layer's load-balancing loss, which is 1 at even load. " * record.has_probs
    return f"{score}An expert's load is its tokens over the mean, and max/mean is the busiest one's."


def load_table(record: Record) -> Table:
    """Tabulate each layer's expert load: its token counts over their mean."""
    labels = short_names([layer.name for layer in record.layers])
    as_numbers = all(layer.num_experts <= _MOST_NUMBERS for layer in record.layers)
    has_probs, each_load = record.has_probs, Column("each expert's load, 1 = even", overflow="fold")
    rows = table("layer", *["S"] * has_probs, "max/mean", "unused", each_load)
    for layer in record.layers:
        if not layer.tokens:
            rows.add_row(printable(labels[layer.name]), *[""] * has_probs, "", "", "no tokens")
            continue
        loads = _numbers(layer.loads) if as_numbers else _bars(layer.loads)
        figures = (f"{layer.max_load:.2f}", f"{layer.unused}/{layer.num_experts}")
        rows.add_row(printable(labels[layer.name]), *[f"{layer.score:.3f}"] * has_probs, *figures, loads)
    return rows


def rank_table(record: Record) -> Table:
    """Tabulate each rank's load, for the layers that use expert parallelism."""
    labels = short_names([layer.name for layer in record.layers])
    rows = table("layer", "straggler factor", Column("each rank's load, 1 = even", overflow="fold"))
    for layer in record.layers:
        if (counts := layer.rank_counts) and any(counts):
            loads = [count * len(counts) / sum(counts) for count in counts]
            shown = _numbers(loads) if len(loads) <= _MOST_NUMBERS else _bars(loads)
            rows.add_row(printable(labels[layer.name]), f"{layer.straggler_factor:.2f}", shown)
    return rows


def expert_table(layer: LayerRecord) -> Table:
    probs = layer.mean_probs
    rows = table("expert", "count", "load", *["mean probability"] * bool(probs))
    for expert, (count, load) in enumerate(zip(layer.counts, layer.loads, strict=True)):
        rows.add_row(str(expert), f"{count:,}", f"{load:.2f}", *([f"{probs[expert]:.4f}"] if probs else []))
    return rows


def domain_table(record: Record) -> Table:
    rows = table("domain", "tokens", *["mean S"] * record.has_probs, "highest max/mean")
    for name, domain in record.domains.items():
        tokens, load = (max(getattr(layer, key) for layer in domain.layers) for key in ("tokens", "max_load"))
        rows.add_row(
            printable(name), f"{tokens:,}", *[f"{domain.score:.3f}"] * record.has_probs, f"{load:.2f}"
        )
    return rows


def show_findings(console: Console, record: Record, judgement: "Judgement", *, is_run: bool = False) -> None:
    """Print the worst finding of each kind, where else it was found, what it costs and what to do.

    A run of `turnout train` gets only the remedies for training, and no word of pooled layers, since its
    loss does not pool them.
    """
    labels = short_names([layer.name for layer in record.layers])
    rows = Table.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, 1))
    said: set[str] = set()  # several kinds share a consequence or a remedy
    for worst, *others in by_topic(judgement.findings):
        if worst.consequence in said or (is_run and worst.kind == "pooled_layers"):
            continue
        layers = [labels[other.layer] for other in others if other.layer and other.level == worst.level]
        elsewhere = f" Also in {listed('layer', layers)}." if layers else ""
        level, message = Text(worst.level, _LEVEL_STYLES[worst.level]), printable(worst.message + elsewhere)
        rows.add_row(level, f"{message} {worst.consequence}")
        remedies = {"In training": worst.remedy_in_training}
        remedies |= {} if is_run else {"For a finished model": worst.remedy_when_finished}
        for case, remedy in () if worst.is_harmless else remedies.items():
            if not any(remedy in earlier for earlier in said):
                rows.add_row("", Text.assemble((f"{case}: ", "bold"), remedy))
        said |= {worst.consequence, *remedies.values()}
        rows.add_row()
    needs_balancing = is_run and any(BALANCE_MORE in remedy for remedy in said)
    for note in [_BALANCING_FLAGS] * needs_balancing + judgement.notes:
        rows.add_row("note", printable(note) + "\n")
    if rows.row_count:
        console.print(rows)


def loss_table(evaluation: "Evaluation") -> Table:
    rows = table("text", "tokens", "loss (nats per token)", "perplexity")
    total = [("all", evaluation.loss)] if len(evaluation.domains) > 1 else []
    for name, loss in [*evaluation.domains.items(), *total]:
        rows.add_row(printable(name), f"{loss.tokens:,}", f"{loss.mean:.4f}", f"{loss.perplexity:,.2f}")
    return rows


def _numbers(loads: list[float]) -> str:
    return " ".join(f"{load:.2f}" for load in loads)


def _bars(loads: list[float]) -> str:
    """Draw expert loads as a sparkline, with even load at half height. Grouped experts show their maximum."""
    size = math.ceil(len(loads) / _MOST_BARS)
    peaks = (max(loads[first : first + size]) for first in range(0, len(loads), size))
    return "".join(
        _BARS[min(round(4 * peak), 8) - 1] if peak > 1 / 8 else "▁" if peak else "·" for peak in peaks
    )


class ConventionRow(NamedTuple):
    convention: str
    title: str
    loss: float | None
    even_loss: float
    coefficient: float  # the one that matches the record's weighted loss at even load
    remark: str


def convention_rows(record: Record) -> list[ConventionRow]:
    layers = [layer for layer in record.layers if layer.tokens]
    if not layers or not record.has_probs:
        return []
    biased = any(layer.unbiased_counts not in (None, layer.counts) for layer in layers)
    rows = []
    for name in get_args(ConventionName):
        conversions = (
            convert_coefficient(1, record.convention, name, layers=len(layers), top_k=k, biased=biased)
            for k in sorted({layer.top_k for layer in layers})
        )
        caveats = "; ".join(dict.fromkeys(caveat for result in conversions for caveat in result.caveats))
        remark = f"Not the same loss: {caveats}" if caveats else "The same loss, up to a factor"
        if name == record.convention:
            remark = "This record's own"
        loss, even_loss = record.loss_in(name), record.even_loss_in(name)
        known_loss = loss if math.isfinite(loss) else None
        coefficient = record.coefficient * record.even_loss_in(record.convention) / even_loss
        rows.append(ConventionRow(name, CONVENTIONS[name].title, known_loss, even_loss, coefficient, remark))
    return rows
