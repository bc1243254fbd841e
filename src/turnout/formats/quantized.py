"""`QuantizedTensor`: a tensor subclass of packed weights, a drop-in for floating-point ones."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from jaxtyping import Float, UInt8
from torch import Tensor

from turnout._binding import WEIGHTS, check_status
from turnout._library import can_bypass_torch, load_library, missing_kernel
from turnout._torch_internals import (
    CONVERTING_COPY,
    NO_TORCH_FUNCTION,
    make_wrapper_subclass,
    mutates,
    tree_map_only,
)
from turnout.formats.fp8 import as_float32
from turnout.formats.layouts import Activations, WeightFormat, check_activations, layout_of, packer_of

_VALUES_AT_ONCE = 1 << 19  # their float32 copies stay in the CPU cache

aten = torch.ops.aten


def quantize(
    weights: Float[Tensor, "*experts outputs inputs"],
    format: WeightFormat,
    *,
    activations: Activations = "exact",
) -> Float[Tensor, "*experts outputs inputs"]:
    """Quantise weights by rounding each to the nearest value of a format.

    "int8" has a scale for each row. "int4" and "mxfp8" have one for each 32 inputs, which makes 4.5
    and 8.25 bits for a weight.

    Args:
        activations: with "int8" the CPU kernel also quantises the inputs of these weights, and
            multiplies integers (W8A8, W4A8). That is faster, and adds an error of about 1%.
    """
    pack = packer_of(format)
    check_activations(activations, [format])
    if weights.dim() < 2 or 0 in weights.shape:
        raise ValueError(f"weights must be non-empty and [..., outputs, inputs], got {list(weights.shape)}")
    result = unfilled(weights, format).with_activations(activations)
    rows, packed_rows = weights.detach().reshape(-1, result.width), result.packed.flatten(0, -2)
    rows_at_once = -(-_VALUES_AT_ONCE // result.width)
    for chunk, packed in zip(rows.split(rows_at_once), packed_rows.split(rows_at_once), strict=True):
        values = as_float32(chunk)
        if not values.abs().amax().isfinite():
            raise ValueError("weights that are not finite cannot be quantised")
        packed.copy_(pack(values))
    return result


class PackedWeights(Tensor):
    """Read-only quantised weights, which report the shape and dtype of the unquantised ones.

    `apply_experts`, embeddings and Turnout's dense layers read them packed. Any other operation gets
    a dequantised copy.
    """

    # The operations that leave them packed. Each returns None where it cannot.
    _on_packed: ClassVar[dict[Any, Callable[..., Tensor | None]]]

    @classmethod
    def _shaped_like(cls, meta: Tensor, dtype: torch.dtype, device: torch.device) -> Self:
        with torch.inference_mode(False):  # autograd shares a version counter between a view and its base
            return make_wrapper_subclass(cls, meta.shape, meta.stride(), dtype=dtype, device=device)

    def stored(self) -> list[Tensor]:
        """Return the plain tensors that hold the weights."""
        raise NotImplementedError

    def map(self, change: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None) -> "PackedWeights":
        """Apply `change` to each stored tensor. It must leave their last two axes as they are."""
        raise NotImplementedError

    __torch_function__ = NO_TORCH_FUNCTION  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if operation in cls._on_packed and isinstance(args[0], cls):
            if (result := cls._on_packed[operation](*args, **kwargs)) is not None:
                return result
        elif mutates(operation) and isinstance(kwargs.get("out", args[0]), PackedWeights):
            raise RuntimeError("quantised weights cannot be changed: train adapters beside them, unmerged")
        elif (result := operation.decompose(*args, **kwargs)) is not NotImplemented:
            return result  # in inference mode, operations such as `mT` and `to` arrive whole
        args, kwargs = tree_map_only(PackedWeights, lambda weights: weights.dequantize(), (args, kwargs))
        return operation(*args, **kwargs)


class QuantizedTensor(PackedWeights):
    """Quantised weights in one format.

    Attributes:
        packed: the bytes of each row.
        is_transposed: whether it stands for the transpose of those rows.
        activations: whether the CPU kernel may quantise its inputs to int8.
        scales: only for "fp8", whose rows hold none: one for each block of `block_shape`.
    """

    packed: UInt8[Tensor, "*experts rows bytes"]
    format: str
    width: int
    is_transposed: bool
    # A tensor that an earlier release has pickled has none of these.
    activations: Activations = "exact"
    block_shape: tuple[int, int] = (0, 0)
    scales: Float[Tensor, "*experts row_blocks column_blocks"] | None = None

    def __new__(
        cls,
        packed: Tensor,
        format: str,
        width: int,
        dtype: torch.dtype,
        is_transposed: bool = False,
        activations: Activations = "exact",
        block_shape: tuple[int, int] = (0, 0),
        scales: Tensor | None = None,
    ) -> Self:
        row_bytes = layout_of(format).row_bytes(width)
        if packed.dtype != torch.uint8 or packed.dim() < 2 or packed.shape[-1] != row_bytes:
            raise ValueError(
                f"{width} weights in {format} take {row_bytes} bytes, got {packed.dtype} {list(packed.shape)}"
            )
        if scales is not None:
            _check_scales(scales, packed, block_shape)
        rows = torch.empty(*packed.shape[:-1], width, device="meta")
        self = cls._shaped_like(rows.mT if is_transposed else rows, dtype, packed.device)
        self.packed, self.format, self.width, self.is_transposed = packed, format, width, is_transposed
        self.activations, self.block_shape, self.scales = activations, block_shape, scales
        return self

    def dequantize(self) -> Tensor:
        rows = layout_of(self.format).unpack(self.packed, self.width)
        if (scales := self.scales) is not None:
            for axis, block in zip((-2, -1), self.block_shape, strict=True):
                block_ids = torch.arange(rows.shape[axis], device=rows.device) // block
                scales = scales.index_select(axis, block_ids)
            rows *= scales
        rows = rows.to(self.dtype).contiguous()
        return rows.mT if self.is_transposed else rows

    def stored(self) -> list[Tensor]:
        return [self.packed] if self.scales is None else [self.packed, self.scales]

    def map(self, change: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None) -> "QuantizedTensor":
        scales = None if self.scales is None else change(self.scales)
        return self._replace(packed=change(self.packed), scales=scales, dtype=dtype or self.dtype)

    def with_bytes(self, packed: Tensor, dtype: torch.dtype | None = None) -> "QuantizedTensor":
        return self._replace(packed=packed, dtype=dtype or self.dtype)

    def with_activations(self, activations: Activations) -> "QuantizedTensor":
        return self._replace(activations=activations)

    def _replace(self, **changes: Any) -> "QuantizedTensor":
        fields: dict[str, Any] = {name: getattr(self, name) for name in ("packed", *_DESCRIPTION, "scales")}
        return QuantizedTensor(**fields | changes)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        inner = ["packed"] if self.scales is None else ["packed", "scales"]
        return inner, tuple(getattr(self, name) for name in _DESCRIPTION)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], description: Any, *_: Any) -> "QuantizedTensor":
        return QuantizedTensor(**inner, **dict(zip(_DESCRIPTION, description, strict=True)))  # type: ignore[arg-type]

    def __repr__(self) -> str:  # type: ignore[override]
        activations = ", int8 activations" if self.activations == "int8" else ""
        return f"QuantizedTensor({self.format}{activations}, {list(self.shape)}, {self.dtype}, {self.device})"


_DESCRIPTION = ("format", "width", "dtype", "is_transposed", "activations", "block_shape")


def _check_scales(scales: Tensor, packed: Tensor, block_shape: tuple[int, int]) -> None:
    blocks = (-(-size // block) for size, block in zip(packed.shape[-2:], block_shape, strict=True))
    shape = (*packed.shape[:-2], *blocks)
    if scales.shape != shape or scales.dtype != torch.float32 or scales.device != packed.device:
        raise ValueError(
            f"weights of {list(packed.shape)} in blocks of {list(block_shape)} need float32 scales of "
            f"{list(shape)} on {packed.device}, got {scales.dtype} {list(scales.shape)} on {scales.device}"
        )


def unfilled(weights: Tensor, format: str) -> QuantizedTensor:
    """Allocate an uninitialised `QuantizedTensor` like these weights, as `torch.empty_like` would."""
    *rows, width = weights.shape
    packed = torch.empty(*rows, layout_of(format).row_bytes(width), dtype=torch.uint8, device=weights.device)
    return QuantizedTensor(packed, format, width, weights.dtype)


def stored_bytes(tensor: Tensor) -> int:
    parts = tensor.stored() if isinstance(tensor, PackedWeights) else [tensor]
    return sum(part.nbytes for part in parts)


def _moved(
    self: PackedWeights, *, dtype: torch.dtype | None = None, device: Any = None, **_: Any
) -> Tensor | None:
    return self.map(lambda part: part.to(device), dtype) if (dtype or self.dtype).is_floating_point else None


def _along_expert_axis(operation: Any) -> Callable[..., Tensor | None]:
    def run(self: PackedWeights, axis: int, *rest: Any) -> Tensor | None:
        return self.map(lambda part: operation(part, 0, *rest)) if axis == 0 and self.dim() > 2 else None

    return run


def _transposed(self: QuantizedTensor, first: int = 0, second: int = 1) -> Tensor | None:
    if {first % self.dim(), second % self.dim()} != {self.dim() - 2, self.dim() - 1}:
        return None
    return self._replace(is_transposed=not self.is_transposed)


def _embedded(self: QuantizedTensor, tokens: Tensor, *_: Any) -> Tensor | None:
    if self.is_transposed or self.scales is not None:
        return None
    packed, layout = torch.embedding(self.packed, tokens), layout_of(self.format)
    if not (layout.has_kernel and packed.is_cpu and can_bypass_torch([packed])) or missing_kernel():
        return layout.unpack(packed, self.width).to(self.dtype).contiguous()
    # Unpacking takes dozens of torch operations, which would be a twentieth of a decoding step.
    rows = packed.new_empty((*tokens.shape, self.width), dtype=torch.float32)
    functions = load_library().functions
    number = functions.turnout_format_number(self.format.encode())
    weights = WEIGHTS.pack(packed.data_ptr(), 0, packed.shape[-1], number, False, 0, 0, 0)
    check_status(functions.turnout_dequantize(weights, tokens.numel(), self.width, rows.data_ptr()))
    return rows.to(self.dtype)


PackedWeights._on_packed = {
    aten.alias.default: lambda self: self.map(lambda part: part),
    aten.detach.default: lambda self: self.map(lambda part: part),
    aten.clone.default: lambda self, **_: self.map(Tensor.clone),
    CONVERTING_COPY: _moved,
    aten.unsqueeze.default: lambda self, axis: self.map(lambda part: part[None]) if axis == 0 else None,
    aten.select.int: _along_expert_axis(aten.select.int),
    aten.slice.Tensor: _along_expert_axis(aten.slice.Tensor),
    aten.index_select.default: _along_expert_axis(aten.index_select.default),
}
QuantizedTensor._on_packed = PackedWeights._on_packed | {
    aten.t.default: _transposed,
    aten.transpose.int: _transposed,
    aten.embedding.default: _embedded,
}
