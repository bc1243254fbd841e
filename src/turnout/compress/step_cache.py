"""`StepCache`: the steps of a compression, whose results are kept on disk so that it can resume."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import TypeAdapter
from safetensors.torch import save
from torch import Tensor, nn

from turnout._files import open_tensors, replacing, write_text
from turnout._progress import Stage, silently
from turnout._version import __version__
from turnout.compress.calibration import Calibration, Sites, calibrate
from turnout.compress.candidates import Freedom
from turnout.compress.memory import release_freed_memory
from turnout.compress.recipes import Choice, Recipe, dense_formats, pruned, reshaped
from turnout.compress.rounding import Format, quantized_layer, quantized_weight
from turnout.compress.saliency import Saliency, SaliencyRule, saliency_of
from turnout.compress.search import Space
from turnout.compress.sensitivity import sites_for_scoring
from turnout.data.calibration import CalibrationText
from turnout.data.windows import TrainingWindows
from turnout.formats.quantized import PackedWeights, unfilled
from turnout.model.running import language_model
from turnout.model.tensors import copied, put, saved_tensors
from turnout.saved.spill import spilled
from turnout.saved.weights import read_weights, write_weights
from turnout.surgery.experts import ExpertLayer, expert_layers
from turnout.surgery.mixers import mixer_layers
from turnout.train.distillation import Distillation, Lesson, Teacher, distill

_SAMPLED_VALUES = 1024
_SALIENCY = TypeAdapter(tuple[list[int], list[float], list[list[float]]])


@dataclass
class StepCache:
    """Runs and caches each step. A result's path hashes all that it depends on, so none is ever stale.

    A changed layer goes to a file as soon as it is made, and the model that is returned maps those files.
    """

    folder: Path
    samples: CalibrationText
    rule: SaliencyRule = "sum"
    stage: Stage = silently
    _calibrations: list[tuple[nn.Module, Sites, Calibration]] = field(default_factory=list)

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
                changed = layer
                if saliencies and choice.shape:
                    changed = pruned(layer, choice.shape, saliencies[layer.name], self.rule)
                    self.spill(changed.block, layer.block)
                if quantizes and choice.format:
                    changed = self._quantized(changed, choice.format, calibration)
                changed.install(child)
                release_freed_memory()
                advance(1)
        for mixer in mixer_layers(child) if saliencies else ():
            smaller = reshaped(mixer, recipe.get(mixer.name, Choice()), calibration)
            self.spill(smaller.module, mixer.module)
            smaller.install(child)
        return child

    def with_dense(self, model: nn.Module, recipe: Recipe, calibration: Calibration) -> nn.Module:
        if not (formats := dense_formats(child := copied(model), recipe)):
            return model
        with self.stage("Quantising the dense weights", len(formats)) as advance:
            for weight, format in formats:
                put(
                    child,
                    weight.names,
                    spilled(quantized_weight(child, weight, format, calibration), self.folder),
                )
                release_freed_memory()
                advance(1)
        return child

    def spill(self, changed: nn.Module, original: nn.Module) -> None:
        """Move the tensors that a changed copy of a module does not share with it into temporary files."""
        shared = {tensor for _, tensor in saved_tensors(original)}
        for names, tensor in saved_tensors(changed):
            if tensor not in shared:
                put(changed, names, spilled(tensor.detach(), self.folder))

    def _quantized(self, layer: ExpertLayer, format: Format, calibration: Calibration) -> ExpertLayer:
        if format != "int4":  # only a search's GPTQ is worth caching
            self.spill((rounded := quantized_layer(layer, format, calibration)).block, layer.block)
            return rounded
        kept = None if layer.kept is None else layer.kept.tolist()
        digest = hashlib.sha256(repr((layer.d_hidden, kept)).encode()).hexdigest()[:16]
        if not (path := calibration.folder / f"{layer.name}-{digest}.safetensors").exists():
            with replacing(path) as draft:
                write_weights(draft, quantized_layer(layer, format, calibration).bank.module)
        bank = layer.bank
        layer = layer.with_matrices(*(unfilled(weight, format) for weight in (bank.w_in, bank.w_out)))
        read_weights(path, layer.bank.module, bank.w_in.device, None)  # which maps the file
        return layer

    def healed(self, model: nn.Module, parent: nn.Module, settings: Distillation) -> nn.Module:
        """Distil the parent into a copy of the model. The weights that training changed come from a file."""
        path = self._path(model, settings, self._path(parent).name).with_suffix(".safetensors")
        if not path.exists():
            self._heal(model, parent, settings, path)
        with open_tensors(path) as file:
            student, trained = copied(model), set(file.offset_keys())
            for names, tensor in saved_tensors(student):
                if names[0] in trained:
                    put(student, names, file.get_tensor(names[0]).to(tensor.device))
        return student

    def _heal(self, model: nn.Module, parent: nn.Module, settings: Distillation, path: Path) -> None:
        student = copied(model)
        texts, opening = self.samples.training, self.samples.opening
        longest = sum(map(len, texts)) - 1 + len(opening)
        windows = TrainingWindows(texts, min(settings.context, longest), settings.seed, opening)
        with self.stage("Healing", settings.steps) as advance:
            for _ in distill(student, [Lesson(windows, [Teacher(parent)])], settings):
                advance(1)
        frozen = {tensor for _, tensor in saved_tensors(model)}
        trained = {
            names[0]: tensor.detach().contiguous()
            for names, tensor in saved_tensors(student)
            if tensor not in frozen and not isinstance(tensor, PackedWeights)
        }
        with replacing(path) as draft:
            draft.write_bytes(save(trained))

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
            parts = tensor.stored() if isinstance(tensor, PackedWeights) else [tensor]
            digest.update(repr((names, tensor.shape, tensor.dtype, [*map(_sampled_weights, parts)])).encode())
        return self.folder / digest.hexdigest()[:16]


def _sampled_weights(weights: Tensor) -> list[float]:
    """Read a few values. Flattening would copy weights that are transposed or strided."""
    weights, count = torch.atleast_1d(weights), weights.numel()
    places = np.unravel_index(np.arange(0, count, 1 + count // _SAMPLED_VALUES), weights.shape)
    return weights[tuple(map(torch.from_numpy, places))].tolist()


def _sampled(values: Any) -> list[float]:
    return values[:: 1 + len(values) // _SAMPLED_VALUES].tolist()
