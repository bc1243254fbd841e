"""The activations that every back end fuses."""

from collections.abc import Callable
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Activation:
    function: Callable[[Tensor], Tensor]
    gated: bool
    native_code: int  # its number in csrc/turnout.h

    def width(self, d_hidden: int) -> int:
        """The number of pre-activations behind `d_hidden` hidden units."""
        return 2 * d_hidden if self.gated else d_hidden

    def __call__(self, preactivations: Tensor) -> Tensor:
        if not self.gated:
            return self.function(preactivations)
        gate, up = preactivations.chunk(2, dim=-1)
        return self.function(gate) * up


def _squared_relu(x: Tensor) -> Tensor:
    return F.relu(x).square()


ACTIVATIONS = {
    "swiglu": Activation(F.silu, gated=True, native_code=0),
    "geglu": Activation(F.gelu, gated=True, native_code=1),
    "gelu": Activation(F.gelu, gated=False, native_code=2),
    "relu": Activation(F.relu, gated=False, native_code=3),
    "relu2": Activation(_squared_relu, gated=False, native_code=4),
}


def activation_named(name: str) -> Activation:
    if name not in ACTIVATIONS:
        raise ValueError(f"unknown activation {name!r}: choose from {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]
