"""Calling the kernel on a described MoE block, or on a stack of described decoder layers."""

import ctypes
from collections.abc import Sequence
from ctypes import addressof, sizeof
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int64
from torch import Tensor

from turnout._binding import DTYPE_CODES, check_status
from turnout._library import load_library
from turnout.native import structs
from turnout.native.describe import require
from turnout.native.structs import BLOCK, CACHE, ROUTES, STEP

_NO_ROUTES = ROUTES.pack(0, 0, 0, 0)
_STATE_BYTES = CACHE.size + ROUTES.size
# With more tokens each layer is a call of its own, because Python sees Ctrl-C only between calls.
_MOST_TOKENS_IN_ONE_CALL = 256


class Choices(NamedTuple):
    """Where the kernel writes the routing of some MoE layers, and the experts that they must take, if any."""

    logits: Float[Tensor, "layers tokens num_experts"]
    experts: Int64[Tensor, "layers tokens top_k"]
    gates: Float[Tensor, "layers tokens top_k"]
    dictated: Int64[Tensor, "layers tokens top_k"] | None

    @classmethod
    def empty(
        cls, layers: int, tokens: int, block: structs.FeedForward, dictated: Tensor | None
    ) -> "Choices":
        slots = (layers, tokens, block.router.top_k)
        return cls(
            torch.empty(layers, tokens, block.routed.count, dtype=torch.float32, device="cpu"),
            torch.empty(slots, dtype=torch.int64, device="cpu"),
            torch.empty(slots, dtype=torch.float32, device="cpu"),
            None if dictated is None else dictated.to("cpu", torch.int64).reshape(slots).contiguous(),
        )

    def packed(self) -> list[bytes]:
        """Build each layer's TurnoutRoutes."""
        layers = len(self.logits)
        addresses = [
            [0] * layers if t is None else range(t.data_ptr(), t.data_ptr() + t.nbytes, t.nbytes // layers)
            for t in (self.dictated, self.logits, self.experts, self.gates)
        ]
        return list(map(ROUTES.pack, *addresses))


def run_block(
    block: structs.FeedForward, x: Float[Tensor, "*tokens d_model"], choices: Choices | None
) -> Float[Tensor, "*tokens d_model"]:
    """Compute an MoE block in float32. The caller has checked that `x` is plain, on the CPU, and as wide."""
    rows, library = x.float().contiguous(), load_library()
    y, d_model = torch.empty_like(rows), x.shape[-1]
    sizes = (x.numel() // d_model, d_model, torch.get_num_threads())
    pointers = (library.parallel_for, addressof(block), rows.data_ptr(), y.data_ptr())
    routes = _NO_ROUTES if choices is None else choices.packed()[0]
    check_status(library.functions.turnout_block(BLOCK.pack(*sizes, *pointers, routes)))
    return y.to(x.dtype)


def describe_cache(
    keys: Float[Tensor, "batch kv_heads capacity d_head"],
    values: Float[Tensor, "batch kv_heads capacity d_head"],
    first: int = 0,
) -> bytes:
    """Build a TurnoutCache whose entry 0 is at position `first`. Both tensors have the same strides."""
    layout = (DTYPE_CODES[keys.dtype], *keys.stride()[:3], first, keys.shape[2])
    return CACHE.pack(keys.data_ptr(), values.data_ptr(), *layout)


@dataclass(frozen=True)
class Positions:
    """Where a step's tokens lie: after `past` others, with these RoPE angles and this padding mask."""

    past: int
    cos: Float[Tensor, "rows length pairs"]
    sin: Float[Tensor, "rows length pairs"]
    mask: Bool[Tensor, "batch all_tokens"] | None = None


class Stack:
    """The description of a decoder's layers, which is kept from step to step.

    Attributes:
        sparse: the numbers of the layers that have a router.
    """

    def __init__(self, layers: Sequence[structs.Layer], final_norm: structs.Norm | None) -> None:
        require(layers, "it has no layers")
        self.layers, self._final_norm = (structs.Layer * len(layers))(*layers), final_norm
        self.sparse = [number for number, layer in enumerate(layers) if layer.feed_forward.routed.count]
        blocks = [layers[number].feed_forward for number in self.sparse]
        routers = {(block.routed.count, block.router.top_k) for block in blocks}
        require(len(routers) <= 1, "its layers differ in their number of experts, or in their top-k")
        heads = {(layer.attention.kv_heads, layer.attention.d_head) for layer in layers}
        require(len(heads) == 1, "its layers differ in their attention heads")
        self.kv_heads, self.d_head = heads.pop()
        self.windows: list[int] = [layer.attention.window for layer in layers]

    def new_choices(self, tokens: int, dictated: Tensor | None = None) -> Choices:
        return Choices.empty(len(self.sparse), tokens, self.layers[self.sparse[0]].feed_forward, dictated)

    def run(
        self,
        hidden: Float[Tensor, "batch length d_model"],
        positions: Positions,
        caches: Sequence[bytes] | torch.dtype,
        choices: Choices | None = None,
        layers: range | None = None,
    ) -> None:
        """Pass contiguous float32 embeddings through the layers, in place.

        Args:
            caches: each layer's KV cache, or the dtype of a temporary one that all layers use in turn.
            layers: those to run. Number `len(self.layers)` is the final norm. By default all, and that.
        """
        batch, length, d_model = hidden.shape
        depth, library = len(self.layers), load_library()
        if isinstance(caches, torch.dtype):
            shared = hidden.new_empty((2, batch, self.kv_heads, length, self.d_head), dtype=caches)
            caches = [describe_cache(*shared)] * depth
        routes = dict(zip(self.sparse, choices.packed(), strict=True)) if choices else {}
        packed = b"".join(cache + routes.get(number, _NO_ROUTES) for number, cache in enumerate(caches))
        states = ctypes.create_string_buffer(packed, depth * _STATE_BYTES)
        cos, sin = (angles.float().contiguous() for angles in (positions.cos, positions.sin))
        mask = None if positions.mask is None else positions.mask.contiguous()
        arrays = (cos.data_ptr(), sin.data_ptr(), 0 if mask is None else mask.data_ptr(), hidden.data_ptr())

        layers = range(depth + 1) if layers is None else layers
        at_once = len(layers) if batch * length <= _MOST_TOKENS_IN_ONE_CALL else 1
        for first in layers[::at_once]:
            final_norm = self._final_norm if first + at_once > depth else None
            step = STEP.pack(
                *(batch, length, positions.past, d_model, min(at_once, depth - first)),
                *(cos.shape[2], len(cos) * length, torch.get_num_threads(), library.parallel_for),
                addressof(self.layers) + first * sizeof(structs.Layer),
                addressof(states) + first * _STATE_BYTES,
                0 if final_norm is None else addressof(final_norm),
                *arrays,
            )
            check_status(library.functions.turnout_step(step))
