"""Describing a model's tensors to the kernel, by address. Nothing is copied, so changed values are seen."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from turnout._binding import DTYPE_CODES
from turnout.formats.foreign import GateAndUp
from turnout.formats.layouts import FLOAT_FORMATS
from turnout.formats.quantized import QuantizedTensor
from turnout.formats.rearranged import Interleaved, Reordered
from turnout.kernels import native_calls
from turnout.kernels.activations import ACTIVATIONS
from turnout.kernels.low_rank import LowRank
from turnout.layer.linears import KernelLinear
from turnout.native import structs


class UnsupportedError(Exception):
    """The kernel cannot run this part of a model. The message says why."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UnsupportedError(reason)


def _check_tensor(tensor: Tensor, shape: Sequence[int]) -> None:
    require(tensor.is_cpu, f"it has weights on the {tensor.device.type} device, not on the CPU")
    require(tensor.dtype in DTYPE_CODES, f"it has weights in {tensor.dtype}")
    require(tensor.shape == tuple(shape), f"it has weights of {list(tensor.shape)}, not {list(shape)}")
    require(tensor.numel(), "it has empty weights")


def _check_plain(tensor: Tensor) -> None:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    require(is_plain and tensor.data_ptr(), f"it has weights of type {type(tensor).__name__}")


def vector(values: Tensor | None, *shape: int) -> structs.Vector:
    if values is None:
        return structs.Vector()
    _check_tensor(values, shape)
    _check_plain(values)
    require(values.is_contiguous(), "it has a bias or norm that is not contiguous")
    return structs.Vector(values.data_ptr(), DTYPE_CODES[values.dtype])


def _adapter(update: LowRank | None, shape: Sequence[int]) -> bytes:
    if update is not None:
        (*count, outputs, inputs), (a, b, _) = shape, update
        experts, rank = count[0] if count else 1, a.shape[1]
        for factor, factor_shape in ((a, (experts, rank, inputs)), (b, (experts, outputs, rank))):
            _check_tensor(factor, factor_shape)
            _check_plain(factor)
            require(factor.dtype == torch.float32, f"it has an adapter in {factor.dtype}")
        require(a.is_contiguous(), "it has an adapter that is not contiguous")
    return native_calls.pack_adapter(update)


def matrix(weights: Tensor, *shape: int, update: LowRank | None = None) -> structs.Matrix:
    """Describe weights of shape [..., outputs, inputs], plain or packed, stored that way or transposed."""
    _check_tensor(weights, shape)
    dtype = weights.dtype
    if isinstance(weights, QuantizedTensor):
        transposed, scales = weights.is_transposed, weights.scales
        require(native_calls.can_multiply(weights), f"there is no kernel for its {weights.format} weights")
        is_contiguous = weights.packed.stride(-1) == 1 and (scales is None or scales.is_contiguous())
        # Inputs that may be rounded to int8 may as well be rounded to bfloat16, for AMX.
        dtype = FLOAT_FORMATS.get(weights.format, torch.bfloat16 if weights.activations == "int8" else dtype)
    else:
        _check_plain(weights)
        transposed, is_contiguous = weights.stride(-1) != 1, 1 in weights.stride()[-2:]
    require(is_contiguous, "it has weights whose rows are not contiguous")
    packed, _ = native_calls.pack_weights(weights.mT if transposed else weights)
    lora = structs.RawLowRank.from_buffer_copy(_adapter(update, shape))
    return structs.Matrix(structs.RawWeights.from_buffer_copy(packed), DTYPE_CODES[dtype], transposed, lora)


def projection(
    weights: Tensor, bias: Tensor | None, outputs: int, inputs: int, update: LowRank | None = None
) -> structs.Projection:
    order = None
    if isinstance(weights, Reordered) and weights.axis == -2:
        order, weights = weights.order.data_ptr(), weights.matrix
    return structs.Projection(matrix(weights, outputs, inputs, update=update), vector(bias, outputs), order)


def plain_linear(module: nn.Module) -> nn.Linear:
    kind = type(module)
    require(kind in (nn.Linear, KernelLinear), f"a linear layer is a {kind.__module__}.{kind.__name__}")
    assert isinstance(module, nn.Linear)
    return module


def linear(module: nn.Module, outputs: int, inputs: int) -> structs.Projection:
    layer = plain_linear(module)
    return projection(layer.weight, layer.bias, outputs, inputs)


def experts(
    w_in: Tensor | tuple[Tensor, Tensor],
    w_out: Tensor,
    b_in: Tensor | None = None,
    b_out: Tensor | None = None,
    *,
    activation: str,
    d_model: int,
    interleaved: bool = False,
    update_in: LowRank | tuple[LowRank | None, LowRank | None] | None = None,
    update_out: LowRank | None = None,
) -> structs.Experts:
    """Describe experts as `apply_experts` takes them, or a dense FFN. `w_in` may be (gate, up)."""
    *count, _, d_hidden = w_out.shape
    width = ACTIVATIONS[activation].width(d_hidden)
    if isinstance(w_in, GateAndUp):
        w_in = w_in.gate, w_in.up
    elif isinstance(w_in, Interleaved):
        w_in = w_in.first, w_in.second
    if isinstance(w_in, tuple):
        halves = zip(w_in, _halves(update_in, interleaved), strict=True)
        first, second = (matrix(half, *count, d_hidden, d_model, update=update) for half, update in halves)
    else:
        assert update_in is None or isinstance(update_in, LowRank)
        first, second = matrix(w_in, *count, width, d_model, update=update_in), structs.Matrix()
    return structs.Experts(
        count=count[0] if count else 1,
        d_hidden=d_hidden,
        activation=ACTIVATIONS[activation].native_code,
        interleaved=interleaved,
        w_in=first,
        w_up=second,
        w_out=matrix(w_out, *count, d_model, d_hidden, update=update_out),
        b_in=vector(b_in, *count, width),
        b_out=vector(b_out, *count, d_model),
    )


def _halves(
    update: LowRank | tuple[LowRank | None, LowRank | None] | None, interleaved: bool
) -> Sequence[LowRank | None]:
    """Split the update of a `w_in` into those of its gate and its up rows."""
    if not isinstance(update, LowRank):
        return update or (None, None)
    halves = (update.b[:, ::2], update.b[:, 1::2]) if interleaved else update.b.chunk(2, 1)
    return [LowRank(update.a, half, update.scale) for half in halves]


def router(
    logits: structs.Projection,
    num_experts: int,
    top_k: int,
    *,
    renormalize: bool,
    sigmoid: bool = False,
    scale: float = 1.0,
    selection_bias: Tensor | None = None,
    groups: tuple[int, int, int] = (1, 1, 1),
) -> structs.Router:
    """Describe a top-k router. `groups` is their number, how many are kept, and the scores that rank each."""
    count, kept, ranked_by = groups if groups[1] != groups[0] else (1, 1, 1)
    size, rest = divmod(num_experts, count)
    fits = rest == 0 and 0 < kept <= count and ranked_by <= size and 0 < top_k <= kept * size
    require(fits, f"its router takes {top_k} of {num_experts} experts, from {kept} of {count} groups")
    bias = vector(selection_bias, num_experts)
    return structs.Router(top_k, sigmoid, bool(renormalize), count, kept, ranked_by, scale, logits, bias)
