"""`LanguageModel`: one interface to a loaded language model, from Turnout, transformers or elsewhere."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from jaxtyping import Bool, Float, Int64
from torch import Tensor, nn

from turnout._sizes import CacheGrowth
from turnout.model.generate import Speculation, TokenChooser
from turnout.observe.layers import unwrapped


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn. `drafts=None` drafts a token per multi-token prediction module."""

    temperature: float
    top_p: float
    top_k: int | None
    seed: int
    drafts: int | None = None


class Session(ABC):
    """Generates from one prompt after another. Where the model allows, they share a KV cache.

    Attributes:
        reused: how many of the last prompt's tokens were in the KV cache.
        prefilled: how many of them the model had to read.
    """

    has_limit: ClassVar[bool]  # whether the text must end with the model's context
    speculation: Speculation
    reused = 0
    prefilled = 0

    @abstractmethod
    def complete(self, prompt: Sequence[int], count: int, should_stop: Callable[[int], bool]) -> None:
        """Draw up to `count` tokens, and pass each to `should_stop`, until that returns true."""


class AttentionShape(NamedTuple):
    heads: int
    d_head: int
    d_cached: int | None  # under latent attention, the width of the latent and its rotated key


class LanguageModel:
    """A common wrapper for Turnout and transformers models. `language_model` picks the subclass.

    Wrapping changes nothing. This base wraps any other module, which can be sized and quantised but not run.
    """

    has_turnout_layers: ClassVar[bool] = True  # whether its MoE layers are `turnout.MoE`

    def __init__(self, module: nn.Module) -> None:
        self.wrapped = module  # with any DDP or torch.compile around it
        self.module: Any = unwrapped(module)

    @property
    def embedding(self) -> nn.Embedding:
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        """The device for the model's input. It is the CPU if accelerate keeps the embedding on disk."""
        weight = self.embedding.weight
        return torch.device("cpu") if weight.is_meta else weight.device

    @property
    def mtp_modules(self) -> nn.ModuleList:
        """The multi-token prediction modules, which an ordinary pass leaves out."""
        return nn.ModuleList()

    @property
    def trained_context(self) -> int | None:
        return None

    @property
    def end_tokens(self) -> set[int]:
        """The tokens that end a text or a turn, according to the model's own settings."""
        return set()

    def config_json(self) -> str:
        raise NotImplementedError

    def logits(
        self, tokens: Int64[Tensor, "batch length"], mask: Bool[Tensor, "batch length"] | None, with_mtp: bool
    ) -> list[Float[Tensor, "batch length vocabulary"]]:
        """Compute the next token's logits, and with `with_mtp` those of each MTP module after them."""
        raise NotImplementedError

    def generate(self, prompts: Int64[Tensor, "batch length"], count: int, chooser: TokenChooser) -> None:
        """Decode with a KV cache until the chooser has `count` tokens for each row, or stops."""
        raise NotImplementedError

    def session(self, sampling: Sampling) -> Session:
        raise NotImplementedError

    def drop_nothing(self) -> None:
        """Make routing dropless: remove any expert capacity limit, which makes outputs batch-dependent."""

    def on_training_kernels(self) -> AbstractContextManager[None]:
        """Meanwhile run what else it can on Turnout's kernels, beside its experts and linear layers."""
        return nullcontext()

    def enable_activation_checkpointing(self) -> None:
        raise NotImplementedError

    def cache_growth(self, dtype: torch.dtype) -> list[list[CacheGrowth]]:
        """Find how each layer's KV cache or state grows with one sequence. It is empty if that is unknown."""
        return []

    def attention_shape(self) -> AttentionShape | None:
        return None

    def hybrid_mixers(self, mambas: list[str]) -> list[tuple[str, int | None, bool]]:
        """List each mixer of a hybrid model: its name, its index in the cache, and if it is removable."""
        return []

    def rebuilt(self, num_experts: int, top_k: int) -> nn.Module:
        """Build a new model like this one, but with this `num_experts` and `top_k`, on the default device."""
        raise NotImplementedError
