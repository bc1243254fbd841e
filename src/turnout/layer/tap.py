"""`Tap`: collects a layer's routing in each forward pass while `turnout.watch` is active.

It is shaped for `torch.compile`: a hook added after compilation never fires, and appending to a
list recompiles at every call. A flag and a linked list compile twice in all, open and closed.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from turnout._torch_internals import in_autograd_function, in_backward, in_checkpoint, tree_leaves

# Kinds of pass. Without gradients, IN_FUNCTION is a reentrant checkpoint's first pass.
_FIRST, _WILL_BE_REPEATED, REPEAT, IN_FUNCTION = range(4)


class Tap:
    def __init__(self) -> None:
        self.is_open = False
        self.head: tuple[Any, ...] = ()  # (newest entry, the head before it), or empty
        self._readers = 0

    def __reduce__(self) -> tuple[type["Tap"], tuple[()]]:
        return Tap, ()  # a copy of a watched layer is not watched

    def open(self) -> None:
        self._readers += 1
        self.is_open = True

    def close(self) -> None:
        self._readers -= 1
        if self._readers == 0:
            self._guard_recomputation()
            self.is_open, self.head = False, ()

    def _guard_recomputation(self) -> None:
        """Make backward raise if activation checkpointing would repeat compiled code with the tap closed.

        Another graph would run and save other tensors, often of equal shapes, so gradients go silently wrong.
        """

        def check(_: object) -> None:
            if not self.is_open:
                raise RuntimeError(
                    "a compiled MoE layer was watched inside a checkpoint that is not compiled: call "
                    "backward() inside the `with watch(...)` block, or compile around the checkpoint"
                )

        for entry in self.entries_since(()):
            if isinstance(entry, tuple) and entry[2] == _WILL_BE_REPEATED:
                tensors = [t for t in tree_leaves(vars(entry[0])) if isinstance(t, Tensor)]
                for node in {t.grad_fn for t in tensors if t.grad_fn is not None}:
                    node.register_prehook(check)

    def publish(self, routing: Any, layer: nn.Module) -> None:
        """Store a pass's `Routing`, or an adapter's dataclass of the tensors from which one is read."""
        if not self.is_open:
            return
        # Compiled code cannot branch on whether activation checkpointing is repeating it, so it asks
        # at run time and the reader drops the repeats.
        if torch.compiler.is_compiling():
            self.push((routing, torch.is_grad_enabled(), _kind_of_pass(routing.experts), layer.training))
        elif not in_backward():
            kind = IN_FUNCTION if in_autograd_function() else _FIRST
            self.push((routing, torch.is_grad_enabled(), kind, layer.training))

    def push(self, entry: object) -> None:
        self.head = (entry, self.head)

    def entries_since(self, earlier_head: tuple[Any, ...]) -> list[Any]:
        """List the entries pushed after `earlier_head`, oldest first."""
        entries, head = [], self.head
        while head and head is not earlier_head:
            entry, head = head
            entries.append(entry)
        return entries[::-1]


def push_to_all(taps: Iterable[Tap], entry: object) -> None:
    """Push one entry to each open tap. Taps with the same log go on sharing it, so it is read only once."""
    is_compiling, before = torch.compiler.is_compiling(), None
    after: tuple[Any, ...] = ()
    for tap in taps:
        if not tap.is_open:
            continue
        if is_compiling:  # which would depend on the identity of the heads
            tap.push(entry)
            continue
        if tap.head is not before:
            before, after = tap.head, (entry, tap.head)
        tap.head = after


def publish_to_all(taps: Iterable[Tap], routing: Any, layer: nn.Module) -> None:
    """Publish one adapter's dataclass for several layers, from code that is not compiled."""
    if not in_backward():
        kind = IN_FUNCTION if in_autograd_function() else _FIRST
        push_to_all(taps, (routing, torch.is_grad_enabled(), kind, layer.training))


@torch.library.custom_op("turnout::kind_of_pass", mutates_args=())
def _kind_of_pass(anchor: Tensor) -> Tensor:
    """Tell a forward pass from its checkpoint recomputation. The unused argument stops constant folding."""
    first = IN_FUNCTION if in_autograd_function() else _FIRST
    kind = REPEAT if in_backward() else _WILL_BE_REPEATED if in_checkpoint() else first
    return torch.tensor(kind, device="cpu")


@_kind_of_pass.register_fake
def _(anchor: Tensor) -> Tensor:
    return torch.empty((), dtype=torch.int64, device="cpu")
