"""The forward pass of a transformers decoder as one native call. What it does not know, it declines."""

import dataclasses
from collections.abc import Callable
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache

from turnout.hf.blocks import Block
from turnout.hf.internals import CACHE_NAMES
from turnout.hf.native import kv_cache
from turnout.hf.native.blocks import captured
from turnout.hf.native.decoders import DescribedModel, describe_decoder, shared_code
from turnout.hf.native.listeners import is_overridden, watchers
from turnout.hf.replay import script_of
from turnout.layer.script import Route
from turnout.native import checking
from turnout.native.calls import Positions
from turnout.native.describe import require
from turnout.native.fast_path import FastPath, forget_descriptions, is_plain_input
from turnout.native.guard import Guard

_CHECKED_TOKENS = 4  # each may read other experts from disk
_ARGUMENTS = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "use_cache", *CACHE_NAMES}
_ARGUMENTS |= {"return_dict", "output_router_logits", "num_items_in_batch"}
_UNSERVED_OUTPUTS = ("output_hidden_states", "output_attentions")


class StepPath(FastPath[DescribedModel]):
    called_children = ("embed_tokens", "rotary_emb")

    def __init__(self) -> None:
        super().__init__()
        self._output_class: Any = None
        self._cache_name = CACHE_NAMES[0]
        self._listeners: tuple[list[object], dict[Block, int] | None] = [], {}

    def forget(self) -> None:
        super().forget()
        self._listeners = [], {}

    def describe(self, module: Any) -> DescribedModel:
        self._listeners = [], {}
        forget_descriptions(module.layers.modules())  # the blocks' own paths may never be asked again
        return describe_decoder(module)

    def surroundings(self, module: Any) -> list[object]:
        return shared_code(module)

    def check(self, module: Any, description: DescribedModel) -> None:
        bare, stack = checking.bare_copy(module), description.stack
        x = checking.random_input(_CHECKED_TOKENS, description.d_model, description.dtype) * 0.1
        states = checking.record_calls([*bare.layers, bare.norm], lambda hidden, *_: hidden)
        blocks = (getattr(bare.layers[number], description.family.feed_forward) for number in stack.sparse)
        chosen = checking.record_calls([block.experts for block in blocks], lambda _, experts, *__: experts)
        unwanted = dict.fromkeys((*_UNSERVED_OUTPUTS, "output_router_logits", "use_cache"), False)
        output = bare(inputs_embeds=x, return_dict=True, **unwanted)
        tolerance = checking.tolerance_for(module)
        checking.check_close(_first_state(bare, x), states[0], 0, tolerance, "the embeddings")
        positions = _positions(bare, description, x, 0, None, None)
        require(positions, "its rotary embedding gives angles of an unknown shape")
        assert positions is not None
        states.append(output.last_hidden_state)
        checking.check_stack(stack, states, chosen, positions, description.cache_dtype, tolerance)
        self._output_class = type(output)
        self._cache_name = next(f.name for f in dataclasses.fields(output) if f.name in CACHE_NAMES)

    def listeners(self, guard: Guard, decoder: DescribedModel) -> dict[Block, int] | None:
        """Give each block that `watch` listens to its number, or return None if a hook must see the pass."""
        hooks = list(filter(None, guard.hooks))
        present = [*chain.from_iterable(hooks), *map(dict.get, guard.attributes, repeat("forward"))]
        known, listeners = self._listeners
        if present != known:
            numbers = {block: number for number, block in enumerate(decoder.blocks)}
            blocks = None if any(map(is_overridden, guard.attributes)) else watchers(hooks)
            listeners = None if blocks is None else {block: numbers[block.module] for block in blocks}
            self._listeners = present, listeners
        return listeners

    def forward(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = {name: value for name, value in kwargs.items() if value is not None}
        if args:
            if len(args) > 1 or "input_ids" in kwargs:
                return None
            given["input_ids"] = args[0]

        def option(name: str) -> Any:
            return given[name] if name in given else getattr(model.config, name, None)

        cache = given.get("cache", given.get("past_key_values"))
        if not _is_served(given, option) or (model.training and cache is None):
            return None
        if (prepared := self.prepare(model)) is None:
            return None
        guard, decoder = prepared
        if (listeners := self.listeners(guard, decoder)) is None or not self.matches(model, decoder):
            return None
        if cache is None and option("use_cache"):
            cache = DynamicCache(config=model.config)
        elif cache is not None and not (option("use_cache") and kv_cache.is_dynamic(cache)):
            return None
        wants_logits = option("output_router_logits") and "router_logits" in model.can_record_outputs
        if wants_logits and not decoder.blocks:
            return None
        if (fields := _run(model, decoder, given, cache, listeners, wants_logits)) is None:
            return None
        output = self._output_class(**fields, **{self._cache_name: cache})
        return output.to_tuple() if option("return_dict") is False else output


def _is_served(given: dict[str, Any], option: Callable[[str], Any]) -> bool:
    """Whether a call asks for nothing but what the kernel computes, from plain tensors on the CPU."""
    if given.keys() - _ARGUMENTS - {*_UNSERVED_OUTPUTS} or any(map(option, _UNSERVED_OUTPUTS)):
        return False
    if ("input_ids" in given) == ("inputs_embeds" in given) or option("is_causal") is False:
        return False
    dimensions = {"input_ids": 2, "inputs_embeds": 3, "attention_mask": 2, "position_ids": 2}
    return all(is_plain_input(given[name], count) for name, count in dimensions.items() if name in given)


def _run(
    model: Any,
    decoder: DescribedModel,
    given: dict[str, Any],
    cache: DynamicCache | None,
    listeners: dict[Block, int],
    wants_logits: bool,
) -> dict[str, Any] | None:
    """Run the layers, and return the output's fields. If it returns None, the cache is as it was."""
    stack, mask, position_ids = decoder.stack, given.get("attention_mask"), given.get("position_ids")
    inputs = given["input_ids"] if "input_ids" in given else given["inputs_embeds"]
    (batch, length), past = inputs.shape[:2], 0 if cache is None else cache.get_seq_length()
    if mask is not None and mask.shape != (batch, past + length):
        return None
    if position_ids is not None:
        may_be_packed = mask is None and cache is None  # then a jump in the positions starts a new sequence
        if position_ids.shape not in ((1, length), (batch, length)):
            return None
        if may_be_packed and (position_ids.diff() != 1).any():
            return None
    replayed: list[Any] = [script.route for script in map(script_of, decoder.blocks) if script]
    if replayed and (
        len(replayed) < len(decoder.blocks) or not all(_fits(r, batch, length) for r in replayed)
    ):
        return None
    appender = None
    if cache is not None:
        appender = kv_cache.Appender.reserve(cache, stack, batch, length, decoder.cache_dtype)
        if appender is None:
            return None

    x = model.embed_tokens(inputs) if "input_ids" in given else inputs
    if not is_plain_input(x, 3) or (x.shape, x.dtype) != ((batch, length, decoder.d_model), decoder.dtype):
        return None
    if (positions := _positions(model, decoder, x, past, position_ids, mask)) is None:
        return None
    hidden, choices = _first_state(model, x), None
    if listeners or replayed or wants_logits:
        dictated = torch.stack([route.experts for route in replayed]) if replayed else None
        choices = stack.new_choices(batch * length, dictated)
    stack.run(hidden, positions, appender.described if appender else decoder.cache_dtype, choices)
    if appender:
        appender.commit()
    fields: dict[str, Any] = {"last_hidden_state": hidden.to(x.dtype)}
    if choices and listeners:
        captured(x, choices, listeners).publish(model)
    if choices and wants_logits:
        logits_dtype = torch.float32 if decoder.family.has_float32_logits else x.dtype
        fields["router_logits"] = choices.logits.to(logits_dtype).unbind()
    return fields


def _fits(route: Route | None, batch: int, length: int) -> bool:
    """Whether the kernel can take a route as it is. The blocks see to any other, and to its errors."""
    if route is None or route.experts is None or route.dropped is not None:
        return False
    return route.experts.is_cpu and route.experts.shape[:-1] == (batch, length)


def _first_state(model: nn.Module, embeddings: Tensor) -> Tensor:
    """Return the first layer's input, as a new float32 tensor."""
    return (embeddings.float() * vars(model).get("embedding_multiplier", 1)).contiguous()


def _positions(
    model: Any,
    decoder: DescribedModel,
    x: Tensor,
    past: int,
    position_ids: Tensor | None,
    mask: Tensor | None,
) -> Positions | None:
    if position_ids is None:
        position_ids = torch.arange(past, past + x.shape[1], device="cpu")[None]
    cos, sin = model.rotary_emb(x, position_ids)
    pairs = cos.shape[-1] // (2 if decoder.family.repeats_angles else 1)
    fits = (
        cos.shape == sin.shape and cos.shape[:-1] == position_ids.shape and 2 * pairs <= decoder.stack.d_head
    )
    if not (fits and cos.is_cpu and sin.is_cpu):
        return None
    return Positions(past, cos[..., :pairs], sin[..., :pairs], None if mask is None else mask.bool())
