"""Causal attention on torch's scaled_dot_product_attention, with a KV cache and sliding windows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from turnout.model.kv_cache import Position, positions_from

_QUERIES_AT_ONCE = 128  # under a mask, whose size would otherwise be the square of the length


@dataclass(frozen=True)
class Span:
    """The first query's and first key's positions. With a `window`, the last query and key coincide."""

    first_query: Position
    first_key: Position
    window: int | None

    def mask(self, queries: int, keys: int, like: Tensor) -> Tensor:
        """Build the attention mask, as [rows, 1, queries, keys] or [queries, keys]."""
        if isinstance(self.first_query, int) and self.window is None:  # in few operations, for decoding
            return like.new_full((queries, keys), -torch.inf).triu_(self.first_query + 1)
        key_positions = positions_from(self.first_key, keys, like.device)[:, None, None]
        distances = positions_from(self.first_query, queries, like.device)[:, None, :, None] - key_positions
        if self.window is None:
            return distances >= 0
        return (distances >= 0) & (distances < self.window) & (key_positions >= 0)


def attend(
    queries: Float[Tensor, "batch length heads d_key"],
    keys: Float[Tensor, "batch seen kv_heads d_key"],
    values: Float[Tensor, "batch seen kv_heads d_value"],
    span: Span,
    scale: float,
) -> Float[Tensor, "batch length heads d_value"]:
    """Compute causal grouped-query attention, in which neighbouring heads share a key and a value."""
    length, d_value = queries.shape[1], values.shape[-1]
    width = max(keys.shape[-1], d_value)  # the fastest kernels want one width for all three
    queries, keys, values = (_padded(tensor, width).transpose(1, 2) for tensor in (queries, keys, values))
    if keys.shape[2] == length and (span.window is None or length <= span.window):
        mixed = F.scaled_dot_product_attention(
            queries, keys, values, is_causal=True, scale=scale, enable_gqa=True
        )
    elif length <= _QUERIES_AT_ONCE:
        mixed = _attend_masked(queries, keys, values, span, scale)
    else:
        mixed = torch.cat([_attend_masked(*part, scale) for part in _parts(queries, keys, values, span)], 2)
    return mixed.transpose(1, 2)[..., :d_value] if d_value < width else mixed.transpose(1, 2)


def _padded(tensor: Tensor, width: int) -> Tensor:
    return F.pad(tensor, (0, width - tensor.shape[-1])) if tensor.shape[-1] < width else tensor


def _parts(
    queries: Tensor, keys: Tensor, values: Tensor, span: Span
) -> Iterator[tuple[Tensor, Tensor, Tensor, Span]]:
    """Split the queries into blocks, each with the keys and values that it may attend to."""
    blocks = queries.split(_QUERIES_AT_ONCE, 2)
    spans = [replace(span, first_query=span.first_query + n * _QUERIES_AT_ONCE) for n in range(len(blocks))]
    if span.window is None:
        yield from ((block, keys, values, part) for block, part in zip(blocks, spans, strict=True))
        return
    # Split once: the gradient of each slice would be as large as the whole.
    sizes = [keys.shape[2] - queries.shape[2], *(block.shape[2] for block in blocks)]
    reach, *pieces = torch.stack([keys, values]).split(sizes, 3)
    for block, piece, part in zip(blocks, pieces, spans, strict=True):
        earlier = min(span.window - 1, reach.shape[3])
        reach = torch.cat([reach[:, :, :, reach.shape[3] - earlier :], piece], 3)
        yield block, reach[0], reach[1], replace(part, first_key=part.first_query - earlier)


def _attend_masked(queries: Tensor, keys: Tensor, values: Tensor, span: Span, scale: float) -> Tensor:
    """Attend under a mask. Heads that share keys are folded into one, so that the KV cache is read once."""
    (batch, heads, length, width), (_, kv_heads, seen, _) = queries.shape, keys.shape
    sharing, mask = heads // kv_heads, None
    if length > 1 or isinstance(span.first_query, Tensor):
        mask = span.mask(length, seen, queries).tile(sharing, 1)
    folded = queries.reshape(batch, kv_heads, sharing * length, width)
    return F.scaled_dot_product_attention(folded, keys, values, mask, scale=scale).reshape(queries.shape)
