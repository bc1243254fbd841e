"""What the CPU kernels around the GEMMs share: when they can run, and when PyTorch takes their backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from turnout._binding import DTYPE_CODES
from turnout._library import can_bypass_torch, missing_kernel
from turnout._torch_internals import is_batched_gradient


def can_run_on(*tensors: Tensor) -> bool:
    """Whether these are plain, non-empty CPU tensors of the kernel's dtypes, which nothing is tracing."""
    if not can_bypass_torch(tensors) or missing_kernel():
        return False
    return all(
        one.is_cpu and one.dtype in DTYPE_CODES and one.layout == torch.strided and not one.is_nested
        for one in tensors
    ) and all(one.numel() for one in tensors)


def needs_torch(grad_y: Tensor) -> bool:
    """Whether this backward pass is for second derivatives or `is_grads_batched`, which no kernel has."""
    return torch.is_grad_enabled() or is_batched_gradient(grad_y)


def gradients_by_torch(formula: Callable[..., Tensor], ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
    """Differentiate `formula` of the saved tensors, which are the function's first inputs."""
    needs, create_graph = ctx.needs_input_grad, torch.is_grad_enabled()
    with torch.enable_grad():
        inputs = [tensor.view_as(tensor) for tensor in ctx.saved_tensors]
        y = formula(*inputs)
    targets = [tensor for tensor, need in zip(inputs, needs, strict=False) if need]
    grads = iter(torch.autograd.grad(y, targets, grad_y, create_graph=create_graph))
    return tuple(next(grads) if need else None for need in needs)
