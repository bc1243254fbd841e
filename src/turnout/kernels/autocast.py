"""Casts the operands of `apply_experts` to autocast's dtype."""

from collections.abc import Sequence

import torch
from torch import Tensor

from turnout._library import can_bypass_torch
from turnout.routing.routing import NO_EXPERT, check_expert_range


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """Return autocast's dtype for this tensor's device, or None if autocast is off there."""
    device_type = x.device.type
    if _has_autocast(device_type) and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return None


@torch.compiler.assume_constant_result  # torch 2.11 cannot trace it
def _has_autocast(device_type: str) -> bool:
    return torch.amp.is_autocast_available(device_type)


def autocast_cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast as autocast does in torch's own ops: float64 and integers are left alone."""
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor


def cast_bank(
    experts: Tensor, bank: Sequence[Tensor | None], dtype: torch.dtype
) -> tuple[Tensor, list[Tensor | None]]:
    """Cast expert weights and biases. While decoding, keep and renumber only the chosen experts."""
    present = [tensor for tensor in bank if tensor is not None]
    if _few_are_chosen(experts, present) and present[0].dtype != dtype:
        check_expert_range(experts, len(present[0]))
        chosen, renumbered = experts.clamp(min=0).unique(return_inverse=True)
        experts = renumbered.masked_fill(experts == NO_EXPERT, NO_EXPERT)
        bank = [None if tensor is None else tensor.index_select(0, chosen) for tensor in bank]
    return experts, [None if tensor is None else autocast_cast(tensor, dtype) for tensor in bank]


def _few_are_chosen(experts: Tensor, bank: Sequence[Tensor]) -> bool:
    """Whether to cast only the chosen experts: in eager CPU inference, with fewer choices than experts."""
    if torch.is_grad_enabled() or not can_bypass_torch([experts, *bank]):
        return False
    return experts.dtype == torch.int64 and all(  # malformed inputs are left for `check_inputs`
        tensor.is_cpu and tensor.dim() > 1 and 0 < experts.numel() < len(tensor) == len(bank[0])
        for tensor in bank
    )
