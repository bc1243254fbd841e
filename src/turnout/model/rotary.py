"""Rotary positions (Su et al. 2021, arXiv:2104.09864)."""

import torch
from jaxtyping import Float, Int64
from torch import Tensor

from turnout.formats.wide import wide_dtype


class Rotation:
    """Feature i pairs with feature i + width/2."""

    def __init__(
        self, positions: Int64[Tensor, "rows length"], width: int, base: float, dtype: torch.dtype
    ) -> None:
        wide = wide_dtype(dtype)
        frequencies = base ** (torch.arange(0, width, 2, device=positions.device, dtype=wide) / -width)
        angles = positions[..., None, None] * torch.cat([-frequencies, frequencies])
        self._cos, self._signed_sin = angles.cos(), angles.sin()

    def __call__(
        self, x: Float[Tensor, "batch length heads width"]
    ) -> Float[Tensor, "batch length heads width"]:
        return torch.addcmul(x * self._cos, x.roll(x.shape[-1] // 2, -1), self._signed_sin).to(x.dtype)
