"""`Bank`: one interface to a module of stacked experts, Turnout's or another library's."""

from collections.abc import Callable
from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor, nn

from turnout.layer.experts import ExpertBank


@dataclass(frozen=True, eq=False)
class Bank:
    """The weights and activation of an experts module, whose forward takes (tokens, experts, gates).

    Attributes:
        names: its attributes for `w_in`, `w_out`, `b_in` and `b_out`. It may lack the biases.
        activate, finish: f(rows, each row's expert), applied after the first and after the second GEMM.
        is_transposed: whether it keeps its matrices as [experts, inputs, outputs].
        is_interleaved: whether its gate and up rows alternate.
    """

    module: nn.Module
    names: tuple[str, str, str, str]
    activate: Callable[[Tensor, Tensor], Tensor]
    finish: Callable[[Tensor, Tensor], Tensor] | None = None
    is_transposed: bool = False
    is_interleaved: bool = False

    @classmethod
    def of_turnout(cls, module: ExpertBank) -> "Bank":
        return cls(module, ("w_in", "w_out", "b_in", "b_out"), module.activate)

    @property
    def w_in(self) -> Float[Tensor, "num_experts width d_model"]:
        return self.turned(getattr(self.module, self.names[0]))

    @property
    def w_out(self) -> Float[Tensor, "num_experts d_model d_hidden"]:
        return self.turned(getattr(self.module, self.names[1]))

    @property
    def biases(self) -> list[Tensor | None]:
        return [getattr(self.module, name, None) for name in self.names[2:]]

    def turned(self, matrices: Tensor) -> Tensor:
        """Convert matrices from the module's layout to that of `apply_experts`, or back."""
        return matrices.mT if self.is_transposed else matrices
