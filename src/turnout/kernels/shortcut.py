"""The shortest way to the CPU kernel, for inference. The kernel itself reads and checks the tensors.

In decoding, the checks of the ordinary way would take several times as long as these functions do. Each
gives None for anything unusual or wrong, which the ordinary way then converts or reports.
"""

from typing import Any

import torch
from torch import Tensor

from turnout._binding import DTYPE_CODES, TENSOR_CALL, TENSOR_LINEAR, UNQUANTISED_OBJECT, WEIGHTS_OBJECT
from turnout._library import PLAIN_TYPES, Library, is_observed, load_library, missing_kernel
from turnout.formats.foreign import GateAndUp
from turnout.formats.quantized import QuantizedTensor
from turnout.kernels.activations import ACTIVATIONS
from turnout.kernels.buffers import LARGEST_RECYCLED
from turnout.kernels.native_calls import format_number


def try_experts(
    x: Tensor,
    experts: Tensor,
    gates: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    b_in: Tensor | None,
    b_out: Tensor | None,
    activation: str,
) -> Tensor | None:
    """`apply_experts`, on inputs that have not been checked."""
    library = _library_for((x, gates, w_in, w_out, b_in, b_out))
    if library is None or not PLAIN_TYPES.issuperset((type(experts), type(gates), type(b_in), type(b_out))):
        return None
    packed_in, packed_out, function = _pack(w_in), _pack(w_out), ACTIVATIONS.get(activation)
    if not (packed_in and packed_out and function):
        return None
    try:
        if x.nbytes >= LARGEST_RECYCLED:  # its result comes from the pool
            return None
        y = torch.empty_like(x)
        call = TENSOR_CALL.pack(
            library.python,
            torch.get_num_threads(),
            function.native_code,
            id(x),
            id(experts),
            id(gates),
            id(b_in),
            id(b_out),
            id(y),
            packed_in,
            packed_out,
        )
        return None if library.functions.turnout_forward_tensors(call) else y
    except _UNREADABLE:
        return None


def try_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """`F.linear`, on inputs that have not been checked."""
    library = _library_for((x, weight, bias))
    if (
        library is None
        or type(bias) not in PLAIN_TYPES
        or type(weight) is GateAndUp
        or not (packed := _pack(weight))
    ):
        return None
    try:
        y = x.new_empty(*x.shape[:-1], weight.shape[0])
        call = TENSOR_LINEAR.pack(library.python, torch.get_num_threads(), id(x), id(bias), id(y), packed)
        return None if library.functions.turnout_linear_tensors(call) else y
    except _UNREADABLE:
        return None


# What torch raises for sparse, nested and meta tensors, for one with no axes, and for None in a tensor's place.
_UNREADABLE = (RuntimeError, BufferError, IndexError, TypeError)


def _library_for(operands: tuple[Any, ...]) -> Library | None:
    """The kernel, if the first operand is a plain CPU tensor and nothing in torch needs to see the call."""
    x = operands[0]
    if is_observed() or type(x) is not Tensor or not x.is_cpu or torch._C._is_any_autocast_enabled():
        return None
    if torch.is_grad_enabled():
        for operand in operands:  # a generator takes twice as long
            if operand is not None and operand.requires_grad:
                return None
    if missing_kernel():
        return None
    library = load_library()
    return library if library.python else None


def _pack(weights: Any) -> bytes | None:
    """A TurnoutWeightsObject, or two for separate gate and up rows."""
    kind = type(weights)
    if kind in PLAIN_TYPES:
        return UNQUANTISED_OBJECT.pack(id(weights))
    if kind is GateAndUp:
        gate, up = _pack(weights.gate), _pack(weights.up)
        return gate + up if gate and up else None
    if kind is not QuantizedTensor or weights.is_transposed or weights.scales is not None:
        return None
    if type(weights.packed) is not Tensor:
        return None
    number, dtype = format_number(weights.format), DTYPE_CODES.get(weights.dtype, -1)
    return WEIGHTS_OBJECT.pack(
        id(weights.packed), number, weights.activations == "int8", weights.width, dtype
    )
