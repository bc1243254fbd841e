"""The compression search space: each part of a model, its candidate forms, and their sizes."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor, nn

from turnout._sizes import share_of
from turnout.compress.recipes import Choice
from turnout.formats.fp8 import BLOCK
from turnout.formats.layouts import WeightFormat
from turnout.formats.quantized import stored_bytes, unfilled
from turnout.model.running import device_of, language_model, logits_of
from turnout.model.sizes import active_parameters, cache_bytes, idle_parameters, parameters, weight_bytes
from turnout.model.tensors import copied, on_meta
from turnout.surgery.changes import ExpertShape
from turnout.surgery.experts import ExpertLayer, expert_layers
from turnout.surgery.mixers import MixerLayer, mixer_layers
from turnout.surgery.quantize import DenseWeight, dense_weights

EXPERT_SHARES = (1, 31 / 32, 15 / 16, 7 / 8, 13 / 16, 3 / 4, 5 / 8, 1 / 2, 1 / 4)
_WIDTH_SHARES = (1, 7 / 8, 3 / 4, 1 / 2)
_TOP_K_SHARES = (1, 7 / 8, 3 / 4, 1 / 2)
_STATE_SHARES = (1, 3 / 4, 1 / 2, 1 / 4)


class Size(NamedTuple):
    bytes: int
    active_parameters: int
    cache_bytes: int


@dataclass(frozen=True)
class Freedom:
    """What a search may choose: the weight formats, and whether to lower top-k, which saves no bytes."""

    experts: Sequence[WeightFormat | None]
    dense: Sequence[WeightFormat | None]
    top_k: bool
    cache_tokens: int


@dataclass(frozen=True)
class GGUFSearch:
    """A request for the best GGUF file within a size.

    Attributes:
        limit: the bytes allowed, as a function of those of the parent as a GGUF file.
        experts, dense: the types to choose from. With none, those weights stay as they are.
    """

    limit: Callable[[int], int]
    experts: Collection[str]
    dense: Collection[str]

    @property
    def mtp_type(self) -> str | None:
        """The type for MTP layers. They never run in Turnout, so the search cannot measure them."""
        return next((format for format in ("Q4_0", "Q8_0") if format in self.experts), None)


@dataclass(frozen=True, eq=False)
class Part:
    """A layer or weight to compress. `growth` is each choice's change in size. `weights` take its format."""

    name: str
    growth: dict[Choice, Size]
    layer: ExpertLayer | MixerLayer | None = None
    weights: Sequence[DenseWeight] = ()


def parts_of(model: nn.Module, freedom: Freedom) -> list[Part]:
    """List the compressible parts that a forward pass on text uses, so not a vision tower, for example."""
    running, meta_model = _running_modules(model), on_meta(model)
    weights = [weight for weight in dense_weights(model) if running.intersection(weight.owners)]
    meta_layers = {layer.name: layer for layer in expert_layers(meta_model)}
    parts = [
        Part(layer.name, dict(_expert_growth(meta_layers[layer.name], freedom)), layer)
        for layer in expert_layers(model)
        if layer.name in running
    ]
    for mixer, growth in _mixer_growth(model, weights, freedom):
        parts.append(Part(mixer.name, growth, mixer, inside := _within(mixer, weights)))
        weights = [weight for weight in weights if weight not in inside]
    for weight in weights:
        growth = {Choice(format=fmt): Size(_growth([weight.tensor], fmt), 0, 0) for fmt in freedom.dense}
        parts.append(Part(weight.names[0], growth, weights=[weight]))
    return parts


def runs_alone(layer: ExpertLayer) -> bool:
    """Whether the layer's block needs only hidden states to run. Some blocks are a whole decoder layer."""
    return not hasattr(layer.block, "self_attn")


@torch.no_grad()
def _running_modules(model: nn.Module) -> set[str]:
    if language_model(model).embedding.weight.is_meta:  # it cannot run, so the search space is an outer bound
        return set(dict(model.named_modules()))
    running: set[str] = set()
    with ExitStack() as stack:
        for name, module in model.named_modules():
            stack.callback(module.register_forward_pre_hook(lambda *_, name=name: running.add(name)).remove)
        logits_of(model, torch.ones(1, 2, dtype=torch.int64, device=device_of(model)), with_mtp=True)
    return running


def _expert_growth(layer: ExpertLayer, freedom: Freedom) -> Iterator[tuple[Choice, Size]]:
    unit = BLOCK if layer.d_hidden >= 4 * BLOCK else 1
    widths = {layer.d_hidden, *(share_of(layer.d_hidden, share, unit) for share in _WIDTH_SHARES[1:])}
    for fewer in _with_fewer_experts(layer, freedom):
        for width, format in product(sorted(widths, reverse=True), freedom.experts):
            shape = ExpertShape.of(fewer).model_copy(update={"d_hidden": width})
            candidate = shape.applied_to(fewer)
            quantizing = _growth([candidate.bank.w_in, candidate.bank.w_out], format)
            size = weight_bytes(candidate.block) + quantizing - weight_bytes(layer.block)
            active = (_active(candidate) - _active(layer)) * _is_active(layer.name)
            choice = Choice(shape=None if shape == ExpertShape.of(layer) else shape, format=format)
            yield choice, Size(size, active, 0)


def _with_fewer_experts(layer: ExpertLayer, freedom: Freedom) -> Iterator[ExpertLayer]:
    yield layer
    counts = {share_of(layer.num_experts, share, layer.groups) for share in EXPERT_SHARES}
    top_ks = {layer.top_k}
    if freedom.top_k:
        top_ks = {max(1, share_of(layer.top_k, share)) for share in _TOP_K_SHARES}
    for count, top_k in sorted(product(counts, top_ks), reverse=True)[1:] if runs_alone(layer) else ():
        if count >= layer.fewest_experts:
            try:
                yield layer.with_experts(torch.arange(count), top_k)
            except ValueError:  # the family cannot have that size, so it is no candidate
                continue


def _active(layer: ExpertLayer) -> int:
    return parameters(layer.block) - idle_parameters(layer.bank.module, layer.top_k, layer.num_experts)


def _is_active(name: str) -> bool:
    return not name.startswith("mtp.")


def _mixer_growth(
    model: nn.Module, weights: list[DenseWeight], freedom: Freedom
) -> Iterator[tuple[MixerLayer, dict[Choice, Size]]]:
    if not (mixers := mixer_layers(model)):
        return
    growth: dict[str, dict[Choice, Size]] = {mixer.name: {} for mixer in mixers}
    caches = cache_bytes(model, freedom.cache_tokens)
    for share in _STATE_SHARES:
        # A family's KV cache is measured, so all the mixers shrink together in a copy of the model.
        child = copied(model)
        smaller = [_with_share(mixer, share) for mixer in mixers]
        for small in smaller:
            small.install(child)
        child_caches = cache_bytes(child, freedom.cache_tokens)
        for (mixer, small), format in product(zip(mixers, smaller, strict=True), freedom.dense):
            tensors = [child.get_parameter(weight.names[0]) for weight in _within(mixer, weights)]
            choice = Choice(d_state=None if small is mixer else small.d_state, format=format)
            growth[mixer.name][choice] = Size(
                weight_bytes(small.module) + _growth(tensors, format) - weight_bytes(mixer.module),
                (parameters(small.module) - parameters(mixer.module)) * _is_active(mixer.name),
                0 if mixer.index is None or not caches else child_caches[mixer.index] - caches[mixer.index],
            )
    for mixer in mixers:
        if mixer.is_removable:
            growth[mixer.name][Choice(is_removed=True)] = Size(
                -weight_bytes(mixer.module),
                -parameters(mixer.module) * _is_active(mixer.name),
                0 if mixer.index is None or not caches else -caches[mixer.index],
            )
        yield mixer, growth[mixer.name]


def _with_share(mixer: MixerLayer, share: float) -> MixerLayer:
    if not mixer.d_state or (d_state := max(1, share_of(mixer.d_state, share))) == mixer.d_state:
        return mixer
    return mixer.with_state(torch.arange(d_state).expand(mixer.groups, -1))


def _within(mixer: MixerLayer, weights: list[DenseWeight]) -> list[DenseWeight]:
    return [weight for weight in weights if weight.names[0].startswith(f"{mixer.name}.")]


def _growth(matrices: Sequence[Tensor], format: WeightFormat | None) -> int:
    if format is None:
        return 0
    return sum(stored_bytes(unfilled(matrix.to("meta"), format)) - matrix.nbytes for matrix in matrices)


def size_of(model: nn.Module, cache_tokens: int) -> Size:
    return Size(weight_bytes(model), active_parameters(model), sum(cache_bytes(model, cache_tokens)))
