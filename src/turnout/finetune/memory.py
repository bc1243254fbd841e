"""The memory of a fine-tuning run, for each device and part by part."""

import os
import warnings
from dataclasses import dataclass, replace
from typing import Self

import torch

from turnout._lora_defaults import PROGRAM_BYTES, USABLE_SHARE
from turnout._units import in_bytes
from turnout.formats.quantized import stored_bytes
from turnout.hf.lora_targets import parameters_per_rank
from turnout.model.sizes import weight_bytes
from turnout.saved.devices import check_fits, memory_of, uses_host_memory
from turnout.saved.offloading import stacked_names
from turnout.saved.transformers import SavedTransformersModel

_BYTES_PER_PARAMETER = 16  # itself, its gradient and AdamW's two moments, in float32
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Memory:
    """Bytes on one device. Memory-mapped weights may exceed the RAM, at the cost of reading them again."""

    device: torch.device
    weights: int
    is_mapped: bool
    parameters: int
    activations: int = 0

    @classmethod
    def on_each_device(
        cls, saved: SavedTransformersModel, parameters: int, expert_rank: int
    ) -> list["Memory"]:
        """Place the weights and the adapter. `expert_rank` is that of the experts' adapters, or 0."""
        model, device, offload = saved.meta_model(), saved.loading.chosen_device, saved.loading.offload
        is_packed = bool(saved.packed_format or saved.gguf_path)
        is_mapped = offload == "disk" if offload else is_packed and device == _CPU
        if not offload or uses_host_memory(device):
            return [cls(device, weight_bytes(model), is_mapped, parameters)]
        experts = sum(stored_bytes(model.get_parameter(name)) for name in stacked_names(model))
        on_experts = expert_rank * parameters_per_rank(model, ["experts"])
        return [
            cls(device, weight_bytes(model) - experts, False, parameters - on_experts),
            cls(_CPU, experts, is_mapped, on_experts),
        ]

    @property
    def processes(self) -> int:
        """How many of torchrun's ranks use this device's memory. They share only mapped weights."""
        return int(os.environ.get("LOCAL_WORLD_SIZE", "1")) if uses_host_memory(self.device) else 1

    @property
    def adapter(self) -> int:
        return _BYTES_PER_PARAMETER * self.parameters

    @property
    def unmapped(self) -> int:
        weights = 0 if self.is_mapped else self.weights
        return self.processes * (weights + self.adapter + self.activations + PROGRAM_BYTES)

    @property
    def total(self) -> int:
        return self.unmapped + self.weights * self.is_mapped

    @property
    def is_tight(self) -> bool:
        return self.total > USABLE_SHARE * (memory_of(self.device) or float("inf"))

    def checkpointed(self, layers: int, bytes_between_layers: int) -> Self:
        """Estimate it with activation checkpointing, which keeps each layer's input, and one whole layer."""
        return replace(self, activations=layers * bytes_between_layers + self.activations // layers)

    def check(self) -> None:
        try:
            check_fits(self.unmapped, self.device, "fine-tuning")
        except MemoryError as error:
            first = "a quantised MODEL" if uses_host_memory(self.device) else "--offload cpu"
            raise MemoryError(f"{error}: try {first}, or a lower --rank, --context or --batch-size") from None

    def warn_if_slow(self) -> None:
        if self.total > (memory_of(self.device) or float("inf")):
            warnings.warn(
                "the weights do not fit beside the rest, so each step reads some from disk", stacklevel=1
            )

    def sentence(self) -> str:
        weights = "memory-mapped weights" if self.is_mapped else "weights"
        where = "memory" if uses_host_memory(self.device) else f"memory on {self.device}"
        ranks = f" for each of {self.processes} ranks" * (self.processes > 1)
        return (
            f"It needs about {in_bytes(self.total)} of {where}: {in_bytes(self.weights)} of {weights}, "
            f"{in_bytes(self.adapter)} for the adapter and its optimiser, {in_bytes(self.activations)} "
            f"of activations and {in_bytes(PROGRAM_BYTES)} for the program{ranks}"
        )
