"""A faster backward pass for a transformers model's 16-bit routers on the CPU.

On a processor without bfloat16 instructions, torch's GEMM for their input's gradient is a scalar loop.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from turnout._library import can_bypass_torch
from turnout._torch_internals import any_autocast_enabled
from turnout.hf.native.blocks import form_of
from turnout.hf.native.classes import intercept, stock_class
from turnout.native.fast_path import FastPath


def use_float32_router_gradients(model: nn.Module) -> None:
    for block in model.modules():
        if form := form_of(block):
            router = getattr(block, form.router)
            if type(router).__module__ == type(block).__module__:
                intercept(router, RouterPath())


class RouterPath(FastPath[None]):
    """Runs the router's own code, so the routes stay the same bit for bit."""

    needs_plain_inference = False

    def describe(self, module: Any) -> None:
        pass

    def check(self, module: Any, description: None) -> None:
        pass

    def forward(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        x = args[0] if args else None
        if not (torch.is_grad_enabled() and isinstance(x, Tensor) and x.is_cpu and x.dtype.itemsize == 2):
            return None
        is_subclassed = stock_class(module) is type(module)  # as by a parametrisation
        if is_subclassed or any_autocast_enabled() or not can_bypass_torch((x,)):
            return None
        with _Float32Gradients():
            return stock_class(module).forward(module, *args, **kwargs)


class _Float32Gradients(TorchFunctionMode):
    """Gives each `F.linear` a backward pass that computes in float32."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is F.linear and not kwargs and not types:
            x, weight, bias = args if len(args) == 3 else (*args, None)
            return _Linear.apply(x, weight, bias)
        return func(*args, **(kwargs or {}))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grads, wants = grad_y.float(), ctx.needs_input_grad
        rows = grads.reshape(-1, len(weight))
        return (  # autograd rounds each to its input's dtype
            grads @ weight.float() if wants[0] else None,
            rows.T @ x.reshape(-1, weight.shape[1]).float() if wants[1] else None,
            rows.sum(0) if wants[2] else None,
        )
