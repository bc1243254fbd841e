"""A single renormalised gate cannot train its router, and says so."""

import warnings
from contextlib import contextmanager

import pytest
import torch

from tests.hf.families import tiny_model
from tests.runs import train
from turnout import Balancer, MoE, routers, watch


@contextmanager
def warned(times, action="always"):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter(action)
        yield
    assert sum("cannot train" in str(one.message) for one in caught) == times


@pytest.mark.parametrize("renormalize", [None, False, True])
@pytest.mark.parametrize("router", ["top_k", "switch", "noisy_top_k", "sigmoid", "expert_choice"])
def test_it_warns_once_and_only_where_the_router_gets_no_gradient(router, renormalize):
    is_constant = bool(renormalize) and router != "expert_choice"
    with warned(is_constant):
        layer = MoE(8, 4, 4, 1, router=router, renormalize=renormalize, causal=False)
        for _ in range(2):
            layer(torch.randn(30, 8)).square().sum().backward()
    assert (layer.router.weight.grad.norm() < 1e-4 * layer.experts.w_in.grad.norm()) == is_constant


def test_a_router_alone_and_one_that_is_changed_later():
    with warned(1):
        routers.Router(8, 4, 1, renormalize=True)
    layer = MoE(8, 4, 4, 2)
    layer.router.top_k = 1
    with warned(1):
        layer(torch.randn(3, 8))


def test_a_loaded_model_warns_only_when_its_router_is_trained():
    x = torch.randn(3, 8, requires_grad=True)
    with warned(0):
        layer = MoE(8, 4, 4, 1, renormalize=True, device="meta")
        layer.load_state_dict(MoE(8, 4, 4, 1).state_dict(), assign=True)
        layer.eval()(x)
        layer.train().requires_grad_(False)(x)
    with warned(1):
        layer.requires_grad_()(x)


def test_a_run_warns_once(workspace, capsys):
    config = workspace / "tiny.toml"
    config.write_text(
        config.read_text().replace("[model]", "[model]\ntop_k = 1\nrouter_options.renormalize = true")
    )
    with warnings.catch_warnings():
        warnings.simplefilter("default")
        assert train("run", "--steps", 2) == 0
    assert capsys.readouterr().err.count("cannot train") == 1


@pytest.mark.parametrize(
    ("family", "settings", "times"),
    [
        ("mixtral", {}, 1),
        ("qwen3_moe", {"norm_topk_prob": True}, 1),
        ("qwen3_moe", {"norm_topk_prob": False}, 0),
    ],
)
def test_a_transformers_model(family, settings, times):
    model = tiny_model(family, num_experts_per_tok=1, **settings)
    balancer = Balancer(model)
    with warned(times):
        for _ in range(2):
            with watch(model) as seen:
                model(torch.arange(4, 12)[None])
            balancer.loss(seen)
