"""Decoding with a transformers model, and keeping its KV cache from one text to the next."""

import inspect
from typing import Any

import torch
from jaxtyping import Int64
from torch import Tensor
from transformers import (
    Cache,
    DynamicLayer,
    GenerationConfig,
    GenerationMixin,
    LogitsProcessor,
    StoppingCriteria,
)

from turnout.hf.internals import CACHE_NAMES, replaced, stopping_at_once
from turnout.model.generate import TokenChooser
from turnout.native.fast_path import unchanging

# These families override how `generate` prepares a step, in ways that leave plain text alone.
_PLAIN_FOR_TEXT = ("gemma4", "nemotron_h")


class Decoding:
    """Generates tokens with one forward pass each, where transformers' `generate` would add nothing else.

    The KV cache of the last call serves the next, as far as their tokens agree. Models that need more than
    a forward pass go through `generate`, and keep no cache.

    Attributes:
        reused: how many tokens of the last prompts were found in the KV cache.
    """

    def __init__(self, module: Any) -> None:
        self._base = module.get_base_model() if hasattr(module, "peft_config") else module
        self._model = module if _changes_the_inputs(module) else self._base
        self._cache_name = _plain_cache_name(self._base) if self._model is self._base else None
        self._kept: tuple[Cache, Tensor] | None = None  # with the tokens that it holds, on the CPU
        self.reused = 0

    @torch.no_grad()
    def generate(self, prompts: Int64[Tensor, "batch length"], count: int, chooser: TokenChooser) -> None:
        """Decode until a new chooser has `count` tokens for each row, or stops."""
        # In transformers 5.17 the model's own load-balancing loss fails beside a KV cache.
        with replaced(self._base.config.get_text_config(), "output_router_logits", False):
            if self._cache_name:
                with unchanging(self._model.modules()):
                    self._with_forward(prompts, count, chooser, self._cache_name)
            else:
                self._with_generate(prompts, count, chooser)

    def _with_forward(self, prompts: Tensor, count: int, chooser: TokenChooser, cache_name: str) -> None:
        cache, self.reused = self._taken_cache(given := prompts.cpu())
        length, unread = self.reused, prompts[:, self.reused :]
        while len(chooser.columns) < count and not chooser.has_stopped:
            output = self._model(input_ids=unread, use_cache=True, logits_to_keep=1, **{cache_name: cache})
            cache, length = output[cache_name], length + unread.shape[1]
            unread = chooser(output.logits[:, -1]).to(prompts.device)
        if cache is not None:
            self._kept = cache, torch.cat([given, *chooser.columns], 1)[:, :length]

    def _taken_cache(self, prompts: Tensor) -> tuple[Cache | None, int]:
        """Return the kept cache, cropped to what it shares with the prompts, and its length.

        It is kept no longer, since an interrupt or an error within a pass leaves its layers unequal.
        """
        kept, self._kept = self._kept, None
        if kept is None or len(kept[1]) != len(prompts):
            return None, 0
        cache, held = kept
        most = min(held.shape[1], prompts.shape[1] - 1)  # the last token must run, for its logits
        shared = int((held[:, :most] == prompts[:, :most]).all(0).cumprod(0).sum())
        is_usable = shared and (shared == held.shape[1] or _crop(cache, held.shape[1] - shared))
        return (cache, shared) if is_usable else (None, 0)

    def _with_generate(self, prompts: Tensor, count: int, chooser: TokenChooser) -> None:
        # The model's own settings would fill in any that are left out, such as a penalty or an end token.
        plain = GenerationConfig(max_new_tokens=count, do_sample=False, use_cache=True)
        with (
            replaced(self._base, "generation_config", plain),
            replaced(self._model, "generation_config", plain),
            stopping_at_once(),
        ):
            hooks = {"logits_processor": [_Choosing(chooser)], "stopping_criteria": [_Stopping(chooser)]}
            self._model.generate(input_ids=prompts, attention_mask=torch.ones_like(prompts), **hooks)


def _changes_the_inputs(module: Any) -> bool:
    """Whether a PEFT adapter acts in its wrapper, as a learnt prompt does, and not only in the layers."""
    return any(
        config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None)
        for config in getattr(module, "peft_config", {}).values()
    )


def _plain_cache_name(model: Any) -> str | None:
    """Name the KV cache's argument, if a step of `generate` is no more than a forward pass with it."""
    is_usual = type(model).prepare_inputs_for_generation is GenerationMixin.prepare_inputs_for_generation
    arguments = inspect.signature(type(model).forward).parameters
    if model.is_remote_code() or "logits_to_keep" not in arguments:
        return None
    if not (is_usual or model.config.model_type in _PLAIN_FOR_TEXT):
        return None
    return next((name for name in CACHE_NAMES if name in arguments), None)


def _crop(cache: Any, tokens: int) -> bool:
    """Remove a cache's last tokens. Return False if it cannot go back, after which it is of no use."""
    if not all(isinstance(one, DynamicLayer) and not hasattr(one, "conv_states") for one in cache.layers):
        return False  # a recurrent state
    try:
        cache.crop(-tokens)
    except (RuntimeError, ValueError):  # a full sliding window has dropped the keys that would return to it
        return False
    return True


class _Choosing(LogitsProcessor):
    def __init__(self, chooser: TokenChooser) -> None:
        self._chooser = chooser

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        return torch.zeros_like(scores).scatter_(1, self._chooser(scores), 1)


class _Stopping(StoppingCriteria):
    def __init__(self, chooser: TokenChooser) -> None:
        self._chooser = chooser

    def __call__(self, input_ids: Any, *_: Any, **__: Any) -> Any:
        return torch.full((len(input_ids),), self._chooser.has_stopped, device=input_ids.device)
