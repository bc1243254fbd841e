"""The decoder's shape."""

from typing import Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from turnout._validation import Settings
from turnout.kernels.activations import activation_named

_WIDTH_PER_LAYER = 32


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
    top_k: PositiveInt = 2
    activation: str = "swiglu"
    dense_layers: NonNegativeInt = 0  # the first ones; each is as wide as top_k experts

    @model_validator(mode="after")
    def _check(self) -> Self:
        activation_named(self.activation)
        if self.top_k > self.num_experts:
            raise ValueError(
                f"top_k is {self.top_k}, but there are only {self.num_experts} experts to choose from"
            )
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

    def parameters(self, vocabulary: int, *, active: bool = False) -> int:
        """All of them, or with `active` those that one token uses. Embedding and head count in both."""
        expert = self.d_model * (activation_named(self.activation).width(self.d_hidden) + self.d_hidden)
        moe = self.num_experts * self.d_model + (self.top_k if active else self.num_experts) * expert
        attention = 2 * self.d_model * self.d_head * (self.heads + self.kv_heads)
        return (
            (2 * vocabulary + 1) * self.d_model
            + self.depth * (attention + 2 * self.d_model)
            + self.moe_layers * moe
            + self.dense_layers * self.top_k * expert
        )
