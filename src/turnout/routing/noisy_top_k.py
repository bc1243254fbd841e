"""Noisy top-k routing (Shazeer et al. 2017, arXiv:1701.06538)."""

from dataclasses import replace
from typing import Unpack

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from turnout.routing.reductions import best_experts
from turnout.routing.router import Router, RouterOptions, float32_linear, zero_padding
from turnout.routing.routing import Routing


class NoisyTopKRouter(Router):
    """Softmax top-k of H = W·x + (softplus(Wₙ·x) + 0.01) ⊙ N(0, 1), with the noise only in training.

    Its routing has the `smooth_load` that the `load_coefficient` of a `Balancer` needs.
    """

    rule = "noisy_top_k"
    _known_tensors = ("weight", "selection_bias", "noise_weight")

    def __init__(self, d_model: int, num_experts: int, top_k: int, **options: Unpack[RouterOptions]) -> None:
        if options.get("selection_bias"):
            raise ValueError("the noisy top-k router takes no selection bias: its load loss would ignore it")
        super().__init__(d_model, num_experts, top_k, **options)
        self.noise_weight = nn.Parameter(torch.zeros_like(self.weight))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.zeros_(self.noise_weight)

    def forward(
        self, x: Tensor, mask: Tensor | None = None, experts: Tensor | None = None, **ids: Tensor | None
    ) -> Routing:
        x = zero_padding(x, mask)
        clean, scale = self._logits(x, mask, **ids), F.softplus(float32_linear(x, self.noise_weight)) + 0.01
        noisy = clean + scale * torch.randn_like(clean) if self.training else clean
        return replace(self._route(noisy, mask, experts), smooth_load=self._load(clean, noisy, scale))

    def _load(self, clean: Tensor, noisy: Tensor, scale: Tensor) -> Tensor:
        """Each expert's probability of being chosen: Φ((clean − the others' k-th largest H) / scale)."""
        if self.top_k == self.num_experts:
            return 1 + 0 * clean
        best = best_experts(noisy, self.top_k + 1)
        last_in, first_out = noisy.gather(-1, best[..., -2:]).split(1, -1)
        is_in = torch.zeros_like(noisy, dtype=torch.bool).scatter(-1, best[..., :-1], True)
        return torch.special.ndtr((clean - first_out.where(is_in, last_in)) / scale)
