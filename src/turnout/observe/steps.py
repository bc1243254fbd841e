"""Joins a layer's consecutive decoding steps into one long pass, so that they are read and summed at once.

Reading a pass takes dozens of torch operations, however few its tokens. That is more than a step may spare.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple, Protocol, Self

import torch
from jaxtyping import Shaped
from torch import Tensor
from torch.autograd.graph import Node

from turnout.routing.routing import Routing


class Pass(NamedTuple):
    """One layer's forward pass."""

    routing: Any  # a `Routing` once `Seen._read` has read it. Before that, it may be an adapter's `Capture`.
    attention_mask: object
    in_training_mode: bool
    grad_was_enabled: bool
    under_no_grad: bool  # False in a reentrant checkpoint's first pass, though that has no gradients either
    gates_node: Node | None  # the autograd node through which the task's gradient reaches the router


class Capture(Protocol):
    """What an adapter publishes in place of a `Routing`."""

    def form(self) -> object:
        """Return a value that is equal for captures whose tensors are laid out alike."""

    def step_rows(self) -> int | None:
        """Return the batch size, if this is a pass of one token in each row that `joined` can take."""

    def joined(self, steps: Sequence[Self]) -> Self:
        """Join steps of this form into one pass of [batch, steps] tokens."""


class StepJoiner:
    """Joins the passes of one layer after another. Steps that all layers share are joined only once."""

    def __init__(self) -> None:
        self._of_last_layer: dict[tuple[int, ...], Pass] = {}

    def __call__(self, passes: Sequence[Pass]) -> Iterator[Pass]:
        """Yield the same tokens in fewer passes, with what records and routes need of them."""
        known, self._of_last_layer = self._of_last_layer, {}
        for _, group in groupby(passes, _form):
            steps = list(group)
            if len(steps) == 1 or not _is_step(steps[0]):
                yield from steps
                continue
            key = tuple([id(step.routing) for step in steps])
            self._of_last_layer[key] = known.get(key) or _joined(steps)
            yield self._of_last_layer[key]


def along_length(steps: Sequence[Tensor]) -> Shaped[Tensor, "*rows steps width"]:
    """Stack tensors of [*rows, width]. `torch.stack` would first make a view of each, which takes longer."""
    return torch.cat(list(steps)).unflatten(0, (len(steps), len(steps[0]))).movedim(0, -2)


def _form(run: Pass) -> object:
    routing, mask = run.routing, run.attention_mask
    mask_form = (mask.shape, mask.dtype) if isinstance(mask, Tensor) else mask is None
    if not isinstance(routing, Routing):
        return mask_form, routing.form()
    return mask_form, routing.experts.shape, routing.mask is None, routing.dropped is None, routing.replayed


def _is_step(run: Pass) -> bool:
    routing, mask = run.routing, run.attention_mask
    if isinstance(routing, Routing):
        rows = len(routing.experts) if routing.experts.shape[1:-1] == (1,) else None
    else:
        rows = routing.step_rows()
    # Any other mask stays with its own pass, whose shapes an error will name.
    fits = isinstance(mask, Tensor) and mask.shape == (rows, 1) and not mask.is_floating_point()
    return rows is not None and (mask is None or fits)


@torch.no_grad()
def _joined(steps: Sequence[Pass]) -> Pass:
    def joined(parts: list[Any]) -> Any:
        return None if parts[0] is None else torch.cat(parts, 1)

    first, routings = steps[0].routing, [step.routing for step in steps]
    if isinstance(first, Routing):
        names = ("logits", "probs", "experts", "gates", "mask", "dropped")
        tensors = {name: joined([getattr(routing, name) for routing in routings]) for name in names}
        whole = Routing(**tensors, rule=first.rule, replayed=first.replayed)
    else:
        whole = first.joined(routings)
    return steps[0]._replace(routing=whole, attention_mask=joined([step.attention_mask for step in steps]))
