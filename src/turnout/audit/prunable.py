"""Whether and how `turnout compress` can prune an audited model."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch

from turnout._files import as_utf8
from turnout.audit.pruning import GateSums, LayerLimits, Pruning, estimate_pruning
from turnout.model.sizes import weight_bytes
from turnout.record.record import Record
from turnout.saved.models import SavedModel
from turnout.surgery.experts import expert_layers


@dataclass(frozen=True)
class Prunability:
    """How far each layer of a model can be pruned, or else the reason with which `compress` would refuse."""

    saved: SavedModel
    limits: list[LayerLimits]
    refusal: str | None = None

    @classmethod
    def of(cls, saved: SavedModel) -> Self:
        """Find that out without reading a weight."""
        try:
            return cls(saved, _limits(saved))
        except ValueError as error:
            return cls(saved, [], as_utf8(str(error)))

    def estimate(self, record: Record, gates: Mapping[str, GateSums], arguments: Sequence[str]) -> Pruning:
        """Estimate what could go, and write the command to try. `arguments` name the text for `compress`."""
        saved, limits = self.saved, self.limits or [LayerLimits(1, layer.top_k) for layer in record.layers]
        pruning = estimate_pruning(record, gates, limits)
        if self.refusal or not pruning.cuts:
            return pruning.model_copy(update={"refusal": self.refusal})
        out = "pruned.gguf" if saved.quantized_formats or saved.gguf_path else "pruned"
        flags = ["--trust-remote-code"] * saved.loading.trust_remote_code
        flags += ["--keep-experts", f"{pruning.suggested.keep:g}", "--out", out]
        command = shlex.join(["turnout", "compress", saved.name, *arguments, *flags])
        return pruning.model_copy(update={"command": as_utf8(command)})


def _limits(saved: SavedModel) -> list[LayerLimits]:
    saved.check_causal()
    model = saved.meta_model()
    if saved.quantized_formats and not saved.gguf_path:  # it can be pruned only into a GGUF file
        saved.gguf_parent  # noqa: B018 (Turnout's own decoder raises here, and needs no `gguf` package for it)
        from turnout.gguf.saving import planned

        planned(saved, model)
    layers, size = expert_layers(model), weight_bytes(model)
    for layer in layers:
        layer.with_experts(torch.arange(layer.fewest_experts))
    return [
        LayerLimits(layer.groups, layer.fewest_experts, weight_bytes(layer.bank.module) / size)
        for layer in layers
    ]
