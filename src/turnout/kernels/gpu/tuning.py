"""Candidate block sizes for the Triton GEMMs, and autotuned launches.

The candidates of one list add in the same order, so which of them wins should change no bit of the result.
They were chosen from the compiler's output, and have not been timed.
"""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

import torch
import triton

from turnout.kernels.gpu.blocks import INTERPRETED

LOWEST_TILE = 16
_FULL_GRID = 512  # programs. With fewer, multiprocessors stand idle and smaller blocks win.
_WORTH_TUNING = 1 << 16  # weights in one matrix. Below that the launch takes longer than the GEMM.
_SIZES = ("width", "depth", "d_model", "d_hidden", "left_width", "right_width")
_TUNING_KEYS = (*_SIZES, "depth_stride", "ACTIVATION", "FORMAT", "TRANSPOSED", "PRECISION")


class Blocks(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    registers: int | None = None  # a limit, so that two programs share a multiprocessor

    def config(self) -> triton.Config:
        sizes = {"ROWS": self.rows, "COLUMNS": self.columns, "DEPTH": self.depth}
        return triton.Config(sizes, num_warps=self.warps, num_stages=self.stages, maxnreg=self.registers)


# Keyed by (bytes of a value, height of a tile). The first of each fits any GPU since Ampere.
Candidates = Mapping[tuple[int, int], tuple[Blocks, ...]]

GEMM: Candidates = {
    (2, 16): (Blocks(16, 64, 128, 4, 3), Blocks(16, 32, 256, 4, 3), Blocks(16, 128, 64, 4, 4)),
    (2, 64): (Blocks(64, 128, 64, 4, 3), Blocks(64, 128, 64, 4, 5), Blocks(64, 64, 128, 4, 3)),
    (2, 128): (Blocks(128, 128, 64, 8, 3), Blocks(128, 256, 64, 8, 3), Blocks(128, 256, 64, 8, 4)),
    (4, 16): (Blocks(16, 64, 32, 4, 3),),
    (4, 64): (Blocks(64, 64, 32, 4, 3),),
}
# This GEMM also sums along its columns, so the candidates of a list share their columns and warps.
GEMM_WITH_SUMS: Candidates = {
    (2, 16): (Blocks(16, 64, 128, 4, 3),),
    (2, 64): (Blocks(64, 64, 64, 4, 3), Blocks(64, 64, 128, 4, 3)),
    (2, 128): (
        Blocks(128, 128, 64, 8, 3),
        Blocks(128, 128, 64, 8, 3, registers=128),
        Blocks(128, 128, 64, 8, 5),
    ),
    (4, 16): (Blocks(16, 64, 32, 4, 3),),
    (4, 64): (Blocks(64, 64, 32, 4, 3),),
}
# The rows are the result's, and the depth runs over pairs. A gather's indices take half the stages.
GEMM_TN: Candidates = {
    (2, 16): (Blocks(64, 128, 16, 4, 1), Blocks(128, 128, 16, 8, 1)),
    (2, 64): (Blocks(64, 128, 32, 4, 3), Blocks(128, 128, 32, 8, 3)),
    (2, 128): (
        Blocks(64, 64, 64, 4, 5),
        Blocks(128, 128, 64, 8, 5),
        Blocks(128, 256, 64, 8, 5),
        Blocks(128, 256, 64, 8, 7),
    ),
    (4, 16): (Blocks(64, 64, 16, 4, 1),),
    (4, 64): (Blocks(64, 64, 32, 4, 3),),
}
GEMM_PACKED: Candidates = {
    (2, 16): (Blocks(16, 32, 256, 4, 2), Blocks(16, 64, 128, 4, 2)),
    (2, 64): (Blocks(64, 64, 128, 4, 2),),
    (2, 128): (Blocks(128, 128, 64, 8, 2),),
    (4, 16): (Blocks(16, 64, 32, 4, 2),),
    (4, 64): (Blocks(64, 64, 32, 4, 2),),
}


def cdiv(count: int, size: int) -> int:
    """Divide and round up. Triton's own takes microseconds, which add up while decoding."""
    return -(-count // size)


def tile_height(pairs: int, num_experts: int, dtype: torch.dtype) -> int:
    """Choose the number of rows per GEMM tile. Autotuning runs once per height, not per token count."""
    if pairs <= 12 * num_experts:
        return LOWEST_TILE
    return 64 if pairs <= 96 * num_experts or dtype.itemsize > 2 else 128


def launch(
    kernel: triton.JITFunction,
    candidates: tuple[Blocks, ...],
    weights_per_expert: int,
    programs: Callable[[Mapping[str, int]], int],
    **arguments: Any,
) -> None:
    is_full = programs({"ROWS": candidates[0].rows, "COLUMNS": candidates[0].columns}) >= _FULL_GRID
    tuned = _tuned(kernel, _worth_trying(candidates, weights_per_expert), is_full)
    # As in torch, float32 is exact unless the user allows TF32.
    precision = "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"
    tuned[lambda sizes: (programs(sizes),)](**arguments, PRECISION=precision)


def _worth_trying(candidates: tuple[Blocks, ...], weights_per_expert: int) -> tuple[Blocks, ...]:
    return candidates[:1] if INTERPRETED or weights_per_expert < _WORTH_TUNING else candidates


@cache
def _tuned(
    kernel: triton.JITFunction, candidates: tuple[Blocks, ...], is_full: bool
) -> triton.runtime.Autotuner:
    """Wrap the kernel in an autotuner. `is_full` is only a cache key, so small grids are tuned separately."""
    key = [name for name in kernel.arg_names if name in _TUNING_KEYS]
    return triton.autotune([blocks.config() for blocks in candidates], key)(kernel)
