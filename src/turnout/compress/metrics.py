"""Measuring a model before and after compression: size, quality on held-out text, and speed."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from statistics import median

import torch
import torch.nn.functional as F
from pydantic import BaseModel
from torch import Tensor, nn

from turnout._files import as_utf8
from turnout._progress import Advance
from turnout.compress.memory import in_chunks, release_freed_memory
from turnout.data.perplexity import Loss
from turnout.model.generate import TokenChooser
from turnout.model.running import device_of, generate, logits_of
from turnout.model.sizes import active_parameters, cache_bytes, parameters, weight_bytes

BATCH = 16
_PROMPT_TOKENS, _TIMED_TOKENS = 4, 4


class DomainQuality(BaseModel):
    tokens: int  # that were predicted
    perplexity: float
    kl: float


class Quality(BaseModel):
    """Perplexity on held-out text, and the KL divergence from the parent in nats per token."""

    perplexity: float
    kl: float
    domains: dict[str, DomainQuality] = {}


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
def qualities(
    models: Sequence[nn.Module], batches: Sequence[Tensor], advance: Advance, domains: Sequence[str] = ()
) -> list[Quality]:
    """Measure each model's perplexity and KL from the first model, on every token but a window's first.

    `domains` names the domain of each batch.
    """
    sums: list[list[tuple[Loss, float]]] = [[] for _ in models]
    for tokens in batches:
        parent = None
        for model, own in zip(models, sums, strict=True):
            logits = logits_of(model, tokens.to(device_of(model)))[0]
            parent = logits if parent is None else parent
            own.append(_loss_and_kl(logits, parent, tokens))
        release_freed_memory()
        advance(tokens.numel())
    if not all(math.isfinite(loss.nats) for own in sums for loss, _ in own):
        raise FloatingPointError("the loss on the held-out text is not finite, so nothing was written")
    return [_quality(own, domains) for own in sums]


def _loss_and_kl(logits: Tensor, parent: Tensor, tokens: Tensor) -> tuple[Loss, float]:
    loss, kl = Loss(), 0.0
    for ours, theirs, window in zip(logits, parent, tokens.to(logits.device), strict=True):
        chunks = in_chunks(ours[:-1])
        targets = window[1:].split([len(chunk) for chunk in chunks])
        for chunk, parent_chunk, target in zip(chunks, in_chunks(theirs[:-1]), targets, strict=True):
            loss += Loss.of(chunk, target)
            log_q, log_p = (one.to(chunk.device).float().log_softmax(-1) for one in (chunk, parent_chunk))
            kl += float(F.kl_div(log_q, log_p, reduction="sum", log_target=True))
    return loss, kl


def _quality(batches: list[tuple[Loss, float]], domains: Sequence[str]) -> Quality:
    def pooled(some: list[tuple[Loss, float]]) -> DomainQuality:
        loss, kl = sum((loss for loss, _ in some), Loss()), sum(kl for _, kl in some)
        return DomainQuality(tokens=loss.tokens, perplexity=loss.perplexity, kl=max(kl, 0) / loss.tokens)

    by_domain = defaultdict(list)
    for domain, batch in zip(domains, batches, strict=False):
        by_domain[as_utf8(domain)].append(batch)
    whole, parts = pooled(batches), {domain: pooled(own) for domain, own in by_domain.items()}
    return Quality(perplexity=whole.perplexity, kl=whole.kl, domains=parts)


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
    cache_dtype: torch.dtype | None = None,
) -> list[Figures]:
    rows = []
    unbatched_rates, batched_rates = speeds(models, text, 1), speeds(models, text, BATCH)
    for model, quality, alone, batched in zip(models, measured, unbatched_rates, batched_rates, strict=True):
        size, cache = weight_bytes(model), sum(cache_bytes(model, cache_tokens, cache_dtype))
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
