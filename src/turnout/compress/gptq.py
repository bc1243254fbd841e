"""Rounding to 4 bits so that each weight makes up for the errors of those before it.

This is GPTQ (Frantar et al. 2022, arXiv:2210.17323), in the form that needs no inverse. It minimises
the error of the outputs on the calibration inputs, tr((W − Q)·H·(W − Q)ᵀ) with H = Σ x·xᵀ.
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
# An expert sees few tokens. Its H is drawn towards a prior, as if that had this many for each input.
_PRIOR_TOKENS = 1.0
_DAMPING = 0.02
_LARGEST_NORM = 3.0  # over the median token's


@torch.no_grad()
def rounded_experts(bank: Bank, x: Tensor, experts: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
    """`w_in` and `w_out`. A token counts by the square of its gate."""
    layer_moments = _moments(x.float()) / max(len(x), 1)
    layer_moments = _drawn_to_diagonal(layer_moments, len(x))
    at_once = max(1, _VALUES_AT_ONCE // (bank.w_in.shape[2] * max(bank.w_in.shape[1:])))
    packed_in, packed_out = [], []
    for first in range(0, len(bank.w_in), at_once):
        chunk, moments_in, moments_out = slice(first, first + at_once), [], []
        for expert in range(len(bank.w_in))[chunk]:
            own = visit(bank, expert, x, experts, gates)
            weights = own.gates.square().clamp(min=1e-12)
            # The count of equally weighted tokens that would give as steady an estimate.
            tokens = float(weights.sum().square() / weights.square().sum()) if len(weights) else 0.0
            roots = (weights / weights.sum()).sqrt()[:, None]
            moments_in.append(_moments(own.x, roots).lerp_(layer_moments, _prior_share(x.shape[1], tokens)))
            moments_out.append(_drawn_to_diagonal(_moments(own.hidden, roots), tokens))
        packed_in.append(_rounded(bank.w_in[chunk], torch.stack(moments_in)))
        packed_out.append(_rounded(bank.w_out[chunk], torch.stack(moments_out)))
    return _standing_for(bank.w_in, torch.cat(packed_in)), _standing_for(bank.w_out, torch.cat(packed_out))


@torch.no_grad()
def rounded_matrix(weight: Float[Tensor, "outputs inputs"], x: Float[Tensor, "tokens inputs"]) -> Tensor:
    moments = _drawn_to_diagonal(_moments(x.float()), len(x))
    rows = weight.split(max(1, _VALUES_AT_ONCE // weight.shape[1]))
    return _standing_for(weight, torch.cat([_rounded(some[None], moments[None])[0] for some in rows]))


def _standing_for(weights: Tensor, packed: Tensor) -> Tensor:
    return QuantizedTensor(packed, "int4", weights.shape[-1], weights.dtype)


def _moments(rows: Tensor, roots: Tensor | float = 1.0) -> Tensor:
    """A few tokens have activations a thousand times the others'. Fitting those would ruin all the rest."""
    norms = rows.norm(dim=1, keepdim=True)
    largest = _LARGEST_NORM * norms[norms > 0].median().nan_to_num(1)
    rows = rows * (roots * largest / norms.clamp(min=largest))
    return rows.T @ rows


def _prior_share(inputs: int, tokens: float) -> float:
    return _PRIOR_TOKENS * inputs / (_PRIOR_TOKENS * inputs + tokens)


def _drawn_to_diagonal(moments: Tensor, tokens: float) -> Tensor:
    diagonal = moments.diagonal()
    return moments.lerp((diagonal + diagonal.median()).div(2).diag(), _prior_share(len(moments), tokens))


def _rounded(
    weights: Float[Tensor, "matrices outputs inputs"], moments: Float[Tensor, "matrices inputs inputs"]
) -> UInt8[Tensor, "matrices outputs bytes"]:
    if not weights.abs().amax().isfinite():
        raise ValueError("weights that are not finite cannot be quantised")
    spare = -weights.shape[2] % BLOCK
    # By input, so that each step works on whole rows. Rows that are done hold their errors.
    left = F.pad(weights.mT.float(), (0, 0, 0, spare)).contiguous()
    factor = _lower_factor(F.pad(moments, (0, spare, 0, spare)))
    codes, all_scales = torch.empty_like(left), []
    for first in range(0, left.shape[1], BLOCK):
        group = slice(first, first + BLOCK)
        own, original = factor[:, group, group], left[:, group].clone()
        importance = own.diagonal(dim1=1, dim2=2)[..., None]
        # Where the group's weights would best lie, given the errors so far.
        carried = factor[:, group, :first] @ left[:, :first]
        wanted = original + torch.linalg.solve_triangular(own, carried, upper=False)
        scales = int4_scales(wanted, 1, importance.square())
        steps, feedback = scales.where(scales != 0, 1), own / importance
        wanted, errors = wanted / steps, torch.zeros_like(wanted)
        for row in range(BLOCK):
            at = slice(row, row + 1)
            target = torch.baddbmm(wanted[:, at], feedback[:, at, :row], errors[:, :row])
            codes[:, group][:, at] = target.round_().clamp_(*INT4_RANGE)
            torch.sub(wanted[:, at], target, out=errors[:, at])
        left[:, group] = original - codes[:, group] * scales
        all_scales.append(scales)
    return int4_bytes(codes.mT.unflatten(2, (-1, BLOCK)), torch.cat(all_scales, 1).mT)


def _lower_factor(moments: Tensor) -> Tensor:
    """L with H = LᵀL, so that row j of L·(W − Q)ᵀ depends on the inputs up to j alone."""
    diagonal = moments.diagonal(dim1=1, dim2=2)
    typical = diagonal.median(1, keepdim=True).values.maximum(1e-4 * diagonal.mean(1, keepdim=True))
    typical = typical.where(typical > 0, 1)
    damped = (moments + (_DAMPING * (diagonal + typical) / 2).diag_embed()) / typical[..., None]
    return torch.linalg.cholesky(damped.flip(1, 2)).flip(1, 2).mT.contiguous()
