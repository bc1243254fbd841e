"""`Mixer`: the base of attention and Mamba-2, the layers through which a token sees earlier ones."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from turnout._sizes import check_sizes
from turnout.model.kv_cache import Cache, Counts
from turnout.routing.router import zero_padding
from turnout.routing.routing import check_mask

CacheT = TypeVar("CacheT", bound=Cache)


class Mixer(nn.Module, ABC, Generic[CacheT]):
    def __init__(self, d_model: int) -> None:
        super().__init__()
        check_sizes(d_model=d_model)
        self.d_model = d_model

    def forward(
        self,
        x: Float[Tensor, "batch length d_model"],
        mask: Bool[Tensor, "batch length"] | None = None,
        cache: CacheT | None = None,
    ) -> Float[Tensor, "batch length d_model"]:
        """Run the causal layer. `mask` is False for padding, which may be anywhere in x and outputs zeros."""
        if x.dim() != 3 or x.shape[-1] != self.d_model:
            raise ValueError(f"x must be [batch, length, {self.d_model}], got {list(x.shape)}")
        check_mask(mask, x.shape[:-1])
        batch, length, _ = x.shape
        if length == 0:
            return torch.zeros_like(x)
        if cache is not None:
            cache.check_call(self._description(), batch, length)
        if mask is None:
            counts, y = None, self._mix(x, None, cache)
        else:
            # Move the padding after each row's real tokens, where causality hides it from any mixer.
            counts, order = mask.sum(1), (~mask).argsort(dim=1, stable=True)
            y = self._mix(_reordered(zero_padding(x, mask), order), counts, cache)
            y = zero_padding(_reordered(y, order.argsort(1)), mask)
        if cache is not None:
            cache.advance(batch, length, counts)
        return y

    @abstractmethod
    def _mix(self, x: Tensor, counts: Counts, cache: CacheT | None) -> Tensor:
        """Compute the output for a right-padded x, whose rows have `counts` real tokens and then zeros."""

    def new_cache(self, capacity: int, *, undo: int = 0) -> CacheT:
        """Make a KV cache or state for `capacity` tokens in each row, which can `rewind` the last `undo`."""
        cache = self._new_cache(capacity, undo)
        cache.made_for = self._description()
        return cache

    def _description(self) -> str:
        return f"{type(self).__name__}({self.extra_repr()})"

    @abstractmethod
    def _new_cache(self, capacity: int, undo: int) -> CacheT: ...

    @abstractmethod
    def cache_bytes(self, tokens: int, dtype: torch.dtype) -> int:
        """Compute the bytes of KV cache or state for one sequence of `tokens`, with `undo` = 0."""


class _NoCache(Cache):
    nbytes = 0

    def _forget(self, tokens: int) -> None:
        pass


class NoMixer(Mixer[Cache]):
    """A placeholder that outputs zeros, where compression has removed a mixer."""

    def _mix(self, x: Tensor, counts: Counts, cache: Cache | None) -> Tensor:
        return torch.zeros_like(x)

    def _new_cache(self, capacity: int, undo: int) -> Cache:
        return _NoCache(capacity, undo)

    def cache_bytes(self, tokens: int, dtype: torch.dtype) -> int:
        return 0


def _reordered(x: Tensor, order: Tensor) -> Tensor:
    return x.gather(1, order[..., None].expand_as(x))
