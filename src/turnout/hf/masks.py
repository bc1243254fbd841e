"""Finds the padding in a transformers call, from its attention mask and the rows that have finished."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from jaxtyping import Bool, Int64
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, create_mask
from transformers import StoppingCriteriaList

from turnout.hf.internals import report_stopping
from turnout.observe.masks import MaskHook, columns_of_call

IGNORED_LABEL = -100


class FinishedRows:
    """Tracks the rows that `generate` has finished: it feeds them padding, but its mask marks that as real.

    Only its stopping criteria know which rows those are, and it offers no hook on them.
    """

    def __init__(self, generators: Sequence[Any]) -> None:
        self._generators = generators
        self.rows: Tensor | None = None  # for the next call alone

    def attach(self, stack: ExitStack) -> None:
        for model in self._generators:
            report_stopping(model, self._criteria, stack)

    def _criteria(self, make: Callable[..., Any], generation_config: Any, *args: Any, **kwargs: Any) -> Any:
        criteria = make(generation_config, *args, **kwargs)
        pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        # Beam search asks about candidates, and not about rows.
        return _Reporting(criteria, self) if pads and (generation_config.num_beams or 1) == 1 else criteria


class _Reporting(StoppingCriteriaList):
    def __init__(self, criteria: Any, finished: FinishedRows) -> None:
        super().__init__(criteria)
        self._criteria, self._finished = criteria, finished
        self._so_far: Tensor | bool = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        done = self._criteria(*args, **kwargs)
        rows = self._so_far = done | self._so_far
        self._finished.rows = rows & ~rows.all()  # once all have finished, the next call is not ours
        return done


class TransformersMaskHook(MaskHook):
    """A `MaskHook` that also reads transformers' other mask forms, labels and finished rows of `generate`.

    `caller` is the encoder-decoder model whose decoder this is. Its labels may be all that marks the padding.
    """

    def __init__(self, model: nn.Module, finished: FinishedRows, caller: nn.Module | None = None) -> None:
        super().__init__(model, [])
        self._finished, self._caller = finished, caller
        self._labelled: Tensor | None = None  # for the next call alone

    def attach(self, stack: ExitStack) -> None:
        super().attach(stack)
        if self._caller is not None:
            stack.callback(self._caller.register_forward_pre_hook(self._note_labels, with_kwargs=True).remove)

    def _note_labels(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        labels = kwargs.get("labels")
        # Labels that are ignored before the last one belong to real tokens, such as a prompt's.
        self._labelled = None
        if labels is not None:
            self._labelled = (labels != IGNORED_LABEL).flip(-1).cumsum(-1).flip(-1) > 0

    def mask_of(self, arguments: dict[str, Any], values: list[Any]) -> object:
        inputs = [arguments[key] for key in ("input_ids", "inputs_embeds") if arguments.get(key) is not None]
        mask, labelled, self._labelled = arguments.get("attention_mask"), self._labelled, None
        cache = arguments.get("cache", arguments.get("past_key_values"))  # its older name
        mask = _flat_mask(labelled if mask is None else mask, inputs, cache)
        mask = columns_of_call(mask, inputs)
        finished, self._finished.rows = self._finished.rows, None
        if finished is not None and inputs and len(finished) == len(inputs[0]):
            going = ~finished[:, None].expand(inputs[0].shape[:2])
            mask = mask.bool() & going.to(mask.device) if isinstance(mask, Tensor) else mask or going
        return mask


def _flat_mask(mask: Any, inputs: Sequence[Tensor], cache: Any) -> object:
    """Reduce a prepared mask, such as `generate`'s 4-D one for a static KV cache, to [batch, length]."""
    if not is_prepared(mask := full_attention_mask(mask)):
        return mask != 0 if isinstance(mask, Tensor) else mask  # in transformers, 0 is padding in any dtype
    rows, queries = inputs[0].shape[:2] if inputs else (mask.shape[0], mask.shape[2])
    keys, device = mask.shape[3], (mask if isinstance(mask, Tensor) else mask.kv_indices).device
    # A real token attends to itself. Its key follows the cached ones, or is among the last of a full window.
    cached = torch.as_tensor(keys if cache is None else cache.get_seq_length(), device=device)
    tokens = torch.arange(queries, device=device).expand(rows, -1)
    return attends(mask, tokens, tokens + cached.clamp(max=keys - queries))


def full_attention_mask(mask: Any) -> Any:
    """From a dict of masks by layer type, pick the one that hides least. Return any other mask as it is."""
    if not isinstance(mask, Mapping):
        return mask
    return mask.get("full_attention", next((one for one in mask.values() if one is not None), None))


def is_prepared(mask: object) -> bool:
    """Whether the mask is [batch, heads, queries, keys], as a tensor or as flex attention's `BlockMask`."""
    return isinstance(mask, (Tensor, BlockMask)) and len(mask.shape) == 4


def attends(
    mask: Tensor | BlockMask, queries: Int64[Tensor, "batch length"], keys: Int64[Tensor, "batch length"]
) -> Bool[Tensor, "batch length"]:
    """Whether a prepared mask lets each of these queries attend to the key beside it, in the first head."""
    batch, length = queries.shape
    rows = torch.arange(batch, device=queries.device).clamp(max=mask.shape[0] - 1)  # one row may serve all
    if isinstance(mask, BlockMask):

        def allows(row: Tensor, head: Tensor, place: Tensor, _: Tensor) -> Tensor:
            return mask.mask_mod(rows[row], head, queries[row, place], keys[row, place])

        return create_mask(allows, batch, 1, length, 1, queries.device)[:, 0, :, 0]
    values = mask[rows[:, None], 0, queries.clamp(max=mask.shape[2] - 1), keys]
    # An additive mask forbids with the lowest number of its dtype, or with one that softmax takes for it.
    return values > -1e3 if values.is_floating_point() else values.bool()
