"""The grouped GEMM on quantised weights, as a torch custom op. Gradients reach the rows and the bias."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from turnout._torch_internals import count_flops
from turnout.formats.foreign import GateAndUp
from turnout.formats.layouts import Activations
from turnout.formats.quantized import QuantizedTensor
from turnout.formats.rearranged import Interleaved
from turnout.kernels.backend import BACKENDS
from turnout.kernels.flops import packed_flops
from turnout.kernels.gemm import check_linear, grouped_sum


def quantized_linear(
    rows: Tensor, weights: Tensor, bias: Tensor | None, ends: Tensor, backend: str
) -> Tensor:
    """Run `grouped_linear` on packed weights, without keeping a dequantised copy for backward."""
    if isinstance(weights, GateAndUp):
        gate_bias, up_bias = (None, None) if bias is None else bias.chunk(2, -1)
        gate = quantized_linear(rows, weights.gate, gate_bias, ends, backend)
        return torch.cat([gate, quantized_linear(rows, weights.up, up_bias, ends, backend)], -1)
    if isinstance(weights, Interleaved):
        biases = (None, None) if bias is None else (bias[..., ::2], bias[..., 1::2])
        halves = zip((weights.first, weights.second), biases, strict=True)
        return torch.stack([quantized_linear(rows, *half, ends, backend) for half in halves], -1).flatten(-2)
    assert isinstance(weights, QuantizedTensor)
    operands = (rows, weights.packed, weights.scales, bias, ends, backend)
    encoding = (weights.format, weights.width, weights.activations, weights.block_shape)
    return _packed_linear(*operands, *encoding, weights.is_transposed)


@torch.library.custom_op("turnout::packed_linear", mutates_args=())
def _packed_linear(
    rows: Tensor,
    packed: Tensor,
    scales: Tensor | None,
    bias: Tensor | None,
    ends: Tensor,
    backend: str,
    format: str,
    width: int,
    activations: str,
    block_shape: Sequence[int],
    is_transposed: bool,
) -> Tensor:
    rounding, (block_rows, block_columns) = cast(Activations, activations), block_shape
    weights = QuantizedTensor(
        packed, format, width, rows.dtype, is_transposed, rounding, (block_rows, block_columns), scales
    )
    check_linear(rows, weights, bias, ends)
    return BACKENDS[backend].kernels(rows).packed_linear(rows, weights, bias, ends.contiguous())


@_packed_linear.register_fake
def _(rows: Tensor, packed: Tensor, *rest: Any) -> Tensor:
    *_, width, _activations, _block_shape, is_transposed = rest
    return rows.new_empty(rows.shape[0], width if is_transposed else packed.shape[1])


def _save_operands(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _rows, packed, scales, _bias, ends, ctx.backend, *encoding = inputs
    ctx.format, ctx.width, _activations, ctx.block_shape, ctx.is_transposed = encoding
    ctx.save_for_backward(packed, scales, ends)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    packed, scales, ends = ctx.saved_tensors
    needs_rows, _, _, needs_bias, *others = ctx.needs_input_grad
    grad, groups = grad.contiguous(), (ends, ctx.backend)
    transposed = (ctx.format, ctx.width, "exact", ctx.block_shape, not ctx.is_transposed)
    grad_rows = _packed_linear(grad, packed, scales, None, *groups, *transposed) if needs_rows else None
    grad_bias = grouped_sum(grad, *groups) if needs_bias else None
    return grad_rows, None, None, grad_bias, *[None] * len(others)


_packed_linear.register_autograd(_backward, setup_context=_save_operands)
count_flops(_packed_linear, packed_flops)
