"""`GGUFModel`: a GGUF file as a transformers config, and as packed, memory-mapped weights for its model."""

import warnings
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch
from gguf import GGMLQuantizationType, quants
from torch import Tensor, nn
from transformers import AutoConfig

from turnout.formats.layouts import FLOAT_FORMATS, LAYOUTS, Activations, Layout, activations_for
from turnout.formats.quantized import QuantizedTensor
from turnout.formats.rearranged import KeysAndValues, Reordered
from turnout.gguf.container import GGUFFile, Stored, row_bytes
from turnout.gguf.families import TITLES, Family, family_in
from turnout.gguf.names import Link, file_shapes, link, parts_of_fused
from turnout.gguf.settings import Settings
from turnout.hf.experts import set_projections
from turnout.hf.quiet import quietly
from turnout.model.tensors import put, saved_tensors

_NOT_MODELS = {
    "adapter": "a LoRA adapter, not a model: pass its PEFT folder, or merge it with llama-export-lora",
    "imatrix": "an imatrix, not a model: `turnout score` reads its counts",
    "mmproj": "a vision or audio encoder (mmproj), not a language model: pass the model's main file",
}


@dataclass(frozen=True, eq=False)
class GGUFModel:
    file: GGUFFile
    family: Family
    config: Any

    @classmethod
    def open(cls, path: str | Path) -> Self:
        """Read the header, and refuse a file that is no MoE model of a known family."""
        file = GGUFFile.open(path)
        architecture = str(file.metadata.get("general.architecture", ""))
        kind = "mmproj" if architecture == "clip" else str(file.metadata.get("general.type"))
        if kind in _NOT_MODELS:
            raise ValueError(f"{path} is {_NOT_MODELS[kind]}")
        if not architecture:
            raise ValueError(f"{path} is not a model: it names no general.architecture")
        settings = Settings(file, architecture)
        if not file.metadata.get(f"{architecture}.expert_count"):
            raise ValueError(f"{path} is a dense {architecture:.40} model: it has no MoE layers")
        if not (family := family_in(architecture, settings)):
            raise ValueError(
                f"{path} is a {architecture:.40} model, and Turnout reads GGUF files of {TITLES}: "
                "use the model's transformers folder"
            )
        if len(embedding := settings.shapes.get("token_embd.weight", ())) != 2 or 0 in embedding:
            raise ValueError(f"{path} lacks the matrix token_embd.weight: convert the model again")
        arguments = family.read(settings) | {"vocab_size": embedding[0]}
        settings.check_all_read()
        for role in ("bos", "eos"):
            token = file.metadata.get(f"tokenizer.ggml.{role}_token_id")
            arguments[f"{role}_token_id"] = token if token in range(embedding[0]) else None
        with quietly(f"cannot use the metadata of {path}"):
            return cls(file, family, AutoConfig.for_model(family.model_type, **arguments, pad_token_id=None))

    @cached_property
    def mtp_tensors(self) -> dict[str, Stored]:
        """The tensors of the multi-token prediction (MTP) layers, which the model does not load."""
        blocks = Settings(self.file, self.family.architecture).size("block_count")
        layers = tuple(f"blk.{n}." for n in range(self.config.num_hidden_layers, blocks))
        return {name: tensor for name, tensor in self.file.tensors.items() if name.startswith(layers)}

    def located(self, model: nn.Module) -> list[tuple[list[str], Link, list[Stored]]]:
        """Find the model's tensors in the file. Raise if any is missing, misshapen or left over."""
        path, links = self.file.paths[0], []
        shapes: dict[str, tuple[int, ...]] = {}
        for names, tensor in saved_tensors(model):
            found = link(self.family, self.config, names[0], tensor.dim(), self.file.tensors)
            assert found, names
            is_turned = found.kind == "experts" and _owner(model, found).is_transposed
            wanted = file_shapes(found, tuple(tensor.mT.shape if is_turned else tensor.shape), self.config)
            shapes |= dict(zip(found.parts, wanted, strict=True))
            links.append((names, found))
        tensors: dict[str, Stored] = {}
        for name, stored in self.file.tensors.items():
            tensors |= {} if name in self.mtp_tensors else _unfused(name, stored, shapes)
        for name, shape in shapes.items():
            if name not in tensors:
                raise ValueError(f"{path} lacks the tensor {name}: convert the model again")
            if _without_leading_ones(tensors[name].shape) != _without_leading_ones(shape):
                sizes = f"{name} is {list(tensors[name].shape)}, and its metadata says {list(shape)}"
                raise ValueError(f"{path} is damaged: {sizes}. Download or convert it again")
            _check_readable(path, name, type := tensors[name].type)
            tensors[name] = Stored(type, shape, tensors[name].data.view(*shape[:-1], -1))
        if extra := sorted(tensors.keys() - shapes.keys()):
            raise ValueError(
                f"{path} holds {extra[0]}, which Turnout's {self.family.title} does not implement: "
                "use the model's transformers folder"
            )
        return [(names, found, [tensors[part] for part in found.parts]) for names, found in links]

    def fill(self, model: nn.Module, activations: Activations, *, on_meta: bool = False) -> None:
        """Give a model on the meta device the file's weights. Only the small ones are read."""
        state, located = model.state_dict(), self.located(model)
        projections: dict[nn.Module, list[Tensor]] = {}
        for names, found, stored in located:
            like = state[names[0]]
            stored = [part._replace(data=part.data.to("meta")) for part in stored] if on_meta else stored
            if found.kind == "values":
                put(
                    model, names, like if on_meta else self.values(found, stored).to(like.dtype).view_as(like)
                )
                continue
            parts = [packed(part, like.dtype, activations) for part in stored]
            if found.kind == "experts":
                projections.setdefault(_owner(model, found), []).extend(parts)
            elif len(parts) == 2:
                put(model, names, KeysAndValues(*parts))
            elif found.order:
                put(model, names, Reordered(parts[0], found.order[0].argsort(), found.order[1] - 2))
            else:
                put(model, names, _plain_if_possible(parts[0]))
        for module, (gate, up, down) in projections.items():
            set_projections(module, gate, up, down)
        types = {part.type for _, _, stored in located for part in stored} - FLOAT_FORMATS.keys()
        if not on_meta and (slow := sorted(type for type in types if not LAYOUTS[type].has_kernel)):
            warnings.warn(
                f"Turnout has no kernel for {', '.join(slow)}, and unpacks such weights one expert at a "
                "time, which is slow. The K types, such as Q2_K, run packed",
                stacklevel=1,
            )

    def values(self, found: Link, stored: list[Stored]) -> Tensor:
        """Read a small tensor in float32, as the model has it."""
        parts = [LAYOUTS[part.type].unpack(part.data, part.shape[-1]).float() for part in stored]
        values = torch.stack(parts, -1).flatten(-2)  # only gpt-oss has two, and interleaves them
        values = values[found.order[0].argsort()] if found.order else values
        return self.family.from_file(found.inner, values)


def packed(stored: Stored, dtype: torch.dtype, activations: Activations = "exact") -> QuantizedTensor:
    activations = activations_for(stored.type, activations)
    return QuantizedTensor(stored.data, stored.type, stored.shape[-1], dtype, activations=activations)


def _plain_if_possible(weights: QuantizedTensor) -> Tensor:
    return (
        weights.packed.view(weights.dtype) if FLOAT_FORMATS.get(weights.format) == weights.dtype else weights
    )


def _owner(model: nn.Module, found: Link) -> Any:
    return model.get_submodule(found.name.rpartition(".")[0])


def _without_leading_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return _without_leading_ones(shape[1:]) if shape[:1] == (1,) else shape


def _unfused(name: str, stored: Stored, shapes: dict[str, tuple[int, ...]]) -> dict[str, Stored]:
    """Split a fused tensor into views of the parts that the model has."""
    parts = parts_of_fused(name)
    if name in shapes or not parts or not all(part in shapes for part in parts):
        return {name: stored}
    axis = int("_exps" in name)
    sizes = [shapes[part][axis] for part in parts]
    if stored.shape[axis : axis + 1] != (sum(sizes),):
        return dict.fromkeys(parts, stored)  # to be reported as misshapen
    is_vector = len(stored.shape) == axis + 1
    pieces = stored.data.split([row_bytes(stored.type, n) for n in sizes] if is_vector else sizes, axis)
    return {
        part: Stored(stored.type, (*stored.shape[:axis], size, *stored.shape[axis + 1 :]), data)
        for part, size, data in zip(parts, sizes, pieces, strict=True)
    }


def _check_readable(path: Path, name: str, type: str) -> None:
    if type not in LAYOUTS:
        raise ValueError(f"{path} holds {name} as {type}, which is no type for weights: take another file")


def _unpack_with_gguf(type: str, rows: Tensor, width: int) -> Tensor:
    if rows.is_meta or not rows.numel():
        return torch.empty(*rows.shape[:-1], width, device=rows.device)
    values = quants.dequantize(rows.cpu().contiguous().numpy(), GGMLQuantizationType[type])
    return torch.from_numpy(values).to(rows.device)


for _type in GGMLQuantizationType:
    if _type.name not in LAYOUTS and isinstance(getattr(quants, _type.name, None), type):
        _functions = (partial(row_bytes, _type.name), partial(_unpack_with_gguf, _type.name))
        LAYOUTS[_type.name] = Layout(*_functions, takes_int8_activations=False, has_kernel=False)
