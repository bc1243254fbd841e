"""No tensor starts as uninitialised memory."""

import math
import pickle
from itertools import chain

import pytest
import torch
from torch import nn

from tests.parallel.models import mesh_of
from tests.runs import train
from turnout import MoE, load, parallel, routers
from turnout.model import Decoder
from turnout.model.config import MIXERS, DecoderConfig
from turnout.routing.rules import ROUTERS


class Scaled(routers.Router):
    """It has every kind of tensor, and no `reset_parameters`."""

    def __init__(self, d_model, num_experts, top_k, *, start=10.0, **options):
        super().__init__(d_model, num_experts, top_k, **options)
        self.scale = nn.Parameter(torch.tensor(start))
        self.offsets = nn.ParameterList([torch.randn(num_experts)])
        self.register_buffer("order", torch.arange(num_experts).flip(0))
        self.register_buffer("allowed", torch.ones(num_experts, dtype=torch.bool))
        self.register_buffer("unsaved", torch.full((num_experts,), 0.5), persistent=False)
        self.plain = torch.tensor(0.25)

    def project(self, x):
        logits = self.scale * super().project(x) + self.offsets[0]
        return (logits * self.unsaved * self.plain)[..., self.order] * self.allowed


class PartlyReset(Scaled):
    def reset_parameters(self):
        nn.init.constant_(self.scale, 3.0)
        super().reset_parameters()


def assert_constructed(router, scale=10.0):
    assert (router.scale.item(), router.order.tolist(), router.plain) == (scale, [3, 2, 1, 0], 0.25)
    assert (router.unsaved.tolist(), router.allowed.tolist()) == ([0.5] * 4, [True] * 4)
    assert 0.1 < router.offsets[0].norm() < 10


def spoiled(model):
    """What `to_empty` may leave."""
    for tensor in chain(model.parameters(), model.buffers()):
        tensor.data.fill_(math.nan if tensor.is_floating_point() else 0)
    return model


@pytest.mark.parametrize("router", ["sigmoid", "noisy_top_k"])
def test_a_reset_layer_equals_a_new_one(router):
    options = {
        "activation": "polynorm",
        "bias": True,
        "shared_experts": 1,
        "d_latent": 4,
        "latent_norm": True,
    }
    layer = spoiled(MoE(8, 6, 4, 2, router=router, device="meta", **options).to_empty(device="cpu"))
    torch.manual_seed(0)
    layer.reset_parameters()
    torch.manual_seed(0)
    expected = MoE(8, 6, 4, 2, router=router, **options).state_dict()
    torch.testing.assert_close(layer.state_dict(), expected, rtol=0, atol=0)


def test_every_module_of_the_decoder_resets_its_own_tensors():
    """As FSDP does it."""
    parts = {"mixers": list(MIXERS), "streams": 2, "mtp_modules": 1, "dense_layers": 1, "router": "sigmoid"}
    model = spoiled(Decoder(DecoderConfig(depth=len(MIXERS), d_model=32, activation="polynorm", **parts), 9))
    for module in model.modules():
        if own := [*module.parameters(recurse=False), *module.buffers(recurse=False)]:
            module.reset_parameters()
            assert all(tensor.isfinite().all() for tensor in own), module


@pytest.mark.parametrize("reset", [MoE.reset_parameters, lambda layer: layer.router.reset_parameters()])
def test_a_reset_gives_a_custom_router_the_values_of_its_constructor(reset):
    layer = spoiled(MoE(8, 6, 4, 2, router=Scaled(8, 4, 2, start=7.0)))
    reset(layer)
    assert_constructed(layer.router, 7.0)


def initialized(cls, ranks=1):
    torch.manual_seed(0)
    with torch.device("meta"):
        model = nn.Sequential(*(MoE(8, 6, 4, 2, router=cls(8, 4, 2, device="meta")) for _ in range(2)))
    if ranks > 1:
        parallel.shard(model, mesh_of((ranks,)))
    parallel.initialize(model, "cpu")
    return model


@pytest.mark.parametrize(("cls", "scale"), [(Scaled, 10.0), (PartlyReset, 3.0)])
def test_initialize_keeps_the_constructors_values_and_draws_the_rest_as_without_them(cls, scale):
    model, plain = initialized(cls), initialized(routers.Router)
    for layer in model:
        assert_constructed(layer.router, scale)
    assert not torch.equal(model[0].router.offsets[0], model[1].router.offsets[0])
    assert all(torch.equal(model.state_dict()[name], value) for name, value in plain.state_dict().items())


def router_state(ranks):
    return initialized(Scaled, ranks)[1].router.state_dict()


def test_every_rank_gets_the_router_of_one_process(on_ranks):
    for state in on_ranks(2, router_state, 2):
        torch.testing.assert_close(state, router_state(1), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_a_tensor_that_nothing_initialises_is_named(dtype):
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(2, 2), nn.Identity())
        model[0].register_buffer("extra", torch.ones(3, dtype=dtype))
    with pytest.raises(ValueError, match=r"0\.extra \(Linear\) was built on the meta device"):
        parallel.initialize(model, "cpu")
    model[1].register_buffer("other", torch.ones(3, device="meta"))
    with pytest.raises(ValueError, match=r"1\.other \(Identity\) is on the meta device"):
        parallel.initialize(model, "cpu")


def test_a_router_that_cannot_be_built_again_says_so():
    router = pickle.loads(pickle.dumps(Scaled(8, 4, 2))).to("meta")
    with (
        pytest.warns(UserWarning, match="Scaled.scale was not reset"),
        pytest.raises(ValueError, match="scale"),
    ):
        parallel.initialize(router, "cpu")


def test_a_run_starts_resumes_and_loads_with_a_custom_router(workspace, monkeypatch):
    monkeypatch.setitem(ROUTERS, "scaled", Scaled)
    assert train("run", "--router", "scaled", "--steps", 2, "--learning-rate", 1e-6) == 0
    assert train("run", "--resume", "--steps", 3, "--learning-rate", 1e-6) == 0
    router = load("run").blocks[1].ffn.router
    assert router.scale.item() == pytest.approx(10, abs=1e-4)
    assert_constructed(router, router.scale.item())
