"""`Mixer`: the part of a block through which a token sees earlier ones."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from turnout._sizes import check_sizes
from turnout.model.kv_cache import Cache, Counts
from turnout.routing.router import zero_padding
from turnout.routing.routing import check_mask

OwnCache = TypeVar("OwnCache", bound=Cache)


class Mixer(nn.Module, ABC, Generic[OwnCache]):
    def __init__(self, d_model: int) -> None:
        super().__init__()
        check_sizes(d_model=d_model)
        self.d_model = d_model

    def forward(
        self,
        x: Float[Tensor, "batch length d_model"],
        mask: Bool[Tensor, "batch length"] | None = None,
        cache: OwnCache | None = None,
    ) -> Float[Tensor, "batch length d_model"]:
        """`mask` is True for this call's real tokens. Padding may stand anywhere, and gives zeros."""
        if x.dim() != 3 or x.shape[-1] != self.d_model:
            raise ValueError(f"x must be [batch, length, {self.d_model}], got {list(x.shape)}")
        check_mask(mask, x.shape[:-1])
        batch, length, _ = x.shape
        if length == 0:
            return torch.zeros_like(x)
        if cache is not None:
            cache.check_call(self._kind(), batch, length)
        if mask is None:
            counts, y = None, self._mix(x, None, cache)
        else:
            # Behind its row's real tokens, causality hides the padding from every kind of mixer.
            counts, order = mask.sum(1), (~mask).argsort(dim=1, stable=True)
            y = self._mix(_reordered(zero_padding(x, mask), order), counts, cache)
            y = zero_padding(_reordered(y, order.argsort(1)), mask)
        if cache is not None:
            cache.advance(batch, length, counts)
        return y

    @abstractmethod
    def _mix(self, x: Tensor, counts: Counts, cache: OwnCache | None) -> Tensor:
        """Each row of x has `counts` real tokens, and then zeros."""

    def new_cache(self, capacity: int, *, undo: int = 0) -> OwnCache:
        """For `capacity` tokens in each row, of which the last `undo` can be taken back."""
        cache = self._new_cache(capacity, undo)
        cache.made_for = self._kind()
        return cache

    def _kind(self) -> str:
        return f"{type(self).__name__}({self.extra_repr()})"

    @abstractmethod
    def _new_cache(self, capacity: int, undo: int) -> OwnCache: ...

    @abstractmethod
    def cache_bytes(self, tokens: int, dtype: torch.dtype) -> int:
        """By formula, for one sequence and no `undo`."""


class _NoCache(Cache):
    nbytes = 0

    def _forget(self, tokens: int) -> None:
        pass


class NoMixer(Mixer[Cache]):
    """It stands where compression has removed a mixer."""

    def _mix(self, x: Tensor, counts: Counts, cache: Cache | None) -> Tensor:
        return torch.zeros_like(x)

    def _new_cache(self, capacity: int, undo: int) -> Cache:
        return _NoCache(capacity, undo)

    def cache_bytes(self, tokens: int, dtype: torch.dtype) -> int:
        return 0


def _reordered(x: Tensor, order: Tensor) -> Tensor:
    return x.gather(1, order[..., None].expand_as(x))
