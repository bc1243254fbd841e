"""A run's state: its tensors as `turnout.parallel.save` writes them, and the rest as JSON in that file."""

from dataclasses import dataclass
from pathlib import Path

import torch
from pydantic import NonNegativeInt
from torch import nn

from turnout._validation import FormatNumber, Settings, reading
from turnout._version import __version__
from turnout.model.decoder import Decoder
from turnout.parallel.checkpoint import load, save
from turnout.parallel.storage import Stored
from turnout.train.config import RunConfig
from turnout.train.folder import RunFolder
from turnout.train.tokenizers import SavedTokenizer, Tokenizer, restore_tokenizer

_KEY = "turnout"


class RunState(Settings):
    """All but the tensors."""

    format: FormatNumber = 1
    version: str = __version__
    config: RunConfig
    text_uris: list[str]
    text_fingerprint: str
    tokenizer: SavedTokenizer | None
    step: NonNegativeInt = 0
    seconds: float = 0.0


def save_checkpoint(path: Path, state: RunState, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    save(path, model, optimizer, metadata={_KEY: state.model_dump_json()})


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: RunState

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        path = RunFolder(folder).checkpoint
        if not path.is_file():
            raise FileNotFoundError(f"{folder} is not a Turnout run: it holds no {path.name}")
        if _KEY not in (metadata := Stored(path).metadata):
            raise ValueError(f"{path} was not written by `turnout train`")
        with reading(path):
            return cls(path, RunState.model_validate_json(metadata[_KEY]))

    def load_model(self, device: torch.device, dtype: torch.dtype) -> tuple[Decoder, Tokenizer]:
        tokenizer = restore_tokenizer(self.state.tokenizer)
        with torch.device("meta"):
            model = Decoder(self.state.config.model, tokenizer.vocabulary).to(dtype)
        load(self.path, model.to_empty(device=device))
        return model.eval(), tokenizer

    def restore(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        load(self.path, model, optimizer)
        for name, parameter in model.named_parameters() if self.state.step else ():
            if optimizer.state.get(parameter, {}).keys() != {"step", "exp_avg", "exp_avg_sq"}:
                raise ValueError(f"{self.path} is damaged: it lacks optimiser state for {name}")
