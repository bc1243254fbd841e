"""Whether and how `turnout compress` can prune an audited model."""

import shlex
from collections.abc import Mapping, Sequence

import torch

from turnout._files import as_utf8
from turnout._output import is_gguf
from turnout.audit.pruning import GateSums, LayerLimits, Pruning, estimate_pruning
from turnout.model.sizes import weight_bytes
from turnout.record.record import Record
from turnout.saved.models import SavedModel
from turnout.surgery.experts import expert_layers


def pruning_of(
    saved: SavedModel, record: Record, gates: Mapping[str, GateSums], arguments: Sequence[str]
) -> Pruning:
    """Estimate what could go, and write the command to try. `arguments` name the text for `compress`."""
    try:
        limits = _limits(saved)
    except ValueError as error:
        pruning = estimate_pruning(record, gates, [LayerLimits(1, layer.top_k) for layer in record.layers])
        return pruning.model_copy(update={"refusal": as_utf8(str(error))})
    pruning = estimate_pruning(record, gates, limits)
    if not pruning.cuts:
        return pruning
    out = "pruned.gguf" if saved.quantized_formats or is_gguf(saved.name) else "pruned"
    flags = ["--trust-remote-code"] * saved.loading.trust_remote_code
    flags += ["--keep-experts", f"{pruning.suggested.keep:g}", "--out", out]
    command = shlex.join(["turnout", "compress", saved.name, *arguments, *flags])
    return pruning.model_copy(update={"command": as_utf8(command)})


def _limits(saved: SavedModel) -> list[LayerLimits]:
    """Find how far each layer can be pruned, or raise as `compress` would. No weight is read."""
    saved.check_causal()
    model = saved.meta_model()
    if saved.quantized_formats and not is_gguf(saved.name):  # it can be pruned only into a GGUF file
        from turnout.gguf.saving import planned

        planned(saved, model)
    layers, size = expert_layers(model), weight_bytes(model)
    for layer in layers:
        layer.with_experts(torch.arange(layer.fewest_experts))
    return [
        LayerLimits(layer.groups, layer.fewest_experts, weight_bytes(layer.bank.module) / size)
        for layer in layers
    ]
