"""GPTQ (Frantar et al. 2022, arXiv:2210.17323) to int4 and GGUF types, in the form that needs no inverse.

Each weight is rounded so as to make up for the errors of those before it. That minimises the error of
the outputs on the calibration inputs, tr((W − Q)·H·(W − Q)ᵀ) with the Hessian H = Σ x·xᵀ.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from jaxtyping import Float, UInt8
from torch import Tensor

from turnout.compress.saliency import visit
from turnout.formats.fp8 import BLOCK
from turnout.formats.gguf_packing import GRIDS, Scales
from turnout.formats.integers import INT4_RANGE, int4_bytes, int4_scales
from turnout.formats.quantized import PackedWeights, QuantizedTensor
from turnout.observe.banks import Bank

_VALUES_AT_ONCE = 1 << 23
# An expert sees few tokens. Its H is shrunk towards a prior, worth this many tokens for each input.
_PRIOR_TOKENS = 1.0
_DAMPING = 0.02
_LARGEST_NORM = 3.0  # of a token, as a multiple of the median token's


@torch.no_grad()
def rounded_experts(bank: Bank, x: Tensor, experts: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
    """Quantise the experts' `w_in` and `w_out` to int4."""
    packed_in, packed_out = [], []
    for chunk, hessians_in, hessians_out in expert_hessians(bank, x, experts, gates):
        packed_in.append(_gptq(bank.w_in[chunk], hessians_in))
        packed_out.append(_gptq(bank.w_out[chunk], hessians_out))
    return _as_int4(bank.w_in, torch.cat(packed_in)), _as_int4(bank.w_out, torch.cat(packed_out))


def expert_hessians(
    bank: Bank, x: Tensor, experts: Tensor, gates: Tensor
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield a few experts at a time, with the Hessians of both inputs. A token weighs its gate squared."""
    layer_hessian = _shrunk_to_diagonal(_hessian(x.float()) / max(len(x), 1), len(x))
    at_once = max(1, _VALUES_AT_ONCE // (bank.w_in.shape[2] * max(bank.w_in.shape[1:])))
    for first in range(0, len(bank.w_in), at_once):
        chunk, hessians_in, hessians_out = slice(first, first + at_once), [], []
        for expert in range(len(bank.w_in))[chunk]:
            seen = visit(bank, expert, x, experts, gates)
            weights = seen.gates.square().clamp(min=1e-12)
            # The effective sample size: how many equally weighted tokens would give as steady an estimate.
            tokens = float(weights.sum().square() / weights.square().sum()) if len(weights) else 0.0
            roots = (weights / weights.sum()).sqrt()[:, None]
            hessians_in.append(_hessian(seen.x, roots).lerp_(layer_hessian, _prior_share(x.shape[1], tokens)))
            hessians_out.append(_shrunk_to_diagonal(_hessian(seen.hidden, roots), tokens))
        yield chunk, torch.stack(hessians_in), torch.stack(hessians_out)


def dense_hessian(x: Float[Tensor, "tokens inputs"]) -> Float[Tensor, "1 inputs inputs"]:
    return _shrunk_to_diagonal(_hessian(x.float()), len(x))[None]


@torch.no_grad()
def rounded_matrix(weight: Float[Tensor, "outputs inputs"], x: Float[Tensor, "tokens inputs"]) -> Tensor:
    rows, hessian = weight.split(max(1, _VALUES_AT_ONCE // weight.shape[1])), dense_hessian(x)
    return _as_int4(weight, torch.cat([_gptq(some[None], hessian)[0] for some in rows]))


@torch.no_grad()
def rounded_to_gguf(
    weights: Float[Tensor, "matrices outputs inputs"],
    factor: Float[Tensor, "matrices inputs inputs"] | None,
    format: str,
) -> UInt8[Tensor, "matrices outputs bytes"]:
    """Quantise to a GGUF type, given each Hessian's `lower_factor`. With None it rounds to nearest."""
    grid, work, blocks = GRIDS[format], _by_input(weights), []
    for first in range(0, work.shape[1], grid.block):
        wanted, block_factor = _wanted(work, factor, first, grid.block)
        units, codes, groups = grid.units(wanted) if grid.multiples else None, [], []
        errors = wanted.clone() if factor is not None else wanted
        for start in range(0, grid.block, grid.group):
            group, group_factor = _wanted(errors, block_factor, start, grid.group)
            groups.append(scales := grid.fit(group, _importance(group, group_factor), units))
            if group_factor is None:
                codes.append(grid.round(group, scales))
                continue
            codes.append(_round_in_turn((group + scales.minimum) / scales.scale, group_factor, grid.codes))
            errors[:, start : start + grid.group] -= codes[-1] * scales.scale - scales.minimum
        work[:, first : first + grid.block] += errors - wanted
        by_group = Scales(*(torch.cat(part, 1) for part in zip(*groups, strict=True)))
        blocks.append(grid.pack(torch.cat(codes, 1), by_group, units))
    return torch.cat(blocks, -1)


def _as_int4(weights: Tensor, packed: Tensor) -> Tensor:
    return QuantizedTensor(packed, "int4", weights.shape[-1], weights.dtype)


def _hessian(rows: Tensor, roots: Tensor | float = 1.0) -> Tensor:
    """Compute the Hessian Σ x·xᵀ, clipping input norms: outliers, up to 1,000× larger, would ruin the fit."""
    norms = rows.norm(dim=1, keepdim=True)
    largest = _LARGEST_NORM * norms[norms > 0].median().nan_to_num(1)
    rows = rows * (roots * largest / norms.clamp(min=largest))
    return rows.T @ rows


def _prior_share(inputs: int, tokens: float) -> float:
    return _PRIOR_TOKENS * inputs / (_PRIOR_TOKENS * inputs + tokens)


def _shrunk_to_diagonal(hessian: Tensor, tokens: float) -> Tensor:
    diagonal = hessian.diagonal()
    return hessian.lerp((diagonal + diagonal.median()).div(2).diag(), _prior_share(len(hessian), tokens))


def _gptq(
    weights: Float[Tensor, "matrices outputs inputs"], hessian: Float[Tensor, "matrices inputs inputs"]
) -> UInt8[Tensor, "matrices outputs bytes"]:
    padding = -weights.shape[2] % BLOCK
    work = F.pad(_by_input(weights), (0, 0, 0, padding))
    factor = lower_factor(F.pad(hessian, (0, padding, 0, padding)))
    codes, all_scales = torch.empty_like(work), []
    for first in range(0, work.shape[1], BLOCK):
        group = slice(first, first + BLOCK)
        wanted, group_factor = _wanted(work, factor, first, BLOCK)
        assert group_factor is not None
        scales = int4_scales(wanted, 1, _importance(wanted, group_factor))
        codes[:, group] = _round_in_turn(wanted / scales.where(scales != 0, 1), group_factor, INT4_RANGE)
        work[:, group] -= codes[:, group] * scales
        all_scales.append(scales)
    return int4_bytes(codes.mT.unflatten(2, (-1, BLOCK)), torch.cat(all_scales, 1).mT)


def _by_input(weights: Tensor) -> Float[Tensor, "matrices inputs outputs"]:
    """Copy the weights with a row for each input, so that each step works on whole rows."""
    plain = weights.dequantize() if isinstance(weights, PackedWeights) else weights
    work = plain.mT.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    if not all(extreme.isfinite() for extreme in work.aminmax()):
        raise ValueError("weights that are not finite cannot be quantised")
    return work


def _wanted(work: Tensor, factor: Tensor | None, first: int, count: int) -> tuple[Tensor, Tensor | None]:
    """Find where the next `count` inputs' weights would best lie, and their own block of the factor.

    The rows of `work` before `first` hold the errors so far, and the others hold weights.
    """
    rows = slice(first, first + count)
    if factor is None:
        return work[:, rows], None
    block, carried = factor[:, rows, rows], factor[:, rows, :first] @ work[:, :first]
    identity = torch.eye(count, device=work.device)
    inverse = torch.linalg.solve_triangular(block, identity, upper=False)  # a GEMM is faster than a solve
    return torch.baddbmm(work[:, rows], inverse, carried), block


def _importance(group: Tensor, factor: Tensor | None) -> Tensor:
    return torch.ones_like(group[..., :1]) if factor is None else factor.diagonal(0, 1, 2).square()[..., None]


def _round_in_turn(wanted: Tensor, factor: Tensor, limits: tuple[int, int]) -> Tensor:
    """Round a group's rows, given in steps of their scale, each making up for the errors of those before."""
    feedback = factor / factor.diagonal(0, 1, 2)[..., None]
    codes, errors = [], torch.zeros_like(wanted)
    for row in range(wanted.shape[1]):
        at = slice(row, row + 1)
        codes.append(
            torch.baddbmm(wanted[:, at], feedback[:, at, :row], errors[:, :row]).round_().clamp_(*limits)
        )
        torch.sub(wanted[:, at], codes[-1], out=errors[:, at])
    return torch.cat(codes, 1)


def lower_factor(hessian: Tensor) -> Tensor:
    """Damp H and factor it as LᵀL, so that row j of L·(W − Q)ᵀ depends on the inputs up to j alone."""
    diagonal = hessian.diagonal(dim1=1, dim2=2)
    typical = diagonal.median(1, keepdim=True).values.maximum(1e-4 * diagonal.mean(1, keepdim=True))
    typical = typical.where(typical > 0, 1)
    damped = (hessian + (_DAMPING * (diagonal + typical) / 2).diag_embed()) / typical[..., None]
    return torch.linalg.cholesky(damped.flip(1, 2)).flip(1, 2).mT.contiguous()
