"""Grouped-query attention, and the rotary embedding and KV caching that all attention layers share."""

import math

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int64
from torch import Tensor, nn

from turnout._sizes import check_multiples, check_sizes
from turnout.formats.precision import at_least_float32, upcast
from turnout.kernels.attention import rotary_attention
from turnout.kernels.row_kernels import can_run_on
from turnout.model.kv_cache import AttentionCache, Counts, GlobalCache, WindowCache, positions_from
from turnout.model.mixer import Mixer
from turnout.model.norm import EPSILON
from turnout.model.sdpa import Span, attend

ROPE_BASE = 10_000.0


class Rotation:
    """Rotary position embedding (RoPE) at these positions. Feature i pairs with feature i + width/2."""

    def __init__(
        self, positions: Int64[Tensor, "rows length"], width: int, base: float, dtype: torch.dtype
    ) -> None:
        features = torch.arange(0, width, 2, device=positions.device, dtype=at_least_float32(dtype))
        frequencies = base ** (features / -width)
        angles = positions[..., None, None] * torch.cat([-frequencies, frequencies])
        self._cos, self._signed_sin = angles.cos(), angles.sin()

    def __call__(
        self, x: Float[Tensor, "batch length heads width"]
    ) -> Float[Tensor, "batch length heads width"]:
        return torch.addcmul(x * self._cos, x.roll(x.shape[-1] // 2, -1), self._signed_sin).to(x.dtype)

    def of_pairs(self) -> tuple[Float[Tensor, "rows length pairs"], Float[Tensor, "rows length pairs"]]:
        """Return the cosine and the sine of the angle by which each pair of features turns."""
        pairs = self._cos.shape[-1] // 2
        return self._cos[..., 0, pairs:], self._signed_sin[..., 0, pairs:]


class RotaryMixer(Mixer[AttentionCache]):
    """Base of attention layers, with RoPE on `d_rotary` features and `cached_values` cached per token."""

    def __init__(
        self, d_model: int, d_rotary: int, cached_values: int, window: int | None, rope_base: float
    ) -> None:
        super().__init__(d_model)
        if window is not None:
            check_sizes(window=window)
        if not 0 < rope_base < math.inf:
            raise ValueError(f"rope_base must be a finite number above 0, got {rope_base}")
        self.d_rotary, self.cached_values = d_rotary, cached_values
        self.window, self.rope_base = window, rope_base

    def _new_cache(self, capacity: int, undo: int) -> AttentionCache:
        if self.window is None:
            return GlobalCache(capacity, undo)
        return WindowCache(capacity, undo, self.window)

    def cache_bytes(self, tokens: int, dtype: torch.dtype) -> int:
        return min(tokens, self.window or tokens) * self.cached_values * dtype.itemsize

    def _rotation(self, x: Tensor, cache: AttentionCache | None) -> Rotation:
        positions = positions_from(0 if cache is None else cache.position, x.shape[1], x.device)
        return Rotation(positions, self.d_rotary, self.rope_base, x.dtype)

    def _with_past(
        self, entries: Tensor, counts: Counts, cache: AttentionCache | None
    ) -> tuple[Tensor, Span]:
        if cache is None:
            return entries, Span(0, 0, self.window)
        entries, first_key = cache.extend(entries, counts)
        return entries, Span(cache.position, first_key, self.window)

    def _attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, counts: Counts, cache: AttentionCache | None
    ) -> Tensor:
        """Attend with a plain KV cache, for layers that apply RoPE to the whole of each query."""
        span = Span(0, 0, self.window)
        if cache is not None:
            entries, span = self._with_past(torch.cat([keys, values], -1), counts, cache)
            keys, values = entries.chunk(2, -1)
        return attend(queries, keys, values, span, self.d_rotary**-0.5)

    def extra_repr(self) -> str:
        return "" if self.window is None else f"window={self.window}"


class Attention(RotaryMixer):
    """Causal grouped-query attention with RoPE. Its KV cache has 2·`kv_heads`·`d_head` values per token.

    Args:
        kv_heads: the number of key/value heads, which neighbouring heads share. By default `heads`.
        window: a sliding window: a token sees this many, itself included. By default it sees all before it.
        qk_norm: whether each query and key is divided by its RMS, which bounds the attention logits.
    """

    qk_norm = False  # a layer that an earlier release has pickled lacks it

    def __init__(
        self,
        d_model: int,
        heads: int,
        d_head: int,
        *,
        kv_heads: int | None = None,
        window: int | None = None,
        rope_base: float = ROPE_BASE,
        qk_norm: bool = False,
    ) -> None:
        kv_heads = heads if kv_heads is None else kv_heads
        check_multiples(heads=heads, kv_heads=kv_heads)
        check_rotary(d_head=d_head)
        super().__init__(d_model, d_head, 2 * kv_heads * d_head, window, rope_base)
        self.heads, self.kv_heads, self.d_head, self.qk_norm = heads, kv_heads, d_head, qk_norm
        self.qkv = nn.Linear(d_model, (heads + 2 * kv_heads) * d_head, bias=False)
        self.out = nn.Linear(heads * d_head, d_model, bias=False)

    def _mix(self, x: Tensor, counts: Counts, cache: AttentionCache | None) -> Tensor:
        projected = self.qkv(x).unflatten(-1, (-1, self.d_head))
        rotation, is_whole = self._rotation(x, cache), self.window is None or self.window >= x.shape[1]
        if cache is None and is_whole and can_run_on(projected):
            cos, sin = (table[0] for table in rotation.of_pairs())
            return self.out(
                rotary_attention(projected, cos, sin, self.heads, EPSILON * self.qk_norm).flatten(2)
            )
        rotary, values = projected.split([self.heads + self.kv_heads, self.kv_heads], 2)
        if self.qk_norm:
            rotary = F.rms_norm(upcast(rotary), (self.d_head,), eps=EPSILON).to(values.dtype)
        queries, keys = rotation(rotary).split([self.heads, self.kv_heads], 2)
        return self.out(self._attend(queries, keys, values, counts, cache).flatten(2))


def check_rotary(*, multiple: int = 2, **widths: int) -> None:
    check_sizes(**widths)
    for name, width in widths.items():
        if width % multiple:
            raise ValueError(f"{name} must be a multiple of {multiple} for rotary positions, got {width}")
