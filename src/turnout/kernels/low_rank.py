"""`LowRank`: a LoRA adapter's two factors for each expert, which run beside the frozen weights."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor


class LowRank(NamedTuple):
    """Stands for the update `scale * b @ a` of each expert's matrix. No back end forms that product."""

    a: Float[Tensor, "num_experts rank inputs"]
    b: Float[Tensor, "num_experts outputs rank"]
    scale: float


Adapters = tuple[LowRank | None, LowRank | None]  # of `w_in` and of `w_out`
NO_ADAPTERS: Adapters = (None, None)


def summed(updates: Sequence[LowRank]) -> LowRank | None:
    """Join several updates of the same matrices into one of their total rank."""
    if len(updates) <= 1:
        return updates[0] if updates else None
    a = torch.cat([update.a * update.scale for update in updates], 1)
    return LowRank(a, torch.cat([update.b for update in updates], 2), 1.0)


def check_fits(adapter: LowRank | None, weights: Tensor) -> None:
    if adapter is None:
        return
    (experts, outputs, inputs), (a, b, _) = weights.shape, adapter
    rank = a.shape[1] if a.dim() == 3 else 0
    if not rank or (a.shape, b.shape) != ((experts, rank, inputs), (experts, outputs, rank)):
        shapes = f"{list(a.shape)} and {list(b.shape)}"
        raise ValueError(f"LoRA factors of {shapes} do not fit experts of {list(weights.shape)}")
    if not a.device == b.device == weights.device:
        raise ValueError(f"the experts are on {weights.device}, but their LoRA factors on {a.device}")
