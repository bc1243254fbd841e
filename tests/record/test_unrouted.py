"""Tokens that get no expert are counted, and reported unless that is by design or reported as drops."""

import pytest
import torch

from tests.record.choosy import choosy
from tests.runs import output_of
from turnout import Balancer, MoE, Record, watch
from turnout.routers import Router


def watched(layer, x, mask=None):
    with watch(layer, mask) as seen:
        layer(x)
    return seen


def unrouted(record):
    return [finding for finding in record.judge().findings if finding.kind == "unrouted"]


@pytest.mark.parametrize(
    ("threshold", "level"), [(0.152, "info"), (0.2, "warning"), (0.4, "critical"), (1.1, "critical")]
)
def test_tokens_with_no_expert_are_counted_in_any_layout(threshold, level, routing_code):
    torch.manual_seed(0)
    layer, x, real = choosy(threshold), torch.randn(4, 500, 8), torch.rand(4, 500) < 0.8
    chosen = ((x[real] @ layer.router.weight.T).softmax(-1).topk(2).values >= threshold).sum(-1)
    balancer, parts = Balancer(layer), [watched(layer, *part) for part in zip(x, real, strict=True)]
    for seen in parts:
        balancer.loss(seen).backward()
    for record in (
        watched(layer, x, real).record(detail=True),
        sum(seen.record() for seen in parts),
        balancer.step(),
    ):
        (one,), (finding,) = record.layers, unrouted(record)
        assert (one.unrouted_tokens, finding.level) == ((chosen == 0).sum(), level)
        assert one.experts_per_token == pytest.approx(chosen.double().mean().item())
        assert f"{one.unrouted_tokens:,} of {len(chosen):,} tokens" in finding.message
        assert not any("No token reached" in note for note in record.judge().notes)


def test_gates_of_zero_are_no_experts():
    class ReluRouter(Router):
        def score(self, logits):
            return (logits - 1).relu()

    layer, x = MoE(8, 4, 8, 2, router=ReluRouter(8, 8, 2)), torch.randn(500, 8)
    record = watched(layer, x).record()
    assert record.layers[0].unrouted_tokens == ((x @ layer.router.weight.T).amax(-1) <= 1).sum()
    assert unrouted(record)


@pytest.mark.parametrize(
    "options", [{"capacity_factor": 0.1}, {"router": "gshard"}, {"router": "expert_choice", "causal": False}]
)
def test_drops_padding_and_expert_choice_raise_nothing(options):
    record = watched(MoE(8, 4, 8, 2, **options), torch.randn(2000, 8), torch.rand(2000) < 0.5).record()
    assert (record.layers[0].unrouted_tokens > 0) == ("causal" in options)
    assert not unrouted(record)


def test_expert_choice_is_reported_if_all_experts_take_the_same_tokens():
    layer = MoE(8, 4, 8, 2, router="expert_choice", causal=False)
    (finding,) = unrouted(watched(layer, torch.zeros(2000, 8)).record())
    assert (finding.level, "1,500 of 2,000" in finding.message) == ("warning", True)


def test_counts_alone_bound_the_unrouted_tokens_of_an_old_record():
    layer = {"name": "a", "num_experts": 2, "top_k": 1, "tokens": 100, "mean_probs": [0.5, 0.5]}
    (finding,) = unrouted(Record(format=1, layers=[layer | {"counts": [2, 1], "kept": [2, 1]}]))
    assert "at least 97 of 100 tokens" in finding.message


def test_the_page_does_not_claim_k_experts(tmp_path, capsys):
    record = watched(choosy(0.4), torch.randn(1000, 8)).record()
    record.save(tmp_path / "record.json")
    assert "got no expert" in output_of(capsys, "report", tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert f"chose {sum(record.layers[0].counts) / 1000:.3g} on average, at most 2 of 8 experts" in page
