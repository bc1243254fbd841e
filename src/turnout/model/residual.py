"""Residual connections: manifold-constrained hyper-connections (Xie et al. 2025, arXiv:2512.24880)."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from turnout._sizes import check_sizes
from turnout.formats.precision import upcast
from turnout.model.norm import EPSILON, full_precision

Matrices = Float[Tensor, "tokens streams streams"]

_SINKHORN_ROUNDS = 20
_LATER_AXES = (0, 1) * (_SINKHORN_ROUNDS - 1)
_INITIAL_SCALE = 0.01
_INITIAL_DIAGONAL = 3.0  # of the mixing logits: each of four streams starts by keeping 87% of itself


def doubly_stochastic(logits: Matrices) -> Matrices:
    """Normalise exp(logits) by Sinkhorn iterations. Rows sum to 1 exactly, and columns approximately."""
    # With the tokens last every sum runs over whole vectors. After a first round in logarithms, no row
    # or column can have underflowed as a whole.
    logs = logits.permute(1, 2, 0).contiguous().log_softmax(0).log_softmax(1)
    return _LaterRounds.apply(logs).permute(2, 0, 1).contiguous()


class _LaterRounds(torch.autograd.Function):
    """Sinkhorn iterations after the first. To save memory, backward recomputes them from the saved sums."""

    @staticmethod
    def forward(ctx: Any, logs: Tensor) -> Tensor:
        matrix, sums = logs.exp(), []
        for axis in _LATER_AXES:
            sums.append(matrix.sum(axis, keepdim=True))
            matrix /= sums[-1]
        ctx.save_for_backward(matrix, *sums)
        return matrix.clone()  # compiled, torch 2.11 gives no gradient through what has changed in place

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        result, *sums = ctx.saved_tensors
        matrix, grad_logs = result.clone(), result * grad
        for axis, divisor in zip(_LATER_AXES[::-1], sums[::-1], strict=True):
            grad_logs.addcmul_(matrix, grad_logs.sum(axis, keepdim=True), value=-1)
            matrix *= divisor
        return grad_logs


def orthogonal(logits: Matrices) -> Matrices:
    """Take the Cayley transform (I − A)⁻¹(I + A) of the logits' skew part A. I − A is never singular."""
    skew = (logits - logits.mT) / 2
    identity = torch.eye(logits.shape[-1], device=logits.device, dtype=logits.dtype)
    return torch.linalg.solve_ex(identity - skew, identity + skew).result.contiguous()


MIXINGS = {"doubly_stochastic": doubly_stochastic, "orthogonal": orthogonal}


class HyperConnection(nn.Module):
    """A multi-stream residual connection around a layer F of width `d_model`: X′ = R·X + post ⊗ F(preᵀX).

    The `streams` rows of X lie side by side in the last axis. With v = rms(X), pre = σ(α₁Φ₁v + b₁),
    post = 2σ(α₂Φ₂v + b₂), and R is α₃Φ₃v + b₃ brought onto a manifold. One stream is the plain
    residual x + F(x), and has no parameters. More streams start close to that, if F normalises its input.

    Args:
        mixing: a "doubly_stochastic" R keeps the streams' mean, and an "orthogonal" one their norm.
    """

    def __init__(self, d_model: int, streams: int = 4, *, mixing: str = "doubly_stochastic") -> None:
        super().__init__()
        check_sizes(d_model=d_model, streams=streams)
        if mixing not in MIXINGS:
            raise ValueError(f"unknown mixing {mixing!r}: choose from {', '.join(MIXINGS)}")
        self.d_model, self.streams, self.mixing = d_model, streams, mixing
        self._sizes = [streams, streams, streams * streams]  # pre, post, and R by rows
        if streams > 1:
            self.weight = nn.Parameter(torch.empty(sum(self._sizes), streams * d_model))
            self.bias = nn.Parameter(torch.empty(sum(self._sizes)))
            self.scales = nn.Parameter(torch.empty(3))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        if self.streams == 1:
            return
        bound = self.weight.shape[1] ** -0.5
        self.weight.uniform_(-bound, bound)
        self.scales.fill_(_INITIAL_SCALE)
        pre, _, mixing = self.bias.zero_().split(self._sizes)
        # The streams start equal, and only a different share of each lets their gradients differ.
        pre.normal_().sub_(math.log(self.streams - 1))
        mixing[:: self.streams + 1] = _INITIAL_DIAGONAL

    def expand(self, x: Float[Tensor, "*tokens d_model"]) -> Float[Tensor, "*tokens streams_by_d_model"]:
        """Copy x into each stream, before the first block."""
        return x if self.streams == 1 else x.tile(self.streams)

    def collapse(self, x: Float[Tensor, "*tokens streams_by_d_model"]) -> Float[Tensor, "*tokens d_model"]:
        """Average the streams, after the last block."""
        return x if self.streams == 1 else x.unflatten(-1, (self.streams, -1)).mean(-2)

    def forward(
        self, x: Float[Tensor, "*tokens streams_by_d_model"], function: Callable[[Tensor], Tensor]
    ) -> Float[Tensor, "*tokens streams_by_d_model"]:
        width = self.streams * self.d_model
        if x.dim() == 0 or x.shape[-1] != width:
            raise ValueError(f"x must be [..., {width}], as `expand` gives it, got {list(x.shape)}")
        if self.streams == 1:
            return x + function(x)
        with full_precision(x):
            streams = upcast(x).reshape(-1, self.streams, self.d_model)
            pre, post, mixing = self._coefficients(streams.flatten(1))
            entering = (pre[:, None] @ streams).view(*x.shape[:-1], self.d_model)
        y = function(entering.to(x.dtype)).reshape(-1, 1, self.d_model)
        with full_precision(x):
            # As a matmul, so that backward makes no temporary as large as the streams.
            mixed = torch.bmm(mixing, streams).baddbmm_(post[..., None], y.to(streams.dtype))
        return mixed.view(x.shape).to(x.dtype)

    def _coefficients(self, x: Float[Tensor, "tokens width"]) -> tuple[Tensor, Tensor, Matrices]:
        projected = _NormedLinear.apply(x, self.weight.to(x.dtype))
        scales = torch.cat([scale.expand(size) for scale, size in zip(self.scales, self._sizes, strict=True)])
        pre, post, logits = torch.addcmul(self.bias, projected, scales).split(self._sizes, -1)
        mixing = MIXINGS[self.mixing](logits.unflatten(-1, (self.streams, self.streams)))
        return pre.sigmoid(), 2 * post.sigmoid(), mixing

    def extra_repr(self) -> str:
        return f"streams={self.streams}" + (f", mixing={self.mixing}" if self.streams > 1 else "")


class _NormedLinear(torch.autograd.Function):
    """A fused W·rms(x) that allocates one activation-sized tensor, where autograd would allocate five."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        factors = (torch.linalg.vector_norm(x, dim=1, keepdim=True).square() / x.shape[1] + EPSILON).rsqrt()
        y = F.linear(x, weight) * factors
        ctx.save_for_backward(x, weight, factors, y)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight, factors, y = ctx.saved_tensors
        scaled = grad * factors
        along_x = (scaled * y).sum(1, keepdim=True) * factors / -x.shape[1]
        return (scaled @ weight).addcmul_(x, along_x), scaled.T @ x
