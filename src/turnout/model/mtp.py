"""Multi-token prediction (DeepSeek-V3, arXiv:2412.19437): its module, and its targets."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int64
from torch import Tensor, nn

from turnout.model.block import Block
from turnout.model.kv_cache import Cache, CacheGroup
from turnout.model.norm import Norm
from turnout.routing.router import zero_padding

NO_TARGET = -100  # the one that cross_entropy ignores


class MTPModule(nn.Module):
    """A multi-token prediction module, whose output h′ predicts one token further ahead than its input h.

    h′ = Block(M·[norm(h); norm(e)]), where e embeds the token that h predicts.
    The model's head reads `norm`(h′), and the next module reads h′.
    """

    def __init__(self, block: Block) -> None:
        super().__init__()
        d_model, self.block = block.mixer.d_model, block
        self.hidden_norm, self.embedding_norm, self.norm = (Norm(d_model) for _ in range(3))
        self.join = nn.Linear(2 * d_model, d_model, bias=False)

    def forward(
        self,
        hidden: Float[Tensor, "batch length d_model"],
        embedded: Float[Tensor, "batch length d_model"],
        mask: Bool[Tensor, "batch length"] | None = None,
        cache: Cache | CacheGroup | None = None,
        *,
        token_ids: Int64[Tensor, "batch length"] | None = None,
    ) -> Float[Tensor, "batch length d_model"]:
        hidden, embedded = zero_padding(hidden, mask), zero_padding(embedded, mask)
        x = self.join(torch.cat([self.hidden_norm(hidden), self.embedding_norm(embedded)], -1))
        residual = self.block.mixer_residual
        return residual.collapse(
            self.block(residual.expand(x.to(hidden.dtype)), mask, cache, token_ids=token_ids)
        )


def mtp_targets(
    tokens: Int64[Tensor, "batch length"],
    targets: Int64[Tensor, "batch length"],
    modules: int,
    *,
    mask: Bool[Tensor, "batch length"] | None = None,
    end_of_document: int | None = None,
) -> Int64[Tensor, "modules batch length"]:
    """Build each MTP module's targets, for the logits of `Decoder(tokens, mask, with_mtp=True)`.

    `targets` holds the next tokens. Module j (from 1) predicts `targets[t]` from the decoder's state at
    t − j. The target is −100 (ignored) where there is no such state, or a document ends in between.
    """
    real = torch.ones_like(tokens, dtype=torch.bool) if mask is None else mask
    continues = real if end_of_document is None else real & (tokens != end_of_document)
    result, counted = targets.new_empty(modules, *targets.shape), real
    for module in range(modules):
        counted = of_previous(counted, real) & continues
        result[module] = targets.masked_fill(~counted, NO_TARGET)
    return result


def of_previous(tensor: Tensor, mask: Bool[Tensor, "batch length"]) -> Tensor:
    """Shift [batch, length, ...] so that each position holds the previous real token's value, or zeros."""
    numbers = torch.arange(1, mask.shape[1] + 1, device=mask.device) * mask  # 0 is the column of zeros
    previous = F.pad(numbers, (1, 0)).cummax(1).values[:, :-1]
    padded = F.pad(tensor, (0, 0) * (tensor.dim() - 2) + (1, 0))
    return padded.gather(1, previous.view(*mask.shape, *[1] * (tensor.dim() - 2)).expand_as(tensor))
