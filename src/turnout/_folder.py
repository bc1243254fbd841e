"""`Folder`: the names of the files that a command leaves in its --out."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from turnout._files import exclusively, remove_drafts, shard_folders


@dataclass(frozen=True)
class Folder:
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
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def transformers(self) -> Path:
        """The config and tokenizer of a run that began from a transformers model."""
        return self.path / "transformers"

    @property
    def audit(self) -> Path:
        return self.path / "audit.json"

    @property
    def sample(self) -> Path:
        return self.path / "sample.safetensors"

    @property
    def plan(self) -> Path:
        return self.path / "plan.json"

    @property
    def compression(self) -> Path:
        return self.path / "compression.json"

    @property
    def weights(self) -> Path:
        """Of a model that no transformers config describes."""
        return self.path / "turnout.safetensors"

    @property
    def description(self) -> Path:
        return self.path / "turnout.json"

    @property
    def audit_files(self) -> tuple[Path, ...]:
        return self.audit, self.sample, self.record, self.report

    @property
    def run_files(self) -> tuple[Path, ...]:
        return self.checkpoint, self.config, self.metrics, self.record, self.report

    def written(self) -> tuple[Path, ...]:
        """The files that Turnout keeps here, if this is a run, an audit or a plan."""
        if self.checkpoint.exists():
            return *self.run_files, self.transformers, *shard_folders(self.checkpoint)
        if self.audit.exists() and self.record.exists():
            return self.audit_files
        return (self.plan, self.report) if self.plan.exists() and self.report.exists() else ()

    def holds_model(self) -> bool:
        """Of a run, of Turnout's or of transformers'."""
        marks = (self.checkpoint, self.weights)
        return any(map(Path.exists, marks)) or (self.config.exists() and any(self.path.glob("*.safetensors")))

    @contextmanager
    def locked(self) -> Iterator[None]:
        with exclusively(self.path, f"another run is writing to {self.path}"):
            for file in (*self.run_files, *self.audit_files):
                remove_drafts(file)
            yield
