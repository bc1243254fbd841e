"""Back ends with one fused kernel for all of `apply_experts`, wrapped for autograd and torch.compile."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from turnout._library import can_bypass_torch
from turnout._torch_internals import count_flops, is_batched_gradient
from turnout.formats.foreign import GateAndUp
from turnout.formats.quantized import PackedWeights
from turnout.kernels.activations import ACTIVATIONS
from turnout.kernels.backend import BACKENDS, check_inputs
from turnout.kernels.buffers import POOL
from turnout.kernels.flops import backward_flops, forward_flops
from turnout.kernels.grouped import GroupedBackend
from turnout.kernels.native_calls import can_read


class FusedBackend(GroupedBackend):
    """A back end whose `kernels` also have `forward` and `backward`."""

    @abstractmethod
    def fuses_packed(self, inputs: Sequence[Tensor | None], activation: str, needs_gradient: bool) -> bool:
        """Whether the fused kernels take these inputs, whose weights are quantised."""

    def experts(
        self,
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
        if isinstance(w_in, PackedWeights) or isinstance(w_out, PackedWeights):
            if not self.fuses_packed(inputs, activation, save):
                return super().experts(*inputs, activation)
            if save:
                return _PackedExperts.apply(*inputs, activation, self.name, save)[0]
        elif save or not can_bypass_torch(inputs):
            return experts_forward(*inputs, activation, self.name, save)[0]
        # torch's op dispatcher would take a good part of the time of decoding one token.
        return self.kernels(x).forward(*inputs, activation)


def fused_kernel_can_read(inputs: Sequence[Tensor | None], activation: str) -> bool:
    """Whether the fused kernel can read these inputs: untraced, and if quantised frozen and untransposed."""
    w_in, w_out = inputs[3:5]
    if isinstance(w_out, GateAndUp) or (isinstance(w_in, GateAndUp) and not ACTIVATIONS[activation].gated):
        return False  # it takes two tensors only as the gate and the up rows
    stored: list[Tensor | None] = []
    for tensor in inputs:
        if not isinstance(tensor, PackedWeights):
            stored.append(tensor)
        elif tensor.requires_grad or not can_read(tensor) or getattr(tensor, "is_transposed", False):
            return False
        else:
            stored += tensor.stored()
    return can_bypass_torch(stored)


def _forward(
    x: Tensor,
    experts: Tensor,
    gates: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    b_in: Tensor | None,
    b_out: Tensor | None,
    activation: str,
    backend: str,
    save: bool,
) -> tuple[Tensor, Tensor]:
    """Return y, and the pre-activations that backward needs. Without `save` they have no rows."""
    inputs = (x, experts, gates, w_in, w_out, b_in, b_out, activation)
    check_inputs(*inputs)
    shape = (experts.numel() if save else 0, w_in.shape[1])
    preactivations = POOL.empty(shape, x.dtype) if x.is_cpu else x.new_empty(shape)
    return BACKENDS[backend].kernels(x).forward(*inputs, preactivations if save else None), preactivations


def _backward(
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
    backend: str,
    wanted: Sequence[bool],
) -> list[Tensor]:
    """Return those gradients of (x, gates, w_in, w_out, b_in, b_out) that are wanted."""
    inputs = (x, experts, gates, w_in, w_out, b_in, b_out, activation)
    check_inputs(*inputs)
    for name, tensor, shape in (
        ("grad_y", grad_y, x.shape),
        ("preactivations", preactivations, (experts.numel(), w_in.shape[1])),
    ):
        if tensor.shape != shape or tensor.dtype != x.dtype or tensor.device != x.device:
            raise ValueError(
                f"{name} must be {x.dtype} {list(shape)} on {x.device}, "
                f"got {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
            )
    return BACKENDS[backend].kernels(x).backward(grad_y, preactivations, *inputs, wanted)


experts_forward = torch.library.custom_op("turnout::experts_forward", _forward, mutates_args=())
experts_backward = torch.library.custom_op("turnout::experts_backward", _backward, mutates_args=())
count_flops(experts_forward, forward_flops)
count_flops(experts_backward, backward_flops)


@experts_forward.register_fake
def _(x: Tensor, experts: Tensor, gates: Tensor, w_in: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    save = rest[-1]
    return x.new_empty(x.shape), x.new_empty(experts.numel() if save else 0, w_in.shape[1])


@experts_backward.register_fake
def _(grad_y: Tensor, preactivations: Tensor, x: Tensor, experts: Tensor, *rest: Any) -> list[Tensor]:
    *others, _activation, _backend, wanted = rest
    return [like.new_empty(like.shape) for like, want in zip((x, *others), wanted, strict=True) if want]


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.activation, ctx.backend, _ = inputs
    ctx.save_for_backward(output[1], *tensors)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # or autograd fills a zero gradient for the pre-activations


def _gradients(
    backward: Callable[..., list[Tensor]], ctx: Any, grad_y: Tensor | None, _: None
) -> tuple[Tensor | None, ...]:
    needs = ctx.needs_input_grad
    if grad_y is None:
        return (None,) * len(needs)
    preactivations, *inputs = ctx.saved_tensors
    create_graph, batched = torch.is_grad_enabled(), is_batched_gradient(grad_y)
    if create_graph or batched:
        # The kernels have no second derivative and no rule for `is_grads_batched`, so PyTorch steps in.
        # Views keep these derivatives partial where one input, such as the gates, derives from another.
        with torch.enable_grad():
            inputs = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
            y = BACKENDS["reference" if batched else "torch"].experts(*inputs, ctx.activation)  # type: ignore[call-arg]
        targets = [tensor for tensor, need in zip(inputs, needs, strict=False) if need]
        grads = iter(torch.autograd.grad(y, targets, grad_y, create_graph=create_graph))
    else:
        wanted = [needs[0], *needs[2:7]]
        grads = iter(backward(grad_y, preactivations, *inputs, ctx.activation, ctx.backend, wanted))
    return tuple(next(grads) if need else None for need in needs)


experts_forward.register_autograd(partial(_gradients, experts_backward), setup_context=_save_for_backward)


class _PackedExperts(torch.autograd.Function):
    """Runs the fused forward and backward without the custom ops, which would dequantise the weights."""

    forward = staticmethod(_forward)
    setup_context = staticmethod(_save_for_backward)
    backward = staticmethod(partial(_gradients, _backward))
