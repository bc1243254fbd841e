"""The activation functions that every back end implements."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Activation:
    function: Callable[[Tensor], Tensor]
    gated: bool
    native_code: int  # its number in csrc/turnout.h
    up_function: Callable[[Tensor], Tensor] = lambda up: up

    def width(self, d_hidden: int) -> int:
        """Count the pre-activations (rows of `w_in`) that give `d_hidden` hidden units."""
        return 2 * d_hidden if self.gated else d_hidden

    def __call__(self, preactivations: Tensor) -> Tensor:
        if not self.gated:
            return self.function(preactivations)
        gate, up = preactivations.chunk(2, dim=-1)
        return self.function(gate) * self.up_function(up)


def _soft_cap(x: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh(x / cap)


def _capped_silu(x: Tensor) -> Tensor:
    return _soft_cap(x, 4) * x.sigmoid()


ACTIVATIONS = {
    "swiglu": Activation(F.silu, gated=True, native_code=0),
    "geglu": Activation(F.gelu, gated=True, native_code=1),
    "gelu": Activation(F.gelu, gated=False, native_code=2),
    "relu": Activation(F.relu, gated=False, native_code=3),
    "relu2": Activation(lambda x: F.relu(x).square(), gated=False, native_code=4),
    "capped_swiglu": Activation(
        _capped_silu, gated=True, native_code=5, up_function=partial(_soft_cap, cap=25)
    ),
}


def activation_named(name: str) -> Activation:
    if name not in ACTIVATIONS:
        raise ValueError(f"unknown activation {name!r}: choose from {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]
