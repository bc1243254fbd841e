"""The FLOPs of Turnout's custom ops, for torch's `FlopCounterMode`.

They are those of the reference back end: two for each multiply-add of a matmul, and none for empty slots.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from turnout.routing.routing import NO_EXPERT


def forward_flops(x: Tensor, experts: Tensor, gates: Tensor, w_in: Tensor, w_out: Tensor, *_: Any) -> int:
    return 2 * _pairs(experts) * (w_in.shape[1:].numel() + w_out.shape[1:].numel())


def backward_flops(grad_y: Tensor, preactivations: Tensor, x: Tensor, experts: Tensor, *rest: Any) -> int:
    _gates, w_in, w_out, *_ = rest
    wanted: Sequence[bool] = rest[-1]
    wants_x, _, wants_w_in, wants_w_out, wants_b_in, _ = wanted
    wants_hidden = wants_x or wants_w_in or wants_b_in
    first, second = w_in.shape[1:].numel(), w_out.shape[1:].numel()
    return 2 * _pairs(experts) * (first * (wants_x + wants_w_in) + second * (wants_hidden + wants_w_out))


def linear_flops(rows: Tensor, weights: Tensor, bias: Tensor | None, ends: Tensor, *_: Any) -> int:
    return 2 * _grouped_rows(rows, ends) * weights.shape[1:].numel()


def packed_flops(rows: Tensor, packed: Tensor, scales: Any, bias: Any, ends: Tensor, *encoding: Any) -> int:
    _backend, _format, width, *_ = encoding
    return 2 * _grouped_rows(rows, ends) * packed.shape[1] * width


def outer_flops(
    left: Tensor, right: Tensor, ends: Tensor, backend: str, counted: Tensor | None = None
) -> int:
    return 2 * _grouped_rows(left, ends if counted is None else counted) * left.shape[1] * right.shape[1]


def _pairs(experts: Tensor) -> int:
    return int((experts != NO_EXPERT).sum()) if _has_values(experts) else experts.numel()


def _grouped_rows(rows: Tensor, ends: Tensor) -> int:
    if len(ends) == 0:
        return 0
    return int(ends[-1]) if _has_values(ends) else len(rows)


def _has_values(tensor: Tensor) -> bool:
    """False for meta and fake tensors, for which every slot counts as filled."""
    return type(tensor) is Tensor and not tensor.is_meta
