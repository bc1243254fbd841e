"""Estimating the memory and the disk space that a compression needs, and refusing one that lacks them."""

from typing import NamedTuple

import torch
from torch import nn

from turnout._output import Output
from turnout._units import in_bytes
from turnout.compress.calibration import Sites, recorded_bytes
from turnout.data.calibration import CalibrationText
from turnout.formats.quantized import stored_bytes
from turnout.model.running import language_model
from turnout.model.sizes import weight_bytes
from turnout.model.tensors import saved_tensors
from turnout.saved.devices import check_fits
from turnout.saved.models import SavedModel
from turnout.surgery.experts import expert_layers
from turnout.train.adapters import adapted_weights
from turnout.train.distillation import BYTES_PER_TRAINED_PARAMETER, Distillation, trained_parameters

_LIBRARY_BYTES = 900_000_000  # torch, transformers, a tokenizer, and GPTQ's work on a few experts


class Forecast(NamedTuple):
    """What is known of a compression before any weight is read.

    Attributes:
        parent: the model on the meta device.
        sites: what calibration will record, once in each of the `rounds`.
        is_stock: whether the result may be in transformers' format, which loads through temporary files.
    """

    parent: nn.Module
    result_bytes: int
    sites: Sites
    rounds: int = 1
    healing: Distillation | None = None
    is_stock: bool = False


def checked_needs(source: SavedModel, forecast: Forecast, samples: CalibrationText, output: Output) -> str:
    """Raise if memory or disk space is short. Otherwise say how much of each the work needs."""
    parent, devices = forecast.parent, source.loading.devices
    is_mapped = devices == [torch.device("cpu")]
    memory, disk = _working_memory(forecast, samples), _disk(source, forecast, samples, is_mapped)
    memory += 0 if is_mapped else weight_bytes(parent) + 2 * forecast.result_bytes
    healing = _healing_memory(parent, forecast.healing) if forecast.healing else 0
    check_fits(memory, devices, f"compressing {source.name}")
    check_fits(memory + healing, devices, f"compressing {source.name} with --heal")
    resumed = sum(file.stat().st_size for file in output.scratch.rglob("*") if file.is_file())
    source.check_output(output.path, disk := max(disk - resumed, forecast.result_bytes))
    of_healing = f" ({in_bytes(healing)} of it to heal)" if healing else ""
    return (
        f"Needs about {in_bytes(memory + healing)} of memory{of_healing} and {in_bytes(disk)} of disk space"
    )


def _working_memory(forecast: Forecast, samples: CalibrationText) -> int:
    """The peak of the largest step: changing a layer, changing a dense weight, or one batch's logits."""
    parent = forecast.parent
    embedding = language_model(parent).embedding.weight
    vocabulary, d_model = embedding.shape
    inputs = sum(batch.numel() for batch in samples.calibration) * d_model * 3 * torch.float32.itemsize
    layer = 2 * max(weight_bytes(layer.block) for layer in expert_layers(parent))
    weight = max(stored_bytes(tensor) for _, tensor in saved_tensors(parent))
    tokens = max(batch.numel() for batch in (*samples.calibration, *samples.held_out))
    logits = 3 * tokens * vocabulary * embedding.dtype.itemsize
    return _LIBRARY_BYTES + max(
        layer + inputs, weight + (logits if forecast.sites.scored else inputs), logits
    )


def _healing_memory(parent: nn.Module, healing: Distillation) -> int:
    merged = sum(map(stored_bytes, adapted_weights(parent, healing.rank)))  # and once more while it is saved
    return BYTES_PER_TRAINED_PARAMETER * trained_parameters(parent, healing) + 2 * merged


def _disk(source: SavedModel, forecast: Forecast, samples: CalibrationText, is_mapped: bool) -> int:
    """The parent's temporary files, the records, and the result: as changed layers, saved, and reloaded."""
    parent, size, scratch = forecast.parent, forecast.result_bytes, source.scratch_bytes()
    records = recorded_bytes(parent, samples.calibration, forecast.sites)
    reloading = scratch * size // weight_bytes(parent) if forecast.is_stock else 0
    healed = _healing_memory(parent, forecast.healing) // 8 if forecast.healing else 0  # saved in 16 bits
    earlier_round = weight_bytes(parent) if is_mapped and forecast.rounds > 1 else 0
    result = size + (size if is_mapped else 0) + reloading
    return scratch + forecast.rounds * (records + healed) + earlier_round + result
