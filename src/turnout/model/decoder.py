"""The decoder: an embedding, pre-norm blocks, and a head."""

from typing import TYPE_CHECKING

import torch
from jaxtyping import Bool, Float, Int64
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from turnout.kernels.activations import activation_named
from turnout.model.attention import Attention, KVCache, Rotation

if TYPE_CHECKING:  # the model itself needs no pydantic
    from turnout.model.config import DecoderConfig

_NORM_EPSILON = 1e-5


class DenseFFN(nn.Module):
    def __init__(self, d_model: int, d_hidden: int, activation: str) -> None:
        super().__init__()
        self.activation = activation_named(activation)
        self.up = nn.Linear(d_model, self.activation.width(d_hidden), bias=False)
        self.down = nn.Linear(d_hidden, d_model, bias=False)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.down(self.activation(self.up(x)))


class Block(nn.Module):
    def __init__(self, d_model: int, mixer: nn.Module, ffn: nn.Module) -> None:
        super().__init__()
        self.mixer_norm, self.mixer = nn.RMSNorm(d_model, _NORM_EPSILON), mixer
        self.ffn_norm, self.ffn = nn.RMSNorm(d_model, _NORM_EPSILON), ffn

    def forward(self, x: Tensor, mask: Tensor | None, rotation: Rotation, cache: KVCache | None) -> Tensor:
        x = x + self.mixer(self.mixer_norm(x), rotation, cache)
        return x + self.ffn(self.ffn_norm(x), mask)


class Decoder(nn.Module):
    def __init__(self, config: "DecoderConfig", vocabulary: int) -> None:
        super().__init__()
        self.config = config
        self.activation_checkpointing = False
        self.embedding = nn.Embedding(vocabulary, config.d_model)
        self.blocks = nn.ModuleList(
            Block(config.d_model, Attention(config), _ffn(config, layer)) for layer in range(config.depth)
        )
        self.norm = nn.RMSNorm(config.d_model, _NORM_EPSILON)
        self.head = nn.Linear(config.d_model, vocabulary, bias=False)

    def new_caches(self) -> list[KVCache]:
        return [KVCache(self.config.context) for _ in self.blocks]

    def forward(
        self,
        tokens: Int64[Tensor, "batch length"],
        mask: Bool[Tensor, "batch length"] | None = None,
        caches: list[KVCache] | None = None,
    ) -> Float[Tensor, "batch length vocabulary"]:
        """The next token's logits at every position. Padding must come after a row's real tokens."""
        start = caches[0].length if caches else 0
        rotation = Rotation.at(
            torch.arange(start, start + tokens.shape[1], device=tokens.device), self.config
        )
        x = self.embedding(tokens)
        for layer, block in enumerate(self.blocks):
            if self.activation_checkpointing and torch.is_grad_enabled() and not caches:
                x = checkpoint(block, x, mask, rotation, None, use_reentrant=False)
            else:
                x = block(x, mask, rotation, caches[layer] if caches else None)
        return self.head(self.norm(x))


def _ffn(config: "DecoderConfig", layer: int) -> nn.Module:
    if layer < config.dense_layers:
        return DenseFFN(config.d_model, config.d_dense, config.activation)
    return config.new_moe()
