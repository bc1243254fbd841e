"""Switch routing (Fedus et al. 2021, arXiv:2101.03961)."""

from typing import Unpack

import torch
from torch import Tensor

from turnout.formats.precision import upcast
from turnout.routing.router import Router, RouterOptions


class SwitchRouter(Router):
    """Each token takes its likeliest expert, with that probability as the gate.

    In training the router's input is multiplied by noise from U(1 − `jitter`, 1 + `jitter`).
    The experts get the input without it.
    """

    rule = "switch"

    def __init__(
        self,
        d_model: int,
        num_experts: int,
        top_k: int = 1,
        *,
        jitter: float = 0.01,
        **options: Unpack[RouterOptions],
    ) -> None:
        if top_k != 1:
            raise ValueError(f"the Switch router takes one expert, but top_k is {top_k}")
        if not 0 <= jitter < 1:
            raise ValueError(f"jitter must be at least 0 and below 1, got {jitter}")
        super().__init__(d_model, num_experts, top_k, **options)
        self.jitter = jitter

    def project(self, x: Tensor) -> Tensor:
        if self.training and self.jitter:
            x = upcast(x)  # bfloat16 has only four values so near 1
            x = x * (1 - self.jitter + 2 * self.jitter * torch.rand_like(x))
        return super().project(x)
