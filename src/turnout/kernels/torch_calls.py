"""The grouped GEMMs of the `torch` back end: `grouped_mm` where it applies, and otherwise a loop."""

from itertools import pairwise
from operator import itemgetter

import torch
import torch.nn.functional as F
from torch import Tensor

from turnout.formats.quantized import QuantizedTensor
from turnout.formats.rearranged import rows_of

_UNPACKED_AT_ONCE = 1 << 24  # values: most experts whole, and an output head in parts


def linear(rows: Tensor, weights: Tensor, bias: Tensor | None, ends: Tensor) -> Tensor:
    if _suits_grouped_mm(len(ends), rows, weights):
        out = F.grouped_mm(rows, weights.mT, offs=ends)
    else:
        out = rows.new_empty(len(rows), weights.shape[1])
        for expert, group in enumerate(_group_slices(ends)):
            torch.mm(rows[group], weights[expert].T, out=out[group])
    position = torch.arange(len(rows), device=rows.device, dtype=ends.dtype)
    if bias is not None:
        out += bias[torch.searchsorted(ends, position, right=True).clamp_(max=len(ends) - 1)]
    if out.is_cpu:
        out[int(ends[-1]) :] = 0
    else:
        out.masked_fill_((position >= ends[-1])[:, None], 0)
    return out.contiguous()


def packed_linear(rows: Tensor, weights: QuantizedTensor, bias: Tensor | None, ends: Tensor) -> Tensor:
    """Multiply by packed weights, dequantising one busy expert at a time. Activations stay unquantised."""
    out = rows.new_zeros(len(rows), weights.shape[1])
    outputs, inputs = weights.shape[1:]
    # A large matrix, such as a vocabulary's, is unpacked a few of its stored rows at a time.
    count, width = (inputs, outputs) if weights.is_transposed else (outputs, inputs)
    step = -(-_UNPACKED_AT_ONCE // width)
    for expert, group in enumerate(_group_slices(ends)):
        if group.stop == group.start:
            continue
        matrix, offset = weights.map(itemgetter(expert)), None if bias is None else bias[expert]
        parts = [slice(start, start + step) for start in range(0, count, step)]
        if len(parts) == 1:
            out[group] = F.linear(rows[group], matrix.dequantize(), offset)
        elif weights.is_transposed:
            stored = weights._replace(is_transposed=False).map(itemgetter(expert))
            total = sum((rows[group, part] @ rows_of(stored, part).dequantize()).float() for part in parts)
            out[group] = total if offset is None else total + offset
        else:
            for part in parts:
                weight = rows_of(matrix, part).dequantize()
                out[group, part] = F.linear(rows[group], weight, None if offset is None else offset[part])
    return out


def outer(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    if _suits_grouped_mm(len(ends), left, right):
        out = F.grouped_mm(left.T, right, offs=ends)
        if not out.is_cpu:
            # Nothing promises that the fused kernels write the result of an empty group.
            out.masked_fill_((ends.diff(prepend=ends.new_zeros(1)) == 0)[:, None, None], 0)
        return out.contiguous()
    out = left.new_empty(len(ends), left.shape[1], right.shape[1])
    for expert, group in enumerate(_group_slices(ends)):
        torch.mm(left[group].T, right[group], out=out[expert])
    return out


def _group_slices(ends: Tensor) -> list[slice]:
    return [slice(begin, end) for begin, end in pairwise([0, *ends.tolist()])]


def _suits_grouped_mm(groups: int, *operands: Tensor) -> bool:
    first = operands[0]
    if first.is_cuda:
        is_covered = first.dtype == torch.bfloat16 and groups < 1024  # its kernel refuses more
        usable = is_covered and torch.cuda.get_device_capability(first.device) >= (8, 0)
    else:
        usable = first.is_cpu and first.dtype in (torch.float32, torch.bfloat16, torch.float16)
    return usable and all(map(_is_aligned, operands))


def _is_aligned(matrix: Tensor) -> bool:
    """Whether its rows or columns are contiguous and start on multiples of 16 bytes, for `grouped_mm`."""
    return (
        matrix.numel() > 0
        and (matrix.is_contiguous() or (matrix.dim() == 3 and matrix.mT.is_contiguous()))
        and matrix.data_ptr() % 16 == 0
        and all(size * matrix.itemsize % 16 == 0 for size in (*matrix.shape[1:], max(matrix.stride()[-2:])))
    )
