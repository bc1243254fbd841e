"""The folder of a run, and the care that nothing in it is lost."""

import os
import shutil

from turnout._files import shard_folders
from turnout._folder import Folder
from turnout.record.record import Record
from turnout.train.metrics import StepMetrics, read_metrics


class RunFolder(Folder):
    def check_free(self, *, overwrite: bool) -> None:
        """Only a run is ever replaced. Without its checkpoint, files of these names are someone else's."""
        if self.checkpoint.exists():
            if not overwrite:
                raise FileExistsError(
                    f"{self.path} already holds a run: pass --resume to continue it, "
                    "--overwrite to replace it, or another --out"
                )
        elif found := next((file for file in (*self.run_files, self.transformers) if file.exists()), None):
            raise FileExistsError(
                f"{self.path} is not a run, but holds {found.name}: move it, or pass another --out"
            )

    def clear(self) -> None:
        for events in self.tensorboard.glob("events.out.tfevents.*") if self.checkpoint.exists() else ():
            events.unlink()
        if self.checkpoint.exists() and self.transformers.exists():
            shutil.rmtree(self.transformers)
        for shards in shard_folders(self.checkpoint):
            shutil.rmtree(shards)
        for file in reversed(self.run_files):  # the checkpoint goes last, as it marks the others as a run's
            file.unlink(missing_ok=True)

    def clear_if_unsaved(self) -> None:
        """Without a checkpoint, what a run has written would pass for someone else's."""
        if not self.checkpoint.exists():
            shutil.rmtree(self.transformers, ignore_errors=True)

    def append_metrics(self, row: StepMetrics, *, durable: bool) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(row.line())
            if durable:
                file.flush()
                os.fsync(file.fileno())

    def rewind(self, step: int) -> None:
        """Drop what was written after `step`, which a resumed run will write again."""
        if self.record.exists() and (Record.load(self.record).step or 0) > step:
            self.record.unlink()
        with self.metrics.open("a+b") as file:
            file.seek(0)
            lines, last = filter(bytes.strip, file), b"\n"
            for _ in range(self._rows_up_to(step)):
                last = next(lines, last)
            file.truncate(file.tell())
            if not last.endswith(b"\n"):
                file.write(b"\n")

    def _rows_up_to(self, step: int) -> int:
        """Lines after that step's are not read: a power cut may have left anything there."""
        rows = 0
        for row in read_metrics(self.metrics) if step else ():
            rows += row.step <= step
            if row.step >= step:
                break
        return rows
