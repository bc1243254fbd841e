"""GPTQ (Frantar et al. 2022, arXiv:2210.17323) to int4, in the form that needs no inverse.

Each weight is rounded so as to make up for the errors of those before it. That minimises the error of
the outputs on the calibration inputs, tr((W − Q)·H·(W − Q)ᵀ) with the Hessian H = Σ x·xᵀ.
"""

import torch
import torch.nn.functional as F
from jaxtyping import Float, UInt8
from torch import Tensor

from turnout.compress.saliency import visit
from turnout.formats.fp8 import BLOCK
from turnout.formats.integers import INT4_RANGE, int4_bytes, int4_scales
from turnout.formats.quantized import QuantizedTensor
from turnout.observe.banks import Bank

_VALUES_AT_ONCE = 1 << 23
# An expert sees few tokens. Its H is shrunk towards a prior, worth this many tokens for each input.
_PRIOR_TOKENS = 1.0
_DAMPING = 0.02
_LARGEST_NORM = 3.0  # of a token, as a multiple of the median token's


@torch.no_grad()
def rounded_experts(bank: Bank, x: Tensor, experts: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
    """Quantise the experts' `w_in` and `w_out` with GPTQ. A token is weighted by the square of its gate."""
    layer_hessian = _shrunk_to_diagonal(_hessian(x.float()) / max(len(x), 1), len(x))
    at_once = max(1, _VALUES_AT_ONCE // (bank.w_in.shape[2] * max(bank.w_in.shape[1:])))
    packed_in, packed_out = [], []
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
        packed_in.append(_gptq(bank.w_in[chunk], torch.stack(hessians_in)))
        packed_out.append(_gptq(bank.w_out[chunk], torch.stack(hessians_out)))
    return _as_int4(bank.w_in, torch.cat(packed_in)), _as_int4(bank.w_out, torch.cat(packed_out))


@torch.no_grad()
def rounded_matrix(weight: Float[Tensor, "outputs inputs"], x: Float[Tensor, "tokens inputs"]) -> Tensor:
    hessian = _shrunk_to_diagonal(_hessian(x.float()), len(x))
    rows = weight.split(max(1, _VALUES_AT_ONCE // weight.shape[1]))
    return _as_int4(weight, torch.cat([_gptq(some[None], hessian[None])[0] for some in rows]))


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
    if not weights.abs().amax().isfinite():
        raise ValueError("weights that are not finite cannot be quantised")
    padding = -weights.shape[2] % BLOCK
    # A row for each input, so that each step works on whole rows. Rows that are done hold their errors.
    work = F.pad(weights.mT.float(), (0, 0, 0, padding)).contiguous()
    factor = _lower_factor(F.pad(hessian, (0, padding, 0, padding)))
    codes, all_scales = torch.empty_like(work), []
    for first in range(0, work.shape[1], BLOCK):
        group = slice(first, first + BLOCK)
        block, original = factor[:, group, group], work[:, group].clone()
        importance = block.diagonal(dim1=1, dim2=2)[..., None]
        # Where the group's weights would best lie, given the errors so far.
        carried = factor[:, group, :first] @ work[:, :first]
        wanted = original + torch.linalg.solve_triangular(block, carried, upper=False)
        scales = int4_scales(wanted, 1, importance.square())
        steps, feedback = scales.where(scales != 0, 1), block / importance
        wanted, errors = wanted / steps, torch.zeros_like(wanted)
        for row in range(BLOCK):
            at = slice(row, row + 1)
            target = torch.baddbmm(wanted[:, at], feedback[:, at, :row], errors[:, :row])
            codes[:, group][:, at] = target.round_().clamp_(*INT4_RANGE)
            torch.sub(wanted[:, at], target, out=errors[:, at])
        work[:, group] = original - codes[:, group] * scales
        all_scales.append(scales)
    return int4_bytes(codes.mT.unflatten(2, (-1, BLOCK)), torch.cat(all_scales, 1).mT)


def _lower_factor(hessian: Tensor) -> Tensor:
    """Damp H and factor it as LᵀL, so that row j of L·(W − Q)ᵀ depends on the inputs up to j alone."""
    diagonal = hessian.diagonal(dim1=1, dim2=2)
    typical = diagonal.median(1, keepdim=True).values.maximum(1e-4 * diagonal.mean(1, keepdim=True))
    typical = typical.where(typical > 0, 1)
    damped = (hessian + (_DAMPING * (diagonal + typical) / 2).diag_embed()) / typical[..., None]
    return torch.linalg.cholesky(damped.flip(1, 2)).flip(1, 2).mT.contiguous()
