"""Comparing training runs of any shapes: their losses, their load, and the settings in which they differ."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from turnout._files import as_utf8
from turnout._folder import Folder
from turnout.data.text import path_of
from turnout.report.history import History
from turnout.report.printing import plain_console, printable, table_of
from turnout.report.run_status import RunStatus, shown
from turnout.train.checkpoint import Checkpoint, RunState
from turnout.train.metrics import StepMetrics, read_metrics

_SAME_BUDGET = 1.05  # a ratio of tokens


@dataclass(frozen=True)
class ComparedRun:
    name: str
    state: RunState
    history: History
    validations: list[StepMetrics]
    has_diverged: bool

    @classmethod
    def read(cls, name: str, path: Path) -> Self:
        state, file = Checkpoint.open(path).state, Folder(path).metrics
        rows = (lambda: read_metrics(file)) if file.exists() else tuple
        validations = [row for row in rows() if row.val_loss is not None]
        if not validations or not (history := History.of(rows())):
            raise ValueError(
                f"{path} has no validation loss in its {file.name} yet, so there is nothing to compare"
            )
        status = RunStatus.read(Folder(path), history)
        return cls(name, state, history, validations, bool(status and status.state == "diverged"))

    @property
    def is_finished(self) -> bool:
        return self.state.step == self.state.config.training.steps

    @property
    def loss(self) -> float:
        """The last validation loss. That of a finished run is on the larger, final sample."""
        return self.validations[-1].reported_val_loss or 0.0

    @property
    def bits_per_byte(self) -> float | None:
        return self.validations[-1].final_val_bits_per_byte or self.validations[-1].val_bits_per_byte

    def tokens_at(self, step: Any) -> Any:
        return step * self.state.config.tokens_per_step

    def settings(self) -> dict[str, Any]:
        sections = self.state.config.model_dump().values()
        files = {"TEXT": self.state.text_uris, "--validation": self.state.validation_uris}
        named = {key: [as_utf8(str(path_of(uri))) for uri in uris] for key, uris in files.items()}
        return named | {key: value for section in sections for key, value in section.items()}

    def as_json(self) -> dict[str, Any]:
        last = self.validations[-1]
        return {
            "name": self.name,
            "finished": self.is_finished,
            "step": last.step,
            "tokens": self.tokens_at(last.step),
            "seconds": last.seconds,
            "val_loss": self.loss,
            "val_bits_per_byte": self.bits_per_byte,
            "max_load": max(last.max_loads, default=None),
        }


@dataclass(frozen=True)
class RunComparison:
    runs: list[ComparedRun]

    @classmethod
    def read(cls, paths: Sequence[Path]) -> Self:
        whole = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100 - links keep their names
        common = (
            os.path.commonpath([path.parent for path in whole])
            if len({p.anchor for p in whole}) == 1
            else None
        )
        names = [as_utf8(str(path.relative_to(common) if common else path)) for path in whole]
        return cls(list(map(ComparedRun.read, names, paths)))

    @property
    def is_in_bits(self) -> bool:
        """Whether to rank by bits per byte, because the tokenizers differ."""
        differ = len({run.state.tokenizer for run in self.runs}) > 1 or self._differ("model_type")
        return differ and all(run.bits_per_byte for run in self.runs)

    def _differ(self, key: str) -> bool:
        return len({json.dumps(run.settings().get(key)) for run in self.runs}) > 1

    def figure_of(self, run: ComparedRun) -> float:
        return (run.bits_per_byte or 0.0) if self.is_in_bits else run.loss

    def differences(self) -> dict[str, list[Any]]:
        """Map each setting that is not the same in all runs to its value in each."""
        settings = [run.settings() for run in self.runs]
        keys = dict.fromkeys(key for one in settings for key in one)
        if all(one["minutes"] or one["tokens"] for one in settings):
            del keys["steps"]  # nobody set them
        return {key: [one.get(key) for one in settings] for key in keys if self._differ(key)}

    def verdict(self) -> str:
        best, second, *_ = sorted(self.runs, key=self.figure_of)
        unit = "bits per byte" if self.is_in_bits else "nats per token"
        lowest, lead = self.figure_of(best), self.figure_of(second) - self.figure_of(best)
        if lead < 5e-5:
            return f"Runs {best.name} and {second.name} tie at a validation loss of {lowest:.4f} {unit}."
        figures = f"{lowest:.4f} {unit}, {lead:.4f} below {second.name}"
        return f"Run {best.name} has the lowest validation loss: {figures}."

    def caveats(self) -> list[str]:
        """Say what makes the ranking less than a fair one."""
        notes = [
            f"{run.name} is unfinished, at step {run.history.last.step:,}."
            for run in self.runs
            if not run.is_finished
        ]
        if len({run.state.text_fingerprint for run in self.runs}) > 1:
            is_same_text = self.is_in_bits and not (self._differ("TEXT") or self._differ("--validation"))
            notes += ["The runs read different tokens, so their losses may not be comparable."] * (
                not is_same_text
            )
        notes += [f"{run.name} has diverged." for run in self.runs if run.has_diverged]
        tokens = [run.as_json()["tokens"] for run in self.runs]
        is_same_time = not self._differ("minutes") and self.runs[0].state.config.training.minutes
        if max(tokens) > _SAME_BUDGET * min(tokens) and not is_same_time:
            notes.append("The runs trained on different numbers of tokens, which alone changes the loss.")
        if self._differ("final_eval_tokens"):
            notes.append("final_eval_tokens differs, so the losses may be on different samples of the text.")
        if self._differ("context"):
            notes.append("The contexts differ, and a longer one lowers the validation loss by itself.")
        if not self._differ("seed"):
            notes.append("All runs have one seed. Repeat one with another --seed to see how much is chance.")
        return notes

    def result_rows(self) -> list[list[str]]:
        """Tabulate the results, best first, under a header."""
        rows = [["run", "validation loss", "bits per byte", "tokens", "seconds", "max/mean load"]]
        forms = {
            "val_loss": ".4f",
            "val_bits_per_byte": ".4f",
            "tokens": ",",
            "seconds": ",.0f",
            "max_load": ".2f",
        }
        for result in (run.as_json() for run in sorted(self.runs, key=self.figure_of)):
            cells = ("" if result[key] is None else format(result[key], form) for key, form in forms.items())
            rows.append([result["name"], *cells])
        return rows

    def setting_rows(self) -> list[list[str]]:
        rows = [[key, *map(shown, values)] for key, values in self.differences().items()]
        return [["setting", *(run.name for run in self.runs)], *rows] if rows else []

    def as_json(self) -> dict[str, Any]:
        runs = [run.as_json() for run in self.runs]
        return {"runs": runs, "different_settings": self.differences(), "caveats": self.caveats()}

    def show(self) -> None:
        console = plain_console()
        console.print(*map(printable, (self.verdict(), *self.caveats())), sep="\n")
        for rows in filter(None, (self.result_rows(), self.setting_rows())):
            console.print()
            console.print(table_of(rows))
        if not self.differences():
            console.print("\nThe settings are the same.")
