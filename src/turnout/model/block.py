"""The decoder's block, and the dense feed-forward network (FFN) that it can hold instead of an MoE."""

from typing import Any

import torch
from jaxtyping import Bool, Float, Int64
from torch import Tensor, nn

from turnout.kernels.activations import ACTIVATIONS
from turnout.layer.experts import POLYNORM, preactivation_width
from turnout.layer.polynorm import PolyNorm
from turnout.model.convolution import ShortConvolution
from turnout.model.kv_cache import Cache, CacheGroup
from turnout.model.mixer import Mixer
from turnout.model.norm import Norm
from turnout.model.residual import HyperConnection
from turnout.routing.router import zero_padding
from turnout.routing.routing import check_mask


class DenseFFN(nn.Module):
    def __init__(self, d_model: int, d_hidden: int, activation: str) -> None:
        super().__init__()
        self.activation = activation
        self.up = nn.Linear(d_model, preactivation_width(activation, d_hidden), bias=False)
        self.down = nn.Linear(d_hidden, d_model, bias=False)
        self.polynorm = PolyNorm(1, bias_limit=torch.inf) if activation == POLYNORM else None

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        hidden = self.up(x)
        if self.polynorm is None:
            return self.down(ACTIVATIONS[self.activation](hidden))
        return self.down(self.polynorm(hidden, hidden.new_zeros(1, dtype=torch.int64)).to(hidden.dtype))


class Block(nn.Module):
    """A pre-norm block: a mixer (attention or Mamba-2), then an FFN, each inside a residual connection.

    Args:
        ffn: a module that takes (x, mask), as `turnout.MoE` does. Like the mixer, it sees only one stream.
        residuals: the connections around the mixer and the FFN. By default both are the plain residual.
        convolution: if above 0, the inputs of the mixer and the FFN first pass through a depthwise causal
            convolution over this many tokens.
    """

    def __init__(
        self,
        mixer: Mixer[Any],
        ffn: nn.Module,
        *,
        residuals: tuple[HyperConnection, HyperConnection] | None = None,
        convolution: int = 0,
    ) -> None:
        super().__init__()
        self.mixer_norm, self.mixer = Norm(mixer.d_model), mixer
        self.ffn_norm, self.ffn = Norm(mixer.d_model), ffn
        residuals = residuals or (HyperConnection(mixer.d_model, 1), HyperConnection(mixer.d_model, 1))
        self.mixer_residual, self.ffn_residual = residuals
        self.convolutions: Any = ()
        if convolution:
            self.convolutions = nn.ModuleList(ShortConvolution(mixer.d_model, convolution) for _ in range(2))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "convolutions"):  # an earlier release has pickled it
            self.convolutions = ()

    def new_cache(self, capacity: int, *, undo: int = 0) -> Cache | CacheGroup:
        """Make the mixer's cache, with those of the convolutions if there are any."""
        caches = [part.new_cache(capacity, undo=undo) for part in (self.mixer, *self.convolutions)]
        return CacheGroup(caches) if self.convolutions else caches[0]

    def forward(
        self,
        x: Float[Tensor, "batch length streams_by_d_model"],
        mask: Bool[Tensor, "batch length"] | None = None,
        cache: Cache | CacheGroup | None = None,
        *,
        token_ids: Int64[Tensor, "batch length"] | None = None,
    ) -> Float[Tensor, "batch length streams_by_d_model"]:
        check_mask(mask, x.shape[:-1])
        x = zero_padding(x, mask)
        if self.convolutions and isinstance(cache, Cache):
            raise ValueError(
                "a block with convolutions needs the cache of its own `new_cache`, not its mixer's"
            )
        mixer_cache, *others = cache.layers if isinstance(cache, CacheGroup) else (cache, None, None)
        ids = {"token_ids": token_ids} if getattr(self.ffn, "uses_token_ids", False) else {}

        def convolved(hidden: Tensor, number: int) -> Tensor:
            return self.convolutions[number](hidden, mask, others[number]) if self.convolutions else hidden

        x = self.mixer_residual(x, lambda h: self.mixer(convolved(self.mixer_norm(h), 0), mask, mixer_cache))
        return self.ffn_residual(x, lambda h: self.ffn(convolved(self.ffn_norm(h), 1), mask, **ids))
