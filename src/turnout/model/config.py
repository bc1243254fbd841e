"""The decoder's shape."""

from typing import Any, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from turnout._validation import Settings
from turnout.kernels.activations import ACTIVATIONS
from turnout.layer.experts import preactivation_width
from turnout.layer.moe import MoE
from turnout.routing.rules import router_named

_WIDTH_PER_LAYER = 32
_MOE_FIELDS = {
    *(
        "d_model",
        "d_hidden",
        "num_experts",
        "top_k",
        "activation",
        "shared_experts",
        "d_latent",
        "latent_norm",
    ),
    *("capacity_factor", "drop_order", "renormalize_after_drop"),
}


def _half_if_even(number: int) -> int:
    return number if number % 2 else number // 2


class DecoderConfig(Settings):
    """`depth` is the one dial: every width that is left out follows from it."""

    depth: PositiveInt = 4
    d_model: PositiveInt = Field(default_factory=lambda given: _WIDTH_PER_LAYER * given["depth"])
    d_head: PositiveInt = 32
    heads: PositiveInt = Field(default_factory=lambda given: max(1, given["d_model"] // given["d_head"]))
    kv_heads: PositiveInt = Field(default_factory=lambda given: _half_if_even(given["heads"]))
    context: PositiveInt = 64
    rope_base: PositiveFloat = 10_000.0

    d_hidden: PositiveInt = Field(default_factory=lambda given: given["d_model"])  # of one expert
    num_experts: PositiveInt = 8
    router: str = "top_k"
    top_k: PositiveInt = Field(default_factory=lambda given: 1 if given["router"] == "switch" else 2)
    router_options: dict[str, bool | int | float] = Field(default_factory=dict)  # the keywords of its class
    capacity_factor: PositiveFloat | None = None
    drop_order: str | None = None
    renormalize_after_drop: bool = False
    activation: str = "swiglu"
    shared_experts: NonNegativeInt = 0
    d_latent: PositiveInt | None = None
    latent_norm: bool = False
    dense_layers: NonNegativeInt = 0  # the first ones; each is as wide as the experts that a token takes

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._skeleton_moe()  # the layer knows best what it takes
        if self.dense_layers and self.activation not in ACTIVATIONS:
            raise ValueError(f"dense layers cannot use the activation {self.activation!r}")
        if self.heads % self.kv_heads:
            raise ValueError(f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})")
        if self.d_head % 2:
            raise ValueError(f"d_head must be even for rotary positions, got {self.d_head}")
        if self.dense_layers > self.depth:
            raise ValueError(f"dense_layers is {self.dense_layers}, but the depth is only {self.depth}")
        return self

    @property
    def moe_layers(self) -> int:
        return self.depth - self.dense_layers

    @property
    def d_dense(self) -> int:
        return (self.top_k + self.shared_experts) * self.d_hidden

    def new_moe(self) -> MoE:
        options: dict[str, Any] = self.router_options
        sizes = (self.d_model, self.num_experts, self.top_k)
        try:
            router = router_named(self.router)(*sizes, device=None, dtype=None, **options)
        except TypeError as error:
            if not options:
                raise
            raise ValueError(f"router_options does not suit the {self.router} router: {error}") from error
        return MoE(**self.model_dump(include=_MOE_FIELDS), router=router)

    def _skeleton_moe(self) -> MoE:
        try:
            with torch.device("meta"):
                return self.new_moe()
        except (RuntimeError, TypeError) as error:  # how torch refuses a size past 2**63
            raise ValueError("the layers are too large for any machine") from error

    def parameters(self, vocabulary: int, *, active: bool = False, ranks: int = 1) -> int:
        """Those on each of `ranks` that share out the experts, or with `active` those that one token uses.

        Embedding and head count in both.
        """
        layer = self._skeleton_moe()
        moe, routed = (sum(p.numel() for p in part.parameters()) for part in (layer, layer.experts))
        counted = self.top_k if active else self.num_experts // ranks
        moe -= routed // self.num_experts * (self.num_experts - counted)
        dense = self.d_model * (preactivation_width(self.activation, self.d_dense) + self.d_dense)
        attention = 2 * self.d_model * self.d_head * (self.heads + self.kv_heads)
        return (
            (2 * vocabulary + 1) * self.d_model
            + self.depth * (attention + 2 * self.d_model)
            + self.moe_layers * moe
            + self.dense_layers * dense
        )
