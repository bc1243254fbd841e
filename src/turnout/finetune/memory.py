"""The memory of a fine-tuning run, part by part."""

import warnings
from dataclasses import dataclass, replace
from typing import Self

import torch

from turnout._units import in_bytes
from turnout.saved.devices import check_fits, total_memory

_BYTES_PER_PARAMETER = 16  # itself, its gradient and AdamW's two moments, in float32
_PROGRAM_BYTES = 800_000_000  # Python, torch, transformers and one layer's temporaries
_USABLE_SHARE = 0.85  # the system and other programs need the rest


@dataclass(frozen=True)
class Memory:
    """Bytes on one rank. Memory-mapped weights may exceed the RAM, at the cost of reading them again."""

    devices: list[torch.device]
    weights: int
    is_mapped: bool
    parameters: int
    activations: int = 0

    @property
    def adapter(self) -> int:
        return _BYTES_PER_PARAMETER * self.parameters

    @property
    def total(self) -> int:
        return self.weights + self.adapter + self.activations + _PROGRAM_BYTES

    @property
    def is_tight(self) -> bool:
        return self.total > _USABLE_SHARE * (total_memory(self.devices) or float("inf"))

    def checkpointed(self, layers: int, bytes_between_layers: int) -> Self:
        """Estimate it with activation checkpointing, which keeps each layer's input, and one whole layer."""
        return replace(self, activations=layers * bytes_between_layers + self.activations // layers)

    def check(self) -> None:
        check_fits(self.total - self.weights * self.is_mapped, self.devices, "fine-tuning")

    def warn_if_slow(self) -> None:
        if self.is_mapped and self.total > (total_memory(self.devices) or float("inf")):
            warnings.warn(
                "the weights do not fit beside the rest, so each step reads some from disk", stacklevel=1
            )

    def sentence(self) -> str:
        weights = "memory-mapped weights" if self.is_mapped else "weights"
        return (
            f"It needs about {in_bytes(self.total)} of memory: {in_bytes(self.weights)} of {weights}, "
            f"{in_bytes(self.adapter)} for the adapter and its optimiser, and {in_bytes(self.activations)} "
            "of activations"
        )
