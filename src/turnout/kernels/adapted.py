"""Frozen experts with LoRA adapters, as one fused pass of the CPU kernel in each direction."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from turnout._library import can_bypass_torch
from turnout._torch_internals import is_batched_gradient
from turnout.kernels import native_calls
from turnout.kernels.activations import ACTIVATIONS
from turnout.kernels.apply import apply_unfused
from turnout.kernels.autocast import autocast_cast, autocast_dtype
from turnout.kernels.backend import check_inputs
from turnout.kernels.backends import NATIVE, backend_for
from turnout.kernels.buffers import POOL
from turnout.kernels.fused import fused_kernel_can_read
from turnout.kernels.low_rank import Adapters, LowRank, check_fits


def apply_adapted(
    operands: Sequence[Any], adapters: Adapters, *, activation: str, backend: str = "auto"
) -> Tensor:
    """Run `apply_experts` on its seven `operands`, with adapters beside `w_in` and `w_out`."""
    x, experts, gates, *bank = operands
    factors = [factor for one in adapters for factor in (one[:2] if one else (None, None))]
    is_frozen = not (torch.is_grad_enabled() and _any_learns(bank))
    if not (is_frozen and backend_for(backend, x) is NATIVE and can_bypass_torch(factors)):
        return _unfused(operands, adapters, activation, backend)
    if dtype := autocast_dtype(x):
        x, *bank = (None if tensor is None else autocast_cast(tensor, dtype) for tensor in (x, *bank))
    inputs: Any = (x, experts, gates, *bank)
    if not fused_kernel_can_read(inputs, activation):
        return _unfused(operands, adapters, activation, backend)
    check_inputs(*inputs, activation)  # type: ignore[call-arg]
    for adapter, weights in zip(adapters, bank, strict=False):
        check_fits(adapter, weights)
    if not (torch.is_grad_enabled() and _any_learns([x, gates, *factors])):
        return native_calls.forward(*inputs, activation, adapters=adapters)  # type: ignore[call-arg, misc]
    scales = [one.scale if one else 0.0 for one in adapters]
    return _AdaptedExperts.apply(*inputs, *factors, scales, activation)


def _any_learns(tensors: Sequence[Tensor | None]) -> bool:
    return any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _unfused(operands: Any, adapters: Adapters, activation: str, backend: str) -> Tensor:
    arguments: Any = (*operands, lambda rows, _: ACTIVATIONS[activation](rows))
    return apply_unfused(*arguments, backend=backend, adapters=adapters)


def _split(tensors: Sequence[Any], scales: Sequence[float]) -> tuple[Any, Adapters]:
    *inputs, a_in, b_in, a_out, b_out = tensors
    first = None if a_in is None else LowRank(a_in, b_in, scales[0])
    return inputs, (first, None if a_out is None else LowRank(a_out, b_out, scales[1]))


class _AdaptedExperts(torch.autograd.Function):
    """Takes the operands of `apply_experts`, the four factors, their scales and the activation's name."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, ctx.scales, ctx.activation = arguments
        inputs, adapters = _split(tensors, ctx.scales)
        x, experts, _, w_in, *_ = inputs
        preactivations = POOL.empty((experts.numel(), w_in.shape[1]), x.dtype)
        ctx.save_for_backward(preactivations, *tensors)
        inputs += [ctx.activation, preactivations, adapters]
        return native_calls.forward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        (preactivations, *tensors), needs = ctx.saved_tensors, ctx.needs_input_grad
        create_graph, batched = torch.is_grad_enabled(), is_batched_gradient(grad_y)
        if create_graph or batched:  # as for the experts alone, PyTorch steps in
            with torch.enable_grad():
                tensors = [
                    one.view_as(one) if need else one for one, need in zip(tensors, needs, strict=False)
                ]
                backend = "reference" if batched else "torch"
                y = _unfused(*_split(tensors, ctx.scales), ctx.activation, backend)
            targets = [tensor for tensor, need in zip(tensors, needs, strict=False) if need]
            grads = iter(torch.autograd.grad(y, targets, grad_y, create_graph=create_graph))
        else:
            inputs, adapters = _split(tensors, ctx.scales)
            inputs += [ctx.activation, [needs[0], *needs[2:11]], adapters]
            grads = iter(native_calls.backward(grad_y, preactivations, *inputs))
        return tuple(next(grads) if need else None for need in needs)
