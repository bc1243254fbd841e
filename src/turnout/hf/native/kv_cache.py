"""Letting the kernel append to transformers' `DynamicCache` in place.

A layer's `keys` and `values` become views of a larger buffer. So the cache stays what transformers knows: it
can be cropped, reordered, copied, or continued by the model's own code. Entries that a view has shown are
never written again, because someone may still hold that view.
"""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from turnout._binding import DTYPE_CODES
from turnout.native.calls import Stack, describe_cache

_LEAST_SPARE = 256  # positions


@dataclass(slots=True)
class _Buffer:
    """Room for a layer's keys and values, from position `first` on. `shown` are its newest views."""

    keys: Tensor
    values: Tensor
    first: int
    batch: int
    capacity: int
    described: bytes
    shown: tuple[Tensor | None, Tensor | None] = (None, None)


_BUFFERS: WeakKeyDictionary[DynamicLayer, _Buffer] = WeakKeyDictionary()


class Appender:
    """Room for one step's tokens in each layer of a cache. The cache changes only in `commit`."""

    def __init__(self, cache: DynamicCache, layers: list[Any], buffers: list[_Buffer], end: int) -> None:
        self._cache, self._layers, self._buffers, self._end = cache, layers, buffers, end
        self.described = [buffer.described for buffer in buffers]

    @classmethod
    def reserve(
        cls, cache: Any, stack: Stack, batch: int, length: int, dtype: torch.dtype
    ) -> "Appender | None":
        """Make room for `length` more tokens, or return None if the cache is of another kind or shape."""
        layers = cache.layers
        if not layers and cache.layer_class_to_replicate is DynamicLayer:
            layers = [DynamicLayer() for _ in stack.windows]
        if len(layers) != len(stack.windows):
            return None
        past, buffers = cache.get_seq_length(), []
        for layer, window in zip(layers, stack.windows, strict=True):
            is_sliding = type(layer) is DynamicSlidingWindowLayer and layer.sliding_window == window
            if not (is_sliding or type(layer) is DynamicLayer):
                return None
            buffer = _BUFFERS.get(layer)
            if buffer is None or not _has_room(buffer, layer, batch, past + length):
                shape = (batch, stack.kv_heads, stack.d_head)
                buffer = _new_buffer(layer, shape, past, length, dtype)
            if buffer is None:
                return None
            buffers.append(buffer)
        return cls(cache, layers, buffers, past + length)

    def commit(self) -> None:
        self._cache.layers = self._layers
        for layer, buffer in zip(self._layers, self._buffers, strict=True):
            if not layer.is_initialized:
                layer.lazy_initialization(buffer.keys, buffer.values)
            start, end = 0, self._end - buffer.first
            if layer.is_sliding:
                layer.cumulative_length = self._end
                start = 0 if getattr(layer, "record_past", False) else max(0, end + 1 - layer.sliding_window)
            _show(buffer, layer, start, end)


def is_dynamic(cache: object) -> bool:
    return type(cache) is DynamicCache and not cache.offloading


def _show(buffer: _Buffer, layer: Any, start: int, end: int) -> None:
    views = buffer.keys.narrow(2, start, end - start), buffer.values.narrow(2, start, end - start)
    layer.keys, layer.values = buffer.shown = views
    _BUFFERS[layer] = buffer


def _has_room(buffer: _Buffer, layer: Any, batch: int, end: int) -> bool:
    keys, values = buffer.shown
    if layer.keys is not keys or layer.values is not values or batch != buffer.batch:
        return False
    # After a long prompt, a sliding window moves to a buffer of its own size.
    is_wasteful = layer.is_sliding and buffer.capacity > 2 * (keys.shape[2] + 2 * _LEAST_SPARE)
    return end - buffer.first <= buffer.capacity and not is_wasteful


def _new_buffer(
    layer: Any, shape: tuple[int, int, int], past: int, length: int, dtype: torch.dtype
) -> _Buffer | None:
    """Allocate a buffer and move the layer's entries there, or return None if they do not fit the model."""
    batch, kv_heads, d_head = shape
    if layer.get_seq_length() != past:
        return None
    old = (layer.keys, layer.values) if past else ()
    held, dtype = (old[0].shape[-2], old[0].dtype) if old else (0, dtype)
    needed = min(past, layer.sliding_window - 1) if layer.is_sliding else past
    if not needed <= held <= past or dtype not in DTYPE_CODES:
        return None
    if any(not tensor.is_cpu or tensor.shape != (batch, kv_heads, held, d_head) for tensor in old):
        return None
    # Zeros, because saving a view writes its whole buffer.
    capacity = held + length + max(_LEAST_SPARE, (held + length) // 4)
    with torch.inference_mode(False):  # or the cache could not be used outside it
        keys, values = (
            torch.zeros(batch, kv_heads, capacity, d_head, dtype=dtype, device="cpu") for _ in "kv"
        )
    buffer = _Buffer(keys, values, past - held, batch, capacity, describe_cache(keys, values, past - held))
    if old:
        keys[:, :, :held], values[:, :, :held] = old
        _show(buffer, layer, 0, held)  # this frees the old entries before the next layer's are copied
    return buffer
