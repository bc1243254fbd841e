"""The `triton` back end's entry points, which mirror `native_calls`. The inputs have been checked."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from turnout.formats.foreign import GateAndUp
from turnout.formats.quantized import PackedWeights, QuantizedTensor
from turnout.kernels.activations import ACTIVATIONS
from turnout.kernels.gpu import linear as gemm
from turnout.kernels.gpu import packed
from turnout.kernels.gpu.hidden import hidden_gradients, hidden_units
from turnout.kernels.gpu.linear import combine
from turnout.kernels.gpu.pairs import Pairs, Tiles, cut_into_tiles, sort_pairs
from turnout.routing.routing import NO_EXPERT, check_expert_range


def forward(
    x: Tensor,
    experts: Tensor,
    gates: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    b_in: Tensor | None,
    b_out: Tensor | None,
    activation: str,
    preactivations: Tensor | None = None,
) -> Tensor:
    """Return the experts' output y, and fill `preactivations` if it is given."""
    if not experts.numel():
        return x.new_zeros(x.shape)
    if experts.is_cpu:  # the interpreter skips the kernels' assertion
        check_expert_range(experts, len(w_in))
    with _on_device_of(x):
        pairs = sort_pairs(experts, len(w_in), x.dtype)
        if isinstance(w_in, PackedWeights):  # only for inference, so nothing keeps the pre-activations
            hidden = ACTIVATIONS[activation](_packed_preactivations(x, pairs, w_in, b_in))
        else:
            hidden = hidden_units(x.contiguous(), pairs, w_in, b_in, activation, preactivations)
        outputs = _linear(hidden, w_out, b_out, pairs.tiles)
        return combine(outputs, pairs.rows, gates.contiguous(), len(x))


def _packed_preactivations(x: Tensor, pairs: Pairs, w_in: Tensor, b_in: Tensor | None) -> Tensor:
    parts: Sequence[Any] = (w_in.gate, w_in.up) if isinstance(w_in, GateAndUp) else (w_in,)
    preactivations = x.new_empty(len(pairs.tokens), w_in.shape[1])
    biases = [None] * len(parts) if b_in is None else b_in.chunk(len(parts), 1)
    for part, bias, out in zip(parts, biases, preactivations.chunk(len(parts), 1), strict=True):
        packed.linear(x, part, bias, pairs.tiles, gathered_by=pairs.tokens, out=out)
    return preactivations


def _linear(rows: Tensor, weights: Tensor, bias: Tensor | None, tiles: Tiles) -> Tensor:
    if isinstance(weights, QuantizedTensor):
        return packed.linear(rows, weights, bias, tiles)
    return gemm.linear(rows, weights, bias, tiles)


def backward(
    grad_y: Tensor,
    preactivations: Tensor,
    x: Tensor,
    experts: Tensor,
    gates: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    b_in: Tensor | None,
    b_out: Tensor | None,
    activation: str,
    wanted: Sequence[bool],
) -> list[Tensor]:
    """Return those gradients of (x, gates, w_in, w_out, b_in, b_out) that are wanted."""
    inputs = {"x": x, "gates": gates, "w_in": w_in, "w_out": w_out, "b_in": b_in, "b_out": b_out}
    asked = {
        name: t for (name, t), want in zip(inputs.items(), wanted, strict=True) if want and t is not None
    }
    if not experts.numel():
        return [like.new_zeros(like.shape) for like in asked.values()]
    grad_y, gates, grads = grad_y.contiguous(), gates.contiguous(), {}
    with _on_device_of(x):
        pairs = sort_pairs(experts, len(w_in), x.dtype)
        grad_h, gated_hidden, grad_gates = hidden_gradients(
            grad_y, preactivations.contiguous(), pairs, gates, w_out, activation
        )
        # This has the largest scratch tensor, which is free again before the weights' gradients need memory.
        if "x" in asked:
            grads["x"] = combine(gemm.linear(grad_h, w_in.mT, None, pairs.tiles), pairs.rows, None, len(x))
        if "w_out" in asked:
            grads["w_out"] = gemm.outer(grad_y, gated_hidden, pairs.ends, left_rows=pairs.tokens)
        del gated_hidden
        if "w_in" in asked:
            grads["w_in"] = gemm.outer(grad_h, x, pairs.ends, right_rows=pairs.tokens)
        if "b_in" in asked:
            grads["b_in"] = gemm.outer(grad_h, x.new_ones(len(grad_h), 1), pairs.ends)[..., 0]
        if "b_out" in asked:
            slots = pairs.slots.clamp(0, gates.numel() - 1)  # those after the last group hold anything
            by_row = gates.view(-1, 1)[slots].to(x.dtype)
            grads["b_out"] = gemm.outer(grad_y, by_row, pairs.ends, left_rows=pairs.tokens)[..., 0]
    if "gates" in asked:
        if b_out is not None:
            # `out` keeps autocast off.
            by_expert = torch.mm(grad_y, b_out.T, out=x.new_empty(len(x), len(b_out)))
            grad_gates += by_expert.gather(1, experts.clamp(min=0)).masked_fill(experts == NO_EXPERT, 0)
        grads["gates"] = grad_gates.to(gates.dtype)
    return [grads[name] for name in asked]


def linear(rows: Tensor, weights: Tensor, bias: Tensor | None, ends: Tensor) -> Tensor:
    """Run the grouped GEMM. Rows after the last group give zeros."""
    with _on_device_of(rows):
        out = _linear(rows, weights, bias, cut_into_tiles(ends, len(rows), rows.dtype))
    return out.masked_fill_(torch.arange(len(rows), device=rows.device)[:, None] >= ends[-1], 0)


packed_linear = linear


def outer(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    with _on_device_of(left):
        return gemm.outer(left, right, ends)


def _on_device_of(tensor: Tensor) -> torch.cuda.device:
    """Make this tensor's device current: Triton launches there, wherever its arguments are."""
    return torch.cuda.device(tensor.get_device())
