"""The output folder of a training run. It never overwrites files that are not a run's."""

import json
import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from turnout._files import errors_name, open_tensors, shard_folders
from turnout._folder import KEPT_MARK, Folder
from turnout._output import kept_name
from turnout.record.record import Record
from turnout.train.config import RunConfig
from turnout.train.metrics import StepMetrics, read_metrics

STATE_KEY = "turnout"  # in the checkpoint's metadata


class RunFolder(Folder):
    def check_free(self, *, overwrite: bool) -> None:
        """Raise unless a new run may write here. Only an earlier run's files are ever overwritten."""
        settings = self._saved_settings()
        if settings is None:
            if found := [file for file in (*self.run_files, self.transformers) if file.exists()]:
                raise FileExistsError(
                    f"{self.path} is not a run, but holds {found[0].name}: move it, or pass another --out"
                )
        elif not overwrite:
            raise FileExistsError(
                f"{self.path} already holds a run: pass --resume to continue it, "
                "--overwrite to replace it, or another --out"
            )
        elif self.transformers.exists() and "model_type" not in settings.get("model", {}):
            raise FileExistsError(f"{self.transformers} may not be the run's: move it, or pass another --out")

    def _saved_settings(self) -> dict[str, Any] | None:
        """Read the saved run's settings: None if there is no run, and empty if its checkpoint is damaged."""
        if not self.checkpoint.exists():
            return None
        try:
            with open_tensors(self.checkpoint) as file:
                state = (file.metadata() or {}).get(STATE_KEY)
            return state and dict(json.loads(state)["config"])
        except (ValueError, KeyError, TypeError):
            return {} if self._has_run_settings() else None

    def _has_run_settings(self) -> bool:
        """Whether config.json is a run's. Other programs use the same file names."""
        try:
            settings = json.loads(self.config.read_bytes())
        except (OSError, ValueError):
            return False
        return isinstance(settings, dict) and settings.keys() == RunConfig.model_fields.keys()

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Start a first run. If it saves no checkpoint, remove what would make the next run refuse it."""
        try:
            yield
        finally:
            if not self.checkpoint.exists():
                shutil.rmtree(self.transformers, ignore_errors=True)

    @property
    def successor(self) -> Self:
        """The hidden folder of a run that will replace this one."""
        return type(self)(self.path / ".next.partial")

    @contextmanager
    def replacing(self) -> Iterator[None]:
        """Make the `successor`. If the block ends before `take_successor`, the earlier run is as it was."""
        successor = self.successor
        shutil.rmtree(successor.path, ignore_errors=True)  # that of a killed run
        successor.path.mkdir()
        try:
            with errors_name(self.path, successor.path):
                yield
        finally:
            if successor.checkpoint.exists():
                warnings.warn(f"the new run could not be moved, and is in {successor.path}", stacklevel=1)
            else:
                shutil.rmtree(successor.path, ignore_errors=True)

    def move_aside(self) -> None:
        """Move this run's files to a folder beside it, and say so."""
        (kept := kept_name(self.path)).mkdir()
        for entry in filter(Path.exists, self.written()):
            (place := kept / entry.parent.relative_to(self.path)).mkdir(exist_ok=True)
            shutil.move(entry, place)
        warnings.warn(f"the new run was stopped early, so the earlier one is kept in {kept}", stacklevel=1)

    def take_successor(self) -> None:
        """Replace this run's files with the successor's. There is a whole checkpoint at every moment."""
        successor, earlier_shards = self.successor, shard_folders(self.checkpoint)
        for shards in shard_folders(successor.checkpoint):
            shards.rename(self.path / shards.name)
        successor.checkpoint.replace(self.checkpoint)
        events = self.tensorboard.glob("events.out.tfevents.*")
        for file in (*events, self.divergence, self.record, self.report):
            file.unlink(missing_ok=True)
        for folder in filter(Path.exists, (self.transformers, *earlier_shards)):
            shutil.rmtree(folder)
        for folder in self.kept_checkpoints().values():
            _remove_copy(Folder(folder))
        for entry in list(successor.path.iterdir()):
            entry.replace(self.path / entry.name)
        successor.path.rmdir()

    def keep_checkpoint(self, step: int, count: int) -> None:
        """Copy the checkpoint into a folder of its own, and delete all but the last `count` such copies."""
        self.earlier_checkpoints.mkdir(exist_ok=True)
        copy, draft = (self.earlier_checkpoints / name for name in (f"step-{step}", ".next.partial"))
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        for entry in (self.checkpoint, self.transformers, *shard_folders(self.checkpoint)):
            if entry.exists():
                (shutil.copytree if entry.is_dir() else shutil.copy)(entry, draft / entry.name)
        (draft / KEPT_MARK).touch()
        if step in self.kept_checkpoints():
            _remove_copy(Folder(copy))
        if copy.exists():
            copy = kept_name(copy)
            warnings.warn(
                f"step-{step} holds files of your own, so its checkpoint is in {copy}", stacklevel=1
            )
        draft.rename(copy)
        # Later ones belong to a part of the run that the user has rolled back.
        for folder in [path for kept, path in self.kept_checkpoints().items() if kept <= step][:-count]:
            _remove_copy(Folder(folder))

    def append_metrics(self, row: StepMetrics, *, durable: bool) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(row.line())
            if durable:
                file.flush()
                os.fsync(file.fileno())

    def rewind(self, step: int) -> None:
        """Drop what was written after `step`, which a resumed run will write again."""
        try:
            is_later = self.record.exists() and (Record.load(self.record).step or 0) > step
            rows = self._rows_up_to(step)
        except ValueError as error:
            raise ValueError(f"{error}. The checkpoint is intact: delete that file to resume") from error
        if is_later:
            self.record.unlink()
        self.divergence.unlink(missing_ok=True)
        with self.metrics.open("a+b") as file:
            file.seek(0)
            lines, last = filter(bytes.strip, file), b"\n"
            for _ in range(rows):
                last = next(lines, last)
            file.truncate(file.tell())
            if not last.endswith(b"\n"):
                file.write(b"\n")

    def _rows_up_to(self, step: int) -> int:
        """Count the rows up to `step`. Later lines are not read: a power cut may have left anything there."""
        rows = 0
        for row in read_metrics(self.metrics) if step and self.metrics.exists() else ():
            rows += row.step <= step
            if row.step >= step:
                break
        return rows


def _remove_copy(copy: Folder) -> None:
    """Delete a kept checkpoint, and nothing else that lies in its folder. One that was trained on stays."""
    (copy.path / KEPT_MARK).unlink()
    if copy.metrics.exists():
        return
    copy.checkpoint.unlink(missing_ok=True)
    for folder in filter(Path.exists, (copy.transformers, *shard_folders(copy.checkpoint))):
        shutil.rmtree(folder)
    with suppress(OSError):
        copy.path.rmdir()
