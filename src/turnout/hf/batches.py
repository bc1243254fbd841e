"""Reads a `Trainer`'s batch before the model does: its real tokens, and the sequences packed in its rows."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Int64
from torch import Tensor

from turnout.hf.masks import IGNORED_LABEL, attends, full_attention_mask, is_prepared

_PREFIXES = ("", "chosen_", "rejected_")  # TRL's ORPO and CPO keep the two answers apart


def count_tokens(batch: object, pad_ids: Collection[int]) -> int:
    """Count the real tokens. A batch of unknown form counts as 1, so that all such weigh the same."""
    masks = [mask for prefix in _PREFIXES if (mask := real_tokens(batch, pad_ids, prefix)) is not None]
    return sum(int(mask.count_nonzero()) for mask in masks) if masks else 1


def has_flat_mask(batch: object, prefix: str = "") -> bool:
    """Whether the batch marks its padding in the usual way, with a mask of [batch, length]."""
    mask = full_attention_mask(batch.get(f"{prefix}attention_mask")) if isinstance(batch, Mapping) else None
    return isinstance(mask, Tensor) and mask.dim() == 2


def real_tokens(
    batch: object, pad_ids: Collection[int], prefix: str = ""
) -> Bool[Tensor, "batch length"] | None:
    """Mark the tokens that are not padding, or return None for a batch of unknown form."""
    if not isinstance(batch, Mapping):
        return None
    mask, tokens = full_attention_mask(batch.get(f"{prefix}attention_mask")), _tokens(batch, prefix)
    if has_flat_mask(batch, prefix):
        return mask != 0
    if tokens is None:
        return None
    places, labels = _places(tokens), batch.get(f"{prefix}labels")
    real = attends(mask, places, places) if is_prepared(mask) else torch.ones_like(places, dtype=torch.bool)
    if not isinstance(labels, Tensor) or labels.shape != tokens.shape:
        return real
    # Packing collators pad with no mask, or let padding attend to itself so that no softmax is empty.
    # There it is a pad token with no label, to which the next real token does not attend.
    is_pad = torch.isin(tokens, tokens.new_tensor(list(pad_ids))) & (labels == IGNORED_LABEL)
    length = places.shape[1]
    following = places.masked_fill(is_pad | ~real, length).flip(-1).cummin(-1).values.flip(-1)
    is_read = following < length
    if is_prepared(mask):
        is_read &= attends(mask, following.clamp(max=length - 1), places)
    return real & (is_read | ~is_pad)


def packed_sequences(batch: object, real: Tensor | None) -> Int64[Tensor, "batch length"] | None:
    """Give each token its sequence id, from the positions, the boundaries or a block-diagonal mask."""
    if not isinstance(batch, Mapping) or real is None:
        return None
    places = _places(real)
    previous = F.pad(places.masked_fill(~real, -1).cummax(-1).values, (1, -1), value=-1)  # real token
    follows_one, previous = real & (previous >= 0), previous.clamp(min=0)
    starts = []
    positions, boundaries = batch.get("position_ids"), batch.get("cu_seq_lens_q")
    if isinstance(positions, Tensor) and positions.dim() == 3 and len(positions) == 4:
        positions = positions[0]  # multimodal rotary positions: the text's, then time, height and width
    if isinstance(positions, Tensor) and positions.shape in (real.shape, (1, real.shape[1])):
        positions = positions.expand_as(real)
        starts.append(positions <= positions.gather(-1, previous))
    elif isinstance(boundaries, Tensor):
        starts.append(torch.isin(torch.arange(real.numel(), device=real.device), boundaries).view_as(real))
    if is_prepared(mask := full_attention_mask(batch.get("attention_mask"))):
        starts.append(~attends(mask, places, previous))
    return (torch.stack(starts).any(0) & follows_one).cumsum(-1) if starts else None


def _tokens(batch: Mapping[str, Any], prefix: str) -> Tensor | None:
    """The token ids, or else the embeddings."""
    given = (batch.get(prefix + name) for name in ("input_ids", "inputs_embeds"))
    return next((tokens for tokens in given if isinstance(tokens, Tensor) and tokens.dim() > 1), None)


def _places(tokens: Tensor) -> Tensor:
    return torch.arange(tokens.shape[1], device=tokens.device).expand(tokens.shape[:2])
