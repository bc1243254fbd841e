"""`QuantizedTensor`: packed weights that stand where a floating-point tensor stood."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self

import torch
from jaxtyping import Float, UInt8
from torch import Tensor
from torch.utils._pytree import tree_map_only

from turnout.formats.fp8 import BLOCK, MXFP8, as_float32
from turnout.formats.integers import pack_int4, pack_int8, unpack_int4, unpack_int8

WeightFormat = Literal["int8", "int4", "mxfp8"]
_VALUES_AT_ONCE = 1 << 19  # their float32 copies stay in the cache

aten = torch.ops.aten


class _Layout(NamedTuple):
    row_bytes: Callable[[int], int]
    pack: Callable[[Tensor], Tensor]
    unpack: Callable[[Tensor, int], Tensor]


LAYOUTS: dict[str, _Layout] = {
    "int8": _Layout(lambda width: width + 4, pack_int8, unpack_int8),
    "int4": _Layout(lambda width: -(-width // BLOCK) * (BLOCK // 2 + 2), pack_int4, unpack_int4),
    "mxfp8": _Layout(
        lambda width: width + -(-width // BLOCK),
        lambda x: MXFP8.quantize(x).to_bytes(),
        lambda packed, width: MXFP8.from_bytes(packed).dequantize(),
    ),
}


def layout_of(format: str) -> _Layout:
    if format not in LAYOUTS:
        raise ValueError(f"unknown weight format {format!r}: choose from {', '.join(LAYOUTS)}")
    return LAYOUTS[format]


def quantize(
    weights: Float[Tensor, "*experts outputs inputs"], format: WeightFormat
) -> Float[Tensor, "*experts outputs inputs"]:
    """Round each weight to the nearest value of a format.

    "int8" has a scale for each row. "int4" and "mxfp8" have one for each 32 inputs, which makes 4.5
    and 8.25 bits for a weight.
    """
    layout = layout_of(format)
    if weights.dim() < 2 or 0 in weights.shape:
        raise ValueError(
            f"weights must be [..., outputs, inputs] with no size of 0, got {list(weights.shape)}"
        )
    width, result = weights.shape[-1], unfilled(weights, format)
    rows, at_once = weights.detach().reshape(-1, width), -(-_VALUES_AT_ONCE // width)
    for wide, narrow in zip(rows.split(at_once), result.packed.flatten(0, -2).split(at_once), strict=True):
        if not (wide := as_float32(wide)).abs().amax().isfinite():
            raise ValueError("weights that are not finite cannot be quantised")
        narrow.copy_(layout.pack(wide))
    return result


class QuantizedTensor(Tensor):
    """It has the shape and dtype of the weights that it stands for, and cannot be changed.

    `apply_experts`, embeddings and Turnout's dense layers read it packed. Any other operation gets
    a widened copy.

    Attributes:
        packed: each row's values, and then its scales.
        is_transposed: whether it stands for the transpose of those rows.
    """

    packed: UInt8[Tensor, "*experts rows bytes"]
    format: str
    width: int
    is_transposed: bool

    def __new__(
        cls, packed: Tensor, format: str, width: int, dtype: torch.dtype, is_transposed: bool = False
    ) -> Self:
        row_bytes = layout_of(format).row_bytes(width)
        if packed.dtype != torch.uint8 or packed.dim() < 2 or packed.shape[-1] != row_bytes:
            raise ValueError(
                f"{width} weights in {format} take {row_bytes} bytes, got {packed.dtype} {list(packed.shape)}"
            )
        rows = torch.empty(*packed.shape[:-1], width, device="meta")
        form = rows.mT if is_transposed else rows
        with torch.inference_mode(False):  # autograd shares a version counter between a view and its base
            self = Tensor._make_wrapper_subclass(
                cls, form.shape, form.stride(), dtype=dtype, device=packed.device
            )
        self.packed, self.format, self.width, self.is_transposed = packed, format, width, is_transposed
        return self

    def dequantize(self) -> Tensor:
        rows = LAYOUTS[self.format].unpack(self.packed, self.width).to(self.dtype).contiguous()
        return rows.mT if self.is_transposed else rows

    def with_bytes(self, packed: Tensor, dtype: torch.dtype | None = None) -> "QuantizedTensor":
        return QuantizedTensor(packed, self.format, self.width, dtype or self.dtype, self.is_transposed)

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if operation in _ON_PACKED and isinstance(args[0], cls):
            if (result := _ON_PACKED[operation](*args, **kwargs)) is not None:
                return result
        elif operation._schema.is_mutable and isinstance(kwargs.get("out", args[0]), cls):
            raise RuntimeError("quantised weights cannot be changed: train adapters beside them, unmerged")
        elif (result := operation.decompose(*args, **kwargs)) is not NotImplemented:
            return result  # in inference mode, operations such as `mT` and `to` arrive whole
        args, kwargs = tree_map_only(cls, cls.dequantize, (args, kwargs))
        return operation(*args, **kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return ["packed"], (self.format, self.width, self.dtype, self.is_transposed)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], form: tuple[Any, ...], *_: Any) -> "QuantizedTensor":
        return QuantizedTensor(inner["packed"], *form)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedTensor({self.format}, {list(self.shape)}, {self.dtype}, {self.device})"


def unfilled(weights: Tensor, format: WeightFormat) -> QuantizedTensor:
    """What these weights would become, with undefined bytes."""
    *rows, width = weights.shape
    packed = torch.empty(*rows, layout_of(format).row_bytes(width), dtype=torch.uint8, device=weights.device)
    return QuantizedTensor(packed, format, width, weights.dtype)


def stored_bytes(tensor: Tensor) -> int:
    return (tensor.packed if isinstance(tensor, QuantizedTensor) else tensor).nbytes


def _moved(
    self: QuantizedTensor, *, dtype: torch.dtype | None = None, device: Any = None, **_: Any
) -> Tensor | None:
    return self.with_bytes(self.packed.to(device), dtype) if (dtype or self.dtype).is_floating_point else None


def _transposed(self: QuantizedTensor, first: int = 0, second: int = 1) -> Tensor | None:
    if {first % self.dim(), second % self.dim()} != {self.dim() - 2, self.dim() - 1}:
        return None
    return QuantizedTensor(self.packed, self.format, self.width, self.dtype, not self.is_transposed)


def _of_experts(operation: Any) -> Callable[..., Tensor | None]:
    def run(self: QuantizedTensor, axis: int, *rest: Any) -> Tensor | None:
        return self.with_bytes(operation(self.packed, 0, *rest)) if axis == 0 and self.dim() > 2 else None

    return run


def _embedded(self: QuantizedTensor, tokens: Tensor, *_: Any) -> Tensor | None:
    if self.is_transposed:
        return None
    return (
        LAYOUTS[self.format]
        .unpack(aten.embedding(self.packed, tokens), self.width)
        .to(self.dtype)
        .contiguous()
    )


# These leave the weights packed, or give None where they cannot.
_ON_PACKED: dict[Any, Callable[..., Tensor | None]] = {
    aten.alias.default: lambda self: self.with_bytes(self.packed),
    aten.detach.default: lambda self: self.with_bytes(self.packed),
    aten.clone.default: lambda self, **_: self.with_bytes(self.packed.clone()),
    aten._to_copy.default: _moved,
    aten.t.default: _transposed,
    aten.transpose.int: _transposed,
    aten.unsqueeze.default: lambda self, axis: self.with_bytes(self.packed[None]) if axis == 0 else None,
    aten.select.int: _of_experts(aten.select.int),
    aten.slice.Tensor: _of_experts(aten.slice.Tensor),
    aten.index_select.default: _of_experts(aten.index_select.default),
    aten.embedding.default: _embedded,
}
