"""Self-attention over whole sequences on the CPU kernel, forward and backward."""

from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.autograd.function import once_differentiable

from turnout._binding import DTYPE_CODES, HEAD_GRADIENTS, HEADS, SELF_ATTENTION, check_status
from turnout._library import load_library


def self_attention(
    queries: Float[Tensor, "batch heads length d_key"],
    keys: Float[Tensor, "batch kv_heads length d_key"],
    values: Float[Tensor, "batch kv_heads length d_value"],
    scale: float,
    mask: Bool[Tensor, "#batch length length"] | None = None,
    sinks: Float[Tensor, " heads"] | None = None,
) -> Float[Tensor, "batch length heads d_value"]:
    """Attend to the keys that `mask` shows, or without one causally. A query that sees no key gives 0.

    All are plain, non-empty CPU tensors. A sink is a logit that takes probability and has no value.
    """
    rows = (tensor.to(values.dtype) for tensor in (queries, keys, values))
    mask, sinks = (
        None if mask is None else mask.contiguous(),
        None if sinks is None else sinks.float().contiguous(),
    )
    return _SelfAttention.apply(*map(_with_whole_rows, rows), sinks, mask, scale)


def _with_whole_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _heads(tensor: Tensor) -> bytes:
    return HEADS.pack(tensor.data_ptr(), *tensor.stride()[:3])


def _call(queries: Tensor, keys: Tensor, values: Tensor, sinks: Any, mask: Any, scale: float) -> bytes:
    batch, heads, length, d_key = queries.shape
    return SELF_ATTENTION.pack(
        *(batch, heads, keys.shape[1], length, d_key, values.shape[3], DTYPE_CODES[values.dtype]),
        *(torch.get_num_threads(), load_library().parallel_for, scale),
        *map(_heads, (queries, keys, values)),
        0 if sinks is None else sinks.data_ptr(),
        *((0, 0) if mask is None else (mask.data_ptr(), length * length * (len(mask) > 1))),
    )


def _by_position(like: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """Allocate [batch, heads, length, width], stored as the projections around attention have it."""
    batch, heads, length, _ = like.shape
    return like.new_empty((batch, length, heads, width), dtype=dtype).transpose(1, 2)


class _SelfAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, ctx.scale = arguments
        ctx.save_for_backward(*tensors)
        queries, _, values, *_ = tensors
        out = values.new_empty((len(queries), queries.shape[2], queries.shape[1], values.shape[3]))
        attend = load_library().functions.turnout_self_attention
        check_status(attend(_call(*arguments), _heads(out.transpose(1, 2)), None))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, values, sinks, mask = ctx.saved_tensors
        grad_out = _with_whole_rows(grad_out).transpose(1, 2)
        grad_queries = _by_position(queries, queries.shape[3], queries.dtype)
        # Each query head has its own share of these, so that no two threads write to one place.
        shares = [_by_position(queries, tensor.shape[3], torch.float32) for tensor in (keys, values)]
        grad_sinks = queries.new_empty(queries.shape[:2], dtype=torch.float32)
        gradients = HEAD_GRADIENTS.pack(*map(_heads, (grad_queries, *shares)), grad_sinks.data_ptr())
        call = _call(queries, keys, values, sinks, mask, ctx.scale)
        check_status(load_library().functions.turnout_self_attention(call, _heads(grad_out), gradients))
        sums = (share.transpose(1, 2).unflatten(2, (keys.shape[1], -1)).sum(3) for share in shares)
        shared = (total.to(keys.dtype).transpose(1, 2) for total in sums)
        return grad_queries, *shared, None if sinks is None else grad_sinks.sum(0), None, None
