"""Causal grouped-query attention with rotary positions, and its cache."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

if TYPE_CHECKING:  # the model itself needs no pydantic
    from turnout.model.config import DecoderConfig


@dataclass(frozen=True)
class Rotation:
    """Rotary positions (Su et al. 2021, arXiv:2104.09864). Feature i pairs with feature i + d_head/2."""

    cos: Float[Tensor, "length 1 d_head"]
    signed_sin: Float[Tensor, "length 1 d_head"]

    @classmethod
    def at(cls, positions: Tensor, config: "DecoderConfig") -> "Rotation":
        exponents = torch.arange(0, config.d_head, 2, device=positions.device) / config.d_head
        angles = positions[:, None, None] * config.rope_base**-exponents
        cos, sin = angles.cos(), angles.sin()
        return cls(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1))

    def __call__(
        self, x: Float[Tensor, "batch length heads d_head"]
    ) -> Float[Tensor, "batch length heads d_head"]:
        return torch.addcmul(x * self.cos, x.roll(x.shape[-1] // 2, -1), self.signed_sin).to(x.dtype)


class KVCache:
    """One layer's keys and values, for up to `capacity` positions."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.length = capacity, 0
        self._stored: Tensor | None = None

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Append [batch, heads, length, d_head], and return everything so far."""
        batch, heads, length, d_head = keys.shape
        start, end = self.length, self.length + length
        if end > self.capacity:
            raise ValueError(f"the cache holds {self.capacity} positions, and {end} were asked for")
        if self._stored is None:
            self._stored = keys.new_empty(2, batch, heads, self.capacity, d_head)
        self._stored[:, :, :, start:end] = torch.stack([keys, values])
        self.length = end
        return self._stored[0, :, :, :end], self._stored[1, :, :, :end]


class Attention(nn.Module):
    def __init__(self, config: "DecoderConfig") -> None:
        super().__init__()
        self.heads, self.kv_heads, self.d_head = config.heads, config.kv_heads, config.d_head
        self.qkv = nn.Linear(config.d_model, (self.heads + 2 * self.kv_heads) * self.d_head, bias=False)
        self.out = nn.Linear(self.heads * self.d_head, config.d_model, bias=False)

    def forward(
        self, x: Float[Tensor, "batch length d_model"], rotation: Rotation, cache: KVCache | None = None
    ) -> Float[Tensor, "batch length d_model"]:
        projected = self.qkv(x).unflatten(-1, (-1, self.d_head))
        queries_and_keys, values = projected.split([self.heads + self.kv_heads, self.kv_heads], dim=2)
        queries, keys = rotation(queries_and_keys).split([self.heads, self.kv_heads], dim=2)
        queries, keys, values = (tensor.transpose(1, 2) for tensor in (queries, keys, values))
        if cache is not None:
            keys, values = cache.extend(keys, values)
        # `is_causal` aligns the first query with the first key, which is wrong after cached ones.
        length, cached = x.shape[1], keys.shape[2] - x.shape[1]
        visible = x.new_ones(length, cached + length, dtype=torch.bool).tril(cached) if cached else None
        mixed = F.scaled_dot_product_attention(
            queries, keys, values, visible, is_causal=not cached, enable_gqa=True
        )
        return self.out(mixed.transpose(1, 2).flatten(2))
