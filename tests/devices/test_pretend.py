"""The pretend device refuses what a real one does, and no more."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn

from tests.devices.pretend import DeviceError, pretend
from turnout import apply_experts
from turnout.formats import quantize
from turnout.kernels import torch_calls


class ForgetsTheDeviceInBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient * torch.ones(3))


MISTAKES = {
    "a sum with a CPU tensor": lambda x: x + torch.ones(3),
    "a sum with NumPy's memory": lambda x: x + torch.from_numpy(np.ones(3, np.float32)),
    "a sum with a list's values": lambda x: x + torch.tensor([1, 2, 3]),
    "a copy that went to the CPU": lambda x: x.cpu() * x,
    "a concatenation": lambda x: torch.cat([x[1:].exp(), torch.zeros(1)]),
    "a CPU tensor indexed from the device": lambda x: torch.ones(3)[x.long()],
    "a CPU scalar changed in place": lambda x: torch.zeros(()).add_(x.sum()),
    "index_select with CPU indices": lambda x: x.index_select(0, torch.tensor([0])),
    "a module left on the CPU": lambda x: nn.Linear(3, 3)(x),
    "quantised weights left on the CPU": lambda x: x @ quantize(torch.ones(3, 3), "int8"),
    "lists that do not pair up": lambda x: torch._foreach_add([x, x], [x, torch.ones(3)]),
    "backward": lambda x: ForgetsTheDeviceInBackward.apply(x.requires_grad_()).sum().backward(),
    "numpy()": lambda x: x.numpy(),
    "np.asarray": np.asarray,
    "a CPU generator in a factory": lambda x: torch.rand(3, device=x.device, generator=torch.Generator()),
    "a CPU generator in sampling": lambda x: x.multinomial(1, generator=torch.Generator()),
}
MISSING_ON_MPS = {
    "double()": lambda x: x.double(),
    "a float64 sum": lambda x: x.sum(dtype=torch.float64),
    "a float64 factory": lambda x: torch.zeros(3, dtype=torch.float64, device=x.device),
    "float64 from NumPy": lambda x: torch.tensor(np.ones(3), device=x.device),
    "float64 moved there": lambda x: torch.ones(3).double().to(x.device),
    "a float8 cast": lambda x: x.to(torch.float8_e4m3fn),
    "a float8 view": lambda x: x.byte().view(torch.float8_e8m0fnu),
}


@pytest.mark.parametrize("kind", ["cuda", "mps"])
@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_that_the_cpu_allows_is_caught(name, kind):
    with pretend(kind):
        MISTAKES[name](torch.ones(3))
        with pytest.raises(DeviceError):
            MISTAKES[name](torch.ones(3, device=kind))


@pytest.mark.parametrize("name", MISSING_ON_MPS)
def test_only_mps_lacks_float64_and_float8(name):
    with pretend("cuda"):
        MISSING_ON_MPS[name](torch.ones(3, device="cuda"))
    with pretend("mps"), pytest.raises(DeviceError, match="does not have that dtype"):
        MISSING_ON_MPS[name](torch.ones(3, device="mps"))


def test_two_gpus_do_not_mix():
    with pretend("cuda"), pytest.raises(DeviceError, match="on cuda:0, and found one on cuda:1"):
        torch.ones((), device="cuda") + torch.ones((), device="cuda:1")


def test_a_mistake_inside_one_of_turnout_s_operations_is_caught(monkeypatch):
    monkeypatch.setattr(torch_calls, "linear", lambda rows, *_: rows + torch.ones(4))
    with pretend("mps"):
        x, weights = torch.ones(1, 4, device="mps"), torch.ones(1, 4, 4, device="mps")
        with pytest.raises(DeviceError):
            apply_experts(x, x[:, :1].long() - 1, x[:, :1], weights, weights, activation="relu")


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_what_torch_allows_works_and_says_where_it_is(kind):
    with pretend(kind):
        host = torch.arange(3.0, requires_grad=True)
        x, layer = host.to(kind), deepcopy(nn.Linear(3, 3).to(kind))
        on_device = [
            x * torch.tensor(2.0),
            x[torch.tensor([0, 2])],
            x.new_tensor([1]),
            deepcopy(x.detach()),
            torch.empty_like(x).copy_(host),
            nn.functional.one_hot(x.long(), 3),
            quantize(layer.weight, "int8").cpu().to(kind).bfloat16().dequantize(),
        ]
        (layer(x).sum() + x.square().sum()).backward()
        on_cpu = [host, host.grad, x.cpu().double(), torch.empty(3).copy_(x), x.new_ones(1, device="cpu")]
        assert {tensor.device for tensor in [*on_device, layer.weight.grad]} == {torch.device(kind, 0)}
        assert all(tensor.is_cpu for tensor in on_cpu)
        torch.testing.assert_close(host.grad, layer.weight.sum(0).cpu() + 2 * host)
    assert x.is_cpu
