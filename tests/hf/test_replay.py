import pytest
import torch

import turnout.hf  # noqa: F401
from tests.hf.families import EXPERTS, MAIN, call, tiny_model
from tests.hf.test_families import INSTALLED, MASK, TOKENS
from tests.kernels.problems import relative_error
from tests.routers import assert_same_gradients
from turnout import Balancer, Routes, replay, watch

REAL = MASK.bool()
FAMILIES = [pytest.param(name, marks=() if name in MAIN else pytest.mark.slow) for name in INSTALLED]


def recorded(model, tokens=TOKENS, mask=MASK):
    with torch.no_grad(), watch(model) as seen:
        output = call(model, tokens, mask)
    return output, seen


def gradients_of(model, output):
    model.zero_grad()
    output[REAL].square().sum().backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def shifted(routes, but=(), choices=EXPERTS):
    """Routes that the model would not have chosen."""
    experts = {
        name: own if name in but else ((own + 3) % choices).where(own >= 0, own)
        for name, own in routes.experts.items()
    }
    return Routes(experts, routes.dropped)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_takes_its_own_routes_and_others(family):
    model = tiny_model(family)
    expected, seen = recorded(model)
    routes = seen.routes()
    if family == "phimoe":
        with replay(model, shifted(routes)), pytest.raises(ValueError, match="does not choose by topk"):
            call(model, TOKENS, MASK)
        return
    with replay(model, routes):
        output, again = recorded(model)
    assert relative_error(output[REAL], expected[REAL]) < 1e-5
    assert [(a.counts, a.kept, a.tokens) for a in again.record().layers] == [
        (a.counts, a.kept, a.tokens) for a in seen.record().layers
    ]

    hashed = [n for n in routes.experts if hasattr(getattr(model.get_submodule(n), "gate", None), "tid2eid")]
    others = shifted(routes, hashed, 12 if family == "longcat_flash" else EXPERTS)
    with replay(model, others), watch(model) as seen:
        output = call(model, TOKENS, MASK)
    assert relative_error(output[REAL], expected[REAL]) > 1e-4
    for name, experts in others.experts.items():
        (routing,) = seen.routings[name]
        assert torch.equal(routing.experts, experts.long())
        is_likely = routing.probs.gather(-1, routing.experts.clamp(min=0)) > 1e-20
        assert routing.gates[is_likely & (routing.kept_experts >= 0)].all()
        assert routing.gates.requires_grad
    assert torch.equal(recorded(model)[0], expected)


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3", "deepseek_v2"])
@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "turnout"])
def test_a_block_equals_a_loop_over_the_given_experts(family, implementation):
    settings = {"topk_method": "group_limited_greedy"} if family == "deepseek_v2" else {}
    model = tiny_model(family, **settings)
    model.set_experts_implementation(implementation)
    block, x = model.model.layers[0].mlp, torch.randn(1, 16, 32)
    experts = torch.rand(1, 16, EXPERTS).topk(2).indices
    experts[0, 6:] = -1
    with replay(block, Routes({"moe": experts})), watch(block) as seen:
        y = block(x)
    assert (sum(seen.record().layers[0].kept), seen.record().layers[0].tokens) == (12, 6)

    logits = x[0] @ block.gate.weight.T
    scores = logits.sigmoid() if family == "deepseek_v3" else logits.softmax(-1)
    rows = list(block.shared_experts(x)[0] if family != "mixtral" else 0 * x[0])
    for token, chosen in enumerate(experts[0, :6]):
        gates = scores[token, chosen] * getattr(model.config, "routed_scaling_factor", 1)
        gates = gates if family == "deepseek_v2" else gates / scores[token, chosen].sum()
        for expert, gate in zip(chosen, gates, strict=True):
            a, b = (block.experts.gate_up_proj[expert] @ x[0, token]).chunk(2)
            rows[token] = rows[token] + gate * (block.experts.down_proj[expert] @ (a * a.sigmoid() * b))
    expected = torch.stack(rows)
    assert relative_error(y[0], expected) < 1e-5
    grads = [torch.autograd.grad(side.square().sum(), block.gate.weight)[0] for side in (y, expected)]
    assert relative_error(*grads) < 1e-5


def test_the_routes_of_generation_serve_one_full_pass(tmp_path):
    model, mask = tiny_model("qwen3_moe"), MASK.flip(-1)
    with watch(model) as seen:
        result = model.generate(
            TOKENS, attention_mask=mask, max_new_tokens=5, output_logits=True, return_dict_in_generate=True
        )
    seen.routes().save(tmp_path / "routes.safetensors")
    routes, tokens = Routes.load(tmp_path / "routes.safetensors"), result.sequences
    mask = torch.cat([mask, torch.ones(3, 4, dtype=torch.int64)], 1)
    with replay(model, routes):
        logits = call(model, tokens[:, :-1], mask, position_ids=(mask.cumsum(-1) - 1).clamp(min=0))
        with pytest.raises(ValueError, match="never routes its last token"):
            call(model, tokens)
    assert relative_error(logits[:, -5:], torch.stack(result.logits, 1)) < 1e-5


def test_checkpointing_is_covered_or_refused():
    model = tiny_model("mixtral").train()
    routes = shifted(recorded(model)[1].routes())
    free = gradients_of(model, call(model, TOKENS, MASK))
    with replay(model, routes):
        expected = gradients_of(model, call(model, TOKENS, MASK))
    model.gradient_checkpointing_enable()
    earlier = call(model, TOKENS, MASK)
    with replay(model, routes):
        assert_same_gradients(gradients_of(model, earlier), free)
        assert_same_gradients(gradients_of(model, call(model, TOKENS, MASK)), expected)
        late = call(model, TOKENS, MASK)
    with pytest.raises(RuntimeError, match="inside the same"):
        gradients_of(model, late)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    with replay(model, routes), pytest.raises(RuntimeError, match="use_reentrant=False"):
        call(model, TOKENS, MASK)


@pytest.mark.slow
def test_a_model_compiled_first_is_replayed(fresh_compiler):
    model = tiny_model("mixtral")
    model.set_experts_implementation("turnout")
    routes, compiled = shifted(recorded(model)[1].routes()), torch.compile(model, backend="eager")
    free = call(compiled, TOKENS, MASK)
    with replay(compiled, routes):
        output, expected = call(compiled, TOKENS, MASK), call(model, TOKENS, MASK)
    assert relative_error(output, expected) < 1e-5 < relative_error(output, free)
    assert relative_error(call(compiled, TOKENS, MASK), free) < 1e-5


def test_a_replayed_pass_can_be_balanced():
    model = tiny_model("mixtral")
    routes, balancer = shifted(recorded(model)[1].routes()), Balancer(model)
    with watch(model) as seen, replay(model, routes):
        call(model, TOKENS, MASK)
    balancer.loss(seen).backward()
    for layer, experts in zip(balancer.step().layers, routes.experts.values(), strict=True):
        assert layer.counts == experts[REAL].flatten().bincount(minlength=EXPERTS).tolist()


def test_a_partly_empty_row_is_refused():
    block = tiny_model("mixtral").model.layers[0].mlp
    with (
        pytest.raises(ValueError, match="all of a token's choices"),
        replay(block, Routes({"moe": [[1, -1]]})),
    ):
        pass
    assert "forward" not in vars(block)
