"""Merging low-rank updates into a model's weights, quantised or not, one matrix at a time."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from turnout.formats.fp8 import BLOCK
from turnout.formats.layouts import FLOAT_FORMATS
from turnout.formats.quantized import PackedWeights, QuantizedTensor, stored_bytes, unfilled
from turnout.gguf.encoding import FLOAT_TYPES, encoded
from turnout.kernels.low_rank import LowRank
from turnout.model.tensors import put
from turnout.saved.spill import concatenated_on_disk, matrices_of
from turnout.surgery.experts import packed_parts


def merge(
    model: nn.Module, updates: Mapping[str, LowRank], scratch: Path | None, dtype: torch.dtype | None = None
) -> int:
    """Replace the model's weights by their sums with the updates, and return the bytes of those.

    Rounding a sum to its parent's 4 bits would give the parent again, since an update is smaller than a
    step. So quantised weights become Q8_0, or `dtype`. The results lie in temporary files in `scratch`.
    """
    size = 0
    for name, update in updates.items():
        owner = model.get_submodule(name.rpartition(".")[0])
        stored = model.get_parameter(name).detach()
        is_turned = stored.dim() == 3 and getattr(owner, "is_transposed", False)
        merged = _merged(stored.mT if is_turned else stored, update, scratch, dtype)
        put(model, [name], merged.mT if is_turned else merged)
        size += stored_bytes(merged)
    return size


def _merged(weights: Tensor, update: LowRank, scratch: Path | None, dtype: torch.dtype | None) -> Tensor:
    is_packed = isinstance(weights, PackedWeights)
    type = _type_for(weights, dtype) if is_packed else FLOAT_TYPES[weights.dtype]
    if weights.is_meta:
        return unfilled(weights, type) if is_packed else weights
    pieces = _encoded_sums(weights, update, type)
    rows = concatenated_on_disk(pieces, scratch) if scratch else torch.cat(list(pieces))
    packed = rows.view(*weights.shape[:-1], -1).to(weights.device)
    if not is_packed:
        return packed.view(weights.dtype)
    activations = "exact" if type in FLOAT_FORMATS else packed_parts(weights)[0].activations
    return QuantizedTensor(packed, type, weights.shape[-1], weights.dtype, False, activations)


def _type_for(weights: Tensor, dtype: torch.dtype | None) -> str:
    if dtype:
        return FLOAT_TYPES[dtype]
    if (format := packed_parts(weights)[0].format) in FLOAT_FORMATS:
        return format
    return "F16" if weights.shape[-1] % BLOCK else "Q8_0"


def _encoded_sums(weights: Tensor, update: LowRank, type: str) -> Iterator[Tensor]:
    for matrix, a, b in zip(matrices_of(weights), update.a, update.b, strict=True):
        values = matrix.to(torch.float32)
        values = values.dequantize() if isinstance(values, PackedWeights) else values
        yield from encoded(torch.addmm(values, b.to(values), a.to(values), alpha=update.scale), type)
