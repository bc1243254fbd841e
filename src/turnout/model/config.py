"""The decoder's configuration, which builds its layers and counts their parameters and KV cache."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self, TypeVar

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import nn

from turnout._plugins import is_plugin
from turnout._validation import Settings
from turnout.layer.moe import MoE
from turnout.model.attention import Attention
from turnout.model.block import Block, DenseFFN
from turnout.model.differential import DifferentialAttention
from turnout.model.latent import DifferentialLatentAttention, LatentAttention
from turnout.model.mamba import Mamba2
from turnout.model.mixer import Mixer
from turnout.model.residual import HyperConnection
from turnout.routing.rules import router_named

_Part = TypeVar("_Part")

_WIDTH_PER_LAYER = 32
_MOE_SIZES = {"d_model", "d_hidden", "num_experts", "top_k", "shared_experts", "d_latent"}
_MOE_OPTIONS = {"activation", "latent_norm", "capacity_factor", "drop_order", "renormalize_after_drop"}
_LATENTS = ("d_kv_latent", "d_rotary", "d_query_latent")


def _attention(
    build: Callable[..., Mixer[Any]], config: "DecoderConfig", layer: int, /, *fields: str, **more: int
) -> Mixer[Any]:
    options = config.model_dump(include={"d_model", "heads", "d_head", "rope_base", *fields})
    return build(**options, **more, window=config.window_of(layer))


MIXERS: dict[str, Callable[["DecoderConfig", int], Mixer[Any]]] = {
    "attention": lambda config, layer: _attention(Attention, config, layer, "kv_heads", "qk_norm"),
    "latent": lambda config, layer: _attention(LatentAttention, config, layer, *_LATENTS),
    "differential": lambda config, layer: _attention(
        DifferentialAttention, config, layer, "noise_heads", "kv_heads", layer=layer
    ),
    "differential_latent": lambda config, layer: _attention(
        DifferentialLatentAttention, config, layer, "kv_heads", *_LATENTS
    ),
    "mamba2": lambda config, layer: Mamba2(
        config.d_model, config.mamba_heads, config.d_head, d_state=config.d_state
    ),
}


def _half_if_even(number: int) -> int:
    return number if number % 2 else number // 2


class DecoderConfig(Settings):
    """The architecture of a `Decoder`. Every width that is left out follows from `depth`."""

    depth: PositiveInt = 4
    d_model: PositiveInt = Field(default_factory=lambda given: _WIDTH_PER_LAYER * given["depth"])
    d_head: PositiveInt = 32
    heads: PositiveInt = Field(default_factory=lambda given: max(1, given["d_model"] // given["d_head"]))
    kv_heads: PositiveInt = Field(default_factory=lambda given: _half_if_even(given["heads"]))
    context: PositiveInt = 64
    rope_base: PositiveFloat = 10_000.0

    # This pattern of mixers repeats over the layers.
    mixers: list[str] = Field(default=["attention"], min_length=1, max_length=1024)
    window: PositiveInt | None = None
    global_every: PositiveInt | None = None  # layers 0, n, 2n, ... have no window
    noise_heads: PositiveInt = Field(default_factory=lambda given: given["heads"])
    d_kv_latent: PositiveInt = Field(
        default_factory=lambda given: max(1, min(4 * given["d_head"], given["d_model"] // 2))
    )
    d_rotary: PositiveInt = Field(default_factory=lambda given: 2 * max(1, given["d_head"] // 4))
    d_query_latent: PositiveInt | None = None
    mamba_heads: PositiveInt = Field(default_factory=lambda given: 2 * given["heads"])
    d_state: PositiveInt = Field(default_factory=lambda given: given["d_head"])
    qk_norm: bool = False
    convolution: int = Field(default=0, ge=0, le=1024)  # its tokens, before each mixer and FFN

    streams: PositiveInt = 1
    stream_mixing: str = "doubly_stochastic"
    mtp_modules: NonNegativeInt = 0  # each has a block like the last layer's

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
    dense_layers: NonNegativeInt = 0  # the first layers; each FFN is as wide as a token's experts together

    @model_validator(mode="after")
    def _check(self) -> Self:
        if unknown := [name for name in self.mixers if name not in MIXERS]:
            raise ValueError(f"unknown mixer {unknown[0]!r}: choose from {', '.join(MIXERS)}")
        if len(self.mixers) > self.depth:
            raise ValueError(f"mixers names {len(self.mixers)} layers, but the depth is only {self.depth}")
        if self.dense_layers > self.depth:
            raise ValueError(f"dense_layers is {self.dense_layers}, but the depth is only {self.depth}")
        if self.global_every and not self.window:
            raise ValueError("global_every needs a window: without one every layer is global")
        if self.mtp_modules >= self.context:
            raise ValueError(f"mtp_modules ({self.mtp_modules}) must be below the context ({self.context})")
        if self.qk_norm and "attention" not in self.mixers:
            raise ValueError('qk_norm is for the "attention" mixer, which this model does not have')
        if not is_plugin(self.router):  # whose code may run only with the user's consent
            self.parameters(1)  # this builds each part, whose constructor checks its arguments
        return self

    @property
    def moe_layers(self) -> int:
        """The number of MoE layers, including those of the multi-token prediction (MTP) modules."""
        return self.depth - self.dense_layers + self.mtp_modules if self.dense_layers < self.depth else 0

    @property
    def d_dense(self) -> int:
        return (self.top_k + self.shared_experts) * self.d_hidden

    def window_of(self, layer: int) -> int | None:
        return None if self.global_every and layer % self.global_every == 0 else self.window

    def new_block(self, layer: int) -> Block:
        new_ffn = self.new_dense if layer < self.dense_layers else self.new_moe
        mixer, ffn, residuals = self.new_mixer(layer), new_ffn(), (self.new_residual(), self.new_residual())
        return Block(mixer, ffn, residuals=residuals, convolution=self.convolution)

    def new_mixer(self, layer: int) -> Mixer[Any]:
        return MIXERS[self.mixers[layer % len(self.mixers)]](self, layer)

    def new_residual(self) -> HyperConnection:
        return HyperConnection(self.d_model, self.streams, mixing=self.stream_mixing)

    def new_dense(self) -> DenseFFN:
        return DenseFFN(self.d_model, self.d_dense, self.activation)

    def new_moe(self) -> MoE:
        options: dict[str, Any] = self.router_options
        sizes = (self.d_model, self.num_experts, self.top_k)
        try:
            router = router_named(self.router)(*sizes, **options)
        except TypeError as error:
            if not (options or is_plugin(self.router)):
                raise
            raise ValueError(f"router_options does not suit the {self.router} router: {error}") from error
        return MoE(**self.model_dump(include=_MOE_SIZES | _MOE_OPTIONS), router=router)

    def parameters(self, vocabulary: int, *, active: bool = False, ranks: int = 1) -> int:
        """Count the parameters on each of `ranks` expert-parallel ranks, or with `active` those of one token.

        Embedding and head always count. The multi-token prediction modules are not active.
        """
        layer, dense = _on_meta(self.new_moe), _count(_on_meta(self.new_dense))
        counted = self.top_k if active else self.num_experts // ranks
        moe = _count(layer) - _count(layer.experts) // self.num_experts * (self.num_experts - counted)
        period = len(self.mixers)
        mixers = [_count(_on_meta(partial(self.new_mixer, first))) for first in range(period)]
        rounds, rest = divmod(self.depth, period)
        # A block's norms, convolutions and residuals.
        around = 2 * (self.d_model * (1 + self.convolution) + _count(_on_meta(self.new_residual)))
        last_block = around + mixers[rest - 1] + (moe if self.moe_layers else dense)
        ends = (2 * vocabulary + 1) * self.d_model  # the embedding, the last norm and the head
        all_mixers = rounds * sum(mixers) + sum(mixers[:rest])
        all_ffns = self.dense_layers * dense + (self.depth - self.dense_layers) * moe
        mtp = 0 if active else self.mtp_modules * (last_block + (2 * self.d_model + 3) * self.d_model)
        return ends + self.depth * around + all_mixers + all_ffns + mtp

    def cache_bytes(self, tokens: int, dtype: torch.dtype) -> int:
        """Count the bytes of KV cache and state for one sequence of `tokens`, with no speculative drafts."""
        mixers = (_on_meta(partial(self.new_mixer, layer)) for layer in range(self.depth))
        convolutions = 2 * self.depth * max(self.convolution - 1, 0) * self.d_model * dtype.itemsize
        return sum(mixer.cache_bytes(tokens, dtype) for mixer in mixers) + convolutions


def _on_meta(build: Callable[[], _Part]) -> _Part:
    try:
        with torch.device("meta"):
            return build()
    except (RuntimeError, TypeError) as error:  # how torch refuses a size past 2**63
        raise ValueError("the layers are too large for any machine") from error


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
