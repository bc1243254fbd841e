"""Matches a batch's padding mask and sequence ids to the tokens that a router saw."""

import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from turnout._torch_internals import in_autograd_function
from turnout.layer.tap import Tap, push_to_all
from turnout.routing.routing import Routing, with_padding


@dataclass
class ModelCall:
    """A marker in a layer's routing log (`Tap`): the attention mask of the forward passes that follow it."""

    attention_mask: object
    under_no_grad: bool = False


def per_token(values: Tensor, routing: Routing, what: str) -> Tensor:
    """Reshape per-token `values` to the routing's token dimensions, which many models flatten."""
    shape = routing.experts.shape[:-1]
    if values.numel() != shape.numel() or (min(values.dim(), len(shape)) > 1 and values.shape != shape):
        raise ValueError(f"{what} is {list(values.shape)}, but a layer routed tokens of shape {list(shape)}")
    return values.reshape(shape).to(routing.experts.device)


def without_padding(routing: Routing, mask: Tensor, what: str) -> Routing:
    return with_padding(routing, per_token(mask, routing, what).bool())


def check_attention_mask(mask: object) -> Tensor:
    """Raise unless the mask is 2-D and boolean or integer. In a float mask, 0 may mean real or padding."""
    if isinstance(mask, Tensor) and mask.dim() == 2 and not mask.is_floating_point():
        return mask
    form = f"{mask.dtype} {list(mask.shape)}" if isinstance(mask, Tensor) else type(mask).__name__
    raise ValueError(
        f"watch reads an attention_mask of [batch, length] booleans or integers, not {form}: "
        "pass watch(model, mask=...), True for real tokens"
    )


def sequence_numbers(routing: Routing, sequence_ids: Tensor | None) -> Tensor:
    """Return each token's sequence index, from 0. A sequence ends with its row, or where its id changes."""
    shape = routing.experts.shape[:-1]
    if sequence_ids is None:
        if len(shape) < 2:
            raise ValueError("a layer saw flat tokens, not [batch, length]: pass watch(sequence_ids=...)")
        sequence_ids = routing.experts.new_zeros(shape)
    starts = sequence_ids != sequence_ids.roll(1, -1)
    starts[..., :1] = True
    numbers = starts.flatten().cumsum(0, dtype=torch.int64).view(starts.shape) - 1
    return per_token(numbers, routing, "sequence_ids")


class MaskHook:
    """A forward pre-hook that adds each call's `attention_mask` to every MoE layer's routing log (`Tap`)."""

    def __init__(self, model: nn.Module, taps: list[Tap]) -> None:
        self._model, self.taps = model, taps
        self._positional: list[str] = []

    def attach(self, stack: ExitStack) -> None:
        parameters = inspect.signature(self._model.forward).parameters.values()
        if any(p.name == "attention_mask" or p.kind is p.VAR_KEYWORD for p in parameters):
            self._positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
            stack.callback(self._model.register_forward_pre_hook(self._announce, with_kwargs=True).remove)

    def mask_of(self, arguments: dict[str, Any], values: list[Any]) -> object:
        """Find the mask of a call's new tokens, from its named `arguments` and all its `values`."""
        return columns_of_call(arguments.get("attention_mask"), values)

    def _announce(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        arguments = {**dict(zip(self._positional, args, strict=False)), **kwargs}
        # Inside a reentrant checkpoint a layer cannot tell whether its caller has turned gradients off.
        is_off = not (torch.compiler.is_compiling() or torch.is_grad_enabled() or in_autograd_function())
        call = ModelCall(self.mask_of(arguments, [*args, *kwargs.values()]), is_off)
        push_to_all(self.taps, call)  # a copy of a watched model keeps this hook, but its taps are closed


def columns_of_call(mask: object, inputs: Sequence[object]) -> object:
    """A copy of a 2-D attention mask, without the columns of tokens that earlier calls have cached.

    The call's first other [batch, length, ...] input says how many tokens are new.
    """
    if not isinstance(mask, Tensor) or mask.dim() != 2:
        return mask
    for value in inputs:
        if isinstance(value, Tensor) and value is not mask and value.dim() > 1 and len(value) == len(mask):
            return mask[:, max(mask.shape[1] - value.shape[1], 0) :].clone()
    return mask.clone()
