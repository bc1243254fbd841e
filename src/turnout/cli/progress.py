"""Progress bars. They go to standard error, so that standard output holds the result alone."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

from turnout._progress import Advance
from turnout.report.printing import plain_console

_LOG_EVERY = 30  # seconds


class _Progress(Progress):
    """A progress bar that falls back to periodic log lines when the output is not a terminal."""

    _logged = 0.0

    def advance(self, task_id: TaskID, advance: float = 1) -> None:
        self.update(task_id, advance=advance)

    def update(self, task_id: TaskID, **changes: Any) -> None:
        super().update(task_id, **changes)
        task = next(task for task in self.tasks if task.id == task_id)
        if self.disable and not task.finished and (task.elapsed or 0) >= self._logged + _LOG_EVERY:
            self._logged = task.elapsed or 0
            total = "" if task.total is None else f"/{task.total:,.0f}"
            done = f"{task.completed:,.0f}{total} {task.description}"
            self.console.print(f"{done} {self._logged:,.0f} s so far")


def progress_bar() -> Progress:
    """Make a progress bar, which is drawn only on a terminal. A task's description is its unit."""
    console = plain_console(stderr=True)
    return _Progress(
        BarColumn(bar_width=24),
        MofNCompleteColumn(),
        TextColumn("{task.description}"),
        TimeRemainingColumn(compact=True),
        TextColumn("left"),
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=2,  # drawing competes with the work for the interpreter
        disable=not console.is_interactive,
    )


@contextmanager
def logged_stage(description: str, total: int) -> Iterator[Advance]:
    """Show a bar during one stage of work. Then print how long it took, which also shows in a log."""
    start = time.perf_counter()
    with progress_bar() as progress:
        yield partial(progress.advance, progress.add_task(f"{description.lower()},", total=total))
    if (seconds := time.perf_counter() - start) >= 1:
        progress.console.print(f"{description} took {seconds:,.0f} s")
