"""A model's loss on some text, and where it sent that text's tokens."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from turnout.model.decoder import Decoder
from turnout.observe.watching import watch
from turnout.record.record import Record, by_domain
from turnout.train.corpus import Tokens

_PADDING = -100  # the target that cross_entropy ignores


@dataclass(frozen=True)
class Loss:
    nats: float = 0.0
    tokens: int = 0

    def __add__(self, other: "Loss") -> "Loss":
        return Loss(self.nats + other.nats, self.tokens + other.tokens)

    @property
    def mean(self) -> float:
        return self.nats / self.tokens

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.mean, 709))  # the largest that a float holds

    def as_json(self) -> dict[str, float]:
        return {"loss": self.mean, "perplexity": self.perplexity, "tokens": self.tokens}


@dataclass(frozen=True)
class Evaluation:
    domains: dict[str, Loss]
    record: Record

    @property
    def loss(self) -> Loss:
        return sum(self.domains.values(), Loss())


@torch.no_grad()
def evaluate(
    model: Decoder,
    domains: Mapping[str, Tokens],
    *,
    batch_size: int,
    max_tokens: int | None = None,
    on_progress: Callable[[int], object] = lambda tokens: None,
) -> Evaluation:
    """Predict each token but a domain's first, once, in windows of the model's context that do not overlap.

    With `max_tokens`, about that many are taken, in windows spread evenly over every domain.
    """
    available = sum(len(tokens) - 1 for tokens in domains.values())
    share = 1.0 if max_tokens is None else min(1.0, max_tokens / available)
    losses: dict[str, Loss] = {}
    records: dict[str, Record] = {}
    for name, tokens in domains.items():
        losses[name] = Loss()
        for windows in _batches(tokens, model.config.context, batch_size, share):
            loss, record = _measure(model, windows.to(model.head.weight.device))
            losses[name] += loss
            records[name] = records[name] + record if name in records else record
            on_progress(loss.tokens)
    return Evaluation(losses, by_domain(records))


def _batches(tokens: Tokens, context: int, batch_size: int, share: float) -> Iterator[Tensor]:
    windows = math.ceil((len(tokens) - 1) / context)
    taken = math.ceil(windows * share)
    for first in range(0, taken, batch_size):
        starts = (
            index * windows // taken * context for index in range(first, min(first + batch_size, taken))
        )
        rows = [torch.from_numpy(tokens[start : start + context + 1].astype(np.int64)) for start in starts]
        yield pad_sequence(rows, batch_first=True, padding_value=_PADDING)


def _measure(model: Decoder, windows: Tensor) -> tuple[Loss, Record]:
    inputs, targets = windows[:, :-1].clamp(min=0), windows[:, 1:]
    mask = targets != _PADDING
    if model.config.moe_layers:
        with watch(model) as seen:
            logits = model(inputs, mask)
        record = seen.record()
    else:
        logits, record = model(inputs, mask), Record(layers=[])
    nats = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")
    return Loss(float(nats), int(mask.sum())), record
