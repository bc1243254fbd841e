"""`experts_implementation="turnout"` and `speed_up_linears`, beyond what the families' test covers."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import turnout.hf
from tests.hf.families import call, tiny_model
from tests.kernels.problems import TOLERANCE, relative_error
from turnout.kernels import native_calls

LAYOUTS = ["mixtral", "gpt_oss", "nemotron_h"]  # plain; transposed, interleaved and with biases; ungated


def bank(family, implementation, **settings):
    model = tiny_model(family, **settings)
    model.set_experts_implementation(implementation)
    return next(module for name, module in model.named_modules() if name.endswith(".experts"))


def inputs(module, tokens=21):
    width = module.down_proj.shape[2 if module.is_transposed else 1]
    return torch.randn(tokens, width), torch.rand(tokens, 8).topk(3).indices, torch.rand(tokens, 3)


def differentiate(module, x, experts, gates):
    x, gates = x.detach().requires_grad_(), gates.detach().requires_grad_()
    y = module(x, experts, gates)
    return [y, *torch.autograd.grad(y.float().square().sum(), [x, gates, *module.parameters()])]


@pytest.mark.parametrize("family", LAYOUTS)
def test_a_sentinel_is_an_empty_slot(family):
    ours, theirs = bank(family, "turnout"), bank(family, "eager")
    x, experts, gates = inputs(ours)
    empty = torch.rand(gates.shape) < 0.4
    actual = differentiate(ours, x, experts.masked_fill(empty, 8), gates.masked_fill(empty, torch.nan))
    expected = differentiate(theirs, x, experts, gates.masked_fill(empty, 0))
    expected[2] = expected[2].masked_fill(empty, 0)
    assert max(map(relative_error, actual, expected)) < 1e-5
    with pytest.raises(ValueError, match="expert number 9 is out of range"):
        ours(x, experts.masked_fill(empty, 9), gates)


@pytest.mark.parametrize("family", LAYOUTS)
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16(family, autocast):
    ours, theirs = bank(family, "turnout").bfloat16(), bank(family, "eager").bfloat16().double()
    x, experts, gates = inputs(ours)
    x = x.bfloat16()
    with torch.autocast("cpu", enabled=autocast):
        actual = differentiate(*((ours.float(), x.float()) if autocast else (ours, x)), experts, gates)
    expected = differentiate(theirs, x.double(), experts, gates.double())
    assert max(map(relative_error, actual, expected)) < 2 * TOLERANCE[torch.bfloat16]


@pytest.mark.parametrize("activation", ["gelu", "relu", "gelu_pytorch_tanh", "relu2"])
@pytest.mark.parametrize(("family", "key"), [("mixtral", "hidden_act"), ("nemotron_h", "mlp_hidden_act")])
def test_only_the_same_function_is_fused(family, key, activation):
    ours, theirs = (bank(family, name, **{key: activation}) for name in ("turnout", "eager"))
    given = inputs(ours)
    assert relative_error(ours(*given), theirs(*given)) < 2e-6


@pytest.mark.parametrize("family", LAYOUTS)
def test_the_weights_are_not_copied(family, monkeypatch):
    module, made = bank(family, "turnout").requires_grad_(False), []
    own = {weight.data_ptr() for weight in module.parameters()}

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            made.extend(
                t.numel() for t in tree_leaves(result) if torch.is_tensor(t) and t.data_ptr() not in own
            )
            return result

    def spied(function):
        def spy(*args):
            with Sizes():
                return function(*args)

        return spy

    for name in ("forward", "backward", "linear"):
        monkeypatch.setattr(native_calls, name, spied(getattr(native_calls, name)))
    x, experts, gates = inputs(module, tokens=2)
    with Sizes():
        module(x.requires_grad_(), experts, gates).sum().backward()
    assert 0 < max(made) < module.down_proj[0].numel()


def test_no_tokens():
    module = bank("gpt_oss", "turnout")
    y, _, _, *grads = differentiate(module, *inputs(module, tokens=0))
    assert y.shape == (0, 32)
    assert not any(grad.any() for grad in grads)


def test_linears_keep_their_results_and_their_names():
    tokens = torch.randint(4, 99, (2, 9))
    plain, fast = tiny_model("gpt_oss"), turnout.hf.speed_up_linears(tiny_model("gpt_oss"))
    assert list(fast.state_dict()) == list(plain.state_dict())
    with torch.no_grad():
        assert 0 < relative_error(call(fast, tokens), call(plain, tokens)) < 1e-5
    for model in (plain, fast):
        model(tokens, labels=tokens).loss.backward()
    for name in ("lm_head.weight", "model.layers.0.self_attn.v_proj.bias"):
        assert relative_error(fast.get_parameter(name).grad, plain.get_parameter(name).grad) < 1e-5
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fast.lm_head(torch.ones(1, 31))


def test_forward_mode_derivatives_reach_through_unfused_experts():
    x, experts, gates = torch.randn(5, 32), torch.rand(5, 8).topk(2).indices, torch.rand(5, 2)

    def tangent(implementation):
        model = tiny_model("gpt_oss")
        model.set_experts_implementation(implementation)
        return torch.func.jvp(lambda x: model.model.layers[0].mlp.experts(x, experts, gates), (x,), (x,))[1]

    assert relative_error(tangent("turnout"), tangent("eager")) < 1e-5
