"""`Folder`: the paths of the files in a command's output folder (--out)."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from turnout._files import remove_drafts, shard_folders
from turnout._output import exclusively

KEPT_MARK = ".kept"


@dataclass(frozen=True)
class _File:
    """A descriptor that gives the path of `name` within a `Folder`."""

    name: str

    def __get__(self, folder: "Folder", owner: object = None) -> Path:
        return folder.path / self.name


@dataclass(frozen=True)
class Folder:
    path: Path

    checkpoint = _File("checkpoint.safetensors")
    config = _File("config.json")
    metrics = _File("metrics.jsonl")
    divergence = _File("diverged.json")
    record = _File("record.json")
    report = _File("report.html")
    earlier_checkpoints = _File("checkpoints")  # a folder for each, which is a MODEL
    tensorboard = _File("tensorboard")
    transformers = _File("transformers")  # the config and tokenizer, if a run began from a transformers model
    audit = _File("audit.json")
    sample = _File("sample.safetensors")
    plan = _File("plan.json")
    compression = _File("compression.json")
    weights = _File("turnout.safetensors")  # of a model that no transformers config describes
    description = _File("turnout.json")
    adapter_config = _File("adapter_config.json")
    adapter_weights = _File("adapter_model.safetensors")
    finetuning = _File("finetune.json")
    finetuning_checkpoint = _File("finetune.safetensors")
    set_aside = _File("set_aside.safetensors")  # a parent's tensors that those weights lack, or round

    @property
    def audit_files(self) -> tuple[Path, ...]:
        return self.audit, self.sample, self.record, self.report

    @property
    def run_files(self) -> tuple[Path, ...]:
        return self.checkpoint, self.config, self.metrics, self.divergence, self.record, self.report

    @property
    def finetuning_files(self) -> tuple[Path, ...]:
        adapter = self.adapter_config, self.adapter_weights
        results = self.metrics, self.divergence, self.record, self.report
        return self.finetuning_checkpoint, self.finetuning, *adapter, *results

    def written(self) -> tuple[Path, ...]:
        """List Turnout's output files here, if it holds a run, an audit, a plan or a compression."""
        if self.finetuning_checkpoint.exists():
            return self.finetuning_files
        if self.checkpoint.exists():
            folders = self.transformers, self.tensorboard, *self.kept_checkpoints().values()
            return *self.run_files, *folders, *shard_folders(self.checkpoint)
        if self.compression.exists() and self.holds_model():
            return self.compression, self.report
        if self.audit.exists() and self.record.exists():
            return self.audit_files
        return (self.plan, self.report) if self.plan.exists() and self.report.exists() else ()

    def kept_checkpoints(self) -> dict[int, Path]:
        """Find the copies of earlier checkpoints that a run has made, by step. A user's own lack the mark."""
        found = (mark.parent for mark in self.earlier_checkpoints.glob(f"step-*/{KEPT_MARK}"))
        numbered = {path.name.removeprefix("step-"): path for path in found}
        return dict(sorted((int(step), path) for step, path in numbered.items() if step.isdecimal()))

    def holds_model(self) -> bool:
        """Whether the folder has a run's checkpoint, or the weights of Turnout, transformers or PEFT."""
        marks = (self.checkpoint, self.weights, self.adapter_weights)
        return any(map(Path.exists, marks)) or (self.config.exists() and any(self.path.glob("*.safetensors")))

    @contextmanager
    def locked(self) -> Iterator[None]:
        with exclusively(self.path, f"another run is writing to {self.path}"):
            for file in (*self.run_files, *self.audit_files):
                remove_drafts(file)
            yield
