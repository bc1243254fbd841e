"""Upcasting to at least float32, for routing decisions, sums and states, whatever the model's dtype."""

import torch
from torch import Tensor


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def upcast(tensor: Tensor) -> Tensor:
    return tensor.to(at_least_float32(tensor.dtype))
