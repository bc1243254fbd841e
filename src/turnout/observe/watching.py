"""`watch`: collect each layer's `Routing` while a block runs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from jaxtyping import Bool, Integer
from torch import Tensor, nn

from turnout._torch_internals import in_autograd_function, side_effects_in_checkpoints
from turnout.layer.tap import IN_FUNCTION, REPEAT
from turnout.observe.layers import WatchedLayer, find_layers, unwrapped
from turnout.observe.masks import MaskHook, ModelCall, check_attention_mask, sequence_numbers, without_padding
from turnout.observe.routes import Routes
from turnout.observe.steps import Pass, StepJoiner
from turnout.observe.tally import layer_record, measure_detail, tally
from turnout.record.layer import Detail
from turnout.record.record import Record, Stage
from turnout.routing.routing import NO_EXPERT, Routing, with_padding


class Seen:
    """The routings that one `watch` collected. It can be read inside the block and after it."""

    def __init__(self, layers: list[WatchedLayer], mask: Tensor | None, sequence_ids: Tensor | None) -> None:
        self._layers = layers
        # Copies, because they are read later and callers reuse their buffers.
        self._mask, self._sequence_ids = (None if t is None else t.clone() for t in (mask, sequence_ids))
        # The real tokens of a batch whose attention mask may not show them. Passes of other shapes ignore it.
        self._unpadded: Tensor | None = None
        # For each layer: its passes so far, how far its tap has been read, and the model's last call.
        self._log: list[list[Pass]] = [[] for _ in layers]
        self._heads = [layer.tap.head for layer in layers]
        self._calls = [ModelCall(None) for _ in layers]
        self._under_no_grad = not torch.is_grad_enabled() and not in_autograd_function()
        self._stage: Stage | None = None

    @property
    def routings(self) -> dict[str, list[Routing]]:
        """Each layer's name, and its `Routing` in every pass, oldest first."""
        return {layer.name: routings for layer, routings in self._routings(join_steps=False)}

    def record(self, *, detail: bool = False) -> Record:
        """Sum the routing statistics of every pass in this process.

        `detail` adds statistics on near-tied expert scores, and on the balance within each sequence.
        """
        layers = []
        for layer, routings in self._routings(join_steps=not detail):
            sums = tally(routings, layer.num_experts, torch.device("cpu")).tolist()
            extra = sum(map(self._detail, routings), Detail()) if detail else None
            layers.append(layer_record(layer.name, layer, sums, detail=extra))
        return Record(stage=self._stage or self._present_stage(), layers=layers)

    def routes(self) -> Routes:
        """Return each token's experts, for `replay`. Passes are concatenated along the sequence dimension."""
        experts, dropped = {}, {}
        for layer, passes in self._routings(join_steps=True):
            if not passes:
                continue
            name = layer.name
            if len({routing.experts.shape[:-2] for routing in passes}) > 1:
                raise ValueError(f"layer {name!r} ran on batches of different sizes: watch each batch alone")
            if any(routing.experts.dim() == 2 and len(routing.experts) > 1 for routing in passes[1:]):
                raise ValueError(
                    f"layer {name!r} saw flat tokens in several passes, so their order is unknown: "
                    "give it [batch, length, d_model]"
                )
            experts[name] = torch.cat([torch.atleast_2d(routing.experts) for routing in passes], -2)
            if any(routing.dropped is not None for routing in passes):
                kept = torch.cat([torch.atleast_2d(routing.kept_experts) for routing in passes], -2)
                dropped[name] = kept != experts[name]
        return Routes(experts, dropped)

    def _routings(self, *, join_steps: bool) -> Iterator[tuple[WatchedLayer, list[Routing]]]:
        """Read one layer at a time. With `join_steps`, consecutive decoding steps may come as one pass."""
        # A mask that was given describes the tokens of a single pass.
        join_steps, join = join_steps and self._mask is None and self._unpadded is None, StepJoiner()
        for layer, passes in zip(self._layers, self._passes(), strict=True):
            yield layer, [self._read(layer, run).routing for run in (join(passes) if join_steps else passes)]

    def _detail(self, routing: Routing) -> Detail:
        knows_sequences = self._sequence_ids is not None or routing.experts.dim() > 2
        sequences = sequence_numbers(routing, self._sequence_ids) if knows_sequences else None
        return measure_detail(routing, sequences)

    def _present_stage(self) -> Stage:
        return "training" if self._layers and self._layers[0].module.training else "evaluation"

    def _catch_up(self) -> None:
        """Log what the layers have published since the last call, in time proportional to that alone."""
        news: dict[tuple[int, int], tuple[list[Pass], ModelCall]] = {}  # layers may share their entries
        heads = [layer.tap.head for layer in self._layers]
        for index, head in enumerate(self._heads):
            if (key := (id(head), id(heads[index]))) not in news:
                entries = self._layers[index].tap.entries_since(head)
                news[key] = self._as_passes(entries, self._calls[index])
            passes, self._calls[index] = news[key]
            self._log[index] += passes
        self._heads = heads if self._heads else []

    def _as_passes(self, entries: list[Any], call: ModelCall) -> tuple[list[Pass], ModelCall]:
        """Give each pass the mask of the model's call before it. Also return the last call."""
        passes = []
        for entry in entries:
            if isinstance(entry, ModelCall):
                call = entry
                continue
            routing, has_grad, kind, is_training = entry
            if kind != REPEAT:
                is_reentrant = bool(kind == IN_FUNCTION) and not (call.under_no_grad or self._under_no_grad)
                no_grad, node = not (has_grad or is_reentrant), routing.gates.grad_fn
                passes.append(Pass(routing, call.attention_mask, is_training, has_grad, no_grad, node))
        return passes, call

    def _finish(self) -> None:
        self._catch_up()
        self._heads, self._stage = [], self._present_stage()

    def _passes(self) -> list[list[Pass]]:
        """List each layer's passes, not yet read."""
        self._catch_up()
        if self._layers and not any(self._log):
            raise RuntimeError("watch saw no MoE layer run: call the watched model inside the `with` block")
        return self._log

    def _read(self, layer: WatchedLayer, run: Pass) -> Pass:
        # Masks are applied here and not as layers run, where activation checkpointing would count them.
        routing = run.routing if layer.read is None else layer.read(run.routing)
        if self._mask is not None:
            routing = without_padding(routing, self._mask, "the mask")
        elif run.attention_mask is not None and routing.mask is None:  # a layer's own mask knows better
            routing = without_padding(routing, check_attention_mask(run.attention_mask), "the attention_mask")
        if self._unpadded is not None and self._unpadded.shape == routing.experts.shape[:-1]:
            routing = without_padding(routing, self._unpadded, "the batch")
        if routing.replayed and routing.top_k == layer.top_k:  # expert choice leaves real tokens empty
            routing = with_padding(routing, (routing.experts != NO_EXPERT).any(-1))
        return run._replace(routing=routing)


@contextmanager
def watch(
    model: nn.Module,
    mask: Bool[Tensor, "*tokens"] | None = None,
    sequence_ids: Integer[Tensor, "*tokens"] | None = None,
    *,
    allow_dense: bool = False,
) -> Iterator[Seen]:
    """Collect the routing of every MoE layer in `model`, Turnout's or transformers', during the block.

    Passes that activation checkpointing repeats are ignored, so backward may run inside the block
    or after it. Every pass is kept until the result is dropped: to stream, watch each batch and
    add up the records.

    Args:
        mask: True for real tokens, for a model that does not pass a mask to its layers. By default
            it is each call's `attention_mask`, if the model is called with that argument.
        sequence_ids: which tokens of a packed row belong together, for a per-sequence loss.
        allow_dense: accept a model with no MoE layer, such as a baseline. Its record has no layers.
    """
    if mask is not None and mask.is_floating_point():
        raise TypeError(f"mask must be torch.bool, True for real tokens, got {mask.dtype}")
    layers = find_layers(model, allow_dense=allow_dense)
    seen = Seen(layers, mask, sequence_ids)
    with ExitStack() as stack:
        stack.enter_context(side_effects_in_checkpoints())
        for layer in layers:
            layer.tap.open()
            stack.callback(layer.tap.close)
        stack.callback(seen._finish)
        # Also with a mask, because code that is compiled now would never see a later hook.
        if unmasked := [layer.tap for layer in layers if not layer.hooks_bring_mask]:
            MaskHook(unwrapped(model), unmasked).attach(stack)
        for hooks in dict.fromkeys(hooks for layer in layers for hooks in layer.hooks):
            hooks.attach(stack)
        yield seen
