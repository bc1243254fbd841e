"""Differential attention (Ye et al. 2024, arXiv:2410.05258), and its grouped form."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from turnout._sizes import check_multiples, check_sizes
from turnout.formats.precision import upcast
from turnout.model.attention import ROPE_BASE, RotaryMixer, check_rotary
from turnout.model.kv_cache import AttentionCache, Counts
from turnout.model.norm import EPSILON


class DifferentialAttention(RotaryMixer):
    """Attention that subtracts a noise map A₂ from a signal map A₁: (1 − λ₀)·rms((A₁ − λ·A₂)·V) per head.

    λ = exp(q₁·k₁) − exp(q₂·k₂) + λ₀, of four learned vectors, and λ₀ = 0.8 − 0.6·exp(−0.3·`layer`).
    Each map's queries and keys are `d_head`/2 wide, so the projections and KV cache match `Attention`'s.

    Args:
        noise_heads: the number of noise maps, which neighbouring heads share. By default `heads`.
        kv_heads: the number of key/value heads, which neighbouring noise heads share. By default one each.
        layer: the layer's index in the model, from 0.
    """

    def __init__(
        self,
        d_model: int,
        heads: int,
        d_head: int,
        *,
        noise_heads: int | None = None,
        kv_heads: int | None = None,
        layer: int = 0,
        window: int | None = None,
        rope_base: float = ROPE_BASE,
    ) -> None:
        noise_heads = heads if noise_heads is None else noise_heads
        kv_heads = noise_heads if kv_heads is None else kv_heads
        check_multiples(heads=heads, noise_heads=noise_heads, kv_heads=kv_heads)
        check_rotary(d_head=d_head, multiple=4)
        check_sizes(layer=layer, least=0)
        half = d_head // 2
        super().__init__(d_model, half, 2 * kv_heads * d_head, window, rope_base)
        self.heads, self.noise_heads, self.kv_heads, self.d_head = heads, noise_heads, kv_heads, d_head
        self.initial_lambda = 0.8 - 0.6 * math.exp(-0.3 * layer)
        # q₁, k₁, q₂ and k₂. They are flat, so that weight decay leaves them alone.
        self.lambda_vectors = nn.Parameter(torch.empty(4 * half))
        self.reset_parameters()
        # Its rows: signal queries, noise queries, each key's signal and noise halves, and values.
        self.qkv = nn.Linear(d_model, (heads + noise_heads + 4 * kv_heads) * half, bias=False)
        self.out = nn.Linear(heads * d_head, d_model, bias=False)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.lambda_vectors, std=0.1)

    def _mix(self, x: Tensor, counts: Counts, cache: AttentionCache | None) -> Tensor:
        half, groups = self.d_rotary, (self.kv_heads, -1)
        sizes = [self.heads, self.noise_heads, 2 * self.kv_heads]
        rotary, values = self.qkv(x).unflatten(-1, (-1, half)).split([sum(sizes), 2 * self.kv_heads], 2)
        signal, noise, keys = self._rotation(x, cache)(rotary).split(sizes, 2)
        keys, values = (halves.unflatten(2, groups).flatten(3) for halves in (keys, values))
        # With zeros against the other half of the key, both maps come from one fused call.
        signal, noise = F.pad(signal, (0, half)), F.pad(noise, (half, 0))
        queries = torch.cat([signal.unflatten(2, groups), noise.unflatten(2, groups)], 3).flatten(2, 3)
        mixed = upcast(self._attend(queries, keys, values, counts, cache)).unflatten(2, groups)
        signal, noise = mixed.split([self.heads // self.kv_heads, self.noise_heads // self.kv_heads], 3)
        signal, noise = signal.unflatten(3, (noise.shape[3], -1)), noise.unsqueeze(4)
        heads = F.rms_norm(signal - self._lambda() * noise, (self.d_head,), eps=EPSILON)
        return self.out(((1 - self.initial_lambda) * heads).flatten(2).to(x.dtype))

    def _lambda(self) -> Tensor:
        queries, keys = upcast(self.lambda_vectors).view(2, 2, -1).unbind(1)
        first, second = (queries * keys).sum(1).exp()
        return first - second + self.initial_lambda
