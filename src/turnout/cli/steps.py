"""Taking the steps of a training run with a progress bar, until the last one or a signal."""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

from turnout.cli.progress import progress_bar
from turnout.cli.signals import Stopped, deferred_signals
from turnout.train.loop import Loop
from turnout.train.metrics import StepMetrics

Log = Callable[[StepMetrics], None]


def take_steps(run: Loop[Any, Any], opening: str, log: Log | None = None) -> list[int]:
    """Print the `opening` line and train. Return the signals that any rank got meanwhile."""
    with deferred_signals() as received:
        rows = run.train(should_stop=lambda: bool(received))
        if run.is_first:
            _show_progress(rows, run, opening, log)
        else:
            deque(rows, maxlen=0)  # other ranks train silently
    return list(chain(*run.job.ranks.gather(received)))


def check_finished(run: Loop[Any, Any], signals: list[int]) -> None:
    if (step := run.state.step) < (steps := run.trainer.training.steps):
        raise Stopped(
            f"stopped after step {step} of {steps}, which is saved: pass --resume to go on",
            signals[0],
        )


def _show_progress(rows: Iterator[StepMetrics], run: Loop[Any, Any], opening: str, log: Log | None) -> None:
    with progress_bar() as progress:
        progress.console.print(opening)
        task = progress.add_task("steps", total=run.trainer.training.steps, completed=run.state.step)
        for row in rows:
            if log:
                log(row)
            steps = run.trainer.training.steps  # under a budget of minutes it is an estimate
            progress.update(task, total=steps, completed=row.step, description=f"steps, loss {row.loss:.3f},")
            if row.val_loss is not None:
                progress.console.print(_line(row, steps))


def _line(row: StepMetrics, steps: int) -> str:
    line = f"step {row.step:>{len(str(steps))}}/{steps}  loss {row.loss:.3f}  validation {row.val_loss:.3f}"
    if not row.step:
        return line
    load = f"  batch's max/mean load {max(row.max_loads):.2f}" if row.max_loads else ""
    minutes, seconds = divmod(round(row.seconds / row.step * (steps - row.step)), 60)
    return f"{line}{load}  {minutes}:{seconds:02} left"
