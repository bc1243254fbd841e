"""A model's loss and routes on packed rows, and how an adapter changes them."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int64
from torch import Tensor, nn

from turnout._progress import Advance
from turnout.data.packing import PADDING, Rows
from turnout.data.perplexity import Loss
from turnout.finetune.outcome import Effect
from turnout.hf.cross_entropy import summed_cross_entropy
from turnout.model.mtp import NO_TARGET
from turnout.model.running import device_of
from turnout.observe.layers import has_moe_layers
from turnout.observe.watching import Seen, watch
from turnout.parallel.ranks import Ranks
from turnout.record.record import Record, pool
from turnout.routing.routing import NO_EXPERT


@dataclass(frozen=True)
class Measurement:
    """`routes` has each MoE layer's [tokens, top_k] experts, and `gates` the sum of each expert's gates."""

    loss: Loss
    record: Record
    routes: list[Tensor]
    gates: list[Tensor]


def summed_loss(model: nn.Module, batch: Int64[Tensor, "rows 3 length"]) -> Float[Tensor, ""]:
    tokens, positions, targets = batch.unbind(1)
    return summed_cross_entropy(model, tokens.clamp(min=0), positions, targets)


def watch_real_tokens(
    model: nn.Module, batch: Int64[Tensor, "rows 3 length"]
) -> AbstractContextManager[Seen]:
    return watch(model, mask=batch[:, 0] != PADDING)


@torch.no_grad()
def measure(model: nn.Module, rows: Rows, advance: Advance = lambda count: None) -> Measurement:
    """Run the model on one row at a time, in evaluation mode. The ranks share the rows, and the result."""
    ranks, parts = Ranks(), []
    for number in range(ranks.rank, len(rows), ranks.size):
        parts.append(_measure_row(model.eval(), rows.batch([number]).to(device_of(model))))
        advance(ranks.size)
    parts = [part for on_rank in ranks.gather(parts) for part in on_rank]
    return Measurement(
        sum((part.loss for part in parts), Loss()),
        pool(part.record for part in parts),
        [torch.cat(layer) for layer in zip(*(part.routes for part in parts), strict=True)],
        [torch.stack(layer).sum(0) for layer in zip(*(part.gates for part in parts), strict=True)],
    )


def _measure_row(model: nn.Module, row: Tensor) -> Measurement:
    with watch(model) if has_moe_layers(model) else nullcontext() as seen:
        loss = Loss(float(summed_loss(model, row)), int((row[:, 2] != NO_TARGET).sum()))
    if seen is None:
        return Measurement(loss, Record(layers=[]), [], [])
    record, routes, gates = seen.record(), [], []
    for layer, passes in zip(record.layers, seen.routings.values(), strict=True):
        experts = torch.cat([routing.experts.flatten(0, -2) for routing in passes]).cpu()
        weights = torch.cat([routing.gates.flatten(0, -2) for routing in passes]).cpu().float()
        is_chosen = experts != NO_EXPERT
        routes.append(experts.int())
        gates.append(experts[is_chosen].bincount(weights[is_chosen], layer.num_experts))
    return Measurement(loss, record, routes, gates)


def effect(before: Measurement, after: Measurement) -> Effect:
    pairs = zip(before.routes, after.routes, strict=True)
    return Effect(
        tokens=after.loss.tokens,
        loss_before=before.loss.mean,
        loss_after=after.loss.mean,
        routing_before=before.record,
        routing_after=after.record,
        changed_routes=[float((new[..., None] != old[:, None]).all(-1).float().mean()) for old, new in pairs],
    )
