"""A run's state as one safetensors file, so that one rename replaces all of it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import NonNegativeInt
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from turnout._files import open_tensors, replacing
from turnout._validation import FormatNumber, Settings, reading
from turnout._version import __version__
from turnout.model.decoder import Decoder
from turnout.train.config import RunConfig
from turnout.train.folder import RunFolder
from turnout.train.tokenizers import SavedTokenizer, Tokenizer, restore_tokenizer

_MOMENTS = ("exp_avg", "exp_avg_sq")


class RunState(Settings):
    """All but the tensors. It is JSON in the file's metadata."""

    format: FormatNumber = 1
    version: str = __version__
    config: RunConfig
    text_uris: list[str]
    text_fingerprint: str
    tokenizer: SavedTokenizer | None
    step: NonNegativeInt = 0
    seconds: float = 0.0


def save_checkpoint(path: Path, state: RunState, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    tensors = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
    if state.step:
        for name, parameter in model.named_parameters():
            tensors |= {f"{moment}.{name}": optimizer.state[parameter][moment] for moment in _MOMENTS}
    with replacing(path) as draft:
        try:
            save_file(tensors, draft, metadata={"turnout": state.model_dump_json()})
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from error


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: RunState

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        path = RunFolder(folder).checkpoint
        if not path.is_file():
            raise FileNotFoundError(f"{folder} is not a Turnout run: it holds no {path.name}")
        with open_tensors(path) as file:
            metadata = file.metadata() or {}
        if "turnout" not in metadata:
            raise ValueError(f"{path} was not written by Turnout")
        with reading(path):
            return cls(path, RunState.model_validate_json(metadata["turnout"]))

    def load_model(self, device: torch.device, dtype: torch.dtype) -> tuple[Decoder, Tokenizer]:
        tokenizer = restore_tokenizer(self.state.tokenizer)
        with torch.device("meta"):
            model = Decoder(self.state.config.model, tokenizer.vocabulary)
        model.load_state_dict(self._tensors("model", model.state_dict()), assign=True)
        return model.to(device, dtype).eval(), tokenizer

    def restore_optimizer(self, optimizer: torch.optim.Optimizer, model: nn.Module) -> None:
        if self.state.step == 0:
            return
        parameters = dict(model.named_parameters())
        moments = {moment: self._tensors(moment, parameters) for moment in _MOMENTS}
        saved = optimizer.state_dict()
        for group in saved["param_groups"]:
            for index, name in zip(group["params"], group["param_names"], strict=True):
                saved["state"][index] = {"step": self.state.step} | {
                    key: moments[key][name] for key in _MOMENTS
                }
        optimizer.load_state_dict(saved)

    def _tensors(self, section: str, expected: dict[str, Any]) -> dict[str, Tensor]:
        prefix = f"{section}."
        with open_tensors(self.path) as file:
            names = [key.removeprefix(prefix) for key in file.offset_keys() if key.startswith(prefix)]
            # Copies are aligned as in a new model. MKL's sums depend on that, and so do resumed bits.
            tensors = {name: file.get_tensor(prefix + name).clone() for name in names}
        for name in sorted(tensors.keys() | expected.keys()):
            if name not in tensors or name not in expected or tensors[name].shape != expected[name].shape:
                raise ValueError(f"{self.path} is damaged: {prefix}{name} does not match the run's settings")
        return tensors
