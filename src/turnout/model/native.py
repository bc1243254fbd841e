"""The blocks of Turnout's own decoder as one native call, where they are of the default kind."""

from itertools import repeat
from operator import contains
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from turnout.formats.rearranged import rows_of
from turnout.kernels.activations import ACTIVATIONS
from turnout.layer.dispatch import LocalDispatcher
from turnout.layer.experts import ExpertBank
from turnout.layer.moe import MoE
from turnout.model.attention import Attention, Rotation
from turnout.model.block import Block, DenseFFN
from turnout.model.kv_cache import DecoderCache, GlobalCache, positions_from
from turnout.model.norm import Norm
from turnout.native import checking, describe, structs
from turnout.native.calls import Choices, Positions, Stack, describe_cache
from turnout.native.describe import require
from turnout.native.fast_path import ATTRIBUTE, FastPath, is_plain_input
from turnout.routing.router import TopKRouter
from turnout.routing.routing import Routing

_CHECKED_TOKENS = 8


class _Described(NamedTuple):
    stack: Stack
    mixers: list[Any]
    sparse: list[Any]  # the MoE layers
    dtype: torch.dtype


def _check_kind(module: nn.Module, kind: type) -> None:
    require(type(module) is kind, f"it holds a {type(module).__name__}, not a {kind.__name__}")


def _describe_norm(norm: Any, width: int) -> structs.Norm:
    _check_kind(norm, Norm)
    return structs.Norm(describe.vector(norm.weight, width), norm.eps)


def _describe_attention(mixer: Any, d_model: int) -> structs.Attention:
    _check_kind(mixer, Attention)
    require(not mixer.qk_norm, "its attention has QK-norm")
    qkv, queries, keys = (
        describe.plain_linear(mixer.qkv),
        mixer.heads * mixer.d_head,
        mixer.kv_heads * mixer.d_head,
    )
    require(qkv.bias is None and len(qkv.weight) == queries + 2 * keys, "its attention has been changed")
    rows = ((0, queries), (queries, keys), (queries + keys, keys))
    parts = [rows_of(qkv.weight, slice(first, first + count)) for first, count in rows]
    require(all(getattr(part, "scales", None) is None for part in parts), "its attention is in block FP8")
    query, key, value = (describe.projection(part, None, len(part), d_model) for part in parts)
    sizes = (mixer.heads, mixer.kv_heads, mixer.d_head, mixer.window or 0)
    output = describe.linear(mixer.out, d_model, queries)
    return structs.Attention(
        *sizes, scale=mixer.d_head**-0.5, query=query, key=key, value=value, output=output
    )


def _describe_experts(bank: Any, d_model: int) -> structs.Experts:
    _check_kind(bank, ExpertBank)
    require(bank.activation in ACTIVATIONS, f"there is no kernel for {bank.activation}")
    require(bank.backend == "auto" and not bank.product_format, "its experts ask for a back end or format")
    return describe.experts(*bank.operands(), activation=bank.activation, d_model=d_model)


def _describe_feed_forward(ffn: Any, d_model: int) -> structs.FeedForward:
    if type(ffn) is DenseFFN:
        require(ffn.activation in ACTIVATIONS, f"there is no kernel for {ffn.activation}")
        up, down = describe.plain_linear(ffn.up), describe.plain_linear(ffn.down)
        operands = (up.weight, down.weight, up.bias, down.bias)
        return structs.FeedForward(
            shared=describe.experts(*operands, activation=ffn.activation, d_model=d_model)
        )
    _check_kind(ffn, MoE)
    _check_kind(router := ffn.router, TopKRouter)
    require(ffn.capacity_factor is None and not ffn.renormalize_after_drop, "its experts have a capacity")
    require(ffn.down is None, "its experts work in a latent width")
    require(type(ffn._dispatcher) is LocalDispatcher, "its experts are spread over ranks")
    routed = _describe_experts(ffn.experts, d_model)
    logits = describe.projection(router.weight, None, routed.count, d_model)
    options = {"renormalize": router.renormalize, "selection_bias": router.selection_bias}
    block = structs.FeedForward(describe.router(logits, routed.count, router.top_k, **options), routed)
    if ffn.shared is not None:
        block.shared = _describe_experts(ffn.shared, d_model)
    return block


def _describe_block(block: Any, d_model: int) -> structs.Layer:
    _check_kind(block, Block)
    require(block.mixer_residual.streams == block.ffn_residual.streams == 1, "it has hyper-connections")
    require(not block.convolutions, "it has convolutions")
    norms = (_describe_norm(norm, d_model) for norm in (block.mixer_norm, block.ffn_norm))
    parts = (_describe_attention(block.mixer, d_model), _describe_feed_forward(block.ffn, d_model))
    return structs.Layer(*norms, *parts, 1)


def _positions(mixer: Attention, past: int, length: int) -> Positions:
    places = positions_from(past, length, torch.device("cpu"))
    return Positions(past, *Rotation(places, mixer.d_rotary, mixer.rope_base, torch.float32).of_pairs())


class DecoderPath(FastPath[_Described]):
    called_children = ("embedding", "norm", "head", "mtp")

    def describe(self, module: Any) -> _Described:
        stack = Stack([_describe_block(block, module.config.d_model) for block in module.blocks], None)
        mixers = [block.mixer for block in module.blocks]
        require(len({mixer.rope_base for mixer in mixers}) == 1, "its layers differ in their RoPE base")
        sparse = [module.blocks[number].ffn for number in stack.sparse]
        return _Described(stack, mixers, sparse, mixers[0].qkv.weight.dtype)

    def check(self, module: Any, description: _Described) -> None:
        blocks = checking.bare_copy(module.blocks)
        sparse = [blocks[number].ffn for number in description.stack.sparse]
        for layer in sparse:  # the copy must not be watched or replayed with the original
            layer._tap, layer._script = type(layer._tap)(), type(layer._script)()
        chosen = checking.record_calls([layer.experts for layer in sparse], lambda _, experts, *__: experts)
        states = [checking.random_input(_CHECKED_TOKENS, module.config.d_model, description.dtype)]
        for block in blocks:
            states.append(block(states[-1]))
        positions, tolerance = (
            _positions(description.mixers[0], 0, _CHECKED_TOKENS),
            checking.tolerance_for(blocks),
        )
        checking.check_stack(description.stack, states, chosen, positions, description.dtype, tolerance)

    def forward(self, model: nn.Module, x: Tensor, cache: DecoderCache | None) -> Tensor | None:
        """Pass embeddings with no padding through all blocks, or return None to decline."""
        if not is_plain_input(x, 3):
            self.forget()  # the weights may have moved to another device
            return None
        if (model.training and cache is None) or (prepared := self.prepare(model)) is None:
            return None
        guard, (stack, mixers, sparse, dtype) = prepared
        if any(guard.hooks) or any(map(contains, guard.attributes, repeat("forward"))):
            return None
        if not self.matches(model, prepared[1]):
            return None
        batch, length, d_model = x.shape
        replayed = [choices for layer in sparse if (choices := layer._script.choices_for(x))]
        if len(replayed) not in (0, len(sparse)) or any(dropped is not None for _, dropped in replayed):
            return None
        caches = dtype if cache is None else _describe_caches(cache, mixers, x)
        if caches is None or (d_model, x.dtype) != (mixers[0].d_model, dtype):
            return None
        choices = None
        if replayed or any(layer._tap.is_open for layer in sparse):
            dictated = torch.stack([experts for experts, _ in replayed]) if replayed else None
            choices = stack.new_choices(batch * length, dictated)
        hidden = x.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        past = 0 if cache is None else cache.layers[0].length
        stack.run(hidden, _positions(mixers[0], past, length), caches, choices)
        for layer_cache in cache.layers if cache is not None else ():
            cast(GlobalCache, layer_cache).advance(batch, length, None)
        if choices:
            _publish(sparse, choices, x.shape[:-1])
        return hidden.to(dtype)


def use_native_step(decoder: nn.Module) -> None:
    """From now on, run the decoder's blocks as one native call wherever the kernel can."""
    vars(decoder).setdefault(ATTRIBUTE, DecoderPath())


def _describe_caches(cache: DecoderCache, mixers: list[Attention], x: Tensor) -> list[bytes] | None:
    (batch, length, _), described = x.shape, []
    if len(cache.layers) != len(mixers):
        return None
    for layer, mixer in zip(cache.layers, mixers, strict=True):
        if type(layer) is not GlobalCache or not isinstance(layer.position, int):
            return None
        layer.check_call(mixer._description(), batch, length)
        shape = (batch, layer.capacity, mixer.kv_heads, 2 * mixer.d_head)
        stored = layer.storage(x, shape)
        if not stored.is_cpu or (stored.shape, stored.dtype, layer.position) != (
            shape,
            x.dtype,
            cache.length,
        ):
            return None
        keys, values = stored.transpose(1, 2).chunk(2, -1)
        described.append(describe_cache(keys, values))
    return described


def _publish(layers: list[MoE], choices: Choices, tokens: torch.Size) -> None:
    stacks, replayed = [tensor.unflatten(1, tokens) for tensor in choices[:3]], choices.dictated is not None
    for layer, logits, experts, gates, probs in zip(layers, *stacks, stacks[0].softmax(-1), strict=True):
        bias = layer.router.selection_bias
        ranking = None if bias is None else probs + bias
        routing = Routing(logits, probs, experts, gates, rule=layer.rule, ranking=ranking, replayed=replayed)
        layer._tap.publish(routing, layer)
