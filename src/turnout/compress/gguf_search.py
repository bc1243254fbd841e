"""The search for the best GGUF file within a size: measure, choose, prune, and round with GPTQ."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import cast

import torch
from pydantic import TypeAdapter
from safetensors.torch import save_file
from torch import Tensor, nn

from turnout._files import open_tensors, replacing, write_text
from turnout.compress import gguf_noise
from turnout.compress.calibration import Calibration
from turnout.compress.candidates import Part, Size
from turnout.compress.gguf_noise import Noise
from turnout.compress.gguf_space import GGUFSpace, Types, as_weights, projection_keys
from turnout.compress.gptq import dense_hessian, expert_hessians, lower_factor, rounded_to_gguf
from turnout.compress.memory import release_freed_memory
from turnout.compress.recipes import Choice, pruned
from turnout.compress.rounding import GPTQ_FORMATS, Format, quantized_weight
from turnout.compress.saliency import Saliency, routed_rows
from turnout.compress.sensitivity import score
from turnout.compress.step_cache import StepCache
from turnout.hf.experts import projections_of, set_projections
from turnout.model.tensors import copied, put
from turnout.saved.spill import spilled
from turnout.surgery.changes import ExpertShape
from turnout.surgery.experts import ExpertLayer, expert_layers
from turnout.surgery.quantize import DenseWeight

_SAMPLE = 4  # layers
_NOISE = TypeAdapter(dict[str, Noise])


@dataclass(frozen=True)
class GGUFCompression:
    """The steps of the search on a loaded `parent`. The slow ones keep their results in the step cache."""

    parent: nn.Module
    space: GGUFSpace
    steps: StepCache

    @cached_property
    def calibration(self) -> Calibration:
        return self.steps.calibration(self.parent, self.space.sites())

    def choose(self) -> tuple[ExpertShape, Types]:
        """Choose the experts' shape and each matrix's type, for the least estimated KL within the budget."""
        space, noise = self.space, self._noise()
        room = space.room(space.shapes[0])  # pruning frees a little more, of the routers
        found = {shape: space.best_types(shape, noise, room) for shape in space.shapes}
        rounding = {shape: best[1] for shape, best in found.items() if best}
        shape = self._best_shape(rounding) if rounding else space.shapes[-1]
        room = space.room(shape)
        while best := space.best_types(shape, noise, room):
            if (excess := space.size_of(shape, best[0]) - space.budget) <= 0:
                return shape, best[0]
            room -= excess  # each tensor is padded
        return shape, space.smallest(shape)

    def _noise(self) -> dict[str, Noise]:
        layers, weights = expert_layers(self.parent), self.space.dense_weights(self.parent)
        if not (path := self.calibration.folder / "noise.json").exists():
            noise: dict[str, Noise] = {}
            parts: list[ExpertLayer | DenseWeight] = [*layers, *weights]
            with self.steps.stage("Measuring each matrix's sensitivity", len(parts)) as advance:
                for part in parts:
                    noise |= self._of_layer(part) if isinstance(part, ExpertLayer) else self._of_weight(part)
                    release_freed_memory()
                    advance(1)
            if not all(math.isfinite(part.kl("Q4_K")) for part in noise.values()):
                raise FloatingPointError("the gradients on the text are not finite: try --dtype float32")
            write_text(path, _NOISE.dump_json(noise).decode())
        return _NOISE.validate_json(path.read_bytes())

    @torch.no_grad()
    def _of_layer(self, layer: ExpertLayer) -> dict[str, Noise]:
        calls = self.calibration.halves[1].each_call(f"{layer.name}.experts")
        scored = [(*call.inputs, call.gradient) for call in calls if call.gradient is not None]
        if not scored:
            return dict.fromkeys(projection_keys(layer), Noise())
        gate, up, down = gguf_noise.of_experts(layer.bank, *map(torch.cat, zip(*scored, strict=True)))
        # The first few experts stand for all, in how much GPTQ gains.
        ((_, of_in, of_out),) = islice(expert_hessians(layer.bank, *routed_rows(layer, self.calibration)), 1)
        shares = [gguf_noise.gptq_share(hessians) for hessians in (of_in, of_out)]
        found = (gate.after_gptq(shares[0]), up.after_gptq(shares[0]), down.after_gptq(shares[1]))
        return dict(zip(projection_keys(layer), found, strict=True))

    @torch.no_grad()
    def _of_weight(self, weight: DenseWeight) -> dict[str, Noise]:
        total = Noise()
        for owner in weight.owners:
            is_embedding = isinstance(self.parent.get_submodule(owner), nn.Embedding)
            for (x, *_), gradient, _ in self.calibration.halves[1].each_call(owner):
                if gradient is not None and is_embedding:
                    total += gguf_noise.of_embedding(weight.tensor, x.flatten(), gradient.flatten(0, -2))
                elif gradient is not None:
                    total += gguf_noise.of_matrix(weight.tensor, x.flatten(0, -2), gradient.flatten(0, -2))
        if len(weight.owners) == 1 and not is_embedding and (rows := self.calibration.rows(owner)):
            total = total.after_gptq(gguf_noise.gptq_share(dense_hessian(rows[0])))
        return {weight.names[0]: total}

    def _best_shape(self, rounding: Mapping[ExpertShape, float]) -> ExpertShape:
        """Add the KL of pruning to that of `rounding`, layer by layer, for the shapes that can still win."""
        whole, layers = self.space.shapes[0], expert_layers(self.parent)
        pruning = {shape: 0.0 for shape in rounding if shape != whole}
        # In an order that samples all depths early, so that the layers so far predict the rest.
        stride = -(-len(layers) // _SAMPLE)
        spread = [layer for first in range(stride) for layer in layers[first::stride]]
        with self.steps.stage("Weighing pruning against rounding", len(layers)) as advance:
            for done, layer in enumerate(spread):
                at_least = max(1, len(layers) / done / 2) if done >= _SAMPLE else 1  # half the prediction
                to_beat = rounding.get(whole, math.inf)
                pruning = {
                    shape: kl for shape, kl in pruning.items() if rounding[shape] + at_least * kl < to_beat
                }
                part = Part(layer.name, {Choice(shape=shape): Size(0, 0, 0) for shape in pruning}, layer)
                added = score(self.parent, part, self.calibration, self.steps.rule) if pruning else []
                pruning = {shape: kl + more for (shape, kl), more in zip(pruning.items(), added, strict=True)}
                release_freed_memory()
                advance(1)
        totals = {
            shape: kl + pruning.get(shape, 0) for shape, kl in rounding.items() if shape in (whole, *pruning)
        }
        return min(totals, key=totals.__getitem__)

    def apply(self, shape: ExpertShape, types: Types, saliencies: Mapping[str, Saliency]) -> nn.Module:
        """Return a pruned and quantised copy of the parent. Its new tensors are memory-mapped."""
        child, layers, steps = copied(self.parent), expert_layers(self.parent), self.steps
        weights = [weight for weight in self.space.dense_weights(child) if types[weight.names[0]]]
        with steps.stage("Rounding the experts", len(layers)) as advance:
            for layer in layers:
                smaller = pruned(layer, shape, saliencies[layer.name], steps.rule)
                steps.spill(smaller.block, layer.block)
                self._rounded(smaller, [types[key] for key in projection_keys(layer)]).install(child)
                release_freed_memory()
                advance(1)
        with steps.stage("Rounding the dense weights", len(weights)) as advance:
            for weight in weights:
                format = cast(Format, types[weight.names[0]])
                rounded = quantized_weight(child, weight, format, self.calibration)
                put(child, weight.names, spilled(rounded, steps.folder))
                release_freed_memory()
                advance(1)
        return child

    def _rounded(self, layer: ExpertLayer, formats: list[str | None]) -> ExpertLayer:
        if not any(formats):
            return layer
        block, projections = copied(layer.block), projections_of(layer.bank.module)
        kept = None if layer.kept is None else layer.kept.tolist()
        digest = hashlib.sha256(repr((layer.d_hidden, kept, formats)).encode()).hexdigest()[:16]
        if not (path := self.calibration.folder / f"{layer.name}-{digest}.safetensors").exists():
            with replacing(path) as draft:
                save_file(self._packed(layer, projections, formats), draft)
        with open_tensors(path) as file:
            rounded = [
                as_weights(file.get_tensor(str(number)).to(weights.device), format, weights)
                if format
                else weights
                for number, (weights, format) in enumerate(zip(projections, formats, strict=True))
            ]
        set_projections(block.get_submodule("experts"), *rounded)
        return replace(layer, block=block)

    @torch.no_grad()
    def _packed(
        self, layer: ExpertLayer, projections: tuple[Tensor, ...], formats: list[str | None]
    ) -> dict[str, Tensor]:
        """Round the gate, up and down projections, on each expert's own tokens."""
        pieces: dict[str, list[Tensor]] = {}
        for chunk, of_in, of_out in expert_hessians(layer.bank, *routed_rows(layer, self.calibration)):
            factors = [*[lower_factor(of_in)] * 2, lower_factor(of_out)]
            for number, (weights, factor, format) in enumerate(
                zip(projections, factors, formats, strict=True)
            ):
                if format:
                    packed = rounded_to_gguf(
                        weights[chunk], factor if format in GPTQ_FORMATS else None, format
                    )
                    pieces.setdefault(str(number), []).append(packed.cpu())
        return {key: torch.cat(pieces.pop(key)) for key in list(pieces)}
