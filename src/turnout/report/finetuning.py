"""The result of a fine-tuning run, in the terminal, as JSON and as a page."""

import json
import shlex
from collections.abc import Iterator
from pathlib import Path

import plotly.graph_objects as go

from turnout._files import write_text
from turnout._folder import Folder
from turnout._units import in_duration
from turnout._validation import read_json
from turnout.finetune.outcome import Effect, Outcome
from turnout.record.layer import short_names
from turnout.record.record import Record
from turnout.report import charts
from turnout.report.drawing import BLUE, GREY, ORANGE, render
from turnout.report.history import History
from turnout.report.printing import plain_console, printable, table
from turnout.report.run_status import BLOW_UP, OVERFITTING, divergence_sentence, lower_rate_advice
from turnout.train.metrics import Divergence, read_metrics

_COLUMNS = ("loss before", "loss after", "routes changed", "max/mean load")
_LEGEND = (
    '"routes changed" is the share of choices that now go to another expert. Some always do. '
    "max/mean load is the busiest expert's, and is 1 if the load is even."
)
_FORGETTING = 0.1  # nats per token: about 10% of the perplexity


def write_finetuning_page(folder: Folder) -> tuple[Outcome, History | None]:
    outcome = read_json(Outcome, folder.finetuning)
    history = History.of(read_metrics(folder.metrics)) if folder.metrics.exists() else None
    layers = outcome.validation.routing_after.layers if outcome.validation else []
    names = list(short_names([layer.name for layer in layers]).values())
    page = render(
        "finetuning.html",
        title=printable(folder.path.resolve().name),
        outcome=outcome,
        sentences=list(_sentences(folder, outcome, history)),
        history=history,
        charts=charts,
        columns=_COLUMNS,
        rows=_rows(outcome),
        names=names,
        routing_charts=_routing_charts(outcome, names) if layers else None,
    )
    write_text(folder.report, page)
    return outcome, history


def report_finetuning(folder: Folder, as_json: bool) -> None:
    """Write the page, and print the result."""
    outcome, history = write_finetuning_page(folder)
    if as_json:
        last = history.last.model_dump(include={"step", "loss", "val_loss", "seconds"}) if history else {}
        paths = {"out": str(folder.path), "report": str(folder.report.resolve())}
        print(
            json.dumps(last | {"status": _status(folder, outcome)} | outcome.model_dump(mode="json") | paths)
        )
        return
    plain_console().print(*_sentences(folder, outcome, history), sep="\n", end="\n\n")
    if rows := _rows(outcome):
        figures = table("", *_COLUMNS[: len(rows[0]) - 1])
        for row in rows:
            figures.add_row(*row)
        plain_console().print(figures, *[_LEGEND] * (len(rows[0]) > 3), "", sep="\n")
    adapter, file = (printable(shlex.quote(str(path))) for path in (folder.path, _gguf_name(folder.path)))
    if _status(folder, outcome) != "diverged":
        print(f"Try it:         turnout chat {adapter}")
        print(f"For llama.cpp:  turnout export {adapter} --out {file}")
    print(f"Report: {printable(str(folder.report.resolve()))}")


def _gguf_name(path: Path) -> str:
    return f"{path.resolve().name}.gguf"


def _status(folder: Folder, outcome: Outcome) -> str:
    effect = outcome.validation
    if folder.divergence.exists() or (effect and effect.loss_after > effect.loss_before + BLOW_UP):
        return "diverged"
    return "finished" if effect else "unfinished"


def _sentences(folder: Folder, outcome: Outcome, history: History | None) -> Iterator[str]:
    validation, general, steps = outcome.validation, outcome.general, outcome.settings.steps
    lower_rate = lower_rate_advice(outcome.settings.learning_rate)
    if folder.divergence.exists():
        yield f"{divergence_sentence(read_json(Divergence, folder.divergence))} {lower_rate}"
        return
    if not (validation and general):
        done = history.last.step if history else 0
        yield f"The run is unfinished, at step {done:,} of {steps:,}. If it stopped, --resume continues it."
        return
    if _status(folder, outcome) == "diverged":
        yield f"Diverged: validation loss {_change(validation)}, so do not use this adapter. {lower_rate}"
        return
    took = f" ({in_duration(history.last.seconds)})" if history else ""
    yield f"Validation loss {_change(validation)} nats per token, in {steps:,} steps{took}."
    if (rise := general.loss_after - general.loss_before) > _FORGETTING:
        harm = "is badly damaged" if rise > BLOW_UP else "has forgotten some"
        yield (
            f"On general text it {_change(general)}, so the model {harm}: "
            "fewer --steps, a lower --learning-rate or general text in DATA would lessen that."
        )
    else:
        yield f"On general text it {_change(general)}, so there is little sign of forgetting."
    if history and history.validation:
        step, best = min(history.validation.items(), key=lambda item: item[1])
        if validation.loss_after - best > OVERFITTING:
            advice = "try fewer --steps" if step else "try a lower --learning-rate"
            yield f"Validation loss was lowest at step {step:,}, with {best:.3f}: {advice}."


def _change(effect: Effect) -> str:
    before, after = f"{effect.loss_before:.3f}", f"{effect.loss_after:.3f}"
    verb = "fell" if effect.loss_after < effect.loss_before else "rose"
    return f"stayed at {after}" if before == after else f"{verb} from {before} to {after}"


def _effects(outcome: Outcome) -> dict[str, Effect]:
    effects = {"validation": outcome.validation, "general text": outcome.general}
    return {name: effect for name, effect in effects.items() if effect}


def _rows(outcome: Outcome) -> list[list[str]]:
    rows = []
    for name, effect in _effects(outcome).items():
        rows.append([name, f"{effect.loss_before:.3f}", f"{effect.loss_after:.3f}"])
        if (changed := effect.mean_changed_routes) is not None:
            before, after = (max(_max_loads(one)) for one in (effect.routing_before, effect.routing_after))
            rows[-1] += [f"{changed:.1%}", f"{before:.2f} → {after:.2f}"]
    return rows


def _max_loads(record: Record) -> list[float]:
    return [layer.max_load for layer in record.layers]


def _routing_charts(outcome: Outcome, names: list[str]) -> tuple[go.Figure, go.Figure]:
    assert outcome.validation
    effects, validation = _effects(outcome).items(), outcome.validation
    changed = {name: effect.changed_routes for name, effect in effects}
    loads = {"before": _max_loads(validation.routing_before), "after": _max_loads(validation.routing_after)}
    return (
        charts.bars_by_layer(changed, (BLUE, ORANGE), names).update_yaxes(tickformat=".3~%"),
        charts.bars_by_layer(loads, (GREY, BLUE), names),
    )
