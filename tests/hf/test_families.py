"""Every family against its own eager code and plain hooks. Run as a module, it writes the table."""

import inspect
import re
from pathlib import Path

import pytest
import torch
import transformers

import turnout.hf
from tests.hf.families import MAIN, VOCABULARY, call, tiny_model, with_experts_interface
from tests.kernels.problems import relative_error
from turnout import watch
from turnout.hf.experts import fused_activation
from turnout.observe.layers import find_layers

PAGE = Path(__file__).parents[2] / "docs/families.md"
LISTED = dict(re.findall(r"^\| `(\w+)` \| (.*) \|$", PAGE.read_text(encoding="utf-8"), re.MULTILINE))
INSTALLED = [*with_experts_interface(), "switch_transformers"]
TOKENS = torch.randint(4, VOCABULARY, (3, 10), generator=torch.Generator().manual_seed(0))
MASK = torch.tensor([[1] * 10, [1] * 6 + [0] * 4, [1] * 9 + [0]])
# Their gates are not the chosen scores times one number for each token.
RESHAPED_GATES = {"diffusion_gemma_text", "gemma4_text", "phimoe"}
# Their routers choose among more than the experts, so the experts' inputs do not show every choice.
EXTRA_CHOICES = {"longcat_flash", "zaya"}


def banks(model):
    return {name: module for name, module in model.named_modules() if name.endswith(".experts")}


def check_routing(family):
    """Returns the name of the family's scores."""
    model, given = tiny_model(family), {}
    hooks = [
        bank.register_forward_pre_hook(lambda _, args, name=name: given.update({name[:-8]: args[1:]}))
        for name, bank in banks(model).items()
    ]
    expected = call(model, TOKENS, MASK)
    for hook in hooks:
        hook.remove()
    with watch(model) as seen:
        assert torch.equal(call(model, TOKENS, MASK), expected)
    real = MASK.bool().flatten()
    layers = [layer for layer in seen.record().layers if layer.tokens]
    assert [layer.name for layer in layers] == list(given)
    for layer in layers:
        (choices, gates), (routing,) = (value[real] for value in given[layer.name]), seen.routings[layer.name]
        assert (layer.tokens, sum(layer.counts)) == (real.sum(), real.sum() * layer.top_k)
        assert sum(layer.mean_probs) == pytest.approx(1)
        if family == "switch_transformers":
            assert layer.kept == choices.sum((0, 1)).tolist()
        else:
            ran = choices[gates != 0] if family in EXTRA_CHOICES else choices.flatten()
            assert layer.kept[:8] == ran.bincount(minlength=8).tolist()
        check_scores(family, model.get_submodule(layer.name), routing, real)
    return layers[0].rule.removesuffix("_top_k")


def check_scores(family, block, routing, real):
    """The probabilities must be those from which the model made its gates and its choices."""
    ranking = routing.logits if routing.ranking is None else routing.ranking
    logits, probs, experts, gates, ranking = (
        tensor.flatten(0, -2)[real]
        for tensor in (routing.logits, routing.probs, routing.experts, routing.gates, ranking)
    )
    assert logits.min() < 0
    if family not in RESHAPED_GATES:
        ratios = gates / probs.gather(1, experts)
        ratios = ratios[(gates != 0).all(1)]
        torch.testing.assert_close(ratios, ratios[:, :1].expand_as(ratios), rtol=1e-4, atol=0)
        if routing.top_k == 1:
            torch.testing.assert_close(ratios, torch.ones_like(ratios))
    router = getattr(block, "gate", None) or block.router
    if not getattr(router, "num_group", None) and not hasattr(router, "tid2eid"):
        assert torch.equal(ranking.topk(routing.top_k).indices.sort().values, experts.sort().values)


def check_kernels(family):
    """Returns how the experts run."""
    results = []
    for implementation in ("eager", "turnout"):
        model = tiny_model(family)
        model.set_experts_implementation(implementation)
        with torch.profiler.profile(acc_events=True) as profile:
            output = call(model, TOKENS, MASK)[MASK.bool()]
        output.backward(torch.randn(output.shape, generator=torch.Generator().manual_seed(1)))
        grads = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
        results.append({"output": output.detach(), **grads})
    expected, actual = results
    assert any(".experts." in name for name in expected)
    largest = max(float(value.norm()) for name, value in expected.items() if name != "output")
    for name, value in expected.items():
        if value.norm() > 1e-4 * largest or name == "output" or ".experts." in name:
            assert relative_error(actual[name], value) < 2e-4, name
    bank = next(iter(banks(model).values()))
    is_fused = bool(fused_activation(bank))
    operations = {event.name for event in profile.events() if event.name.startswith("turnout::")}
    assert operations == {"turnout::experts_forward" if is_fused else "turnout::grouped_linear"}
    return "fused" if is_fused else "two GEMMs"


def row(family):
    kernels = "its own loop" if family == "switch_transformers" else check_kernels(family)
    return f"{check_routing(family)} | {kernels}"


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name in MAIN else pytest.mark.slow) for name in LISTED]
)
def test_a_listed_family_works_as_the_manual_says(family):
    if family not in INSTALLED:
        pytest.skip("this version of transformers has no such experts")
    assert row(family) == LISTED[family]


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "deepseek_v3"])
def test_a_family_that_is_not_in_the_table_has_its_router_tried_out(family, monkeypatch):
    monkeypatch.setattr("turnout.hf.layers._SCORING_OF", {})
    assert row(family) == LISTED[family]


def test_a_custom_router_or_block_is_not_taken_for_the_stock_one_that_it_derives_from():
    model = tiny_model("mixtral")
    first, second = (layer.mlp for layer in model.model.layers[:2])

    class SigmoidRouter(type(first.gate)):
        def forward(self, x):
            logits = x.flatten(0, -2) @ self.weight.T
            return logits, *logits.sigmoid().topk(self.top_k)

    class SigmoidBlock(type(second)):
        def forward(self, x):
            gates, experts = self.gate(x.flatten(0, 1)).sigmoid().topk(self.top_k)
            return self.experts(x.flatten(0, 1), experts, gates).view_as(x)

    first.gate.__class__, second.__class__ = SigmoidRouter, SigmoidBlock
    second.gate = torch.nn.Linear(model.config.hidden_size, 8)
    assert [layer.rule for layer in find_layers(model)[:2]] == ["sigmoid_top_k"] * 2


def test_two_routers_of_one_unknown_class_may_score_differently():
    model = tiny_model("mixtral")
    routers = [layer.mlp.gate for layer in model.model.layers[:2]]

    class ConfigurableRouter(type(routers[0])):
        def forward(self, x):
            logits = x.flatten(0, -2) @ self.weight.T
            return logits, *(logits.sigmoid() if self.is_sigmoid else logits.softmax(-1)).topk(self.top_k)

    for router, is_sigmoid in zip(routers, (True, False), strict=True):
        router.__class__, router.is_sigmoid = ConfigurableRouter, is_sigmoid
    assert [layer.rule for layer in find_layers(model)[:2]] == ["sigmoid_top_k", "softmax_top_k"]


def test_the_manual_lists_the_main_families():
    assert set(MAIN) <= set(LISTED) & set(INSTALLED)
    registered = transformers.integrations.moe.ALL_EXPERTS_FUNCTIONS["turnout"]
    assert inspect.unwrap(turnout.hf.experts.experts_forward) is inspect.unwrap(registered.func)


if __name__ == "__main__":
    lines = [f"| `{family}` | {row(family)} |" for family in sorted(INSTALLED)]
    head = f"With transformers {transformers.__version__}:\n\n"
    head += "| `model_type` | router scores | how the experts run |\n| --- | --- | --- |"
    introduction = PAGE.read_text(encoding="utf-8").split("With transformers ")[0]
    PAGE.write_text("\n".join([introduction + head, *lines, ""]), encoding="utf-8")
