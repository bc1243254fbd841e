"""The decoder: an embedding, blocks, a head, and any multi-token prediction (MTP) modules."""

from typing import TYPE_CHECKING, Any, Literal, cast, overload

import torch
from jaxtyping import Bool, Float, Int64
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from turnout.layer.moe import MoE
from turnout.model.block import Block
from turnout.model.kv_cache import DecoderCache
from turnout.model.mtp import MTPModule, of_previous
from turnout.model.norm import Norm
from turnout.native.fast_path import ATTRIBUTE, is_plain_inference
from turnout.routing.rebuilding import restore_unsaved
from turnout.routing.routing import check_mask

if TYPE_CHECKING:  # the model itself needs no pydantic
    from turnout.model.config import DecoderConfig

Tokens = Int64[Tensor, "batch length"]
Mask = Bool[Tensor, "batch length"] | None
Logits = Float[Tensor, "batch length vocabulary"]


class Decoder(nn.Module):
    """A decoder-only language model with MoE layers, which `turnout train` trains."""

    def __init__(self, config: "DecoderConfig", vocabulary: int) -> None:
        super().__init__()
        self.config = config
        self.activation_checkpointing = False
        self.embedding = nn.Embedding(vocabulary, config.d_model)
        self.blocks = nn.ModuleList(config.new_block(layer) for layer in range(config.depth))
        self.norm = Norm(config.d_model)
        self.head = nn.Linear(config.d_model, vocabulary, bias=False)
        last = config.depth - 1
        self.mtp = nn.ModuleList(MTPModule(config.new_block(last)) for _ in range(config.mtp_modules))
        for layer in self.modules():
            if isinstance(layer, MoE):  # on the meta device, no checkpoint would bring these values back
                restore_unsaved(layer.router)

    def new_cache(self, capacity: int | None = None, *, undo: int = 0) -> DecoderCache:
        """Make a KV cache of `capacity` tokens a row (default: the context). It can undo `undo` tokens."""
        capacity = self.config.context if capacity is None else capacity
        return DecoderCache([cast(Block, block).new_cache(capacity, undo=undo) for block in self.blocks])

    def drop_nothing(self) -> None:
        """Make routing dropless: remove the expert capacity limit, which makes outputs batch-dependent."""
        for layer in self.modules():
            if isinstance(layer, MoE):
                layer.capacity_factor = None

    @overload
    def forward(self, tokens: Tokens, mask: Mask = None, cache: DecoderCache | None = None) -> Logits: ...

    @overload
    def forward(self, tokens: Tokens, mask: Mask = None, *, with_mtp: Literal[True]) -> list[Logits]: ...

    def forward(
        self, tokens: Tokens, mask: Mask = None, cache: DecoderCache | None = None, *, with_mtp: bool = False
    ) -> Logits | list[Logits]:
        """Compute the next token's logits at every position. `mask` is True for this call's real tokens.

        `with_mtp` gives a list: those logits, then each MTP module's for the same tokens. See `mtp_targets`.
        """
        if with_mtp and cache is not None:
            raise ValueError("with_mtp takes no cache: to decode with MTP modules, use Sampler(drafts=...)")
        hidden = self.hidden_states(tokens, mask, cache)
        logits = self.head(self.norm(hidden))
        return [logits, *self._mtp_logits(hidden, tokens, mask)] if with_mtp else logits

    def hidden_states(
        self, tokens: Tokens, mask: Mask = None, cache: DecoderCache | None = None
    ) -> Float[Tensor, "batch length d_model"]:
        """Compute the last block's output, before the final norm."""
        if tokens.dim() != 2:
            raise ValueError(f"tokens must be [batch, length], got {list(tokens.shape)}")
        residual = cast(Block, self.blocks[0]).mixer_residual
        x, path = self._embedded(tokens, mask), vars(self).get(ATTRIBUTE, False)
        is_native = path and mask is None and is_plain_inference()
        if is_native and (hidden := path.forward(self, x, cache)) is not None:
            return hidden
        x = residual.expand(x)
        for layer, block in enumerate(self.blocks):
            x = self._run(block, tokens, x, mask, cache=None if cache is None else cache.layers[layer])
        return residual.collapse(x)

    def _embedded(self, tokens: Tensor, mask: Tensor | None) -> Tensor:
        check_mask(mask, tokens.shape)
        return self.embedding(tokens if mask is None else tokens * mask)  # padding may hold any number

    def _mtp_logits(self, hidden: Tensor, tokens: Tensor, mask: Tensor | None) -> list[Tensor]:
        if not self.mtp:
            return []
        embedded, logits = self._embedded(tokens, mask), []
        mask = torch.ones_like(tokens, dtype=torch.bool) if mask is None else mask
        for module in self.mtp:
            hidden, mask = of_previous(hidden, mask), of_previous(mask, mask) & mask
            hidden = self._run(module, tokens, hidden, embedded, mask)
            logits.append(self.head(cast(MTPModule, module).norm(hidden)))
        return logits

    def _run(self, module: nn.Module, tokens: Tensor, *inputs: Tensor | None, cache: Any = None) -> Tensor:
        ffn = getattr(getattr(module, "block", module), "ffn", None)  # users may put in blocks of their own
        ids: dict[str, Any] = {"token_ids": tokens} if getattr(ffn, "uses_token_ids", False) else {}
        if self.activation_checkpointing and torch.is_grad_enabled() and cache is None:
            return checkpoint(module, *inputs, use_reentrant=False, **ids)
        return module(*inputs, cache, **ids)
