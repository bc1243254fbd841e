"""`Backend`: one way to run the experts. All that differs between back ends is a method of it."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Literal

from torch import Tensor

ProductFormat = Literal["mxfp8"]


class Backend(ABC):
    """Its inputs have been checked. They may have no tokens, idle experts, and the expert -1."""

    name: ClassVar[str]
    description: ClassVar[str]
    works_under_torch_func: ClassVar[bool] = False

    def obstacle(self, x: Tensor) -> str | None:
        """Say why it cannot run on tokens of this device and dtype, or give None if it can."""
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
        self,
        rows: Tensor,
        weights: Tensor,
        bias: Tensor | None,
        ends: Tensor,
        product_format: ProductFormat | None,
    ) -> Tensor:
        """Multiply [pairs, in] by [experts, out, in], differentiably, for activations that are not fused.

        Group e ends at row `ends[e]`. Later rows give zeros.
        """
        raise RuntimeError(f"the {self.name} back end runs only the activations of apply_experts")

    def kernels(self, operand: Tensor) -> Any:
        """The module that computes on real tensors like this one, inside the torch operations.

        It has `linear`, `packed_linear` and `outer`, and if it fuses the experts `forward` and `backward`.
        """
        raise NotImplementedError(f"the {self.name} back end has no kernels of its own")


# A torch operation takes no objects, so it gets a back end's name and looks it up here.
BACKENDS: dict[str, Backend] = {}
