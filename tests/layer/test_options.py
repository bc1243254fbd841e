"""What must hold whichever router and form a layer has."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.kernels.problems import relative_error
from tests.routers import ROUTER_TOP_K, assert_same_gradients, gradients, layer_with, routed
from turnout import Balancer, MoE, Record, Routing, replay, routers, watch

OPTIONS = [
    *({"router": name} for name in ROUTER_TOP_K),
    {"router": "top_k", "selection_bias": True, "capacity_factor": 0.7, "drop_order": "probability"},
    {"router": "gshard", "capacity_factor": 0.7, "renormalize_after_drop": True},
    {
        "router": "sigmoid",
        "shared_experts": 2,
        "d_latent": 6,
        "latent_norm": True,
        "activation": "capped_swiglu",
    },
    {"router": "expert_choice", "activation": "polynorm", "shared_experts": 1, "bias": True},
]
every_layer = pytest.mark.parametrize(
    "options", OPTIONS, ids=lambda options: "-".join(map(str, options.values()))
)


def one_step(layer, x, mask=None, run=None):
    balancer = Balancer(
        layer, coefficient=0.5, z_coefficient=0.1, importance_coefficient=0.2, bias_update="none"
    )
    layer.zero_grad()
    with watch(layer) as seen:
        y = (layer if run is None else run)(x, mask)
    loss = balancer.loss(seen)
    (y.square().sum() + loss).backward()
    return y.detach(), loss.item(), balancer.step().layers[0], gradients(layer)


@every_layer
def test_evaluation_draws_no_random_numbers(options):
    layer, x, outputs = layer_with(**options).eval(), torch.randn(30, 12), []
    for seed in (1, 2):
        state = torch.manual_seed(seed).get_state()
        outputs.append(layer(x))
        assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(*outputs)


@every_layer
def test_five_tokens_alone_and_among_pads(options):
    layer, real = layer_with(**options).eval(), torch.randn(5, 12)
    mask = torch.zeros(16, dtype=torch.bool).index_fill(0, torch.tensor([1, 4, 5, 11, 14]), True)
    padded = torch.full((16, 12), torch.nan).masked_scatter(mask[:, None], real)
    y, loss, record, grads = one_step(layer, padded.view(2, 8, 12), mask.view(2, 8))
    alone, expected_loss, expected, expected_grads = one_step(layer, real)
    assert relative_error(y.flatten(0, 1)[mask], alone) < 1e-5
    assert not y.flatten(0, 1)[~mask].any()
    assert (record.tokens, record.counts, record.kept) == (5, expected.counts, expected.kept)
    assert loss == pytest.approx(expected_loss)
    assert_same_gradients(grads, expected_grads)


@every_layer
@pytest.mark.parametrize("tokens", [0, 4])
def test_no_real_tokens_give_no_loss_and_zero_gradients(options, tokens):
    y, loss, record, grads = one_step(
        layer_with(**options), torch.randn(tokens, 12), torch.zeros(tokens).bool()
    )
    assert (loss, record.tokens, y.shape) == (0, 0, (tokens, 12))
    assert not any(grad.any() for grad in grads.values())


@pytest.mark.parametrize(
    "options", [*OPTIONS[:5], OPTIONS[8], {"router": "switch", "capacity_factor": 0.7}], ids=str
)
def test_later_tokens_leave_earlier_outputs_alone(options):
    layer, x = layer_with(**options).eval(), torch.randn(16, 12)
    changed = torch.cat([x[:8], torch.randn(8, 12)])
    assert relative_error(layer(changed)[:8], layer(x)[:8]) < 1e-6
    if layer.capacity_factor is None:
        assert relative_error(torch.stack([layer(token) for token in x]), layer(x)) < 1e-5


@every_layer
def test_a_checkpoint_repeats_the_same_noise(options):
    layer, x = layer_with(**options), torch.randn(30, 12)
    torch.manual_seed(1)
    _, _, expected, expected_grads = one_step(layer, x)
    torch.manual_seed(1)
    _, _, record, grads = one_step(layer, x, run=lambda *args: checkpoint(layer, *args, use_reentrant=False))
    assert record == expected
    assert_same_gradients(grads, expected_grads)


@every_layer
def test_one_compilation_serves_every_routing_and_mask(fresh_compiler, options):
    layer = layer_with(**options).eval()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for attempt, x in enumerate([torch.randn(2, 9, 12), torch.randn(12).expand(2, 9, 12).clone()]):
        mask = torch.rand(2, 9) < 0.8
        with torch.compiler.set_stance("fail_on_recompile" if attempt else "default"):
            y, _, record, grads = one_step(layer, x, mask, run=compiled)
        expected, _, expected_record, expected_grads = one_step(layer, x, mask)
        assert relative_error(y, expected) < 1e-5
        assert record.kept == expected_record.kept
        assert not any(grads[name].any() for name in grads.keys() - expected_grads.keys())
        assert_same_gradients({name: grads[name] for name in expected_grads}, expected_grads)


@every_layer
@pytest.mark.parametrize("autocast", [False, True])
def test_narrow_layers_decide_in_float32(options, autocast):
    layer, x = layer_with(**options).bfloat16().eval(), torch.randn(40, 12).bfloat16()
    expected, wide = routed(copy.deepcopy(layer).float(), x.float())
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        y, routing = routed(layer.float(), x.float()) if autocast else routed(layer, x)
    assert torch.equal(routing.logits, wide.logits)
    assert torch.equal(routing.kept_experts, wide.kept_experts)
    assert y.dtype == torch.bfloat16
    assert relative_error(y, expected) < 2e-2


@every_layer
def test_a_layers_own_routes_give_its_own_output(options):
    layer, x, mask = layer_with(**options), torch.randn(2, 15, 12), torch.rand(2, 15) < 0.8
    torch.manual_seed(1)
    with watch(layer) as seen:
        _, _, expected, expected_grads = one_step(layer, x, mask)
    torch.manual_seed(1)
    with replay(layer, seen.routes()):
        _, _, record, grads = one_step(layer, x, mask)
    assert record == expected
    assert_same_gradients(grads, expected_grads)


@every_layer
def test_its_record_is_saved_judged_and_one_at_even_load(tmp_path, options):
    layer = layer_with(**options).eval()
    with torch.no_grad(), watch(layer) as seen:
        layer.router.weight.copy_(torch.eye(8, 12))
        layer(torch.randn(3, 1001, 12))
    (record := seen.record(detail=True)).save(tmp_path / "record.json")
    assert Record.load(tmp_path / "record.json") == record
    assert record.score == pytest.approx(1, abs=0.01)
    assert {finding.kind for finding in record.judge().findings} <= {"dropped"}


class Nearest(routers.Router):
    """The example of the manual."""

    def project(self, x):
        return -torch.cdist(x.float(), self.weight.float())


class RoundRobin(nn.Module):
    """It knows nothing of padding."""

    def __init__(self, top_k=2):
        super().__init__()
        self.linear, self.width = nn.Linear(12, 8), top_k

    def forward(self, x, mask):
        logits = self.linear(x)
        experts = (torch.arange(len(x))[:, None] + torch.arange(self.width)) % 8
        return Routing(logits, logits.softmax(-1), experts, logits.softmax(-1).gather(-1, experts))


def test_a_users_subclass_gets_capacity_and_the_bias():
    layer = MoE(12, 10, 8, 1, router=Nearest(12, 8, 1, selection_bias=True), capacity_factor=1)
    balancer = Balancer(layer)
    with watch(layer) as seen:
        layer(layer.router.weight.detach()[[5, 5, 2]] + 0.01)
    balancer.loss(seen).backward()
    assert seen.routings["moe"][0].kept_experts.tolist() == [[5], [-1], [2]]
    assert balancer.step().layers[0].rule == "custom"
    assert layer.router.selection_bias.sign().tolist() == [1, 1, -1, 1, 1, -1, 1, 1]


def test_any_module_can_route():
    layer, x, mask = MoE(12, 10, 8, 2, router=RoundRobin()), torch.randn(4, 12), torch.arange(4) < 3
    x[3] = torch.nan
    y, _, record, grads = one_step(layer, x, mask)
    assert record.counts == [1, 2, 2, 1, 0, 0, 0, 0]
    assert y.any(-1).tolist() == mask.tolist()
    assert grads["router.linear.weight"].isfinite().all()
    with watch(layer) as seen:
        layer(x, mask)
    with pytest.raises(TypeError, match="RoundRobin cannot be replayed"), replay(layer, seen.routes()):
        pass
    with pytest.raises(ValueError, match=r"experts must be \[4, 2\], got \[4, 3\]"):
        MoE(12, 10, 8, 2, router=RoundRobin(3))(x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"router": "sinkhorn"}, "unknown router 'sinkhorn': choose from top_k, switch"),
        ({"router": "switch"}, "takes one expert, but top_k is 3"),
        ({"router": "gshard"}, "takes two experts"),
        ({"router": "expert_choice"}, "a causal model cannot use the expert_choice router"),
        ({"router": "noisy_top_k", "selection_bias": True}, "takes no selection bias"),
        ({"router": routers.TopKRouter}, "a name or an instance"),
        ({"router": routers.TopKRouter(12, 8, 2)}, "top_k is 3, but its router's is 2"),
        ({"router": routers.TopKRouter(12, 8, 3), "renormalize": False}, "give renormalize to it"),
        ({"capacity_factor": 0}, "capacity_factor must be"),
        ({"capacity_factor": 1, "drop_order": "random"}, "unknown drop_order"),
        ({"drop_order": "position"}, "needs a capacity_factor"),
        ({"shared_experts": -1}, "shared_experts must be a whole number of at least 0"),
        ({"d_latent": 0}, "d_latent must be"),
        ({"latent_norm": True}, "needs a d_latent"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_options_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        MoE(12, 10, 8, 3, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": 3}, "do not divide"),
        ({"top_groups": 2}, "only 1 groups"),
        ({"groups": 4}, "allows only 2"),
    ],
)
def test_impossible_groups_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        routers.SigmoidRouter(12, 8, 3, **options)
