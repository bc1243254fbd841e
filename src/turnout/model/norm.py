"""Keeping norms, recurrent states and residual streams in full precision under autocast."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from turnout.kernels.autocast import autocast_dtype
from turnout.kernels.rms_norm import can_normalize, rms_norm

EPSILON = 1e-5


class Norm(nn.RMSNorm):
    """RMSNorm that runs in its weight's dtype, even on a matmul output that autocast has cast down."""

    def __init__(self, width: int, eps: float = EPSILON) -> None:
        super().__init__(width, eps)

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)
        if self.eps is not None and can_normalize(x, self.weight):
            return rms_norm(x, self.weight, self.eps)
        return super().forward(x)


def full_precision(x: Tensor) -> AbstractContextManager[object]:
    """Turn autocast off for x's device."""
    return torch.autocast(x.device.type, enabled=False) if autocast_dtype(x) else nullcontext()
