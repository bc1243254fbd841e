"""`Routes`: the experts chosen for every token in every layer, and a compact file format for them."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Integer
from pydantic import BaseModel
from safetensors.numpy import save_file
from torch import Tensor

from turnout._files import open_tensors, replacing
from turnout._validation import FormatNumber, reading
from turnout._version import __version__
from turnout.routing.routing import NO_EXPERT

_KEY = "turnout.routes"


class _Header(BaseModel):
    format: FormatNumber
    version: str
    layers: list[str]


class Routes:
    """Each token's experts in each layer, for `replay`: from `seen.routes()` or an inference engine's log.

    Indexing selects tokens in all layers, as for a tensor of the tokens' shape: `routes[:4, :-1]`.

    Attributes:
        experts: each layer's name, and its choices. A row of -1 is padding, and runs no expert.
        dropped: the choices that did not run, for the layers that can drop any.
    """

    def __init__(
        self,
        experts: Mapping[str, Integer[Tensor, "*tokens top_k"]],
        dropped: Mapping[str, Bool[Tensor, "*tokens top_k"]] | None = None,
    ) -> None:
        if not isinstance(experts, Mapping) or not experts:
            raise ValueError("routes need a mapping from each layer's name to its choices")
        self.experts = {name: _compact(name, torch.as_tensor(choices)) for name, choices in experts.items()}
        self.dropped = {name: torch.as_tensor(flags) for name, flags in (dropped or {}).items()}
        for name, flags in self.dropped.items():
            if name not in experts or flags.shape != self.experts[name].shape or flags.dtype != torch.bool:
                raise ValueError(f"layer {name!r}: dropped must be booleans in the shape of its experts")

    def __getitem__(self, index: Any) -> "Routes":
        if isinstance(index, str):
            raise TypeError(f"indexing selects tokens: a layer's choices are routes.experts[{index!r}]")
        tokens = (*(index if isinstance(index, tuple) else (index,)), slice(None))
        experts = {name: choices[tokens] for name, choices in self.experts.items()}
        return Routes(experts, {name: flags[tokens] for name, flags in self.dropped.items()})

    def __repr__(self) -> str:
        shapes = dict.fromkeys(str(list(choices.shape)) for choices in self.experts.values())
        return f"<Routes of {len(self.experts)} layers: {' and '.join(shapes)}>"

    def save(self, path: str | PathLike[str]) -> None:
        """Save as safetensors: a byte per choice (up to 256 experts), and a bit per padding or drop flag."""
        arrays = {}
        for number, (name, choices) in enumerate(self.experts.items()):
            experts = choices.cpu().numpy()
            smallest = np.min_scalar_type(experts.max(initial=0))
            arrays[f"{number}.experts"] = experts.clip(min=0).astype(smallest, order="C")
            if (empty := experts == NO_EXPERT).any():
                arrays[f"{number}.empty"] = np.packbits(empty)
            if name in self.dropped:
                arrays[f"{number}.dropped"] = np.packbits(self.dropped[name].cpu().numpy())
        header = _Header(format=1, version=__version__, layers=list(self.experts))
        with replacing(Path(path)) as draft:
            save_file(arrays, draft, metadata={_KEY: header.model_dump_json()})

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "Routes":
        with open_tensors(Path(path)) as file:
            if _KEY not in (metadata := file.metadata() or {}):
                raise ValueError(f"{path} does not hold Turnout's routes")
            with reading(path):
                header = _Header.model_validate_json(metadata[_KEY])
            experts, dropped, keys = {}, {}, set(file.keys())
            for number, name in enumerate(header.layers):
                choices = experts[name] = _compact(name, file.get_tensor(f"{number}.experts"))
                if f"{number}.empty" in keys:
                    choices.masked_fill_(_flags(file.get_tensor(f"{number}.empty"), choices, path), NO_EXPERT)
                if f"{number}.dropped" in keys:
                    dropped[name] = _flags(file.get_tensor(f"{number}.dropped"), choices, path)
        return cls(experts, dropped)


def _compact(name: str, choices: Tensor) -> Tensor:
    if choices.is_floating_point() or choices.dtype == torch.bool or not choices.dim():
        form = f"{choices.dtype} {list(choices.shape)}"
        raise TypeError(f"layer {name!r}: routes must be integers [..., top_k], got {form}")
    choices = choices.long()
    least, most = map(int, choices.aminmax()) if choices.numel() else (0, 0)
    if least < NO_EXPERT or most >= 2**31:
        raise ValueError(f"layer {name!r}: {least if least < NO_EXPERT else most} names no expert")
    return choices.to(torch.int16 if most < 2**15 else torch.int32)


def _flags(packed: Tensor, like: Tensor, path: object) -> Tensor:
    if packed.dtype != torch.uint8 or packed.shape != (-(-like.numel() // 8),):
        raise ValueError(f"{path} is damaged: its flags do not match its choices")
    return torch.from_numpy(np.unpackbits(packed.numpy(), count=like.numel())).bool().view(like.shape)
