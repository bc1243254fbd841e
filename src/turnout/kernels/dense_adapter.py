"""A dense layer's LoRA adapter on the CPU kernel, which reads the activations once and casts none."""

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from turnout._binding import ADAPTER, DTYPE_CODES, check_status
from turnout._library import load_library
from turnout.kernels.row_kernels import can_run_on, needs_torch


def can_adapt(x: Tensor, a: Tensor, b: Tensor) -> bool:
    if not can_run_on(x, a, b):
        return False
    return a.dtype == b.dtype == torch.float32 and b.shape[1:] == a.shape[:1] and x.shape[-1:] == a.shape[1:]


def add_adapter(
    base: Float[Tensor, "*tokens outputs"],
    x: Float[Tensor, "*tokens inputs"],
    a: Float[Tensor, "rank inputs"],
    b: Float[Tensor, "outputs rank"],
    scale: float,
) -> Float[Tensor, "*tokens outputs"]:
    """Compute base + scale · x Aᵀ Bᵀ, for tensors that `can_adapt` accepts."""
    if base.shape != (*x.shape[:-1], len(b)):
        raise ValueError(f"a LoRA factor of {list(b.shape)} does not fit outputs of {list(base.shape)}")
    operands = base, x.to(base.dtype), a, b.T
    return _DenseAdapter.apply(*(tensor.contiguous() for tensor in operands), scale)


def _call(x: Tensor, a: Tensor, b: Tensor, scale: float) -> bytes:
    sizes = x.numel() // a.shape[1], a.shape[1], b.shape[1], len(a), DTYPE_CODES[x.dtype]
    host = torch.get_num_threads(), load_library().parallel_for
    return ADAPTER.pack(*sizes, *host, scale, x.data_ptr(), a.data_ptr(), b.data_ptr())


class _DenseAdapter(torch.autograd.Function):
    """Takes B as [rank, outputs]."""

    @staticmethod
    def forward(ctx: Any, base: Tensor, x: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(x, a, b)
        ctx.scale, y = scale, torch.empty_like(base)
        check_status(
            load_library().functions.turnout_adapter(_call(x, a, b, scale), base.data_ptr(), y.data_ptr())
        )
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        x, a, b = ctx.saved_tensors
        if needs_torch(grad_y):
            rows, grads = (
                x.reshape(-1, x.shape[-1]).float(),
                grad_y.reshape(-1, b.shape[1]).float() * ctx.scale,
            )
            codes = F.linear(grads, b)
            return grad_y, (codes @ a).view(x.shape).to(x.dtype), codes.T @ rows, a @ rows.T @ grads, None
        grad_x = torch.empty_like(x) if ctx.needs_input_grad[1] else None
        results = (grad_y := grad_y.contiguous()), grad_x, torch.empty_like(a), torch.empty_like(b)
        pointers = (0 if tensor is None else tensor.data_ptr() for tensor in results)
        check_status(load_library().functions.turnout_adapter_gradients(_call(x, a, b, ctx.scale), *pointers))
        return *results, None
