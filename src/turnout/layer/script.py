"""The slot from which a layer takes its routes during a `replay`."""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Int64
from torch import Tensor

from turnout.layer.tap import in_backward


class Route(NamedTuple):
    experts: Int64[Tensor, "*tokens top_k"]
    dropped: Bool[Tensor, "*tokens top_k"] | None


class Script:
    def __init__(self) -> None:
        self.route: Route | None = None
        self._first_node = 0  # autograd's number for the first operation of the replay

    def __reduce__(self) -> tuple[type["Script"], tuple[()]]:
        return Script, ()  # a copy of a layer routes for itself

    def open(self, route: Route) -> None:
        if self.route is not None:
            raise RuntimeError("this model is already being replayed: end that block first")
        self.route, self._first_node = route, torch.autograd._get_sequence_nr()

    def close(self) -> None:
        self.route = None

    def route_for(self, x: Tensor) -> Route | None:
        """In the leading shape of `x`, and on its device. None if the layer should choose for itself."""
        if self.route is None or (not torch.compiler.is_compiling() and self._repeats_an_earlier_pass()):
            return None
        tokens, recorded = x.shape[:-1], self.route.experts.shape[:-1]
        if tokens.numel() != recorded.numel() or (min(len(tokens), len(recorded)) > 1 and tokens != recorded):
            message = f"the routes are for tokens of shape {list(recorded)}, but a layer got {list(tokens)}"
            if recorded and tokens == (*recorded[:-1], recorded[-1] + 1):
                message += ". Generation never routes its last token: leave that one out"
            raise ValueError(message)
        experts, dropped = self.route
        shape = (*tokens, experts.shape[-1])
        return Route(
            experts.to(x.device).reshape(shape),
            None if dropped is None else dropped.to(x.device).reshape(shape),
        )

    def _repeats_an_earlier_pass(self) -> bool:
        """A checkpoint must repeat a pass from before the replay as it first ran."""
        node = torch._C._current_autograd_node() if in_backward() else None
        return node is not None and node._sequence_nr() < self._first_node
