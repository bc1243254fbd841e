"""A run's metrics for TensorBoard."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
def logging_to(folder: Path, *, first_step: int) -> Iterator[Callable[[StepMetrics], None]]:
    """Yield a function that logs a step. What a killed run logged from `first_step` on is hidden."""
    with writer_class()(str(folder), purge_step=first_step, flush_secs=5) as writer:

        def log(row: StepMetrics) -> None:
            for key, value in row.model_dump(exclude={"step", "seconds"}, exclude_none=True).items():
                if isinstance(value, list):
                    for layer, layer_value in enumerate(value):
                        writer.add_scalar(f"{key}/{layer}", layer_value, row.step)
                else:
                    writer.add_scalar(key, value, row.step)

        yield log
