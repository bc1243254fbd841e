"""The folder of a run, and the care that nothing in it is lost."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from filelock import FileLock, Timeout

from turnout._files import replacing
from turnout.train.metrics import StepMetrics, read_metrics


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint.safetensors"

    @property
    def config(self) -> Path:
        return self.path / "config.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def record(self) -> Path:
        return self.path / "record.json"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def _files(self) -> tuple[Path, ...]:
        return self.checkpoint, self.config, self.metrics, self.record, self.report

    def nearest_existing(self) -> Path:
        """For scratch files on the run's disk. The system's temporary folder may be memory."""
        nearest = next(path for path in (self.path.resolve(), *self.path.resolve().parents) if path.exists())
        if not nearest.is_dir():
            raise NotADirectoryError(f"{nearest} is a file, and the run needs a folder there")
        return nearest

    def check_unused(self) -> None:
        if found := next((file for file in self._files if file.exists()), None):
            raise FileExistsError(
                f"{self.path} already holds {found.name}: pass --resume to continue that run, "
                "--overwrite to replace it, or another --out"
            )

    def clear(self) -> None:
        for file in self._files:
            file.unlink(missing_ok=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise BlockingIOError(f"another run is writing to {self.path}") from None
        with lock:
            for file in self._files:
                for draft in self.path.glob(f".{file.name}.*.partial"):  # left by a killed run
                    draft.unlink()
            yield

    def append_metrics(self, row: StepMetrics, *, durable: bool) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(row.line())
            if durable:
                file.flush()
                os.fsync(file.fileno())

    def rewind_metrics(self, step: int) -> None:
        """Drop the lines after `step`, which a resumed run will write again."""
        rows = read_metrics(self.metrics) if self.metrics.exists() else ()
        with replacing(self.metrics) as draft, draft.open("w", encoding="utf-8") as file:
            file.writelines(row.line() for row in takewhile(lambda row: row.step <= step, rows))
