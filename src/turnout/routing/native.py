"""Top-k selection and load counting in the compiled CPU library, for float32. PyTorch does other cases."""

import torch
from torch import Tensor

from turnout._binding import BAD_EXPERT, ROUTING, check_status
from turnout._library import can_bypass_torch, load_library, missing_kernel
from turnout.routing.routing import Routing, check_expert_range


def applies_to(*scores: Tensor) -> bool:
    return (
        can_bypass_torch(scores)
        and all(tensor.is_cpu and tensor.dtype == torch.float32 for tensor in scores)
        and not missing_kernel()
    )


def best_experts(scores: Tensor, top_k: int) -> Tensor:
    experts = scores.new_empty((*scores.shape[:-1], top_k), dtype=torch.int64)
    call, _alive = _pack(scores, None, experts, None, None)
    check_status(load_library().functions.turnout_choose(call))
    return experts


def tally(routing: Routing) -> Tensor:
    sums = routing.probs.new_empty(2 + 5 * routing.num_experts, dtype=torch.float64)
    call, _alive = _pack(routing.logits, routing.probs, routing.experts, routing.mask, routing.dropped)
    status = load_library().functions.turnout_tally(call, sums.data_ptr())
    if status == BAD_EXPERT:
        check_expert_range(routing.experts, routing.num_experts)
    check_status(status)
    return sums


def _pack(
    logits: Tensor, probs: Tensor | None, experts: Tensor, mask: Tensor | None, dropped: Tensor | None
) -> tuple[bytes, object]:
    """Pack the C struct TurnoutRouting. Also return the tensors it points to, which must outlive it."""
    tokens = logits.shape[:-1]
    arrays = []
    for name, tensor, dtype, shape in (
        ("logits", logits, torch.float32, logits.shape),
        ("probs", probs, torch.float32, logits.shape),
        ("experts", experts, torch.int64, (*tokens, experts.shape[-1])),
        ("mask", mask, torch.bool, tokens),
        ("dropped", dropped, torch.bool, experts.shape),
    ):
        if tensor is not None and (tensor.dtype != dtype or tensor.shape != shape or not tensor.is_cpu):
            raise ValueError(
                f"a routing's {name} must be {dtype} {list(shape)} on cpu, "
                f"got {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
            )
        arrays.append(None if tensor is None else tensor.contiguous())
    sizes = (tokens.numel(), experts.shape[-1], logits.shape[-1], torch.get_num_threads())
    pointers = (0 if array is None else array.data_ptr() for array in arrays)
    return ROUTING.pack(*sizes, load_library().parallel_for, *pointers), arrays
