"""The `native` back end: the compiled kernel as torch operations, for autograd and the compiler."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from turnout._library import can_bypass_torch
from turnout.kernels import native_calls
from turnout.kernels.buffers import POOL
from turnout.kernels.checks import check_inputs
from turnout.kernels.grouped import grouped_experts
from turnout.kernels.reference import reference_experts


def native_experts(
    x: Tensor,
    experts: Tensor,
    gates: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    b_in: Tensor | None,
    b_out: Tensor | None,
    activation: str,
) -> Tensor:
    inputs = (x, experts, gates, w_in, w_out, b_in, b_out)
    save = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs)
    if save or not can_bypass_torch(inputs):
        return experts_forward(*inputs, activation, save)[0]
    # The dispatcher would take a good part of the time of decoding one token.
    return native_calls.forward(*inputs, activation)


@torch.library.custom_op("turnout::experts_forward", mutates_args=(), device_types="cpu")
def experts_forward(
    x: Tensor,
    experts: Tensor,
    gates: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    b_in: Tensor | None,
    b_out: Tensor | None,
    activation: str,
    save: bool,
) -> tuple[Tensor, Tensor]:
    """Return y, and the pre-activations that backward needs. Without `save` they have no rows."""
    inputs = (x, experts, gates, w_in, w_out, b_in, b_out, activation)
    check_inputs(*inputs)
    preactivations = POOL.empty((experts.numel() if save else 0, w_in.shape[1]), x.dtype)
    return native_calls.forward(*inputs, preactivations if save else None), preactivations


@torch.library.custom_op("turnout::experts_backward", mutates_args=(), device_types="cpu")
def experts_backward(
    grad_y: Tensor,
    preactivations: Tensor,
    x: Tensor,
    experts: Tensor,
    gates: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    b_in: Tensor | None,
    b_out: Tensor | None,
    activation: str,
    wanted: Sequence[bool],
) -> list[Tensor]:
    """Return those gradients of (x, gates, w_in, w_out, b_in, b_out) that are wanted."""
    inputs = (x, experts, gates, w_in, w_out, b_in, b_out, activation)
    check_inputs(*inputs)
    for name, tensor, shape in (
        ("grad_y", grad_y, x.shape),
        ("preactivations", preactivations, (experts.numel(), w_in.shape[1])),
    ):
        if tensor.shape != shape or tensor.dtype != x.dtype:
            raise ValueError(
                f"{name} must be {x.dtype} {list(shape)}, got {tensor.dtype} {list(tensor.shape)}"
            )
    return native_calls.backward(grad_y, preactivations, *inputs, wanted)


@experts_forward.register_fake
def _(x: Tensor, experts: Tensor, gates: Tensor, w_in: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    save = rest[-1]
    return x.new_empty(x.shape), x.new_empty(experts.numel() if save else 0, w_in.shape[1])


@experts_backward.register_fake
def _(grad_y: Tensor, preactivations: Tensor, x: Tensor, experts: Tensor, *rest: Any) -> list[Tensor]:
    *others, _activation, wanted = rest
    return [like.new_empty(like.shape) for like, want in zip((x, *others), wanted, strict=True) if want]


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.activation, _ = inputs
    ctx.save_for_backward(output[1], *tensors)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # or autograd fills a zero gradient for the pre-activations


def _backward(ctx: Any, grad_y: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    needs = ctx.needs_input_grad
    if grad_y is None:
        return (None,) * len(needs)
    preactivations, *inputs = ctx.saved_tensors
    create_graph, batched = torch.is_grad_enabled(), torch._C._functorch.is_legacy_batchedtensor(grad_y)
    if create_graph or batched:
        # The kernel has no second derivative and no rule for `is_grads_batched`, so PyTorch steps in.
        # Aliases keep these derivatives partial where one input, such as the gates, derives from another.
        with torch.enable_grad():
            inputs = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
            y = (reference_experts if batched else grouped_experts)(*inputs, ctx.activation)  # type: ignore[call-arg]
        targets = [tensor for tensor, need in zip(inputs, needs, strict=False) if need]
        grads = iter(torch.autograd.grad(y, targets, grad_y, create_graph=create_graph))
    else:
        wanted = [needs[0], *needs[2:7]]
        grads = iter(experts_backward(grad_y, preactivations, *inputs, ctx.activation, wanted))
    return tuple(next(grads) if need else None for need in needs)


experts_forward.register_autograd(_backward, setup_context=_save_for_backward)
