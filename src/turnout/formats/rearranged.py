"""Packed weights that a file stores in another arrangement than the model's, used without a copy."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from turnout.formats.quantized import PackedWeights, QuantizedTensor, aten


class Reordered(PackedWeights):
    """A matrix whose rows (`axis` -2) or columns (-1) are stored permuted: `order[i]` is where i lies."""

    matrix: QuantizedTensor
    order: Tensor
    axis: int

    def __new__(cls, matrix: QuantizedTensor, order: Tensor, axis: int) -> Self:
        self = cls._shaped_like(torch.empty(matrix.shape, device="meta"), matrix.dtype, matrix.device)
        self.matrix, self.order, self.axis = matrix, order, axis
        return self

    def dequantize(self) -> Tensor:
        return self.matrix.dequantize().index_select(self.axis, self.order.to(self.device))

    def stored(self) -> list[Tensor]:
        return self.matrix.stored()

    def map(self, change: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None) -> "Reordered":
        return Reordered(self.matrix.map(change, dtype), self.order, self.axis)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[tuple[int, ...], int]]:
        return ["matrix"], (tuple(self.order.tolist()), self.axis)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, QuantizedTensor], description: Any, *_: Any) -> "Reordered":
        return Reordered(inner["matrix"], torch.tensor(description[0], device="cpu"), description[1])

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Reordered({self.matrix!r}, axis={self.axis})"


class Assembled(PackedWeights):
    """Weights that are stored as two packed tensors. A subclass says how they are put together."""

    first: QuantizedTensor
    second: QuantizedTensor

    def __new__(cls, first: QuantizedTensor, second: QuantizedTensor) -> Self:
        self = cls._shaped_like(
            torch.empty(cls.shape_of(first, second), device="meta"), first.dtype, first.device
        )
        self.first, self.second = first, second
        return self

    @staticmethod
    def shape_of(first: QuantizedTensor, second: QuantizedTensor) -> tuple[int, ...]:
        raise NotImplementedError

    def stored(self) -> list[Tensor]:
        return self.first.stored() + self.second.stored()

    def map(self, change: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None) -> Self:
        return type(self)(self.first.map(change, dtype), self.second.map(change, dtype))

    def __tensor_flatten__(self) -> tuple[list[str], type[Self]]:
        return ["first", "second"], type(self)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, QuantizedTensor], cls: Any, *_: Any) -> Any:
        return cls(**inner)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({self.first!r}, {self.second!r})"


class Interleaved(Assembled):
    """A `w_in` whose gate and up rows alternate, as in gpt-oss, stored as the gate and the up projection."""

    @staticmethod
    def shape_of(first: QuantizedTensor, second: QuantizedTensor) -> tuple[int, ...]:
        *experts, rows, columns = first.shape
        return (*experts, rows, 2 * columns) if first.is_transposed else (*experts, 2 * rows, columns)

    def dequantize(self) -> Tensor:
        axis = -1 if self.first.is_transposed else -2
        return torch.stack([self.first.dequantize(), self.second.dequantize()], axis).flatten(axis - 1, axis)


class KeysAndValues(Assembled):
    """Latent attention's `kv_b_proj`, stored as [heads, rank, d_key] and [heads, d_value, rank]."""

    @staticmethod
    def shape_of(first: QuantizedTensor, second: QuantizedTensor) -> tuple[int, ...]:
        *outer, heads, rank, d_key = first.shape
        return (*outer, heads * (d_key + second.shape[-2]), rank)

    def dequantize(self) -> Tensor:
        return torch.cat([self.first.dequantize().mT, self.second.dequantize()], -2).flatten(-3, -2)


def _transposed(self: Interleaved, *axes: int) -> Tensor | None:
    parts = [QuantizedTensor._on_packed[aten.t.default](part, *axes) for part in (self.first, self.second)]
    return None if parts[0] is None else Interleaved(*parts)  # type: ignore[arg-type]


Interleaved._on_packed = PackedWeights._on_packed | dict.fromkeys(
    (aten.t.default, aten.transpose.int), _transposed
)


def rows_of(weights: Tensor, rows: slice | Tensor) -> Tensor:
    """Select rows of each matrix. Those of a `QuantizedTensor` stay packed, and a slice of them is a view."""
    if isinstance(weights, Reordered) and weights.axis == -2:
        return rows_of(weights.matrix, weights.order[rows])
    if not isinstance(weights, QuantizedTensor) or weights.is_transposed:
        return weights[..., rows, :]
    packed = weights.packed[..., rows, :]
    if weights.scales is None:
        return weights.with_bytes(packed)
    height, width = weights.block_shape
    scales = weights.scales[..., torch.arange(weights.shape[-2], device=weights.device)[rows] // height, :]
    return weights._replace(packed=packed, scales=scales, block_shape=(1, width))
