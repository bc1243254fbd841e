"""`speed_up_linears`: run a model's `nn.Linear` layers on Turnout's CPU matmul kernel too."""

from typing import TypeVar

from torch import Tensor, nn

from turnout._torch_internals import rebind_hooked_forward
from turnout.kernels.dense import linear

Model = TypeVar("Model", bound=nn.Module)


class KernelLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def speed_up_linears(model: Model) -> Model:
    """Run every plain `nn.Linear` of `model` on the CPU kernel. It changes the model, and returns it.

    The parameters and the saved files stay as they are. On other devices, under autocast, under
    `torch.compile` and while their weights are being trained, the layers run as before.
    """
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = KernelLinear
            rebind_hooked_forward(module)
    return model
