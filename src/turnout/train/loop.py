"""`Loop`: takes a trainer from its first step or a checkpoint to the last, and keeps its folder."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, Generic, Protocol, Self, TypeVar

from turnout._files import write_text
from turnout.train.folder import RunFolder
from turnout.train.job import Job
from turnout.train.metrics import Divergence, StepMetrics
from turnout.train.optimization import Optimization


class _Progress(Protocol):
    @property
    def step(self) -> int: ...

    @property
    def seconds(self) -> float: ...

    def model_copy(self, *, update: dict[str, Any]) -> Self: ...


State = TypeVar("State", bound=_Progress)
Trainer = TypeVar("Trainer", bound=Optimization)


class Loop(ABC, Generic[State, Trainer]):
    """A training run on one rank. Every rank writes the checkpoint, and only rank 0 the other files.

    If it is to replace the run in `replaced`, `folder` is a hidden one until its first checkpoint.
    """

    def __init__(
        self,
        folder: RunFolder,
        state: State,
        trainer: Trainer,
        job: Job,
        replaced: RunFolder | None = None,
    ) -> None:
        self.folder, self.state, self.trainer, self.job, self.replaced = folder, state, trainer, job, replaced
        self.is_first = job.ranks.is_first
        self.saved_step = state.step

    @abstractmethod
    def _describe(self) -> None:
        """Write the run's settings into the folder, for people to read."""

    @abstractmethod
    def _write_checkpoint(self) -> None:
        """Save all that resuming needs. Every rank calls it."""

    def _opening_rows(self) -> list[StepMetrics]:
        """Measure what is logged before the first step."""
        return []

    def _plan(self, step: int, seconds: float) -> None:
        """Set the length of the run before this step, if it depends on the clock."""

    def _completed(self, row: StepMetrics) -> StepMetrics:
        """Add the metrics that only a subclass knows."""
        return row

    def _after_saving(self) -> None:
        """Do what needs the new checkpoint to be in the run's own folder."""

    def train(self, should_stop: Callable[[], bool] = lambda: False) -> Iterator[StepMetrics]:
        """Train to the last step, yielding metrics. If `should_stop()` is true, checkpoint and stop early."""
        with self.job.ranks.together():
            if self.is_first:
                self._describe()
                self.folder.rewind(self.state.step)
        for row in () if self.state.step else self._opening_rows():
            if self.is_first:
                self.folder.append_metrics(row, durable=False)
            yield row
        clock_at_zero = time.perf_counter() - self.state.seconds
        training = self.trainer.training
        while (step := self.state.step + 1) <= training.steps:
            self._plan(step, time.perf_counter() - clock_at_zero)
            training = self.trainer.training
            try:
                row = self._completed(self._take_step(step, clock_at_zero))
                stopping = self.job.ranks.any(should_stop()) or step == training.steps
                saving = stopping or step % training.save_every == 0
                if saving and row.val_loss is None:
                    self.trainer.validate(max_tokens=1)  # weights that give NaN must not replace good ones
            except FloatingPointError as error:
                if self.is_first:
                    divergence = Divergence(step=step, cause=str(error))
                    write_text(self.folder.divergence, divergence.model_dump_json() + "\n")
                left = (
                    f"The earlier run in {self.replaced.path} is kept: a lower --learning-rate may help"
                    if self.replaced
                    else f"{self.folder.checkpoint} holds step {self.saved_step}: a lower --learning-rate "
                    "may help when you resume from it"
                )
                raise FloatingPointError(f"{error} at step {step}, so the run has stopped. {left}") from error
            self.state = self.state.model_copy(update={"step": step, "seconds": row.seconds})
            if self.is_first:
                self.folder.append_metrics(row, durable=saving)
            if saving:
                self.save(is_interrupted=stopping and step < training.steps)
            yield row
            if stopping:
                return

    def save(self, *, is_interrupted: bool = False) -> None:
        self._write_checkpoint()
        self.saved_step = self.state.step
        if self.replaced:
            with self.job.ranks.together():
                if self.is_first and is_interrupted:  # Ctrl-C may mean that --out was the wrong folder
                    self.replaced.move_aside()
                if self.is_first:
                    self.replaced.take_successor()
            self.folder, self.replaced = self.replaced, None
        self._after_saving()

    def _take_step(self, step: int, clock_at_zero: float) -> StepMetrics:
        training = self.trainer.training
        start = time.perf_counter()
        result = self.trainer.step(step)
        duration = time.perf_counter() - start
        val_loss = final_val_loss = None
        if step == training.steps or step % training.eval_every == 0:
            validation = self.trainer.validate(training.eval_tokens)
            val_loss = validation.loss.mean
            if step == training.steps:
                validation = self.trainer.validate(training.final_eval_tokens)
                final_val_loss = validation.loss.mean
            if self.is_first:
                validation.record.model_copy(update={"step": step}).save(self.folder.record)
        return StepMetrics(
            step=step,
            loss=result.loss,
            custom_loss=result.custom_loss,
            mtp_loss=result.mtp_loss,
            val_loss=val_loss,
            final_val_loss=final_val_loss,
            seconds=round(time.perf_counter() - clock_at_zero, 3),
            tokens_per_second=round(result.tokens / duration, 1),
            grad_norm=result.grad_norm,
            learning_rate=training.learning_rate_at(step),
            weighted_loss=result.record.weighted_loss,
            z_loss=result.record.z_loss,
            dropped_share=result.record.dropped_share,
            scores=[layer.score for layer in result.record.layers],
            max_loads=[layer.max_load for layer in result.record.layers],
            straggler_factors=result.record.straggler_factors,
        )


def claim(folder: RunFolder, job: Job, stack: ExitStack, *, overwrite: bool) -> RunFolder | None:
    """Hold the folder for a new run until `stack` closes. Return it if it has a run to be replaced."""
    with job.ranks.together():
        if job.ranks.is_first:
            stack.enter_context(folder.locked())
            folder.check_free(overwrite=overwrite)  # another run may have come in the meantime
    replaced = folder if job.ranks.any(folder.checkpoint.exists()) else None
    with job.ranks.together():
        if job.ranks.is_first:
            stack.enter_context(folder.replacing() if replaced else folder.starting())
    return replaced
