"""`Routing`: one layer's routing decisions in one forward pass."""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Bool, Float, Int64
from torch import Tensor

from turnout._torch_internals import assert_on_device

NO_EXPERT = -1


@dataclass(frozen=True, eq=False)
class Routing:
    """A router's output for one forward pass: each token's experts and gates. Later steps never route again.

    Every tensor keeps the leading shape of the layer's input.

    Attributes:
        logits: the router's raw scores, in at least float32.
        probs: each token's distribution over the experts.
        experts: the chosen experts, before any capacity limit. Padding has -1. Turnout's routers
            put the best first. Expert choice has a slot for every expert, and -1 in those not taken.
        gates: the weight applied to each choice, and 0 for one that did not run.
        mask: True for real tokens. None if there is no padding.
        dropped: True for choices that did not run, because of a capacity limit or GShard's random
            skipping of second choices. None if there is neither.
        rule: the name of the routing rule.
        ranking: the scores with their selection bias, if there is one. A router may also limit its
            choice to some groups of experts, which this does not show.
        smooth_load: each expert's probability of being chosen under fresh noise, if the router adds noise.
        replayed: whether the choices were given by `replay`.
    """

    logits: Float[Tensor, "*tokens num_experts"]
    probs: Float[Tensor, "*tokens num_experts"]
    experts: Int64[Tensor, "*tokens top_k"]
    gates: Float[Tensor, "*tokens top_k"]
    mask: Bool[Tensor, "*tokens"] | None = None
    dropped: Bool[Tensor, "*tokens top_k"] | None = None
    rule: str = "custom"
    ranking: Float[Tensor, "*tokens num_experts"] | None = None
    smooth_load: Float[Tensor, "*tokens num_experts"] | None = None
    replayed: bool = False

    @property
    def num_experts(self) -> int:
        return self.probs.shape[-1]

    @property
    def top_k(self) -> int:
        return self.experts.shape[-1]

    @property
    def kept_experts(self) -> Int64[Tensor, "*tokens top_k"]:
        """The choices that run: `experts`, with -1 for those that were dropped."""
        if self.dropped is None:
            return self.experts
        return self.experts.masked_fill(self.dropped, NO_EXPERT)


def with_padding(routing: Routing, real: Bool[Tensor, "*tokens"]) -> Routing:
    """Mark all but the `real` tokens as padding, with no experts and gates of 0."""
    padding = ~real[..., None] if routing.mask is None else ~(real & routing.mask)[..., None]
    return replace(
        routing,
        experts=routing.experts.masked_fill(padding, NO_EXPERT),
        gates=routing.gates.masked_fill(padding, 0),
        mask=~padding[..., 0],  # a copy, because it is read later and callers reuse their buffers
    )


def with_drops(routing: Routing, dropped: Bool[Tensor, "*tokens top_k"]) -> Routing:
    dropped = dropped & (routing.experts != NO_EXPERT)
    if routing.dropped is not None:
        dropped = dropped | routing.dropped
    return replace(routing, gates=routing.gates.masked_fill(dropped, 0), dropped=dropped)


def check_mask(mask: Tensor | None, token_shape: tuple[int, ...]) -> None:
    if mask is None:
        return
    if mask.dtype != torch.bool:
        raise TypeError(f"mask must be torch.bool, True for real tokens, got {mask.dtype}")
    if mask.shape != token_shape:
        raise ValueError(f"mask must be {list(token_shape)}, one per token, got {list(mask.shape)}")


def check_expert_range(experts: Tensor, num_experts: int) -> None:
    """Raise if an expert index is out of range. On a GPU it asserts on the device, to avoid a host sync."""
    wrong = (experts < NO_EXPERT) | (experts >= num_experts)
    if torch.compiler.is_compiling() or not experts.is_cpu:
        assert_on_device(~wrong.any(), "an expert number is out of range")
    elif wrong.any():
        raise ValueError(
            f"expert number {int(experts[wrong][0])} is out of range: "
            f"expected 0 to {num_experts - 1}, or -1 for none"
        )
