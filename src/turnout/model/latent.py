"""Multi-head latent attention (DeepSeek-V2, arXiv:2405.04434), and Motif 3's differential form of it."""

import torch
from torch import Tensor, nn

from turnout._sizes import check_multiples, check_sizes
from turnout.model.attention import ROPE_BASE, RotaryMixer, check_rotary
from turnout.model.kv_cache import AttentionCache, Counts
from turnout.model.norm import Norm
from turnout.model.sdpa import Span, attend

_LATENT_EPSILON = 1e-6  # transformers has no setting for it, so an exported model needs this value


class LatentAttention(RotaryMixer):
    """Multi-head latent attention (MLA), whose KV cache has `d_kv_latent` + `d_rotary` values per token.

    It caches only the normalised latent c and the rotated key k_r, which all heads share.
    Head h scores (q·K_h c + q_r·k_r) / √(`d_head` + `d_rotary`), and its values are V_h c.

    Args:
        d_query_latent: the queries pass through a normalised latent of this width too.
        kv_heads: the number of K and V projections, which neighbouring heads share. By default `heads`.
        absorb: whether decoding folds K into the query, and applies V after the sum over the latents.
            Otherwise it rebuilds every key and value at each step, as a prompt always does once.
    """

    _noise_heads_per_group = 0

    def __init__(
        self,
        d_model: int,
        heads: int,
        d_head: int,
        *,
        d_kv_latent: int,
        d_rotary: int,
        d_query_latent: int | None = None,
        kv_heads: int | None = None,
        absorb: bool = True,
        window: int | None = None,
        rope_base: float = ROPE_BASE,
    ) -> None:
        kv_heads = heads if kv_heads is None else kv_heads
        d_query = d_model if d_query_latent is None else d_query_latent
        check_multiples(heads=heads, kv_heads=kv_heads)
        check_sizes(d_model=d_model, d_head=d_head, d_kv_latent=d_kv_latent, d_query_latent=d_query)
        check_rotary(d_rotary=d_rotary)
        super().__init__(d_model, d_rotary, d_kv_latent + d_rotary, window, rope_base)
        self.heads, self.kv_heads, self.d_head, self.d_kv_latent = heads, kv_heads, d_head, d_kv_latent
        self.absorb, self._scale = absorb, (d_head + d_rotary) ** -0.5
        self._query_heads = heads + self._noise_heads_per_group * kv_heads
        self.query_down: nn.Module = nn.Identity()
        self.query_norm: nn.Module = nn.Identity()
        if d_query_latent is not None:
            self.query_down = nn.Linear(d_model, d_query, bias=False)
            self.query_norm = Norm(d_query, _LATENT_EPSILON)
        self.query_up = nn.Linear(d_query, self._query_heads * (d_head + d_rotary), bias=False)
        self.kv_down = nn.Linear(d_model, d_kv_latent + d_rotary, bias=False)
        self.kv_norm = Norm(d_kv_latent, _LATENT_EPSILON)
        self.kv_up = nn.Linear(d_kv_latent, kv_heads * 2 * d_head, bias=False)  # each head's K, then its V
        self.out = nn.Linear(heads * d_head, d_model, bias=False)
        self._add_gates(d_query)

    def _add_gates(self, d_query: int) -> None:
        pass

    def _mix(self, x: Tensor, counts: Counts, cache: AttentionCache | None) -> Tensor:
        rotate, query_latent = self._rotation(x, cache), self.query_norm(self.query_down(x))
        queries = self.query_up(query_latent).unflatten(-1, (self._query_heads, -1))
        plain, rotary = queries.split([self.d_head, self.d_rotary], -1)
        latent, rotary_key = self.kv_down(x).unsqueeze(2).split([self.d_kv_latent, self.d_rotary], -1)
        entries = torch.cat([self.kv_norm(latent).to(latent.dtype), rotate(rotary_key)], -1)
        entries, span = self._with_past(entries, counts, cache)
        form = self._absorbed if self._should_absorb(x.shape[1], entries.shape[1]) else self._expanded
        return self.out(self._joined(form(plain, rotate(rotary), entries, span), x, query_latent))

    def _should_absorb(self, queries: int, keys: int) -> bool:
        """Say whether weight absorption takes fewer multiply-adds than rebuilding the keys and values."""
        projection, pairs = self.d_kv_latent * self.d_head, self._query_heads * queries * keys
        absorbed = self._query_heads * queries * projection + pairs * self.d_kv_latent
        expanded = self.kv_heads * keys * projection + pairs * self.d_head
        return self.absorb and keys > queries and absorbed < expanded

    def _expanded(self, plain: Tensor, rotary: Tensor, entries: Tensor, span: Span) -> Tensor:
        latents, rotary_keys = entries.split([self.d_kv_latent, self.d_rotary], -1)
        keys, values = self.kv_up(latents[:, :, 0]).unflatten(-1, (self.kv_heads, -1)).chunk(2, -1)
        keys = torch.cat([keys, rotary_keys.expand(-1, -1, self.kv_heads, -1)], -1)
        return attend(torch.cat([plain, rotary], -1), keys, values, span, self._scale)

    def _absorbed(self, plain: Tensor, rotary: Tensor, entries: Tensor, span: Span) -> Tensor:
        groups = (self.kv_heads, -1)
        key_up, value_up = self.kv_up.weight.unflatten(0, groups).chunk(2, 1)
        absorbed = torch.einsum("blgrk,gkc->blgrc", plain.unflatten(2, groups), key_up).flatten(2, 3)
        # The entries serve whole as values too: cutting off the rotary key would copy the cache.
        mixed = attend(torch.cat([absorbed, rotary], -1), entries, entries, span, self._scale)
        latents = mixed[..., : self.d_kv_latent].unflatten(2, groups)
        return torch.einsum("blgrc,gvc->blgrv", latents, value_up).flatten(2, 3)

    def _joined(self, heads: Tensor, x: Tensor, query_latent: Tensor) -> Tensor:
        return heads.flatten(2)


class DifferentialLatentAttention(LatentAttention):
    """Latent attention in which each of the `kv_heads` groups has one more query head, for noise.

    A head gives (signal − σ(W_λ x)·noise) ⊙ σ(W_gate c_q), c_q being the query latent, or x if there is
    none. The arguments and the cache are those of `LatentAttention`.
    """

    _noise_heads_per_group = 1  # the last of its group

    def _add_gates(self, d_query: int) -> None:
        self.noise_gate = nn.Linear(self.d_model, self.heads, bias=False)
        self.output_gate = nn.Linear(d_query, self.heads * self.d_head, bias=False)

    def _joined(self, heads: Tensor, x: Tensor, query_latent: Tensor) -> Tensor:
        signal, noise = heads.unflatten(2, (self.kv_heads, -1)).split([self.heads // self.kv_heads, 1], 3)
        lambdas = self.noise_gate(x).sigmoid().unflatten(-1, (self.kv_heads, -1, 1))
        return (signal - lambdas * noise).flatten(2) * self.output_gate(query_latent).sigmoid()
