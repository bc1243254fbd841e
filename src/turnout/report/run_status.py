"""How a training run stands: its settings and losses, and whether it finished, diverged or is unfinished."""

import json
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel

from turnout._folder import Folder
from turnout._units import in_duration
from turnout._validation import read_json
from turnout.report.history import History
from turnout.report.printing import printable
from turnout.train.metrics import Divergence

OVERFITTING = 0.02  # nats per token: about 2% of the perplexity
BLOW_UP = 1.0  # nats per token: a perplexity of 2.7 times what it was
_FEWEST_RECENT = 16  # steps, so that a few hard batches in a row do not count
_MAIN_SETTINGS = (
    *("model_type", "depth", "d_model", "d_hidden", "num_experts", "top_k", "router", "context"),
    *("steps", "batch_size", "optimizer", "learning_rate", "coefficient", "seed"),
)


class _Settings(BaseModel):
    """A run's config.json, read without the classes that check it, since they load torch."""

    model: dict[str, Any]
    training: dict[str, Any]
    balance: dict[str, Any]


@dataclass(frozen=True)
class RunStatus:
    history: History | None
    settings: dict[str, Any]
    divergence: Divergence | None

    @classmethod
    def read(cls, folder: Folder, history: History | None) -> Self | None:
        """Return None if the folder shows no training."""
        divergence = read_json(Divergence, folder.divergence) if folder.divergence.exists() else None
        if not (history or divergence):
            return None
        try:
            sections = read_json(_Settings, folder.config).model_dump() if folder.config.exists() else {}
        except ValueError as error:
            warnings.warn(f"the report leaves out the settings: {error}", stacklevel=1)
            sections = {}
        return cls(history, {key: v for part in sections.values() for key, v in part.items()}, divergence)

    @property
    def state(self) -> Literal["finished", "unfinished", "diverged"]:
        if self.divergence or self._blow_up:
            return "diverged"
        return "finished" if self._took_all_steps else "unfinished"

    @property
    def _steps(self) -> int | None:
        """The length of the run, unless that is unknown, or depends on the clock."""
        steps = self.settings.get("steps")
        return steps if isinstance(steps, int) and not self.settings.get("minutes") else None

    @property
    def _took_all_steps(self) -> bool:
        assert self.history
        last = self.history.last
        return last.step >= self._steps if self._steps else last.final_val_loss is not None

    @cached_property
    def _blow_up(self) -> tuple[float, float] | None:
        """The lowest training loss and that of the last steps, if even the best of those is far above it."""
        if not (history := self.history):
            return None
        steps, width = history.last.step, max(len(history.losses) // 10, 1)
        recent = history.recent_losses[-max(steps // 10, min(_FEWEST_RECENT, steps // 2), 1) :]
        lowest = min(
            np.convolve(history.losses, np.full(width, 1 / width), "valid").min(), history.first.loss
        )
        return (lowest, float(np.mean(recent))) if min(recent) > lowest + BLOW_UP else None

    @property
    def has_no_balancing(self) -> bool:
        return self.settings.get("coefficient") == 0 and self.settings.get("bias_update") == "none"

    def sentences(self) -> Iterator[str]:
        lower_rate = lower_rate_advice(self.settings.get("learning_rate"))
        if self.divergence:
            yield from (divergence_sentence(self.divergence), lower_rate)
            return
        assert self.history
        history, last = self.history, self.history.last
        if rise := self._blow_up:
            yield f"Diverged: the last steps' mean loss is {rise[1]:.3f}, up from {rise[0]:.3f}."
            yield lower_rate
        elif self._took_all_steps:
            steps = f"{last.step:,} {'step' if last.step == 1 else 'steps'}"
            yield f"Finished {steps} in {in_duration(last.seconds)}, with {_last_loss(history)}."
        else:
            planned = f" of {self._steps:,}" if self._steps else ""
            yield f"Unfinished, at step {last.step:,}{planned}, with {_last_loss(history)}."
            yield "If it has stopped, --resume continues it."
        if history.validation and not rise:
            step, best = min(history.validation.items(), key=lambda item: item[1])
            if [*history.validation.values()][-1] - best > OVERFITTING:
                yield f"The validation loss was lowest at step {step:,}, so the model may be overfitting."

    def loss_rows(self) -> list[list[str]]:
        """Tabulate the first, best and last loss, under a header."""
        if not (history := self.history):
            return []
        rows = history.first, history.best, history.last
        series = {"training loss": [(row.step, row.loss) for row in rows]}
        if points := list(history.validation.items()):
            series["validation loss"] = [points[0], min(points, key=lambda point: point[1]), points[-1]]
        cells = ([name, *(f"{y:.3f} at step {x:,}" for x, y in three)] for name, three in series.items())
        return [["", "first", "best", "last"], *cells]

    def shown_settings(self, *, main: bool) -> dict[str, str]:
        """Give the main settings, or all the others, as text."""
        return {key: shown(value) for key, value in self.settings.items() if (key in _MAIN_SETTINGS) == main}


def divergence_sentence(divergence: Divergence) -> str:
    return f"Diverged at step {divergence.step:,}: {printable(divergence.cause)}."


def lower_rate_advice(rate: object) -> str:
    return f"Try a lower --learning-rate{f' than {rate:g}' if isinstance(rate, float) else ''}."


def shown(setting: Any) -> str:
    if isinstance(setting, str):
        return setting
    return "unset" if setting is None else json.dumps(setting, ensure_ascii=False)


def _last_loss(history: History) -> str:
    last = history.last
    validation = last.reported_val_loss
    label, loss = ("training", last.loss) if validation is None else ("validation", validation)
    bits = last.final_val_bits_per_byte or last.val_bits_per_byte
    return f"a {label} loss of {loss:.4f} nats per token" + (f" ({bits:.3f} bits per byte)" if bits else "")
