"""Measuring a model before and after compression: size, quality on held-out text, and speed."""

import math
import time
from collections.abc import Sequence
from itertools import pairwise
from statistics import median

import torch
import torch.nn.functional as F
from pydantic import BaseModel
from torch import Tensor, nn

from turnout._progress import Advance
from turnout.data.perplexity import Loss
from turnout.model.generate import TokenChooser
from turnout.model.running import device_of, generate, logits_of
from turnout.model.sizes import active_parameters, cache_bytes, parameters, weight_bytes

BATCH = 16
_PROMPT_TOKENS, _TIMED_TOKENS = 4, 4


class Quality(BaseModel):
    """Perplexity on held-out text, and the KL divergence from the parent in nats per token."""

    perplexity: float
    kl: float


class Figures(Quality):
    """Quality, size and speed. `sequences` is how many KV caches fit in memory beside the weights."""

    bytes: int
    total_parameters: int
    active_parameters: int
    tokens_per_second: float
    batched_tokens_per_second: float
    cache_bytes: int
    sequences: int | None


@torch.no_grad()
def qualities(models: Sequence[nn.Module], batches: Sequence[Tensor], advance: Advance) -> list[Quality]:
    """Measure each model's perplexity and KL from the first model, on every token but a window's first."""
    losses, divergences = [Loss() for _ in models], [0.0 for _ in models]
    for tokens in batches:
        parent = None
        for number, model in enumerate(models):
            ids = tokens.to(device_of(model))
            logits = logits_of(model, ids)[0][:, :-1]
            losses[number] += Loss.of(logits, ids[:, 1:])
            log_probs = logits.flatten(0, 1).float().log_softmax(-1)
            parent = log_probs if parent is None else parent
            kl = F.kl_div(log_probs, parent.to(ids.device), reduction="sum", log_target=True)
            divergences[number] += float(kl)
        advance(tokens.numel())
    if not all(math.isfinite(loss.nats) for loss in losses):
        raise FloatingPointError("the loss on the held-out text is not finite, so nothing was written")
    return [
        Quality(perplexity=loss.perplexity, kl=max(total, 0) / loss.tokens)
        for loss, total in zip(losses, divergences, strict=True)
    ]


def speeds(models: Sequence[nn.Module], text: Tensor, batch: int, turns: int = 2) -> list[float]:
    """Tokens per second in decoding: the median step, with the models taking turns."""
    places = torch.arange(batch)[:, None] * max(1, len(text) // batch) + torch.arange(_PROMPT_TOKENS)
    prompts, steps = text[places % len(text)], [list[float]() for _ in models]
    for _ in range(turns):
        for model, seconds in zip(models, steps, strict=True):
            seconds += _step_seconds(model, prompts, _TIMED_TOKENS * (4 if batch == 1 else 1))
    return [batch / median(seconds) for seconds in steps]


def _step_seconds(model: nn.Module, prompts: Tensor, count: int) -> list[float]:
    times: list[float] = []
    note = lambda _: times.append(time.perf_counter())  # noqa: E731
    generate(model, prompts, count + 1, TokenChooser(torch.Generator(), temperature=0, should_stop=note))
    return [end - start for start, end in pairwise(times)]


def figures(
    models: Sequence[nn.Module],
    measured: Sequence[Quality],
    text: Tensor,
    cache_tokens: int,
    memory: int | None,
) -> list[Figures]:
    rows = []
    unbatched_rates, batched_rates = speeds(models, text, 1), speeds(models, text, BATCH)
    for model, quality, alone, batched in zip(models, measured, unbatched_rates, batched_rates, strict=True):
        size, cache = weight_bytes(model), sum(cache_bytes(model, cache_tokens))
        rows.append(
            Figures(
                **quality.model_dump(),
                bytes=size,
                total_parameters=parameters(model),
                active_parameters=active_parameters(model),
                tokens_per_second=alone,
                batched_tokens_per_second=batched,
                cache_bytes=cache,
                sequences=max(memory - size, 0) // cache if memory and cache else None,
            )
        )
    return rows
