"""KV caches, which mixers keep between calls. Tensors are [batch, length, ...], with each row's padding last.

`counts` is each row's number of real tokens in a call, or None if all are real.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from jaxtyping import Int64
from torch import Tensor

from turnout._sizes import check_sizes

Counts = Int64[Tensor, " batch"] | None
Position = int | Int64[Tensor, " batch"]  # one for each row, once there has been padding


def positions_from(first: Position, length: int, device: torch.device) -> Int64[Tensor, "rows length"]:
    if isinstance(first, Tensor):
        return first[:, None] + torch.arange(length, device=device)
    return torch.arange(first, first + length, device=device)[None]


class Cache(ABC):
    """One mixer's KV cache or state for a batch. Its tensors are made at the first call, in its dtype.

    `length` counts the tokens so far, padding included, and `position` the real ones among them.
    """

    def __init__(self, capacity: int, undo: int) -> None:
        check_sizes(capacity=capacity)
        check_sizes(undo=undo, least=0)
        self.capacity, self.undo, self.length = capacity, undo, 0
        self.position: Position = 0
        self.made_for = ""  # the mixer's class and window
        self._batch: int | None = None
        self._undoable = 0

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The bytes of memory that the cache holds."""

    def rewind(self, tokens: int) -> None:
        """Remove the last `tokens` tokens: at most `undo`, and none from a call with a padding mask."""
        if not 0 <= tokens <= self._undoable:
            raise ValueError(
                f"the cache can rewind {self._undoable} tokens, not {tokens}: it keeps the last "
                f"undo={self.undo}, and none from a call with a mask"
            )
        if tokens:
            self._forget(tokens)
            self.length, self.position = self.length - tokens, self.position - tokens
            self._undoable -= tokens

    def check_call(self, mixer: str, batch: int, length: int) -> None:
        if mixer != self.made_for:
            raise ValueError(f"this cache was made for {self.made_for}, and not for {mixer}")
        if self._batch not in (None, batch):
            raise ValueError(f"the cache holds a batch of {self._batch}, and was given one of {batch}")
        if (end := self.length + length) > self.capacity:
            raise ValueError(f"the cache holds {self.capacity} tokens, and {end} were asked for")

    def advance(self, batch: int, length: int, counts: Counts) -> None:
        self._batch, self.length = batch, self.length + length
        self.position = self.position + (length if counts is None else counts)
        self._undoable = min(self._undoable + length, self.undo) if counts is None else 0

    @abstractmethod
    def _forget(self, tokens: int) -> None: ...


class Tail:
    """A buffer of each row's last `size` real entries, oldest first, with zeros before the row's start."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._stored: Tensor | None = None

    @property
    def nbytes(self) -> int:
        return held_bytes(self._stored)

    def extend(self, entries: Tensor, counts: Counts, *, earlier: int) -> Tensor:
        """Store `entries`, and return the last `earlier` old entries followed by the new ones."""
        batch, length, *shape = entries.shape
        stored = entries.new_zeros(batch, self.size, *shape) if self._stored is None else self._stored
        joined = torch.cat([stored, entries], 1)
        if counts is None:
            self._stored = joined[:, length:].clone()  # a view would hold a whole prompt
        else:
            self._stored = joined[_rows(joined), positions_from(counts, self.size, joined.device)]
        return joined[:, self.size - earlier :]

    def forget(self, tokens: int) -> None:
        """Drop the last `tokens`. They wrap around to the front, further back than `extend` ever reads."""
        assert self._stored is not None
        self._stored = self._stored.roll(tokens, 1)


class AttentionCache(Cache):
    @abstractmethod
    def extend(self, entries: Tensor, counts: Counts) -> tuple[Tensor, Position]:
        """Append keys and values. Return all that the new queries may attend to, and the first's position."""


class GlobalCache(AttentionCache):
    """A full KV cache, indexed by position, so that later tokens overwrite padding and rewound tokens."""

    _stored: Tensor | None = None

    @property
    def nbytes(self) -> int:
        return held_bytes(self._stored)

    def extend(self, entries: Tensor, counts: Counts) -> tuple[Tensor, Position]:
        batch, length, *shape = entries.shape
        stored = self.storage(entries, (batch, self.capacity, *shape))
        if isinstance(self.position, Tensor):
            stored[_rows(entries), positions_from(self.position, length, entries.device)] = entries
        else:
            stored[:, self.position : self.position + length] = entries
        return stored[:, : self.length + length], 0

    def storage(self, like: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Return the tensor of all entries. The first call allocates it, with this shape."""
        if self._stored is None:
            self._stored = like.new_zeros(shape)  # a masked NaN would still spread
        return self._stored

    def _forget(self, tokens: int) -> None:
        pass


class WindowCache(AttentionCache):
    def __init__(self, capacity: int, undo: int, window: int) -> None:
        super().__init__(capacity, undo)
        self._window, self._tail = window, Tail(min(window, capacity) + undo)

    @property
    def nbytes(self) -> int:
        return self._tail.nbytes

    def extend(self, entries: Tensor, counts: Counts) -> tuple[Tensor, Position]:
        earlier = min(self._window - 1, self.length)
        return self._tail.extend(entries, counts, earlier=earlier), self.position - earlier

    def _forget(self, tokens: int) -> None:
        self._tail.forget(tokens)


@dataclass(frozen=True)
class CacheGroup:
    """Several caches, all of the same length and rewound together."""

    layers: "list[Cache | CacheGroup]"

    @property
    def length(self) -> int:
        return self.layers[0].length

    @property
    def nbytes(self) -> int:
        return sum(cache.nbytes for cache in self.layers)

    def rewind(self, tokens: int) -> None:
        for cache in self.layers:
            cache.rewind(tokens)


@dataclass(frozen=True)
class DecoderCache(CacheGroup):
    """A decoder's KV cache, whose `layers` are the caches of its blocks."""


def held_bytes(*tensors: Tensor | None) -> int:
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors if tensor is not None)


def _rows(tensor: Tensor) -> Tensor:
    return torch.arange(len(tensor), device=tensor.device)[:, None]
