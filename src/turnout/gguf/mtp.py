"""Carries multi-token prediction (MTP) layers into a GGUF file, pruned to the model's sizes.

transformers does not run them, so weight magnitude decides what stays, as in `hf/mtp.py`.
"""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from turnout.formats.layouts import FLOAT_FORMATS
from turnout.formats.quantized import QuantizedTensor
from turnout.formats.rearranged import rows_of
from turnout.gguf.container import Planned
from turnout.gguf.encoding import block_values, encoded
from turnout.gguf.families import Family
from turnout.gguf.names import link
from turnout.gguf.reading import GGUFModel, packed
from turnout.hf.configs import sizes_of
from turnout.hf.mtp import largest
from turnout.surgery.changes import ExpertShape

Rows = tuple[str, Tensor | Sequence[Tensor]]  # a type, and a tensor or each expert's matrix
_EXPERT = re.compile(r"mlp\.experts\.(?:(\d+)\.)?(gate_up|gate|up|down)_proj(?:\.weight)?")
_PER_EXPERT = re.compile(r"_exps\.|ffn_gate_inp\.|exp_probs_b")


def from_gguf(parent: GGUFModel, shape: ExpertShape, groups: int) -> list[Planned]:
    """Plan a GGUF parent's MTP layers. What pruning leaves keeps its bytes."""
    is_pruned = sizes_of(parent.config) != (shape.num_experts, shape.d_hidden)
    layers: dict[str, dict[str, Rows]] = defaultdict(dict)
    result = []
    for name, stored in parent.mtp_tensors.items():
        if is_pruned and _PER_EXPERT.search(name):
            is_plain = stored.type in FLOAT_FORMATS
            weights = (
                stored.data.view(FLOAT_FORMATS[stored.type]) if is_plain else packed(stored, torch.float32)
            )
            layers[name.split(".")[1]][name] = (stored.type, weights)
        else:
            result.append(Planned(name, stored.type, stored.shape, partial(iter, [stored.data])))
    return result + [tensor for layer in layers.values() for tensor in _pruned(layer, shape, groups)]


def rounded(tensor: Planned, type: str | None) -> Planned:
    """Plan an unquantised matrix in `type`, by rounding to nearest. Other tensors stay as they are."""
    is_matrix = len(tensor.shape) > 1 and "gate_inp" not in tensor.name
    if not (type and is_matrix and tensor.type in FLOAT_FORMATS) or tensor.shape[-1] % block_values(type):
        return tensor

    def produce() -> Iterator[Tensor]:
        for piece in tensor.produce():
            yield from encoded(piece.view(FLOAT_FORMATS[tensor.type]).reshape(-1, tensor.shape[-1]), type)

    return Planned(tensor.name, type, tensor.shape, produce)


def is_in(tensors: Mapping[str, Tensor], config: Any) -> bool:
    return any(_place(name, config.num_hidden_layers) for name in tensors)


def from_transformers(
    tensors: Mapping[str, Tensor], family: Family, structure: Any, shape: ExpertShape, groups: int, type: str
) -> tuple[int, list[Planned]]:
    """Count and plan the MTP layers among a checkpoint's tensors. Quantised or unknown ones give none."""
    config = structure.config.get_text_config()
    layers: dict[int, dict[str, Rows]] = defaultdict(dict)
    experts: dict[tuple[int, str], dict[int, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items() if family.has_mtp else ():
        if not (place := _place(name, config.num_hidden_layers)):
            continue
        number, inner = place
        if tensor.dtype not in FLOAT_FORMATS.values():
            return 0, []
        if match := _EXPERT.fullmatch(inner):
            kinds = match[2].split("_")
            for kind, part in zip(kinds, tensor.chunk(len(kinds), -2), strict=True):
                experts[number, kind] |= {int(match[1]): part} if match[1] else dict(enumerate(part))
        elif not (found := link(family, config, f"model.layers.{number}.{inner}", tensor.dim())):
            return 0, []
        elif found.kind == "values":
            layers[number][found.parts[0]] = ("F32", family.to_file(inner, tensor.float()))
        else:
            layers[number][found.parts[0]] = (type, tensor)
    for (number, kind), matrices in experts.items():
        layers[number][f"blk.{number}.ffn_{kind}_exps.weight"] = (
            type,
            [matrices[n] for n in sorted(matrices)],
        )
    if not all(f"blk.{number}.ffn_down_exps.weight" in layer for number, layer in layers.items()):
        return 0, []
    return len(layers), [tensor for layer in layers.values() for tensor in _pruned(layer, shape, groups)]


def _place(name: str, depth: int) -> tuple[int, str] | None:
    """Return the layer that a checkpoint's tensor belongs to, and its name there, if that is an MTP layer."""
    if (match := re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name)) and int(match[1]) >= depth:
        return int(match[1]), match[2]
    if match := re.fullmatch(r"(?:model\.)?mtp\.layers\.(\d+)\.(.*)", name):
        return depth + int(match[1]), match[2]
    if match := re.fullmatch(r"(?:model\.)?mtp\.(.*)", name):
        return depth, match[1]
    return None


def _pruned(layer: dict[str, Rows], shape: ExpertShape, groups: int) -> Iterator[Planned]:
    """Plan one layer. Its experts are ranked only when it is written."""
    stacks = [weights for name, (_, weights) in layer.items() if "_exps." in name]
    down_type, down = next(rows for name, rows in layer.items() if "ffn_down_exps" in name)
    count, width = len(down), down[0].shape[1]
    block = 1 if shape.d_hidden % block_values(down_type) else block_values(down_type)
    if (count, width) != (shape.num_experts, shape.d_hidden):
        warnings.warn(
            "the MTP layer never runs in Turnout, so it is pruned by weight magnitude", stacklevel=1
        )

    @cache
    def kept() -> list[int]:
        if count == shape.num_experts:
            return list(range(count))
        scores = [sum(float(stack[n].float().square().sum()) for stack in stacks) for n in range(count)]
        chosen = largest(torch.tensor(scores).view(groups, -1), shape.num_experts // groups)
        return (chosen + torch.arange(groups)[:, None] * (count // groups)).flatten().tolist()

    @cache
    def blocks(expert: int) -> Tensor:
        return largest(down[expert].float().square().sum(0).view(-1, block).sum(1), shape.d_hidden // block)

    def produce(name: str, type: str, weights: Any) -> Iterator[Tensor]:
        if "_exps." not in name:
            weights = weights[kept()] if _PER_EXPERT.search(name) else weights
            yield from encoded(weights.reshape(len(weights), -1), type)
            return
        for expert in kept():
            matrix = weights[expert]
            if width != shape.d_hidden and weights is not down:
                units = (blocks(expert)[:, None] * block + torch.arange(block)).flatten()
                matrix = rows_of(matrix, torch.cat([units + n for n in range(0, len(matrix), width)]))
            elif width != shape.d_hidden and isinstance(matrix, QuantizedTensor) and block > 1:
                yield matrix.packed.unflatten(1, (width // block, -1))[:, blocks(expert)]
                continue
            elif width != shape.d_hidden:
                matrix = matrix[:, blocks(expert)]
            yield from encoded(matrix, type)

    for name, (type, weights) in layer.items():
        sizes = [shape.num_experts if _PER_EXPERT.search(name) else len(weights), *weights[0].shape]
        if weights is down:
            sizes[2], type = shape.d_hidden, "F16" if shape.d_hidden % block_values(type) else type
        elif "_exps." in name:
            sizes[1] = sizes[1] // width * shape.d_hidden
        yield Planned(name, type, tuple(sizes), partial(produce, name, type, weights))
