"""Presets, routers and balancers through `turnout train`."""

import json
import math
import sys

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.runs import error_of, json_of, metrics, tensors, turnout, untimed
from turnout import MoE
from turnout.train.presets import PRESETS

SMALL = """
[model]
d_head = 16
context = 16

[training]
device = "cpu"
steps = 6
batch_size = 4
decay_share = 0.0
warmup_steps = 0
"""
TRAIN = ("train", "prose.txt", "--config", "small.toml", "--depth", 2)
OTHER_FLAGS = [
    ("--router", "gshard", "--capacity-factor", 1, "--activation-checkpointing"),
    ("--router", "noisy_top_k"),
    ("--product-format", "mxfp8"),
    ("--activation-checkpointing", "--preset", "motif-3", "--dtype", "bfloat16"),
    ("--preset", "deepseek-v3", "--router", "top_k"),
    ("--balancer", "quantile", "--dtype", "bfloat16"),
]


@pytest.fixture(autouse=True)
def _small_config(workspace):
    (workspace / "small.toml").write_text(SMALL)


def settings(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(
    "flags",
    [
        *(("--preset", name) for name in PRESETS),
        *(pytest.param(flags, marks=pytest.mark.slow) for flags in OTHER_FLAGS),
    ],
    ids=lambda flags: str(flags[1]),
)
def test_it_learns_resumes_bit_for_bit_and_generates(workspace, capsys, flags):
    random_state = torch.get_rng_state()
    summary = json_of(capsys, *TRAIN, "--out", "whole", *flags)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert turnout(*TRAIN, "--out", "parts", *flags, "--steps", 3) == 0
    assert turnout("train", "--out", "parts", "--resume", *flags, "--steps", 6) == 0
    whole, parts = workspace / "whole", workspace / "parts"
    torch.testing.assert_close(tensors(parts), tensors(whole), rtol=0, atol=0)
    assert untimed(metrics(parts))[3:] == untimed(metrics(whole))[3:]
    assert metrics(whole)[-1]["loss"] < metrics(whole)[0]["loss"] - 0.5
    weights = [t for name, t in tensors(whole).items() if name.endswith((".exp_avg", ".momentum_buffer"))]
    assert summary["total_parameters"] == sum(map(torch.numel, weights))
    assert all(t.any() for name, t in tensors(whole).items() if name.endswith("selection_bias"))
    assert turnout("generate", "whole", "Train", "--dtype", "bfloat16", "--max-tokens", 24) == 0


def test_flags_win_over_a_preset_and_its_widths_follow_the_depth(workspace):
    assert (
        turnout(*TRAIN, "--out", "run", "--preset", "deepseek-v3", "--router", "top_k", "--balancer", "loss")
        == 0
    )
    model, balance = (settings(workspace / "run")[section] for section in ("model", "balance"))
    assert (model["router"], model["num_experts"], model["d_hidden"]) == ("top_k", 32, 24)
    assert (balance["coefficient"], balance["bias_update"]) == (0.05, "none")


def test_a_preset_keeps_its_balancer_under_another_router(workspace):
    assert turnout(*TRAIN, "--out", "run", "--preset", "deepseek-v3", "--router", "top_k") == 0
    assert tensors(workspace / "run")["model.blocks.1.ffn.router.selection_bias"].any()


def test_generating_drops_nothing(capsys):
    assert turnout(*TRAIN, "--out", "run", "--capacity-factor", 0.1) == 0
    limits = []
    hook = torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, _: limits.append(module.capacity_factor) if isinstance(module, MoE) else None
    )
    with hook:
        assert turnout("generate", "run", "Train") == 0
    assert set(limits) == {None}


def test_mtp_modules_are_logged_recorded_and_used_to_speculate(workspace, capsys):
    summary = json_of(capsys, *TRAIN, "--out", "run", "--preset", "deepseek-v3", "--steps", 30)
    rows = metrics(workspace / "run")
    assert rows[-1]["mtp_loss"] < rows[0]["mtp_loss"] - 1
    audit = json_of(capsys, "audit", "run", "prose.txt", "--out", "audit")
    for own, module in (record["layers"] for record in (summary["record"], audit)):
        assert module["name"] == "mtp.0.block.ffn"
        assert module["tokens"] == own["tokens"] - math.ceil(own["tokens"] / 16)  # no window's first

    greedy = ("generate", "run", "Train", "--temperature", 0, "--max-tokens", 60)
    plain, speculative = json_of(capsys, *greedy, "--drafts", 0), json_of(capsys, *greedy)
    tally = speculative["speculation"]
    assert (plain["text"], plain["speculation"]) == (speculative["text"], None)
    assert tally["passes"] + tally["accepted"] in (60, 61)
    assert turnout(*greedy) == 0
    assert f"Acceptance rate {tally['accepted'] / tally['judged']:.0%}" in capsys.readouterr().err
    assert "the model has 1" in error_of(capsys, *greedy, "--drafts", 2)


def test_drops_are_logged_and_the_page_has_every_convention(workspace, capsys):
    summary = json_of(capsys, *TRAIN, "--out", "run", "--preset", "mixtral", "--capacity-factor", 0.5)
    assert all(row["dropped_share"] >= 0.5 for row in metrics(workspace / "run"))
    rows = {row["convention"]: row for row in summary["conventions"]}
    assert [row["coefficient"] for row in rows.values()] == pytest.approx([0.04, 0.02, 0.02, 0.02])
    assert summary["record"]["weighted_loss"] == pytest.approx(0.02 * rows["transformers"]["loss"])
    page = (workspace / "run/report.html").read_text(encoding="utf-8")
    assert all(f"<td>{row['loss']:.4f}</td>" in page for row in rows.values())
    assert "DeepSpeed counts only first choices" in page


def test_tensorboard_has_each_step_of_the_present_run_once(workspace):
    for flags in ((), ("--overwrite", "--steps", 3), ("--resume", "--steps", 5)):
        assert turnout(*TRAIN, "--out", "run", "--tensorboard", *flags) == 0
    events, rows = EventAccumulator(str(workspace / "run/tensorboard")).Reload(), metrics(workspace / "run")
    assert [event.step for event in events.Scalars("loss")] == [1, 2, 3, 4, 5]
    assert [event.value for event in events.Scalars("max_loads/1")] == pytest.approx(
        [r["max_loads"][1] for r in rows]
    )


@pytest.mark.parametrize(
    ("flags", "lines", "message"),
    [
        (("--preset", "llama"), "", "unknown preset 'llama': choose from fast, fast-dense, dense, switch"),
        (("--balancer", "aux"), "", "unknown balancer 'aux': choose from none, loss"),
        (("--router", "expert_choice"), "", "a causal model cannot use the expert_choice router"),
        (("--router", "noisy_top_k", "--balancer", "bias"), "", "takes no selection bias"),
        (("--preset", "dense", "--product-format", "mxfp8"), "", "this model is dense"),
        (("--capacity-factor", 0), "", "capacity_factor"),
        ((), "[model]\nrouter_options = { groups = 2 }", "does not suit the top_k router"),
        ((), "[balance]\nload_coefficient = 0.1", 'needs router = "noisy_top_k"'),
        (("--tensorboard",), "", "install Turnout's 'tensorboard' extra"),
    ],
)
def test_bad_settings_are_named_before_anything_is_written(
    workspace, capsys, monkeypatch, flags, lines, message
):
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    (workspace / "small.toml").write_text(lines)
    assert message in error_of(capsys, *TRAIN, "--out", "run", *flags)
    assert not (workspace / "run").exists()
