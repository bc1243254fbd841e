"""The output folder of a fine-tuning run: a PEFT adapter, and the checkpoint from which it resumes."""

from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt

from turnout._files import chmod_and_sync, replacing
from turnout._folder import Folder
from turnout._validation import FormatNumber, Settings, is_own_json, reading
from turnout._version import __version__
from turnout.finetune.outcome import Outcome
from turnout.finetune.recipe import Recipe
from turnout.hf.quiet import quietly
from turnout.parallel.storage import Stored
from turnout.train.folder import STATE_KEY, RunFolder


class State(Settings):
    """Everything in the checkpoint except the adapter and its optimiser's state."""

    format: FormatNumber = 1
    version: str = __version__
    config: Recipe
    base: str
    data_fingerprint: str
    base_fingerprint: str | None = None  # known once the model is loaded
    trained_experts: list[list[int]] | None = None
    step: NonNegativeInt = 0
    seconds: float = 0.0


class AdapterFolder(RunFolder):
    """Its checkpoint and settings have other names than a run's, by which it would pass for a whole model."""

    checkpoint = vars(Folder)["finetuning_checkpoint"]
    config = vars(Folder)["finetuning"]

    @property
    def run_files(self) -> tuple[Path, ...]:
        return self.finetuning_files

    def check_free(self, *, overwrite: bool) -> None:
        if not self.checkpoint.exists() and Folder(self.path).holds_model():
            raise FileExistsError(f"{self.path} holds another model or adapter: pass another --out")
        super().check_free(overwrite=overwrite)

    def _has_run_settings(self) -> bool:
        return is_own_json(Outcome, self.config)

    def state(self) -> State:
        if not self.checkpoint.is_file():
            raise FileNotFoundError(f"there is nothing to resume: {self.checkpoint} does not exist")
        if STATE_KEY not in (metadata := Stored(self.checkpoint).metadata):
            raise ValueError(f"{self.checkpoint} was not written by `turnout finetune`")
        with reading(self.checkpoint):
            return State.model_validate_json(metadata[STATE_KEY])

    def write_adapter(self, model: Any) -> None:
        """Save with PEFT's own code. Each of its two files is replaced atomically."""
        with replacing(self.adapter_weights) as draft:
            with quietly(f"cannot write {self.adapter_weights}"):
                model.save_pretrained(draft.parent, save_embedding_layers=False)
            chmod_and_sync(config := draft.with_name(self.adapter_config.name), config.stat().st_mode)
            config.replace(self.adapter_config)
