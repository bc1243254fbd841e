"""Quantising a layer's experts or a dense weight to one format: below 8 bits with GPTQ, else to nearest."""

from collections.abc import Iterator
from typing import Literal, TypeGuard, get_args

import torch
from torch import Tensor, nn

from turnout.compress.calibration import Calibration
from turnout.compress.gptq import (
    dense_hessian,
    expert_hessians,
    lower_factor,
    rounded_experts,
    rounded_matrix,
    rounded_to_gguf,
)
from turnout.compress.saliency import routed_rows
from turnout.formats.layouts import WeightFormat, layout_of
from turnout.formats.quantized import PackedWeights, QuantizedTensor, quantize, stored_bytes
from turnout.formats.rearranged import rows_of
from turnout.surgery.experts import ExpertLayer
from turnout.surgery.quantize import DenseWeight

Format = Literal[WeightFormat, "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q4_0", "Q5_0", "Q8_0"]
GPTQ_FORMATS = ("int4", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q4_0", "Q5_0")
_VALUES_AT_ONCE = 1 << 23


def quantized_layer(layer: ExpertLayer, format: Format, calibration: Calibration) -> ExpertLayer:
    if format not in GPTQ_FORMATS:
        return layer.with_matrices(*(_to_nearest(w, format) for w in (layer.bank.w_in, layer.bank.w_out)))
    if not layer.is_packed:
        # Sorting the hidden units keeps the function, and makes W_out's columns that share a scale alike.
        norms = torch.stack([matrix.float().norm(dim=0) for matrix in layer.bank.w_out])
        layer = layer.with_channels(norms.argsort(dim=1, descending=True, stable=True))
    bank, rows = layer.bank, routed_rows(layer, calibration)
    if format == "int4":
        return layer.with_matrices(*rounded_experts(bank, *rows))
    matrices, pieces = (bank.w_in, bank.w_out), (list[Tensor](), list[Tensor]())
    for chunk, *hessians in expert_hessians(bank, *rows):
        for weights, hessian, own in zip(matrices, hessians, pieces, strict=True):
            if is_worth_rounding(weights, format):
                own.append(rounded_to_gguf(weights[chunk], lower_factor(hessian), format))
    return layer.with_matrices(*(_like(w, own, format) for w, own in zip(matrices, pieces, strict=True)))


def quantized_weight(
    model: nn.Module, weight: DenseWeight, format: Format, calibration: Calibration
) -> Tensor:
    if not (takes_gptq(model, weight, format) and (rows := calibration.rows(weight.owners[0]))):
        return _to_nearest(weight.tensor, format)
    if format == "int4":
        return rounded_matrix(weight.tensor, rows[0])
    return _in_gguf_type(weight.tensor, lower_factor(dense_hessian(rows[0])), format)


def takes_gptq(model: nn.Module, weight: DenseWeight, format: Format) -> bool:
    """Whether a weight is rounded by GPTQ. On a head, that would spoil the embedding tied to it."""
    is_linear = len(weight.owners) == 1 and isinstance(model.get_submodule(weight.owners[0]), nn.Linear)
    return is_linear and format in GPTQ_FORMATS


def is_worth_rounding(weights: Tensor, format: Format) -> bool:
    """Whether to quantise these weights. Packed ones keep their bytes, unless the format takes fewer."""
    if not isinstance(weights, PackedWeights):
        return True
    return weights.shape[:-1].numel() * layout_of(format).row_bytes(weights.shape[-1]) < stored_bytes(weights)


def _is_turnout_format(format: Format) -> TypeGuard[WeightFormat]:
    return format in get_args(WeightFormat)


def _to_nearest(weights: Tensor, format: Format) -> Tensor:
    if not is_worth_rounding(weights, format):
        return weights
    return quantize(weights, format) if _is_turnout_format(format) else _in_gguf_type(weights, None, format)


def _in_gguf_type(weights: Tensor, factor: Tensor | None, format: str) -> Tensor:
    return _like(weights, [rounded_to_gguf(rows[None], factor, format)[0] for rows in _rows(weights)], format)


def _rows(weights: Tensor) -> Iterator[Tensor]:
    """Yield the rows of a matrix or a stack, a few at a time. Packed ones stay packed."""
    if weights.dim() > 2:
        yield from (weights[expert] for expert in range(len(weights)))
    else:
        step = max(1, _VALUES_AT_ONCE // weights.shape[1])
        yield from (rows_of(weights, slice(start, start + step)) for start in range(0, len(weights), step))


def _like(weights: Tensor, pieces: list[Tensor], format: str) -> Tensor:
    if not pieces:
        return weights
    packed = torch.cat(pieces).view(*weights.shape[:-1], -1)
    return QuantizedTensor(packed, format, weights.shape[-1], weights.dtype)
