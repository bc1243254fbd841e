"""Sorts the (token, expert) pairs by expert and cuts them into tiles, without waiting for the device.

A slot indexes the flattened choices, and a row the sorted pairs. The sort is stable, and omits empty slots.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from turnout.kernels.gpu.blocks import store_tiles
from turnout.kernels.gpu.tuning import LOWEST_TILE, cdiv, tile_height

_FEW_SLOTS = 1024
_MOST_SLOTS = 1 << 29  # rows and tiles are numbered in 32 bits
_CHUNK = tl.constexpr(64)


class Tiles(NamedTuple):
    """A table of GEMM tiles, each up to `height` rows of one expert. Spare, empty ones avoid a host sync."""

    table: Tensor  # [tiles, 3]: the expert, the first row, and the end of the expert's rows
    height: int


class Pairs(NamedTuple):
    tokens: Tensor  # of each row
    slots: Tensor  # of each row
    rows: Tensor  # of each slot, or -1
    ends: Tensor  # of each expert's rows
    tiles: Tiles


def sort_pairs(experts: Tensor, num_experts: int, dtype: torch.dtype) -> Pairs:
    count = experts.numel()
    if count > _MOST_SLOTS:
        raise ValueError(f"the triton back end takes at most {_MOST_SLOTS:,} choices a call, not {count:,}")
    experts = experts.contiguous()
    # With taller tiles, a table that has an entry for every slot would be nearly empty.
    if count <= _FEW_SLOTS and tile_height(count, num_experts, dtype) == LOWEST_TILE:
        return sort_few_pairs(experts, num_experts)
    return sort_many_pairs(experts, num_experts, dtype)


def sort_many_pairs(experts: Tensor, num_experts: int, dtype: torch.dtype) -> Pairs:
    """Sort the pairs by a counting sort, with no atomics."""
    count, top_k = experts.numel(), experts.shape[1]
    chunks = cdiv(count, _CHUNK.value)
    counts = experts.new_zeros(num_experts * chunks, dtype=torch.int32)
    _count[(chunks,)](experts, counts, count, num_experts, sanitize_overflow=False)
    totals = counts.cumsum(0, dtype=torch.int32)
    indices = _new_indices(experts)
    _place[(chunks,)](experts, totals, *indices, count, num_experts, top_k)
    ends = totals[chunks - 1 :: chunks].clone(memory_format=torch.contiguous_format)
    return Pairs(*indices, ends, cut_into_tiles(ends, count, dtype))


def sort_few_pairs(experts: Tensor, num_experts: int) -> Pairs:
    """Sort the pairs in one launch, for decoding, by comparing every slot with every other."""
    count, top_k = experts.numel(), experts.shape[1]
    indices = _new_indices(experts)
    ends, table = (experts.new_empty(shape, dtype=torch.int32) for shape in ((num_experts,), (count, 3)))
    _place_few[(cdiv(max(count, num_experts), _CHUNK.value),)](
        experts, *indices, ends, table, count, num_experts, top_k, LOWEST_TILE, sanitize_overflow=False
    )
    return Pairs(*indices, ends, Tiles(table, LOWEST_TILE))


def cut_into_tiles(ends: Tensor, rows: int, dtype: torch.dtype) -> Tiles:
    height = tile_height(rows, len(ends), dtype)
    table = ends.new_empty(rows // height + len(ends), 3)
    _cut[(len(ends),)](ends, table, len(table), height)
    return Tiles(table, height)


def _new_indices(experts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    tokens, slots, rows = (experts.new_empty(experts.numel(), dtype=torch.int32) for _ in range(3))
    return tokens, slots, rows


@triton.jit
def _choices(
    experts: tl.tensor, chunk: tl.tensor, count: tl.tensor, num_experts: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Load a chunk's slots and their experts. An empty slot gets `num_experts`, and so sorts last."""
    slots = chunk * _CHUNK + tl.arange(0, _CHUNK)
    chosen = tl.load(experts + slots, slots < count, other=-1)
    tl.device_assert((chosen >= -1) & (chosen < num_experts), "an expert number is out of range")
    return slots, tl.where((chosen >= 0) & (chosen < num_experts), chosen, num_experts).to(tl.int32)


@triton.jit
def _count_same(
    slots: tl.tensor, chosen: tl.tensor, other_slots: tl.tensor, others: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """For each slot, count the `other_slots` with the same expert: all of them, and the earlier ones."""
    same = (chosen[:, None] == others[None, :]).to(tl.int32)
    return tl.sum(same, 1), tl.sum(tl.where(other_slots[None, :] < slots[:, None], same, 0), 1)


@triton.jit
def _store_indices(
    tokens: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    slot: tl.tensor,
    row: tl.tensor,
    is_pair: tl.tensor,
    count: tl.tensor,
    top_k: tl.tensor,
) -> None:
    tl.store(tokens + row, slot // top_k, is_pair)
    tl.store(slots + row, slot, is_pair)
    tl.store(rows + slot, tl.where(is_pair, row, -1), slot < count)


# `debug` keeps the assertion. The number of tokens must not cause another compilation.
@triton.jit(debug=True, do_not_specialize=["count", "num_experts"])
def _count(experts: tl.tensor, counts: tl.tensor, count: tl.tensor, num_experts: tl.tensor) -> None:
    slot, chosen = _choices(experts, tl.program_id(0), count, num_experts)
    same, earlier = _count_same(slot, chosen, slot, chosen)
    cell = chosen.to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    tl.store(counts + cell, same, (chosen < num_experts) & (earlier == 0))


@triton.jit(do_not_specialize=["count", "num_experts", "top_k"])
def _place(
    experts: tl.tensor,
    totals: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    num_experts: tl.tensor,
    top_k: tl.tensor,
) -> None:
    slot, chosen = _choices(experts, tl.program_id(0), count, num_experts)
    same, earlier = _count_same(slot, chosen, slot, chosen)
    is_pair = chosen < num_experts
    end = tl.load(totals + chosen.to(tl.int64) * tl.num_programs(0) + tl.program_id(0), is_pair, other=0)
    _store_indices(tokens, slots, rows, slot, end - same + earlier, is_pair, count, top_k)


@triton.jit(debug=True, do_not_specialize=["count", "num_experts", "top_k"])
def _place_few(
    experts: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    ends: tl.tensor,
    tiles: tl.tensor,
    count: tl.tensor,
    num_experts: tl.tensor,
    top_k: tl.tensor,
    HEIGHT: tl.constexpr,
) -> None:
    slot, chosen = _choices(experts, tl.program_id(0), count, num_experts)
    start = tl.full((_CHUNK,), 0, tl.int32)
    same, earlier, expert_end = start, start, start
    expert = tl.program_id(0) * _CHUNK + tl.arange(0, _CHUNK)
    for chunk in range((count + _CHUNK - 1) // _CHUNK):
        other_slots, others = _choices(experts, chunk, count, num_experts)
        more_same, more_earlier = _count_same(slot, chosen, other_slots, others)
        same, earlier = same + more_same, earlier + more_earlier
        start += tl.sum((others[None, :] < chosen[:, None]).to(tl.int32), 1)
        expert_end += tl.sum((others[None, :] <= expert[:, None]).to(tl.int32), 1)
    tl.store(ends + expert, expert_end, expert < num_experts)
    row, is_pair = start + earlier, chosen < num_experts
    _store_indices(tokens, slots, rows, slot, row, is_pair, count, top_k)
    # Every row has an entry, which is empty unless a tile begins there.
    end = tl.where(is_pair & (earlier % HEIGHT == 0), start + same, 0)
    store_tiles(tiles, row, chosen, row, end, slot < count)


@triton.jit(do_not_specialize=["count"])
def _cut(ends: tl.tensor, tiles: tl.tensor, count: tl.tensor, HEIGHT: tl.constexpr) -> None:
    """Fill the tile table. Expert e's first tile is start // HEIGHT + e, which needs no prefix sum."""
    expert = tl.program_id(0)
    start, end = tl.load(ends + expert - 1, expert > 0, other=0), tl.load(ends + expert)
    first = start // HEIGHT + expert
    stop = tl.where(expert == tl.num_programs(0) - 1, count, end // HEIGHT + expert + 1)
    for done in range(first, stop, _CHUNK):
        tile = done + tl.arange(0, _CHUNK)
        store_tiles(tiles, tile, expert, start + (tile - first) * HEIGHT, end, tile < stop)
