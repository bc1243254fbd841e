"""Self-attention over whole sequences on the CPU kernel, forward and backward."""

from functools import reduce
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.autograd.function import once_differentiable

from turnout._binding import DTYPE_CODES, HEAD_GRADIENTS, HEADS, ROTATION, SELF_ATTENTION, check_status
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


def rotary_attention(
    projected: Float[Tensor, "batch length all_heads d_head"],
    cos: Float[Tensor, "length pairs"],
    sin: Float[Tensor, "length pairs"],
    heads: int,
    norm_epsilon: float = 0.0,
) -> Float[Tensor, "batch length heads d_head"]:
    """Apply RoPE and attend causally, from one tensor of `heads` queries, then keys, then as many values.

    With a `norm_epsilon`, each query and key is first divided by its RMS. The gradient is written in one
    piece, where autograd would join three.
    """
    angles = (table.float().contiguous() for table in (cos, sin))
    return _RotaryAttention.apply(projected.contiguous(), *angles, heads, norm_epsilon)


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


def _attend(queries: Tensor, keys: Tensor, values: Tensor, *options: Any) -> Tensor:
    out = values.new_empty((len(queries), queries.shape[2], queries.shape[1], values.shape[3]))
    call, attend = _call(queries, keys, values, *options), load_library().functions.turnout_self_attention
    check_status(attend(call, _heads(out.transpose(1, 2)), None))
    return out


def _attend_backward(
    grad_out: Tensor, grad_queries: Tensor, queries: Tensor, keys: Tensor, values: Tensor, *options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Fill `grad_queries`. Return the float32 gradients of the keys and values, by position, and sinks."""
    grad_out = _with_whole_rows(grad_out).transpose(1, 2)
    # Each query head has its own share of these, so that no two threads write to one place.
    shares = [_by_position(queries, tensor.shape[3], torch.float32) for tensor in (keys, values)]
    grad_sinks = queries.new_empty(queries.shape[:2], dtype=torch.float32)
    gradients = HEAD_GRADIENTS.pack(*map(_heads, (grad_queries, *shares)), grad_sinks.data_ptr())
    call = _call(queries, keys, values, *options)
    check_status(load_library().functions.turnout_self_attention(call, _heads(grad_out), gradients))
    by_group = (share.transpose(1, 2).unflatten(2, (keys.shape[1], -1)).unbind(3) for share in shares)
    grad_keys, grad_values = (reduce(torch.add, group) for group in by_group)  # `sum` is slow on a short axis
    return grad_keys, grad_values, grad_sinks


class _SelfAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, ctx.scale = arguments
        ctx.save_for_backward(*tensors)
        return _attend(*arguments)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, _, sinks, _ = saved = ctx.saved_tensors
        grad_queries = _by_position(queries, queries.shape[3], queries.dtype)
        *sums, grad_sinks = _attend_backward(grad_out, grad_queries, *saved, ctx.scale)
        shared = (total.to(keys.dtype).transpose(1, 2) for total in sums)
        return grad_queries, *shared, None if sinks is None else grad_sinks.sum(0), None, None


def _rotate(x: Tensor, out: Tensor, cos: Tensor, sin: Tensor, epsilon: float, *, backward: bool) -> None:
    """Rotate as many of the first heads of x as `out` has. In backward, `out` holds a gradient."""
    (batch, length, heads, width), library = out.shape, load_library()
    sizes = batch * length, length, heads, width, backward, DTYPE_CODES[x.dtype], torch.get_num_threads()
    x_stride = x.shape[2] * width
    arrays = x.data_ptr(), x_stride, out.data_ptr(), x_stride if backward else heads * width
    call = ROTATION.pack(*sizes, library.parallel_for, epsilon, cos.data_ptr(), sin.data_ptr(), *arrays)
    check_status(library.functions.turnout_rotate(call))


def _causal_operands(projected: Tensor, rotated: Tensor, heads: int) -> tuple[Any, ...]:
    parts = rotated[:, :, :heads], rotated[:, :, heads:], projected[:, :, rotated.shape[2] :]
    return *(part.transpose(1, 2) for part in parts), None, None, projected.shape[3] ** -0.5


class _RotaryAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projected: Tensor, cos: Tensor, sin: Tensor, heads: int, epsilon: float) -> Tensor:
        batch, length, all_heads, width = projected.shape
        rotated = projected.new_empty(batch, length, (all_heads + heads) // 2, width)
        _rotate(projected, rotated, cos, sin, epsilon, backward=False)
        ctx.save_for_backward(projected, rotated, cos, sin)
        ctx.heads, ctx.epsilon = heads, epsilon
        return _attend(*_causal_operands(projected, rotated, heads))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        projected, rotated, cos, sin = ctx.saved_tensors
        grad, heads, turned = projected.new_empty(projected.shape), ctx.heads, rotated.shape[2]
        operands = _causal_operands(projected, rotated, heads)
        sums = _attend_backward(grad_out, grad[:, :, :heads].transpose(1, 2), *operands)
        grad[:, :, heads:turned], grad[:, :, turned:] = sums[:2]
        _rotate(projected, grad[:, :, :turned], cos, sin, ctx.epsilon, backward=True)
        return grad, None, None, None, None
