"""Evaluating a model on text: its loss and perplexity, and a record of how it routed the tokens."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int64
from torch import Tensor, nn

from turnout.data.corpus import Tokens
from turnout.data.windows import padded_batch, spread_window_starts
from turnout.model.mtp import NO_TARGET
from turnout.model.running import device_of, logits_of
from turnout.observe.layers import has_moe_layers
from turnout.observe.watching import watch
from turnout.parallel.ranks import Ranks
from turnout.record.record import Record, by_domain, pool


@dataclass(frozen=True)
class Loss:
    nats: float = 0.0
    tokens: int = 0

    @classmethod
    def of(cls, logits: Float[Tensor, "*tokens vocabulary"], targets: Int64[Tensor, "*tokens"]) -> "Loss":
        """Sum the cross-entropy over the tokens that have a target."""
        nats = F.cross_entropy(logits.flatten(0, -2).float(), targets.flatten(), reduction="sum")
        return cls(float(nats), int((targets != NO_TARGET).sum()))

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
    """Measure loss and routing on every token but a domain's first, in disjoint windows led by `opening`.

    With `max_tokens`, about that many are taken, in windows spread evenly over all the text. So each
    domain weighs what it does in the whole, and one that is too small to get a window is left out.
    Several ranks share out each batch, and all get the result. It leaves the model in evaluation mode.
    """
    context, ranks, is_moe = context - len(opening), Ranks(), has_moe_layers(model.eval())
    losses: dict[str, Loss] = {}
    records: dict[str, Record] = {}
    all_starts = spread_window_starts(domains.values(), context, max_tokens)
    for (name, tokens), starts in zip(domains.items(), all_starts, strict=True):
        for first in range(0, len(starts), batch_size):
            rows = (tokens[start : start + context + 1] for start in starts[first : first + batch_size])
            windows = padded_batch(rows, NO_TARGET)
            loss, record = _measure(model, ranks.share(windows).to(device_of(model)), opening, is_moe)
            losses[name] = losses.get(name, Loss()) + loss
            records[name] = records[name] + record if name in records else record
            on_progress(loss.tokens)
    all_losses, all_records = zip(*ranks.gather((losses, records)), strict=True)
    totals = {name: sum((on_rank[name] for on_rank in all_losses), Loss()) for name in losses}
    pooled = {name: pool(on_rank[name] for on_rank in all_records) for name in records}
    return Evaluation(totals, by_domain(pooled))


def _measure(model: nn.Module, windows: Tensor, opening: Sequence[int], is_moe: bool) -> tuple[Loss, Record]:
    targets = windows[:, 1:]
    prefix = windows.new_tensor(opening).expand(len(windows), -1)
    inputs = torch.cat([prefix, windows[:, :-1].clamp(min=0)], 1)
    mask = F.pad(targets != NO_TARGET, (len(opening), 0), value=True)
    if is_moe:
        with watch(model) as seen:
            logits, *_ = logits_of(model, inputs, mask, with_mtp=True)  # so that MTP layers are recorded too
        record = seen.record()
    else:
        (logits,), record = logits_of(model, inputs, mask), Record(layers=[])
    return Loss.of(logits[:, len(opening) :], targets), record
