"""A model's loss on some text, and where it sent that text's tokens."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from turnout.model.mtp import NO_TARGET
from turnout.model.running import device_of, logits_of
from turnout.observe.layers import has_moe_layers
from turnout.observe.watching import watch
from turnout.parallel.ranks import Ranks
from turnout.record.record import Record, by_domain, pool
from turnout.train.corpus import Tokens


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
    model: nn.Module,
    domains: Mapping[str, Tokens],
    *,
    batch_size: int,
    context: int,
    opening: Sequence[int] = (),
    max_tokens: int | None = None,
    on_progress: Callable[[int], object] = lambda tokens: None,
) -> Evaluation:
    """Predict each token but a domain's first, once, in windows that do not overlap. `opening` starts each.

    With `max_tokens`, about that many are taken, in windows spread evenly over all the text. So each
    domain weighs what it does in the whole, and one that is too small to get a window is left out.
    Several ranks share out each batch, and all get the result. It leaves the model in evaluation mode.
    """
    context, ranks, is_sparse = context - len(opening), Ranks(), has_moe_layers(model.eval())
    losses: dict[str, Loss] = {}
    records: dict[str, Record] = {}
    for name, starts in zip(domains, _window_starts(domains.values(), context, max_tokens), strict=True):
        for first in range(0, len(starts), batch_size):
            windows = _windows(domains[name], starts[first : first + batch_size], context)
            loss, record = _measure(model, ranks.share(windows).to(device_of(model)), opening, is_sparse)
            losses[name] = losses.get(name, Loss()) + loss
            records[name] = records[name] + record if name in records else record
            on_progress(loss.tokens)
    all_losses, all_records = zip(*ranks.gather((losses, records)), strict=True)
    return Evaluation(
        {name: sum((own[name] for own in all_losses), Loss()) for name in losses},
        by_domain({name: pool(own[name] for own in all_records) for name in records}),
    )


def _window_starts(
    domains: Iterable[Tokens], context: int, max_tokens: int | None
) -> list[NDArray[np.int64]]:
    sizes = np.array([len(tokens) - 1 for tokens in domains])
    bounds = np.cumsum([0, *-(-sizes // context)])  # each domain's first window, among those of all
    total = bounds[-1]
    taken = total if max_tokens is None else min(total, max(1, int(total) * max_tokens // int(sizes.sum())))
    chosen = ((np.arange(taken) + 0.5) * (total / taken)).astype(np.int64)
    parts = np.split(chosen, np.searchsorted(chosen, bounds[1:-1]))
    return [(part - first) * context for part, first in zip(parts, bounds[:-1], strict=True)]


def _windows(tokens: Tokens, starts: Iterable[int], context: int) -> Tensor:
    rows = [torch.from_numpy(tokens[start : start + context + 1].astype(np.int64)) for start in starts]
    return pad_sequence(rows, batch_first=True, padding_value=NO_TARGET)


def _measure(
    model: nn.Module, windows: Tensor, opening: Sequence[int], is_sparse: bool
) -> tuple[Loss, Record]:
    targets = windows[:, 1:]
    inputs = torch.cat(
        [windows.new_tensor(opening).expand(len(windows), -1), windows[:, :-1].clamp(min=0)], 1
    )
    mask = F.pad(targets != NO_TARGET, (len(opening), 0), value=True)
    if is_sparse:
        with watch(model) as seen:
            logits, *_ = logits_of(model, inputs, mask, with_mtp=True)  # so that MTP layers are recorded too
        record = seen.record()
    else:
        (logits,), record = logits_of(model, inputs, mask), Record(layers=[])
    nats = F.cross_entropy(
        logits[:, len(opening) :].flatten(0, 1).float(), targets.flatten(), reduction="sum"
    )
    return Loss(float(nats), int((targets != NO_TARGET).sum())), record
