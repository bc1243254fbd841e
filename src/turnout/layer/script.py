"""`Script`: holds the recorded routes that a layer must take during a `replay`."""

from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Integer
from torch import Tensor

from turnout._torch_internals import (
    in_autograd_function,
    in_backward,
    in_checkpoint,
    next_node_number,
    running_node_number,
)


class Route(NamedTuple):
    layer: str
    experts: Integer[Tensor, "*tokens top_k"] | None  # None for a layer that was idle in the recording
    dropped: Bool[Tensor, "*tokens top_k"] | None


class Script:
    def __init__(self) -> None:
        self.route: Route | None = None
        # Autograd's number for the replay's first operation. As an int it would make compiled code stale.
        self._first_node = torch.tensor(0, device="cpu")
        self._compiled_passes: tuple[Any, ...] = ()  # a linked list, as in a tap

    def __reduce__(self) -> tuple[type["Script"], tuple[()]]:
        return Script, ()  # a copy of a layer routes for itself

    def open(self, route: Route) -> None:
        if self.route is not None:
            raise RuntimeError("this model is already being replayed: end that block first")
        self.route = route
        self._first_node = torch.tensor(next_node_number(), device="cpu")

    def close(self) -> None:
        while self._compiled_passes:
            output, will_be_repeated, self._compiled_passes = self._compiled_passes
            if will_be_repeated:
                self._insist_on_this_replay(output)
        self.route = None

    def choices_for(self, x: Tensor) -> tuple[Tensor, Tensor | None] | None:
        """Give the recorded experts and drops in the leading shape of `x`. None lets the router choose."""
        if self.route is None or (
            not torch.compiler.is_compiling() and _repeats_a_pass_before(self._first_node)
        ):
            return None
        name, experts, dropped = self.route
        if experts is None:
            raise ValueError(f"layer {name!r} ran, but the routes have nothing for it")
        tokens, recorded = x.shape[:-1], experts.shape[:-1]
        if tokens.numel() != recorded.numel() or (min(len(tokens), len(recorded)) > 1 and tokens != recorded):
            message = f"layer {name!r} got tokens of shape {list(tokens)}, "
            message += f"but has routes for {list(recorded)}"
            if recorded and tokens == (*recorded[:-1], recorded[-1] + 1):
                message += ". Generation never routes its last token: leave that one out"
            elif 0 < tokens.numel() < recorded.numel() and recorded.numel() % tokens.numel() == 0:
                message += ". One pass must cover them all, so a layer that runs in a loop cannot be replayed"
            raise ValueError(message)
        shape = (*tokens, experts.shape[-1])
        dropped = None if dropped is None else dropped.to(x.device).reshape(shape)
        return experts.to(x.device, torch.int64).reshape(shape), dropped

    def guard(self, output: Tensor) -> None:
        """Make backward raise if it runs after `replay` ends: recomputation would route differently."""
        if self.route is None:
            return
        if torch.compiler.is_compiling():
            answer = _will_be_repeated_at_run_time(output.detach(), torch.is_grad_enabled(), self._first_node)
            self._compiled_passes = (output, answer, self._compiled_passes)
        elif _will_be_repeated(torch.is_grad_enabled()):
            self._insist_on_this_replay(output)

    def _insist_on_this_replay(self, output: Tensor) -> None:
        if output.grad_fn is not None:
            output.grad_fn.register_prehook(partial(self._check_route, self.route))

    def _check_route(self, route: Route | None, _: object) -> None:
        if self.route is not route:
            raise RuntimeError(
                "activation checkpointing must run a replayed layer again: call backward() inside the same "
                "`with replay(...)` block as the forward pass"
            )


def _repeats_a_pass_before(first_node: Tensor) -> bool:
    """Whether activation checkpointing is recomputing a pass from before `replay`, which keeps its routes."""
    return (number := running_node_number()) is not None and number < int(first_node)


def _will_be_repeated(grad_is_enabled: bool) -> bool:
    if not grad_is_enabled and in_autograd_function():
        raise RuntimeError("replay cannot follow a reentrant checkpoint: use use_reentrant=False")
    return in_checkpoint() and not in_backward()


@torch.library.custom_op("turnout::will_be_repeated", mutates_args=())
def _will_be_repeated_at_run_time(anchor: Tensor, grad_is_enabled: bool, first_node: Tensor) -> Tensor:
    if _repeats_a_pass_before(first_node):  # compiled code has taken the routes by now
        raise RuntimeError("a compiled layer ran before this replay, so call its backward() outside it")
    return torch.tensor(_will_be_repeated(grad_is_enabled), device="cpu")


@_will_be_repeated_at_run_time.register_fake
def _(anchor: Tensor, grad_is_enabled: bool, first_node: Tensor) -> Tensor:
    return torch.empty((), dtype=torch.bool, device="cpu")
