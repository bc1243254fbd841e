"""What a search for a GGUF file chooses: a type for each matrix, and one shape for all layers' experts."""

import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import torch
from torch import Tensor, nn

from turnout._sizes import share_of
from turnout._units import in_bytes
from turnout.compress.calibration import Sites
from turnout.compress.candidates import EXPERT_SHARES, GGUFSearch, runs_alone
from turnout.compress.gguf_noise import Noise
from turnout.compress.milp import solve
from turnout.compress.recipes import gguf_width_unit
from turnout.formats.gguf_blocks import BLOCK_FORMATS
from turnout.formats.gguf_packing import GRIDS
from turnout.formats.quantized import PackedWeights, QuantizedTensor, stored_bytes, unfilled
from turnout.formats.rearranged import Reordered
from turnout.gguf.saving import GGUFPlan, planned
from turnout.hf.experts import projections_of, set_projections
from turnout.model.tensors import copied, on_meta, put
from turnout.saved.models import SavedModel
from turnout.surgery.changes import ExpertShape
from turnout.surgery.experts import ExpertLayer, block_values, expert_layers
from turnout.surgery.quantize import DenseWeight, dense_weights

PROJECTIONS = ("gate", "up", "down")
_WIDTH_SHARES = (1, 7 / 8, 3 / 4, 2 / 3, 1 / 2)
_GAP = 1e-3  # the estimates are far less exact than this

Types = dict[str, str | None]  # by matrix. None leaves one as it is.


def projection_keys(layer: ExpertLayer) -> list[str]:
    return [f"{layer.name}.experts.{name}" for name in PROJECTIONS]


def as_weights(packed: Tensor, format: str, like: Tensor) -> Tensor:
    return QuantizedTensor(packed, format, like.shape[-1], like.dtype)


@dataclass(frozen=True)
class GGUFSpace:
    """The candidates for a model, and their exact sizes. It reads no weights."""

    source: SavedModel
    request: GGUFSearch

    @cached_property
    def parent(self) -> nn.Module:
        return self.source.meta_model()

    def _planned(self, model: nn.Module) -> GGUFPlan:
        with warnings.catch_warnings(action="ignore"):  # they would be about a file that is never written
            return planned(self.source, model, mtp_type=self.request.mtp_type)

    @cached_property
    def _whole_bytes(self) -> int:
        with warnings.catch_warnings(action="ignore"):
            return planned(self.source, self.parent).bytes

    @cached_property
    def budget(self) -> int:
        return self.request.limit(self._whole_bytes)

    @cached_property
    def _quantizable(self) -> Collection[str]:
        return self._planned(self.parent).quantizable

    def dense_weights(self, model: nn.Module) -> list[DenseWeight]:
        return [
            weight for weight in dense_weights(model) if not set(weight.names).isdisjoint(self._quantizable)
        ]

    def sites(self) -> Sites:
        layers = expert_layers(self.parent)
        owners = [owner for weight in self.dense_weights(self.parent) for owner in weight.owners]
        always = [*(f"{layer.name}.experts" for layer in layers), *owners]
        return Sites(always, [*always, *(layer.name for layer in layers if runs_alone(layer))])

    @cached_property
    def shapes(self) -> list[ExpertShape]:
        """List the shapes that the experts may have, the parent's first."""
        layers = expert_layers(self.parent)
        whole = ExpertShape.of(first := layers[0])
        counts = {share_of(whole.num_experts, share, first.groups) for share in EXPERT_SHARES}
        unit = None if first.is_packed and not self._is_narrowable(first) else gguf_width_unit(layers)
        widths = {share_of(whole.d_hidden, share, unit) for share in _WIDTH_SHARES[1:]} if unit else set()
        counts = {
            count
            for count in counts
            if first.fewest_experts <= count < whole.num_experts and runs_alone(first)
        }
        widths -= {0, whole.d_hidden}
        sizes = {
            name: [
                size for size in sorted(values)[::-1] if self._is_held(whole.model_copy(update={name: size}))
            ]
            for name, values in (("num_experts", counts), ("d_hidden", widths))
        }
        pairs = product([whole.num_experts, *sizes["num_experts"]], [whole.d_hidden, *sizes["d_hidden"]])
        return [ExpertShape(num_experts=count, d_hidden=width, top_k=whole.top_k) for count, width in pairs]

    @staticmethod
    def _is_narrowable(layer: ExpertLayer) -> bool:
        return all(format in BLOCK_FORMATS for format in layer.formats.values())

    def _is_held(self, shape: ExpertShape) -> bool:
        try:
            return bool(self.size_of(shape, {}))
        except ValueError:
            return False

    def sizes(self, shape: ExpertShape) -> dict[str, dict[str | None, int]]:
        """List each matrix's possible types, with their bytes."""
        return {key: dict(_sizes(*matrix)) for key, matrix in self._matrices(shape)}

    def _matrices(
        self, shape: ExpertShape
    ) -> Iterator[tuple[str, tuple[Tensor, torch.Size, Collection[str]]]]:
        for weight in self._meta_dense:
            yield weight.names[0], (weight.tensor, weight.tensor.shape, self.request.dense)
        for layer, (gate, up, down) in self._meta_projections:
            count, width, d_model = shape.num_experts, shape.d_hidden, down.shape[1]
            shapes = ((count, width, d_model), (count, width, d_model), (count, d_model, width))
            for key, weights, size in zip(projection_keys(layer), (gate, up, down), shapes, strict=True):
                yield key, (weights, torch.Size(size), self.request.experts)

    @cached_property
    def _meta_dense(self) -> list[DenseWeight]:
        return self.dense_weights(self.parent)

    @cached_property
    def _meta_projections(self) -> list[tuple[ExpertLayer, tuple[Tensor, Tensor, Tensor]]]:
        return [(layer, projections_of(layer.bank.module)) for layer in expert_layers(self.parent)]

    def size_of(self, shape: ExpertShape, types: Types) -> int:
        """Count the exact bytes of the file."""
        result = on_meta(self.parent)
        for layer in expert_layers(result):
            block = copied((layer := shape.applied_to(layer)).block)
            keys, bank = projection_keys(layer), block.get_submodule("experts")
            if any(map(types.get, keys)):
                set_projections(bank, *map(_unfilled, projections_of(bank), map(types.get, keys)))
            result.set_submodule(layer.name, block)
        for weight in self.dense_weights(result):
            put(result, weight.names, _unfilled(weight.tensor, types.get(weight.names[0])))
        return self._planned(result).bytes

    def smallest(self, shape: ExpertShape) -> Types:
        return {key: min(sizes, key=sizes.__getitem__) for key, sizes in self.sizes(shape).items()}

    def check(self) -> None:
        whole = self._whole_bytes
        if self.budget >= whole:
            raise ValueError(
                f"the model is within its budget already, with {whole:,} bytes: `turnout export` writes it"
            )
        if self.budget < (smallest := self.size_of(self.shapes[-1], self.smallest(self.shapes[-1]))):
            raise ValueError(
                f"--budget is {self.budget:,}, but the smallest possible is {smallest:,} bytes "
                f"({in_bytes(smallest)}), {smallest / whole:.1%} of what the model has"
            )

    def room(self, shape: ExpertShape) -> int:
        """Count the bytes that the budget leaves for the matrices, beside the metadata and the norms."""
        types, sizes = self.smallest(shape), self.sizes(shape)
        return self.budget - self.size_of(shape, types) + sum(sizes[key][types[key]] for key in types)

    def best_types(
        self, shape: ExpertShape, noise: Mapping[str, Noise], room: int
    ) -> tuple[Types, float] | None:
        """Choose the types with the least estimated KL within `room` bytes. Return them with that KL."""
        sizes = self.sizes(shape)
        present = {key: _format_of(matrix[0]) for key, matrix in self._matrices(shape)}
        losses = [
            [noise[key].kl(format) if format else noise[key].of_inputs(present[key]) for format in formats]
            for key, formats in sizes.items()
        ]
        if sum(min(formats.values()) for formats in sizes.values()) > room:
            return None
        chosen = solve(
            losses, [[[size] for size in formats.values()] for formats in sizes.values()], [room], _GAP
        )
        if chosen is None:
            return None
        types = {key: list(formats)[pick] for (key, formats), pick in zip(sizes.items(), chosen, strict=True)}
        return types, sum(loss[pick] for loss, pick in zip(losses, chosen, strict=True))


def _format_of(weights: Tensor) -> str | None:
    return getattr(weights.matrix if isinstance(weights, Reordered) else weights, "format", None)


def _sizes(weights: Tensor, shape: torch.Size, allowed: Collection[str]) -> Iterator[tuple[str | None, int]]:
    """Yield the types for a matrix pruned to `shape`. None comes first, if it may stay as it is."""
    present = stored_bytes(weights) * shape.numel() // weights.numel()
    sizes = {
        format: shape[:-1].numel() * BLOCK_FORMATS[format].row_bytes(shape[-1])
        for format in allowed
        if shape[-1] % GRIDS[format].block == 0
    }
    is_in_blocks = block_values(_format_of(weights) or "F32") > 1
    # An expert's gate and up projections must both be packed, or neither.
    if not sizes or is_in_blocks or (weights.dim() == 2 and not isinstance(weights, PackedWeights)):
        yield None, present
    yield from ((format, size) for format, size in sizes.items() if not is_in_blocks or size < present)


def _unfilled(weights: Tensor, format: str | None) -> Tensor:
    return unfilled(weights, format) if format else weights
