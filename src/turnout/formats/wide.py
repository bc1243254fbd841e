"""At least float32: the precision of decisions, sums and states, whatever the model's own."""

import torch
from torch import Tensor


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(wide_dtype(tensor.dtype))
