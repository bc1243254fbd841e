"""A run's metrics for TensorBoard."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from turnout.train.metrics import StepMetrics


def writer_class() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise ValueError("--tensorboard needs TensorBoard: install Turnout's 'tensorboard' extra") from error
    return SummaryWriter


@contextmanager
def logging_to(folder: Path, is_ready: Callable[[], bool]) -> Iterator[Callable[[StepMetrics], None]]:
    """Yield a function that logs a step. What a killed run logged from the first of them on is hidden.

    Steps wait in memory until `is_ready()`, as the folder may still belong to an earlier run.
    """
    waiting: list[StepMetrics] = []
    with ExitStack() as stack:
        writer = None

        def log(row: StepMetrics) -> None:
            nonlocal writer
            waiting.append(row)
            if is_ready():
                options = {"purge_step": waiting[0].step, "flush_secs": 5}
                writer = writer or stack.enter_context(writer_class()(str(folder), **options))
                for ready in waiting:
                    _write(writer, ready)
                waiting.clear()

        yield log


def _write(writer: Any, row: StepMetrics) -> None:
    for key, value in row.flat().items():
        if key not in ("step", "seconds"):
            writer.add_scalar(key, value, row.step)
