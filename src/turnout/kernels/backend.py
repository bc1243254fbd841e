"""The base class of the back ends, and the input checks that they share."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from turnout.kernels.activations import activation_named

ProductFormat = Literal["mxfp8"]


class Backend(ABC):
    """An implementation of `apply_experts`. It must accept zero tokens, idle experts and empty slots (-1)."""

    name: ClassVar[str]
    description: ClassVar[str]
    works_under_torch_func: ClassVar[bool] = False

    def obstacle(self, x: Tensor) -> str | None:
        """Say why this back end cannot run on the device and dtype of `x`, or return None if it can."""
        return None

    @abstractmethod
    def experts(
        self,
        x: Tensor,
        experts: Tensor,
        gates: Tensor,
        w_in: Tensor,
        w_out: Tensor,
        b_in: Tensor | None,
        b_out: Tensor | None,
        activation: str,
    ) -> Tensor:
        """Compute `apply_experts`, differentiably."""

    def grouped_gemm(
        self, rows: Tensor, weights: Tensor, bias: Tensor | None, ends: Tensor, format: ProductFormat | None
    ) -> Tensor:
        """Run a differentiable grouped GEMM, [pairs, in] by [experts, out, in], for unfused activations.

        Group e ends at row `ends[e]`. Later rows give zeros. `format` asks for emulated MXFP8.
        """
        raise RuntimeError(f"the {self.name} back end has no grouped GEMM, which custom activations need")

    def kernels(self, operand: Tensor) -> Any:
        """Return the module of kernels that the custom ops call for tensors like this one.

        It has `linear`, `packed_linear` and `outer`, and if it fuses the experts `forward` and `backward`.
        """
        raise NotImplementedError(f"the {self.name} back end has no kernels of its own")


# A torch custom op takes no objects, so it gets a back end's name and looks it up here.
BACKENDS: dict[str, Backend] = {}


def check_inputs(
    x: Tensor,
    experts: Tensor,
    gates: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    b_in: Tensor | None,
    b_out: Tensor | None,
    activation: str,
) -> None:
    """Check shapes, dtypes and devices. It reads no values, so it never waits for a device."""
    x_shape, choices, out_shape = x.shape, experts.shape, w_out.shape
    if len(x_shape) != 2:
        raise ValueError(f"x must be [tokens, d_model], got {list(x_shape)}")
    tokens, d_model = x_shape
    if len(choices) != 2 or choices[0] != tokens:
        raise ValueError(f"experts must be [{tokens}, top_k] to match x, got {list(choices)}")
    if gates.shape != choices:
        raise ValueError(f"gates must be {list(choices)} like experts, got {list(gates.shape)}")
    if len(out_shape) != 3 or out_shape[1] != d_model or 0 in out_shape:
        raise ValueError(
            f"w_out must be [num_experts, {d_model}, d_hidden] to match x, with no size of 0, "
            f"got {list(out_shape)}"
        )
    num_experts, _, d_hidden = out_shape
    width = activation_named(activation).width(d_hidden)

    dtype, device = x.dtype, x.device
    if not dtype.is_floating_point or not gates.dtype.is_floating_point:
        raise TypeError(f"x and gates must be floating point, got {dtype} and {gates.dtype}")
    if experts.dtype != torch.int64:
        raise TypeError(f"experts must be torch.int64, got {experts.dtype}")
    if experts.device != device or gates.device != device:
        raise ValueError(f"x is on {device}, but experts on {experts.device} and gates on {gates.device}")
    for name, tensor, shape in (
        ("w_in", w_in, (num_experts, width, d_model)),
        ("w_out", w_out, out_shape),
        ("b_in", b_in, (num_experts, width)),
        ("b_out", b_out, (num_experts, d_model)),
    ):
        if tensor is None:
            continue
        if tensor.shape != shape:
            raise ValueError(
                f"{name} must be {list(shape)} for {activation} with w_out {list(out_shape)}, "
                f"got {list(tensor.shape)}"
            )
        if tensor.dtype != dtype:
            raise TypeError(f"x is {dtype} but {name} is {tensor.dtype}: cast one, or use autocast")
        if tensor.device != device:
            raise ValueError(f"x is on {device} but {name} is on {tensor.device}")
