"""Sampling from a transformers model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, StoppingCriteria

from turnout.hf.patching import replaced


def continue_with(model: Any, prompts: Tensor, count: int, draw: Callable[[Tensor], Tensor | None]) -> None:
    """`generate` keeps each family's cache. `draw` turns logits into the next tokens, or None to stop."""
    chooser, plain = _Chooser(draw), GenerationConfig(max_new_tokens=count, do_sample=False, use_cache=True)
    generator = model.get_base_model() if hasattr(model, "peft_config") else model
    # The model's own settings would fill in any that are left out, such as a penalty or an end token.
    # In transformers 5.17 its own balancing loss fails beside a cache.
    config = generator.config.get_text_config()
    with replaced(generator, "generation_config", plain), replaced(config, "output_router_logits", False):
        generator.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            logits_processor=[chooser],
            stopping_criteria=[_Stop(chooser)],
        )


class _Chooser(LogitsProcessor):
    def __init__(self, draw: Callable[[Tensor], Tensor | None]) -> None:
        self._draw, self.has_ended = draw, False

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        if (tokens := self._draw(scores)) is None:
            self.has_ended = True
            return scores
        return torch.zeros_like(scores).scatter_(1, tokens[:, None].to(scores.device), 1)


class _Stop(StoppingCriteria):
    def __init__(self, chooser: _Chooser) -> None:
        self._chooser = chooser

    def __call__(self, input_ids: Any, *_: Any, **__: Any) -> Any:
        return torch.full((len(input_ids),), self._chooser.has_ended, device=input_ids.device)
