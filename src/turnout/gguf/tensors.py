"""Plans the GGUF tensors of a transformers model: their names, types and shapes, and how to produce them."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from turnout.formats.layouts import FLOAT_FORMATS
from turnout.formats.quantized import PackedWeights, QuantizedTensor
from turnout.formats.rearranged import KeysAndValues, Reordered
from turnout.gguf.container import Planned, Stored
from turnout.gguf.encoding import FLOAT_TYPES, REQUANTIZED, block_values, encoded, packed_type
from turnout.gguf.families import Family
from turnout.gguf.names import Link, file_shapes, link
from turnout.gguf.reading import GGUFModel
from turnout.gguf.tokenizer import metadata_of
from turnout.hf.experts import gate_and_up_rows, projections_of
from turnout.model.tensors import saved_tensors


@dataclass(frozen=True, eq=False)
class Parent:
    """Where a model comes from.

    Attributes:
        structure: its config's model, on the meta device.
        tokenizer: transformers'.
        tensors: those of its transformers files, mapped, for what loading them drops or rounds.
    """

    name: str
    structure: Any
    tokenizer: Any
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    gguf: GGUFModel | None = None

    @cached_property
    def vocabulary(self) -> dict[str, Any]:
        config = self.structure.config.get_text_config()
        return {} if self.gguf else metadata_of(self.tokenizer, config.vocab_size, config)


@dataclass
class TensorPlanner:
    """Plans the tensors that the model holds."""

    parent: Parent
    model: Any
    family: Family
    config: Any
    kept: Mapping[str, Tensor]
    dtype: torch.dtype | None
    quantizable: list[str] = field(default_factory=list)

    @property
    def embedding_dtype(self) -> torch.dtype:
        return self.model.get_input_embeddings().weight.dtype

    @cached_property
    def _stored(self) -> dict[str, Stored]:
        """A GGUF parent's tensors, with the fused ones split."""
        located = self.parent.gguf.located(self.parent.structure) if self.parent.gguf else []
        return {
            name: part for _, found, parts in located for name, part in zip(found.parts, parts, strict=True)
        }

    def tensors(self) -> list[Planned]:
        state, before = self.model.state_dict(), self.parent.structure.state_dict()
        result: list[Planned] = []
        if lacking := [name for name in before if name not in state]:
            raise ValueError(f"{lacking[0]} was removed, and llama.cpp needs it")
        for names, tensor in saved_tensors(self.model):
            if names[0].startswith("model.visual."):
                continue
            keeps_tie = not self.family.needs_head or self.parent.gguf
            for name in names[:1] if keeps_tie else names:
                if not (found := link(self.family, self.config, name, tensor.dim(), self._stored)):
                    raise ValueError(f"llama.cpp has no place for {name}")
                is_pruned = (
                    ".experts." in name or "ffn_gate_inp." in found.parts[0] or "probs" in found.parts[0]
                )
                if not is_pruned and tensor.shape != before[name].shape:
                    raise ValueError(f"{name} was pruned, which llama.cpp's metadata cannot describe")
                plan = {"values": self._values, "matrix": self._matrix, "experts": self._experts}[found.kind]
                result += plan(found, tensor.detach())
        return result

    def _experts(self, found: Link, _: Tensor) -> Iterator[Planned]:
        *gate_up, down = projections_of(self.model.get_submodule(found.name.rpartition(".")[0]))
        self.quantizable.append(found.name)
        for name, weights in zip(found.parts, gate_up if len(found.parts) == 2 else [down], strict=True):
            type = self._type(name, weights)
            yield Planned(name, type, tuple(weights.shape), partial(_stacked, weights, type))

    def _matrix(self, found: Link, weights: Tensor) -> Iterator[Planned]:
        if len(found.parts) == 2:
            yield from self._keys_and_values(found, weights)
            return
        (name,), (order, axis) = found.parts, found.order or (None, 0)
        if axis == 0:
            self.quantizable.append(found.name)
        if (
            isinstance(weights, Reordered)
            and order is not None
            and torch.equal(weights.order, order.argsort())
        ):
            weights, order = weights.matrix, None
        type = self._type(name, weights)
        produce: Callable[[], Iterable[Tensor]] = partial(encoded, weights, type, order)
        if order is not None and axis == 1:
            if self.config.linear_value_head_dim % block_values(type):  # whole blocks must move
                type = self._float_type(name, weights)
            produce = partial(_with_columns, weights, type, order)
        yield Planned(name, type, tuple(weights.shape), produce)

    def _keys_and_values(self, found: Link, weights: Tensor) -> Iterator[Planned]:
        shapes = file_shapes(found, tuple(weights.shape), self.config)
        for index, (name, shape) in enumerate(zip(found.parts, shapes, strict=True)):
            if isinstance(weights, KeysAndValues):
                part = (weights.first, weights.second)[index]
                yield Planned(name, type := self._type(name, part), shape, partial(_stacked, part, type))
            else:
                type = self._float_type(name, weights)
                yield Planned(name, type, shape, partial(self._split_heads, weights, index, type))

    def _split_heads(self, weights: Tensor, index: int, type: str) -> Iterator[Tensor]:
        heads = weights.float().unflatten(0, (self.config.num_attention_heads, -1))
        keys, values = heads.tensor_split([self.config.qk_nope_head_dim], 1)
        return _stacked(values if index else keys.mT, type)

    def _type(self, name: str, weights: Tensor) -> str:
        type = packed_type(weights)
        if isinstance(weights, QuantizedTensor) and weights.format in REQUANTIZED:
            instead = type or "16 bits"
            warnings.warn(f"GGUF has no {weights.format}, so such weights become {instead}", stacklevel=1)
        if type and not (self.dtype and type in FLOAT_FORMATS):
            return type
        return self._float_type(name, weights)

    def _float_type(self, name: str, weights: Tensor) -> str:
        if self.dtype:
            return FLOAT_TYPES[self.dtype]
        if name in self._stored and self._stored[name].type in FLOAT_FORMATS:
            return self._stored[name].type
        was_quantized = isinstance(weights, PackedWeights) or name in self._stored
        return "F16" if was_quantized else FLOAT_TYPES[weights.dtype]

    def _values(self, found: Link, values: Tensor) -> Iterator[Planned]:
        shapes = file_shapes(found, tuple(values.shape), self.config)
        for index, (name, shape) in enumerate(zip(found.parts, shapes, strict=True)):
            old = self._stored.get(name)
            type = old.type if old and old.type in FLOAT_FORMATS else "F32"
            in_file = self.parent.gguf.file.tensors.get(name) if self.parent.gguf else None
            shape = in_file.shape if old and in_file and old.shape == shape else shape
            yield Planned(name, type, shape, partial(self._small, found, values, index, type))

    def _small(self, found: Link, values: Tensor, index: int, type: str) -> Iterable[Tensor]:
        """Produce a small tensor. If loading has only rounded it, the parent's exact values are written."""
        values = values.cpu()
        if self.parent.gguf:
            stored = [self._stored[part] for part in found.parts]
            stored = [part._replace(data=self._of_kept(found, part)) for part in stored]
            if _rounds_to(self.parent.gguf.values(found, stored), values) and stored[index].type == type:
                return [stored[index].data]
        else:
            names = (found.name, found.name.replace("model.", "model.language_model.", 1))
            for old in (self.parent.tensors[name] for name in names if name in self.parent.tensors):
                old = old if old.shape == values.shape else self._pruned(found, old)
                values = old if _rounds_to(old, values) else values
        values = self.family.to_file(found.inner, values.float())
        values = values[found.order[0]] if found.order else values
        if len(found.parts) == 2:
            experts = self.model.get_submodule(found.name.rpartition(".")[0])
            values = values[:, gate_and_up_rows(experts, values.shape[1] // 2)[index]]
        return encoded(values.reshape(len(values), -1), type)

    def _of_kept(self, found: Link, part: Stored) -> Tensor:
        if not any(kind in found.parts[0] for kind in ("ffn_gate_inp.", "exp_probs_b", "_exps.")):
            return part.data
        rows = self._pruned(found, part.data.view(part.shape[0], -1))
        return rows.flatten() if len(part.shape) == 1 else rows

    def _pruned(self, found: Link, old: Tensor) -> Tensor:
        kept = next((kept for layer, kept in self.kept.items() if found.name.startswith(f"{layer}.")), None)
        return old if kept is None or kept.max() >= len(old) else old[kept.cpu()]


def _rounds_to(old: Tensor, new: Tensor) -> bool:
    return old.numel() == new.numel() and torch.equal(old.to(new.dtype).flatten(), new.flatten())


def _stacked(matrices: Tensor, type: str) -> Iterator[Tensor]:
    """Yield one piece for each matrix."""
    for index in range(len(matrices)):
        pieces = list(encoded(matrices[index], type))
        yield torch.cat(pieces) if pieces[1:] else pieces[0]


def _with_columns(weights: Tensor, type: str, order: Tensor) -> Iterator[Tensor]:
    blocks = order[:: block_values(type)] // block_values(type)
    return (rows.unflatten(1, (len(blocks), -1))[:, blocks] for rows in encoded(weights, type))
