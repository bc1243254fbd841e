"""Auditing a model: running it over text, one batch at a time, and recording its routing."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from turnout._sizes import shares
from turnout.audit.audit import Audit, OwnLoss, Source
from turnout.audit.prunable import Prunability
from turnout.audit.sample import Passage, Sample
from turnout.data.documents import tokenized
from turnout.data.text import Domain
from turnout.data.tokenizers import Tokenizer
from turnout.model.running import device_of
from turnout.observe.layers import WatchedLayer, find_layers
from turnout.observe.watching import watch
from turnout.record.record import Record, by_domain
from turnout.routing.routing import NO_EXPERT, Routing
from turnout.saved.models import SavedModel

_MOST_SAMPLED_TOKENS, _MOST_SAMPLED_CHOICES = 1 << 14, 1 << 24
_LONGEST_CHARACTER = 4  # in tokens, if each is a byte


@torch.no_grad()
def audit_model(
    saved: SavedModel,
    domains: Sequence[Domain],
    *,
    max_tokens: int,
    context: int,
    text_arguments: Sequence[str] | None = None,
    on_progress: Callable[[int, int], object] = lambda done, total: None,
) -> Audit:
    """Audit the model. With `text_arguments`, which name the text on a command line, estimate pruning too."""
    saved.check_context(context)
    prunability = None if text_arguments is None else Prunability.of(saved)
    records: dict[str, Record] = {}
    gates: dict[str, list[NDArray[np.float64]]] = {}
    passages: list[Passage] = []
    aux_loss, aux_loss_sum, done = None, 0.0, 0
    with tokenized(domains, saved.tokenizer, context, max_tokens) as texts:
        sizes = [text.tokens for text in texts]
        on_progress(0, sum(sizes))
        model = saved.load_for_inference()
        layers = find_layers(model)
        sampled = min(_MOST_SAMPLED_TOKENS, _MOST_SAMPLED_CHOICES // sum(layer.top_k for layer in layers))
        for text, room in zip(texts, shares(sizes, sampled), strict=True):
            gates[text.name] = [np.zeros(layer.num_experts) for layer in layers]
            for tokens, mask in text.batches(can_pad=saved.masks_padding):
                with watch(model) as seen:
                    aux_loss = saved.route(model, tokens.to(device_of(model)), mask.to(device_of(model)))
                record, count = seen.record(detail=True), int(mask.sum())
                records[text.name] = records[text.name] + record if text.name in records else record
                aux_loss_sum += (aux_loss or 0) * count
                _add_gates(gates[text.name], routings := seen.routings)
                if room:
                    choices = _choices(layers, routings, mask)
                    passages += _passages(saved.tokenizer, text.name, tokens, mask, choices, room)
                    room = max(room - count, 0)
                on_progress(done := done + count, sum(sizes))
    record = by_domain(records).model_copy(update=saved.loss_settings)
    source = Source(
        name=saved.name,
        dtype=str(next(model.parameters()).dtype).removeprefix("torch."),
        context=context,
        cut_domains=[text.name for text in texts if not text.is_whole],
        own_loss=None if aux_loss is None else OwnLoss(value=aux_loss_sum / done, even=layers[0].top_k),
        pruning=prunability.estimate(record, gates, text_arguments or []) if prunability else None,
    )
    return Audit(source, record, Sample.of(passages) if passages else None)


def _add_gates(sums: list[NDArray[np.float64]], routings: dict[str, list[Routing]]) -> None:
    for layer_sums, passes in zip(sums, routings.values(), strict=True):
        for routing in passes:
            is_real = routing.experts != NO_EXPERT
            experts, gates = routing.experts[is_real].cpu(), routing.gates[is_real].cpu().double().abs()
            layer_sums += np.bincount(experts.numpy(), gates.numpy(), len(layer_sums))


def _choices(
    layers: Sequence[WatchedLayer], routings: dict[str, list[Routing]], mask: Tensor
) -> NDArray[np.int32]:
    """The experts chosen in each layer's first pass, [layers, batch, length, top_k], largest gate first."""
    choices = np.full((len(layers), *mask.shape, max(layer.top_k for layer in layers)), NO_EXPERT, np.int32)
    for layer_choices, passes in zip(choices, routings.values(), strict=True):
        for routing in passes[:1]:
            order = routing.gates.argsort(dim=-1, descending=True, stable=True)
            experts = routing.experts.gather(-1, order).reshape(*mask.shape, routing.top_k)
            layer_choices[..., : routing.top_k] = experts.cpu().numpy()
    return choices


def _passages(
    tokenizer: Tokenizer, domain: str, tokens: Tensor, mask: Tensor, choices: NDArray[np.int32], room: int
) -> Iterator[Passage]:
    """Yield each sequence of the batch as a `Passage` for the token sample, up to `room` tokens in all."""
    for row, length in enumerate(mask.sum(1).tolist()):
        if length := min(length, room):
            kept = tokens[row, :length].tolist()
            yield Passage(domain, kept, list(_pieces(tokenizer, kept)), choices[:, row, :length].copy())
            room -= length


def _pieces(tokenizer: Tokenizer, tokens: list[int]) -> Iterator[str]:
    """The text that each token adds. A character of several tokens belongs to the last of them."""
    start = settled = 0  # decoding begins a piece early, because a text's first word can lose its space
    for end in range(1, len(tokens) + 1):
        text = tokenizer.decode(tokens[start:end])
        if text.endswith("\N{REPLACEMENT CHARACTER}") and end - settled < _LONGEST_CHARACTER:
            yield ""
        else:
            yield text[len(tokenizer.decode(tokens[start:settled])) :]
            start, settled = settled, end
