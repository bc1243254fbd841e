"""A transformers model's RMSNorms, on the CPU kernel while an adapter trains."""

from typing import Any

import torch
from torch import Tensor, nn

from turnout.hf.native.classes import intercept, stock_class
from turnout.kernels.rms_norm import can_normalize, rms_norm
from turnout.native.fast_path import FastPath

_TOLERANCE = 0.02  # of bfloat16's rounding. Another formula, such as one with 1 + weight, is far beyond it.


def use_native_norms(model: nn.Module) -> None:
    for module in model.modules():
        kind = stock_class(module)
        is_known = kind.__module__.startswith("transformers.") and kind.__name__.endswith("RMSNorm")
        if is_known and hasattr(module, "variance_epsilon") and hasattr(module, "weight"):
            intercept(module, NormPath())


class NormPath(FastPath[bool]):
    """Its description is whether the module's own code computes the kernel's formula."""

    needs_plain_inference = False

    def describe(self, module: Any) -> bool:
        x = torch.linspace(-1, 3, len(module.weight)).square().to(module.weight)[None, None]
        with torch.no_grad():
            own = stock_class(module).forward(module, x)
            error = rms_norm(x, module.weight, module.variance_epsilon) - own
        return own.dtype == x.dtype and bool(error.float().norm() <= _TOLERANCE * own.float().norm())

    def check(self, module: Any, description: bool) -> None:
        pass

    def forward(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        if kwargs or len(args) != 1 or not (torch.is_grad_enabled() and isinstance(x := args[0], Tensor)):
            return None
        if not (can_normalize(x, module.weight) and (prepared := self.prepare(module)) and prepared[1]):
            return None
        return rms_norm(x, module.weight, module.variance_epsilon)
