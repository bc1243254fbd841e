"""A decoder-only language model, and its parts. Each part also works alone."""

from typing import TYPE_CHECKING

from turnout.model.attention import Attention
from turnout.model.block import Block
from turnout.model.decoder import Decoder
from turnout.model.differential import DifferentialAttention
from turnout.model.generate import Sampler
from turnout.model.latent import DifferentialLatentAttention, LatentAttention
from turnout.model.mamba import Mamba2
from turnout.model.mtp import MTPModule, mtp_targets
from turnout.model.residual import HyperConnection

if TYPE_CHECKING:
    from turnout.model.config import DecoderConfig

__all__ = [
    "Attention",
    "Block",
    "Decoder",
    "DecoderConfig",
    "DifferentialAttention",
    "DifferentialLatentAttention",
    "HyperConnection",
    "LatentAttention",
    "MTPModule",
    "Mamba2",
    "Sampler",
    "mtp_targets",
]


def __getattr__(name: str) -> object:
    if name != "DecoderConfig":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from turnout.model.config import DecoderConfig  # the rest needs no pydantic

    return DecoderConfig
