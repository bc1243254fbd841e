"""A step of the layer, with its routing and losses, reads nothing from its device and sends nothing to it.

Meta tensors stand in for a GPU's: they have no values, so whatever would wait for one fails.
"""

import pytest
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import turnout
from turnout.kernels import backends

FORMS = [
    {},
    {"router": "switch", "top_k": 1, "capacity_factor": 1.0},
    {"router": "gshard", "capacity_factor": 1.0, "renormalize_after_drop": True},
    {"router": "noisy_top_k", "capacity_factor": 1.0, "drop_order": "probability"},
    {"router": "sigmoid", "shared_experts": 1, "d_latent": 8, "latent_norm": True, "bias": True},
    {"router": "expert_choice", "causal": False},
    {"activation": "polynorm", "shared_experts": 2, "bias": True},
    {"product_format": "mxfp8"},
]
BALANCERS = [
    {"scope": "sequence", "z_coefficient": 0.1},
    {"scope": "global", "importance_coefficient": 0.1},
    {"convention": "transformers"},
    {"convention": "megatron"},
]


class NoTransfers(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        tensors = [one for one in tree_leaves((arguments, options, result)) if isinstance(one, Tensor)]
        copies = "copy" in operation.__name__
        # A number on the host is passed to a kernel as an argument.
        on_host = [one for one in tensors if one.is_cpu and (one.dim() or copies)]
        assert not (on_host and any(one.is_meta for one in tensors)), operation
        assert torch.Tag.dynamic_output_shape not in operation.tags or "index" in operation.__name__, (
            operation
        )
        return result


class NoLiterals(TorchFunctionMode):
    """These copy from the host before the dispatcher sees them."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        assert function not in (torch.tensor, torch.as_tensor, Tensor.new_tensor), function
        assert not (function is Tensor.__getitem__ and isinstance(arguments[1], list))
        return function(*arguments, **options or {})


def new_layer(form, device):
    return turnout.MoE(
        **{"d_model": 16, "d_hidden": 8, "num_experts": 4, "top_k": 2} | form, backend="triton", device=device
    )


def step(model, layers, **options):
    x = torch.empty(2, 5, 16, device="meta", requires_grad=True)
    mask, balancer = torch.empty(2, 5, dtype=torch.bool, device="meta"), turnout.Balancer(model, **options)
    with NoTransfers(), NoLiterals():
        with turnout.watch(model) as seen:
            y = sum(layer(x, mask) for layer in layers)
        (y.sum() + balancer.loss(seen)).backward()
    assert x.grad.shape == x.shape


@pytest.fixture
def _triton_runs_anywhere(monkeypatch):
    monkeypatch.setattr(backends, "_missing_triton", lambda device: None)


@pytest.mark.usefixtures("_triton_runs_anywhere")
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_every_form(form):
    layer = new_layer(form, "meta")
    step(layer, [layer], bias_update="none")


@pytest.mark.usefixtures("_triton_runs_anywhere")
@pytest.mark.parametrize("options", BALANCERS, ids=str)
def test_every_loss_with_two_stacks_and_an_idle_layer(options):
    stacks = {name: nn.ModuleList(new_layer({}, "meta") for _ in range(2)) for name in ("encoder", "decoder")}
    step(nn.ModuleDict(stacks), [*stacks["encoder"], stacks["decoder"][0]], **options)


@pytest.mark.parametrize(
    "wait", [Tensor.tolist, Tensor.nonzero, lambda x: x[[0]], lambda x: x + torch.ones(3).to(x)]
)
def test_the_watchers_notice(wait):
    with pytest.raises((AssertionError, RuntimeError)), NoTransfers(), NoLiterals():
        wait(torch.empty(3, device="meta"))


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_every_form_compiles_whole(fresh_compiler, form):
    layer = new_layer(form, "cuda" if torch.cuda.is_available() else "cpu").eval()
    x = layer.router.weight.new_empty(5, 16).normal_().requires_grad_()
    outputs = [run(x) for run in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager"))]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in outputs))
