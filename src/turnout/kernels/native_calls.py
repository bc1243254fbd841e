"""ctypes calls into the C++ kernel. Their callers have checked shapes, dtypes and devices."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from turnout._binding import (
    BAD_EXPERT,
    CALL,
    DTYPE_CODES,
    GRADIENTS,
    LINEAR,
    LOW_RANK,
    UNQUANTISED_WEIGHTS,
    WEIGHTS,
    check_status,
)
from turnout._library import ROUNDING_VARIANTS, load_library
from turnout.formats.foreign import GateAndUp
from turnout.formats.layouts import FLOAT_FORMATS, layout_of
from turnout.formats.quantized import QuantizedTensor
from turnout.kernels import torch_calls
from turnout.kernels.activations import ACTIVATIONS
from turnout.kernels.buffers import POOL
from turnout.kernels.low_rank import NO_ADAPTERS, Adapters, LowRank
from turnout.routing.routing import check_expert_range


def forward(
    x: Tensor,
    experts: Tensor,
    gates: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    b_in: Tensor | None,
    b_out: Tensor | None,
    activation: str,
    preactivations: Tensor | None = None,
    adapters: Adapters = NO_ADAPTERS,
) -> Tensor:
    """Return the experts' output y, and fill `preactivations` if it is given."""
    call, _alive = _pack(x, experts, gates, w_in, w_out, b_in, b_out, activation, preactivations, adapters)
    y = POOL.empty_like(x)
    if status := load_library().functions.turnout_forward(call, y.data_ptr()):
        _fail(status, experts, len(w_in))
    return y


def backward(
    grad_y: Tensor,
    preactivations: Tensor,
    x: Tensor,
    experts: Tensor,
    gates: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    b_in: Tensor | None,
    b_out: Tensor | None,
    activation: str,
    wanted: Sequence[bool],
    adapters: Adapters = NO_ADAPTERS,
) -> list[Tensor]:
    """Return those gradients of (x, gates, w_in, w_out, b_in, b_out, LoRA's factors) that are wanted."""
    grad_y, preactivations = grad_y.contiguous(), preactivations.contiguous()
    call, _alive = _pack(x, experts, gates, w_in, w_out, b_in, b_out, activation, preactivations, adapters)
    grads = [
        POOL.empty(like.shape, like.dtype) if want and like is not None else None
        for like, want in zip((x, gates.float(), w_in, w_out, b_in, b_out), wanted, strict=False)
    ]
    for adapter, wanted_factors in zip(adapters, (wanted[6:8], wanted[8:]), strict=True):
        if adapter and any(wanted_factors):
            a, b = (x.new_empty(factor.shape, dtype=torch.float32) for factor in (adapter.a, adapter.b.mT))
            grads += [a, b.mT]
        else:
            grads += [None, None]
    pointers = GRADIENTS.pack(*(0 if grad is None else grad.data_ptr() for grad in grads))
    if status := load_library().functions.turnout_backward(call, grad_y.data_ptr(), pointers):
        _fail(status, experts, len(w_in))
    if grads[1] is not None:
        grads[1] = grads[1].to(gates.dtype)
    return [grad for grad, want in zip(grads, wanted, strict=False) if want and grad is not None]


def linear(x: Tensor, weights: Tensor, bias: Tensor | None, ends: Tensor | None) -> Tensor:
    """Run a grouped GEMM, [..., in] by [groups, out, in] (or [out, in] with no `ends`), transposed or not."""
    *groups, outputs, inputs = weights.shape
    if isinstance(weights, QuantizedTensor):
        transposed = weights.is_transposed
    else:
        transposed = weights.stride(-1) != 1 and weights.stride(-2) == 1
    matrices, _alive = pack_weights(weights.mT if transposed else weights)
    x, bias = x.contiguous(), None if bias is None else bias.contiguous()
    y = x.new_empty((*x.shape[:-1], outputs))
    library, stored_dtype = load_library(), FLOAT_FORMATS.get(getattr(weights, "format", ""), x.dtype)
    call = LINEAR.pack(
        x.numel() // inputs,
        groups[0] if groups else 1,
        inputs,
        outputs,
        DTYPE_CODES[stored_dtype],
        transposed,
        torch.get_num_threads(),
        library.parallel_for,
        x.data_ptr(),
        0 if ends is None else ends.data_ptr(),
        matrices,
        0 if bias is None else bias.data_ptr(),
    )
    functions = library.functions
    function = functions.turnout_linear if stored_dtype == x.dtype else functions.turnout_linear_float32
    check_status(function(call, y.data_ptr()))
    return y


def can_read(weights: Tensor) -> bool:
    """Whether the kernel reads these packed weights as they are stored."""
    if isinstance(weights, GateAndUp):
        return can_read(weights.gate) and can_read(weights.up)
    if not isinstance(weights, QuantizedTensor):
        return False
    return layout_of(weights.format).has_kernel or FLOAT_FORMATS.get(weights.format) == weights.dtype


def can_multiply(weights: QuantizedTensor) -> bool:
    """Whether `linear` takes these weights. Unlike the fused pass, it has 16-bit ones for float32 tokens."""
    if can_read(weights):
        return True
    if weights.format not in FLOAT_FORMATS or weights.dtype != torch.float32:
        return False
    rounds_inputs = weights.format == "BF16" and load_library().variant in ROUNDING_VARIANTS
    return not (rounds_inputs and weights.activations == "exact")


def packed_linear(rows: Tensor, weights: QuantizedTensor, bias: Tensor | None, ends: Tensor) -> Tensor:
    return (linear if can_multiply(weights) else torch_calls.packed_linear)(rows, weights, bias, ends)


def outer(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """Compute leftᵀ·right for each group (TN GEMM): [rows, m] and [rows, n] to [groups, m, n]."""
    left, right = left.contiguous(), right.contiguous()
    out = POOL.empty((len(ends), left.shape[1], right.shape[1]), left.dtype)
    library = load_library()
    sizes = (len(right), len(ends), right.shape[1], left.shape[1], DTYPE_CODES[left.dtype], False)
    pointers = (library.parallel_for, right.data_ptr(), ends.data_ptr())
    call = LINEAR.pack(*sizes, torch.get_num_threads(), *pointers, b"", 0)
    check_status(library.functions.turnout_linear_gradient(call, left.data_ptr(), out.data_ptr()))
    return out


def _pack(
    x: Tensor,
    experts: Tensor,
    gates: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    b_in: Tensor | None,
    b_out: Tensor | None,
    activation: str,
    preactivations: Tensor | None,
    adapters: Adapters,
) -> tuple[bytes, object]:
    """Build the C struct TurnoutCall. Also return the tensors that must outlive it."""
    x, experts, gates = x.contiguous(), experts.contiguous(), gates.float().contiguous()
    (packed_in, stored_in), (packed_out, stored_out) = pack_weights(w_in), pack_weights(w_out)
    b_in = None if b_in is None else b_in.contiguous()
    b_out = None if b_out is None else b_out.contiguous()
    factors = [one and LowRank(one.a.float().contiguous(), one.b.float(), one.scale) for one in adapters]
    call = CALL.pack(
        *experts.shape,
        *w_out.shape,
        DTYPE_CODES[x.dtype],
        ACTIVATIONS[activation].native_code,
        torch.get_num_threads(),
        load_library().parallel_for,
        x.data_ptr(),
        experts.data_ptr(),
        gates.data_ptr(),
        packed_in,
        packed_out,
        0 if b_in is None else b_in.data_ptr(),
        0 if b_out is None else b_out.data_ptr(),
        0 if preactivations is None else preactivations.data_ptr(),
        *map(pack_adapter, factors),
    )
    return call, (x, experts, gates, stored_in, stored_out, b_in, b_out, factors)


def pack_adapter(adapter: LowRank | None) -> bytes:
    """Build a TurnoutLowRank struct from float32 factors, of which A is contiguous."""
    if adapter is None:
        return bytes(LOW_RANK.size)
    a, b, scale = adapter
    return LOW_RANK.pack(a.shape[1], scale, a.data_ptr(), b.data_ptr(), *b.stride())


def pack_weights(weights: Tensor) -> tuple[bytes, object]:
    """Build a TurnoutWeights struct (two for `GateAndUp`). Also return the tensors that must outlive it."""
    if isinstance(weights, GateAndUp):
        (gate, stored_gate), (up, stored_up) = pack_weights(weights.gate), pack_weights(weights.up)
        return gate + up, (stored_gate, stored_up)
    if isinstance(weights, QuantizedTensor) and weights.format in FLOAT_FORMATS:
        weights = weights.packed.view(FLOAT_FORMATS[weights.format])
    rows = weights.packed if isinstance(weights, QuantizedTensor) else weights
    rows = rows if rows.stride(-1) == 1 else rows.contiguous()
    location = (rows.data_ptr(), rows.stride(0), rows.stride(-2))
    if not isinstance(weights, QuantizedTensor):
        return UNQUANTISED_WEIGHTS.pack(*location), rows
    scales = None if weights.scales is None else weights.scales.contiguous()
    encoding = (_format_number(weights.format), weights.activations == "int8")
    scales_pointer = 0 if scales is None else scales.data_ptr()
    return WEIGHTS.pack(*location, *encoding, scales_pointer, *weights.block_shape), (rows, scales)


@cache
def _format_number(format: str) -> int:
    return load_library().functions.turnout_format_number(format.encode())


def _fail(status: int, experts: Tensor, num_experts: int) -> None:
    if status == BAD_EXPERT:
        check_expert_range(experts, num_experts)
    check_status(status)
