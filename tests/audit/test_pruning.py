import shlex
import sys
from unittest.mock import patch

import numpy as np
import pytest
import torch

from tests.hf.families import TOP_K, byte_tokenizer, saved_model
from tests.record.test_findings import counted
from tests.runs import PROSE, json_of, output_of, train
from turnout.audit.pruning import LayerLimits, estimate_pruning
from turnout.record.record import by_domain

TEXTS = {"a b.txt": PROSE[:100], "./-digits.txt": "0123456789" * 9}


def estimate(limits=None, **counts):
    """Of one layer whose gates are all 1."""
    record = by_domain({name: counted(own) for name, own in counts.items()})
    gates = {name: [np.array(own, float)] for name, own in counts.items()}
    return estimate_pruning(record, gates, [limits or LayerLimits()])


def test_the_lost_weight_is_that_of_transformers_own_gates(workspace, capsys):
    model, sums = saved_model(workspace / "model", num_local_experts=8), []
    for name, text in TEXTS.items():
        (workspace / name).write_text(text, encoding="utf-8")
        tokens = torch.tensor([byte_tokenizer()(text)["input_ids"]])
        logits = torch.stack(model(tokens, output_router_logits=True).router_logits)
        best, experts = logits.topk(TOP_K)
        sums.append(torch.zeros_like(logits).scatter(-1, experts, best.softmax(-1)).sum(1).detach())
    pooled = sums[0] + sums[1]  # [layers, experts]
    result = json_of(capsys, "audit", "model", *TEXTS, "--out", "out")["source"]["pruning"]
    assert [(cut["keep"], cut["experts"][0]) for cut in result["cuts"]] == [(0.9, 7), (0.75, 6), (0.5, 4)]
    for cut in result["cuts"]:
        gone = pooled.argsort()[:, : 8 - cut["experts"][0]]
        whole, *parts = (one.gather(1, gone).sum(1) / one.sum(1) for one in (pooled, *sums))
        found = [cut["lost_weight"], cut["lost_in_worst_layer"], *cut["lost_by_domain"].values()]
        expected = torch.stack([whole.mean(), whole.max(), *(part.mean() for part in parts)])
        assert found == pytest.approx(expected.tolist(), rel=1e-4)

    assert result["command"] in output_of(capsys, "report", "out")
    _, *command = shlex.split(result["command"])
    pruned = json_of(capsys, *command, "--context", 16)
    (cut,) = (cut for cut in result["cuts"] if str(cut["keep"]) in command)
    assert [len(layer["kept"]) for layer in pruned["layers"]] == cut["experts"]
    assert pruned["after"]["bytes"] / pruned["before"]["bytes"] == pytest.approx(cut["size"], abs=0.005)


def test_groups_lose_equally_many_and_impossible_cuts_are_left_out():
    counts = [1, 2, 3, 4, 100, 200, 300, 390]
    assert [cut.lost_weight for cut in estimate(a=counts).cuts] == pytest.approx([0.001, 0.003, 0.01])
    (cut,) = estimate(LayerLimits(groups=2, fewest=6), a=counts).cuts
    assert (cut.keep, cut.experts, cut.lost_weight) == (0.75, [6], pytest.approx(0.101))


def test_the_suggested_cut_spares_a_small_domain():
    large = [5000] * 4 + [0] * 4
    assert estimate(a=large).suggested.keep == 0.5
    assert estimate(a=large, b=[0] * 4 + [10, 10, 0, 0]).suggested.keep == 0.75


def test_experts_of_one_domain_stand_out_only_beyond_chance():
    found = estimate(a=[400, 300, 290, 10], b=[4, 300, 296, 400]).domain_experts
    assert {name: own.experts for name, own in found.items()} == {"a": {"ffn": [0]}, "b": {"ffn": [3]}}
    assert found["a"].weight == pytest.approx(0.4)
    assert not any(own.experts for own in estimate(a=[4, 3, 3, 0], b=[0, 3, 3, 4]).domain_experts.values())


def test_gates_that_are_not_finite_give_no_estimate():
    record = by_domain({"a": counted([5, 5])})
    assert not estimate_pruning(record, {"a": [np.array([np.nan, 1])]}, [LayerLimits()]).cuts


def test_a_model_that_compress_would_refuse_gets_the_reason_and_no_command(workspace, capsys):
    assert train("run", "--steps", 1) == 0
    json_of(capsys, "compress", "run", "prose.txt", "--bits", 8, "--max-tokens", 64, "--out", "small")
    with patch.dict(sys.modules, {"turnout.gguf.saving": None}):  # as without the `hf` extra
        output = output_of(capsys, "audit", "small", "prose.txt", "--max-tokens", 64)
    assert "weight lost" in output
    assert "cannot prune this model: GGUF cannot hold small" in output
    assert "--keep-experts" not in output
