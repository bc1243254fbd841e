"""Experts as two grouped products over pairs sorted by expert. Any function can run between them."""

from collections.abc import Callable

import torch
from torch import Tensor

from turnout.kernels.activations import ACTIVATIONS
from turnout.kernels.products import grouped_linear
from turnout.routing.routing import NO_EXPERT, check_expert_range


def grouped_experts(
    x: Tensor,
    experts: Tensor,
    gates: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    b_in: Tensor | None,
    b_out: Tensor | None,
    activation: str,
) -> Tensor:
    """The `torch` back end."""
    return unfused_experts(x, experts, gates, w_in, w_out, b_in, b_out, ACTIVATIONS[activation], native=False)


def unfused_experts(
    x: Tensor,
    experts: Tensor,
    gates: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    b_in: Tensor | None,
    b_out: Tensor | None,
    activate: Callable[[Tensor], Tensor],
    *,
    native: bool,
    finish: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Tensor:
    """`finish` gets the experts' outputs before the gates apply, and the expert of each row."""
    (tokens, top_k), (num_experts, d_model, _) = experts.shape, w_out.shape
    check_expert_range(experts, num_experts)
    empty = experts == NO_EXPERT
    # Empty slots sort last, past the end of the last group.
    sorted_experts, order = experts.masked_fill(empty, num_experts).flatten().sort(stable=True)
    numbers = torch.arange(num_experts, device=x.device)
    ends = torch.searchsorted(sorted_experts, numbers, right=True, out_int32=True)

    # Both moves are permutations of the slots. No gradient is scattered onto another, so the
    # order of every sum is fixed, also on a GPU.
    rows = x[:, None].expand(-1, top_k, -1).reshape(-1, d_model).index_select(0, order)
    hidden = activate(grouped_linear(rows, w_in, b_in, ends, native))
    outputs = grouped_linear(hidden.to(x.dtype), w_out, b_out, ends, native)
    if finish is not None:
        outputs = finish(outputs, sorted_experts.clamp(max=num_experts - 1))
    outputs = outputs.index_select(0, order.argsort())

    wide_gates = gates.masked_fill(empty, 0).to(torch.promote_types(x.dtype, torch.float32))
    return (outputs.view(tokens, top_k, d_model) * wide_gates[..., None]).sum(1).to(x.dtype)
