"""Training checkpoints: tensors as `turnout.parallel.save` writes them, and the rest as JSON metadata."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

import torch
from pydantic import Field, NonNegativeInt, model_validator
from torch import nn

from turnout._files import shard_folders
from turnout._folder import Folder
from turnout._plugins import is_plugin
from turnout._validation import Settings, formats_up_to, reading
from turnout._version import __version__
from turnout.data.tokenizers import SavedTokenizer, restore_tokenizer
from turnout.model.config import DecoderConfig
from turnout.model.running import language_model
from turnout.model.tensors import materialized
from turnout.parallel.checkpoint import load, save
from turnout.parallel.storage import Stored
from turnout.saved.decoder import SavedDecoder
from turnout.saved.folders import open_transformers
from turnout.saved.models import Loading, SavedModel
from turnout.saved.offloading import Offload
from turnout.saved.weights import read_weights
from turnout.surgery.changes import Changes
from turnout.train.config import RunConfig
from turnout.train.folder import STATE_KEY

_OPTIMIZER_STATES = [{"step", "exp_avg", "exp_avg_sq"}, {"momentum_buffer"}]  # AdamW's and Muon's


class RunState(Settings):
    """Everything in a checkpoint except the tensors."""

    format: Annotated[int, formats_up_to(2)] = 2
    version: str = __version__
    config: RunConfig
    text_uris: list[str]
    validation_uris: list[str] = Field(default_factory=list)
    left_out_uris: list[str] = Field(default_factory=list)
    text_field: str | None = None
    json_as_text: bool = False
    text_fingerprint: str
    tokenizer: SavedTokenizer | None
    changes: Changes = Changes()
    step: NonNegativeInt = 0
    seconds: float = 0.0

    @model_validator(mode="after")
    def _migrate(self) -> Self:
        """Format 1 read a .json file as plain text, and such a run must go on as it began."""
        if self.format == 1:
            vars(self).update(format=2, json_as_text=True)  # the model is frozen
        return self


def save_checkpoint(path: Path, state: RunState, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    save(path, model, optimizer, metadata={STATE_KEY: state.model_dump_json()})


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: RunState

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        path = Folder(folder).checkpoint
        if not path.is_file():
            raise FileNotFoundError(f"{folder} is not a Turnout run: it holds no {path.name}")
        if STATE_KEY not in (metadata := Stored(path).metadata):
            raise ValueError(f"{path} was not written by `turnout train`")
        with reading(path):
            return cls(path, RunState.model_validate_json(metadata[STATE_KEY]))

    def saved_model(self, name: str, loading: Loading) -> SavedModel:
        state, config = self.state, self.state.config
        fields: dict[str, Any] = {
            "name": name,
            "loading": loading,
            "changes": state.changes,
            "read": self._read,
            "run": {"step": state.step} | config.balance.model_dump(include={"coefficient", "z_coefficient"}),
            "batch_size": config.training.batch_size,
        }
        if isinstance(config.model, DecoderConfig):
            return SavedDecoder(config=config.model, tokenizer=restore_tokenizer(state.tokenizer), **fields)
        if not (folder := Folder(self.path.parent).transformers).is_dir():
            raise FileNotFoundError(f"{self.path} needs the folder {folder.name} beside it, for its config")
        names = [key.removeprefix("model.") for key in Stored(self.path).shapes if key.startswith("model.")]
        return open_transformers(str(folder), loading, names).changed(**fields)

    def _read(self, meta_model: nn.Module, device: torch.device, offload: Offload | None) -> None:
        if not offload:
            load(self.path, materialized(meta_model, device))
        elif shard_folders(self.path):
            raise ValueError(f"the experts in {self.path} are sharded over ranks and cannot be offloaded")
        else:
            read_weights(self.path, meta_model, device, offload, prefix="model.")

    def restore(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        load(self.path, model, optimizer)
        # Text may not reach every part of a transformers model or a user's router, and those have no state.
        may_idle = not language_model(model).has_turnout_layers or is_plugin(self.state.config.model.router)
        for name, parameter in model.named_parameters() if self.state.step else ():
            is_idle = parameter not in optimizer.state and may_idle
            if not is_idle and optimizer.state.get(parameter, {}).keys() not in _OPTIMIZER_STATES:
                raise ValueError(f"{self.path} is damaged: it lacks optimiser state for {name}")
