"""Gradient clipping by the global norm over all ranks."""

import math
from collections.abc import Iterable

import torch
import torch.distributed as dist
from jaxtyping import Float
from torch import Tensor
from torch.distributed.tensor import DTensor

from turnout._torch_internals import foreach_multiply_, foreach_norm
from turnout.formats.precision import at_least_float32
from turnout.parallel.ranks import Ranks
from turnout.routing.reductions import sum_dtype


@torch.no_grad()
def clip_grad_norm_(
    parameters: Iterable[Tensor], max_norm: float, *, process_group: "dist.ProcessGroup | None" = None
) -> Float[Tensor, ""]:
    """Clip gradients like torch, for plain tensors and DTensors of any mesh. Return the unclipped 2-norm.

    Args:
        process_group: the ranks that hold this model, by default all. Each must call it.
    """
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    ranks = Ranks(process_group)
    if ranks.size == 1 and not any(isinstance(parameter, DTensor) for parameter in parameters):
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm)
    by_pieces: dict[int, list[Tensor]] = {}
    for parameter in parameters:
        if (gradient := parameter.grad) is not None:
            pieces, local = _local_piece(gradient)
            by_pieces.setdefault(pieces, []).append(local)
    square = torch.zeros((), dtype=sum_dtype(ranks.device), device=ranks.device)
    for pieces, gradients in by_pieces.items():
        # Each piece lies on size / pieces ranks, and must count once.
        norms = foreach_norm(gradients, 2, at_least_float32(gradients[0].dtype))
        square += torch.stack([norm.to(square) for norm in norms]).square().sum() * (pieces / ranks.size)
    norm = ranks.sum(square).sqrt()
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)
    for gradients in by_pieces.values():
        foreach_multiply_(gradients, factor.to(gradients[0].device))
    return norm.float()


def _local_piece(gradient: Tensor) -> tuple[int, Tensor]:
    """Return the number of pieces that a gradient is sharded into, and this rank's piece."""
    if not isinstance(gradient, DTensor):
        return 1, gradient
    if any(placement.is_partial() for placement in gradient.placements):
        raise ValueError("a gradient is still a partial sum over ranks: redistribute it before clipping")
    sizes = zip(gradient.device_mesh.shape, gradient.placements, strict=True)
    return math.prod(size for size, placement in sizes if not placement.is_replicate()), gradient.to_local()
