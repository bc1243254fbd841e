"""`StepCache`: the steps of a compression, whose results are kept on disk so that it can resume."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter
from torch import nn

from turnout._files import replacing, write_text
from turnout._progress import Stage, silently
from turnout._version import __version__
from turnout.compress.calibration import Calibration, Sites, calibrate
from turnout.compress.candidates import Freedom
from turnout.compress.recipes import (
    Choice,
    Recipe,
    dense_formats,
    pruned,
    quantized_layer,
    quantized_weight,
    reshaped,
)
from turnout.compress.saliency import Saliency, SaliencyRule, saliency_of
from turnout.compress.search import Space
from turnout.compress.sensitivity import sites_for_scoring
from turnout.data.calibration import CalibrationText
from turnout.data.windows import TrainingWindows
from turnout.formats.layouts import WeightFormat
from turnout.formats.quantized import QuantizedTensor, unfilled
from turnout.model.running import device_of, language_model
from turnout.model.tensors import copied, put, saved_tensors
from turnout.saved.weights import read_weights, write_weights
from turnout.surgery.experts import ExpertLayer, expert_layers
from turnout.surgery.mixers import mixer_layers
from turnout.train.distillation import Distillation, Lesson, Teacher, distill

_SAMPLED_VALUES = 1024
_SALIENCY = TypeAdapter(tuple[list[int], list[float], list[list[float]]])


@dataclass
class StepCache:
    """Runs and caches each step. A result's path hashes all that it depends on, so none is ever stale."""

    folder: Path
    samples: CalibrationText
    rule: SaliencyRule = "sum"
    stage: Stage = silently
    _calibrations: list[tuple[nn.Module, Sites, Calibration]] = field(default_factory=list)

    def bytes_to_come(self, model: nn.Module) -> int:
        """A lower bound on the disk space still needed: the inputs of every layer's experts."""
        tokens = sum(batch.numel() for batch in self.samples.calibration)
        matrices = (layer.bank.w_in for layer in expert_layers(model))
        needed = tokens * sum(w_in.shape[2] * w_in.dtype.itemsize for w_in in matrices)
        return max(0, needed - sum(file.stat().st_size for file in self.folder.glob("*/*.safetensors")))

    def calibration(self, model: nn.Module, sites: Sites) -> Calibration:
        for known, saved, calibration in self._calibrations:
            if known is model and all(set(need) <= set(has) for need, has in zip(sites, saved, strict=True)):
                return calibration
        batches = self.samples.calibration
        with self.stage("Calibrating", sum(batch.numel() for batch in batches)) as advance:
            calibration = calibrate(model, batches, sites, self._path(model, sites), advance)
        self._calibrations = [entry for entry in self._calibrations if entry[0] is model]
        self._calibrations.append((model, sites, calibration))
        return calibration

    def saliencies(self, model: nn.Module, calibration: Calibration) -> dict[str, Saliency]:
        layers, found = expert_layers(model), {}
        with self.stage("Ranking the experts", len(layers)) as advance:
            for number, layer in enumerate(layers):
                if not (path := calibration.folder / f"saliency-{number}.json").exists():
                    tensors = vars(saliency_of(layer, calibration)).values()
                    write_text(path, _SALIENCY.dump_json(tuple(t.tolist() for t in tensors)).decode())
                counts, sums, units = _SALIENCY.validate_json(path.read_bytes())
                totals = torch.tensor(sums, dtype=torch.float64)
                found[layer.name] = Saliency(torch.tensor(counts), totals, torch.tensor(units))
                advance(1)
        return found

    def scores(self, model: nn.Module, space: Space, freedom: Freedom) -> dict[str, list[float]]:
        """Estimate the KL that each candidate of each part would add, in nats per token."""
        calibration = self.calibration(model, sites_for_scoring(model, space.parts))
        (folder := self._path(model, self.rule, freedom)).mkdir(exist_ok=True)
        with self.stage("Scoring the candidates", sum(len(part.growth) for part in space.parts)) as advance:
            scores = space.scores(model, calibration, self.rule, folder, advance)
        tokens = sum(self.samples.calibration[batch].numel() for batch in calibration.halves[1].batches)
        return {name: [loss / tokens for loss in losses] for name, losses in scores.items()}

    def with_layers(
        self,
        model: nn.Module,
        recipe: Recipe,
        saliencies: Mapping[str, Saliency] | None,
        calibration: Calibration,
        *,
        quantizes: bool,
    ) -> nn.Module:
        """Copy the model, applying the recipe to MoE layers and mixers. No `saliencies` means no pruning."""
        child, layers = copied(model), [layer for layer in expert_layers(model) if layer.name in recipe]
        with self.stage("Changing the layers", len(layers)) as advance:
            for layer in layers:
                choice = recipe[layer.name]
                format = choice.format if quantizes else None
                rounded = partial(self._quantized, format=format, calibration=calibration)
                if saliencies and choice.shape:
                    pruned(layer, choice.shape, saliencies[layer.name], self.rule, rounded).install(child)
                else:
                    rounded(layer).install(child)
                advance(1)
        for mixer in mixer_layers(child) if saliencies else ():
            reshaped(mixer, recipe.get(mixer.name, Choice()), calibration).install(child)
        return child

    def with_dense(self, model: nn.Module, recipe: Recipe, calibration: Calibration) -> nn.Module:
        if not (formats := dense_formats(child := copied(model), recipe)):
            return model
        with self.stage("Quantising the dense weights", len(formats)) as advance:
            for weight, format in formats:
                put(child, weight.names, quantized_weight(child, weight, format, calibration))
                advance(1)
        return child

    def _quantized(
        self, layer: ExpertLayer, format: WeightFormat | None, calibration: Calibration
    ) -> ExpertLayer:
        if format != "int4":  # only GPTQ is slow enough to cache
            return quantized_layer(layer, format, calibration) if format else layer
        if not (path := calibration.folder / f"{layer.name}-{layer.d_hidden}.safetensors").exists():
            with replacing(path) as draft:
                write_weights(draft, (layer := quantized_layer(layer, format, calibration)).bank.module)
            return layer
        bank = layer.bank
        layer = layer.with_matrices(*(unfilled(weight, format) for weight in (bank.w_in, bank.w_out)))
        read_weights(path, layer.bank.module, bank.w_in.device, None)
        return layer

    def healed(self, model: nn.Module, parent: nn.Module, settings: Distillation) -> nn.Module:
        student = copied(model)
        path = self._path(model, settings, self._path(parent).name).with_suffix(".safetensors")
        if path.exists():
            read_weights(path, student, device_of(model), None)
            return student
        texts, opening = self.samples.training, self.samples.opening
        longest = sum(map(len, texts)) - 1 + len(opening)
        windows = TrainingWindows(texts, min(settings.context, longest), settings.seed, opening)
        with self.stage("Healing", settings.steps) as advance:
            for _ in distill(student, [Lesson(windows, [Teacher(parent)])], settings):
                advance(1)
        with replacing(path) as draft:
            write_weights(draft, student)
        return student

    @torch.no_grad()
    def _path(self, model: nn.Module, *settings: object) -> Path:
        config = language_model(model).config_json()
        top_ks = [layer.top_k for layer in expert_layers(model)]
        digest = hashlib.sha256(repr((__version__, config, top_ks, settings)).encode())
        for batch in self.samples.calibration:
            digest.update(repr(batch.tolist()).encode())
        for tokens in self.samples.training:
            digest.update(repr((len(tokens), _sampled(tokens))).encode())
        for names, tensor in saved_tensors(model):
            values = (tensor.packed if isinstance(tensor, QuantizedTensor) else tensor).flatten()
            digest.update(repr((names, tensor.shape, tensor.dtype, _sampled(values))).encode())
        return self.folder / digest.hexdigest()[:16]


def _sampled(values: Any) -> list[float]:
    return values[:: 1 + len(values) // _SAMPLED_VALUES].tolist()
