"""The slot through which a layer publishes its routing while it is watched.

It is shaped for `torch.compile`: a hook added after compilation never fires, and appending to a
list recompiles at every call. A flag and a linked list compile twice in all, open and closed.
"""

from typing import Any

import torch
from torch import Tensor

from turnout.routing.routing import Routing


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
            self.is_open, self.head = False, ()

    def publish(self, routing: Routing) -> None:
        if not self.is_open:
            return
        # Compiled code cannot branch on whether a checkpoint is running it again, so it asks
        # at run time and the reader drops the repeats.
        repeat = _is_repeat(routing.experts) if torch.compiler.is_compiling() else _in_backward()
        if repeat is not True:
            self.push((routing, torch.is_grad_enabled(), repeat))

    def push(self, entry: object) -> None:
        self.head = (entry, self.head)

    def entries_since(self, earlier_head: tuple[Any, ...]) -> list[Any]:
        """Oldest first."""
        entries, head = [], self.head
        while head and head is not earlier_head:
            entry, head = head
            entries.append(entry)
        return entries[::-1]


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


@torch.library.custom_op("turnout::is_repeat", mutates_args=())
def _is_repeat(anchor: Tensor) -> Tensor:
    """The unused argument keeps the compiler from taking the answer for a constant."""
    return torch.tensor(_in_backward(), device="cpu")


@_is_repeat.register_fake
def _(anchor: Tensor) -> Tensor:
    return torch.empty((), dtype=torch.bool, device="cpu")
