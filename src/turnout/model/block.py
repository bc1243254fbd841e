"""The decoder's block, and the dense feed-forward network (FFN) that it can hold instead of an MoE."""

from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from turnout.kernels.activations import ACTIVATIONS
from turnout.layer.experts import POLYNORM, preactivation_width
from turnout.layer.polynorm import PolyNorm
from turnout.model.kv_cache import Cache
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
    """

    def __init__(
        self,
        mixer: Mixer[Any],
        ffn: nn.Module,
        *,
        residuals: tuple[HyperConnection, HyperConnection] | None = None,
    ) -> None:
        super().__init__()
        self.mixer_norm, self.mixer = Norm(mixer.d_model), mixer
        self.ffn_norm, self.ffn = Norm(mixer.d_model), ffn
        residuals = residuals or (HyperConnection(mixer.d_model, 1), HyperConnection(mixer.d_model, 1))
        self.mixer_residual, self.ffn_residual = residuals

    def forward(
        self,
        x: Float[Tensor, "batch length streams_by_d_model"],
        mask: Bool[Tensor, "batch length"] | None = None,
        cache: Cache | None = None,
    ) -> Float[Tensor, "batch length streams_by_d_model"]:
        check_mask(mask, x.shape[:-1])
        x = zero_padding(x, mask)
        x = self.mixer_residual(x, lambda hidden: self.mixer(self.mixer_norm(hidden), mask, cache))
        return self.ffn_residual(x, lambda hidden: self.ffn(self.ffn_norm(hidden), mask))
