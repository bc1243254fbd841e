"""Ablations with `turnout train` and `train_model`: settings, budgets, and classes of one's own."""

import json
import math
import shutil
import sys
from itertools import count
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import turnout as library
from tests.model.parts import VOCABULARY, small_decoder
from tests.runs import error_of, json_of, metrics, tensors, train, turnout, untimed
from turnout.train.config import TrainingConfig
from turnout.train.utilization import flops_per_token

TINY = ("train", "prose.txt", "--config", "tiny.toml", "--out", "run")
EXAMPLE = Path(__file__).parents[2] / "examples/research_routers.py"


def sets(*assignments):
    return [word for assignment in assignments for word in ("--set", assignment)]


def settings_of(folder):
    sections = json.loads(Path(folder, "config.json").read_text()).values()
    return {key: value for section in sections for key, value in section.items()}


def assert_same_run(first, second):
    assert untimed(metrics(first)) == untimed(metrics(second))
    torch.testing.assert_close(tensors(first), tensors(second), rtol=0, atol=0)


def test_any_setting_can_be_set(workspace):
    assignments = sets("qk_norm=True", "training.schedule=cosine", "z_coefficient=1e-3", "coefficient=0.5")
    assignments += sets("router_options.groups=2", "d_query_latent=none", "product_format=none", "steps=1")
    flags = ("--preset", "deepseek-v3", "--experts", 6, "--top-k", 3, "--balancer", "bias")
    assert train("run", *flags, *assignments, *sets('mixers=["attention", "latent"]')) == 0
    assert settings_of("run").items() >= {
        "qk_norm": True, "schedule": "cosine", "z_coefficient": 0.001, "coefficient": 0.5, "steps": 1,
        "num_experts": 6, "top_k": 3, "d_query_latent": None, "mixers": ["attention", "latent"],
    }.items()  # fmt: skip
    assert (
        settings_of("run")["router_options"].items() >= {"groups": 2, "top_groups": 2, "scale": 2.5}.items()
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (sets("top-k=2"), "unknown setting 'top-k': did you mean top_k?"),
        (sets("model.steps=2"), "did you mean training.steps?"),
        (sets("depth.x=2"), "depth has no parts"),
        (sets("depth"), "--set takes KEY=VALUE"),
        (sets("depth=two"), "model.depth: Input should be a valid integer"),
        (sets("custom_loss_options.a=1"), "needs a custom_loss"),
        (["--steps", 3, "--minutes", 1], "steps and minutes both set the length"),
        (sets("muon_momentum=.5"), "muon_momentum has no effect without optimizer=muon"),
        (["--tokens", "lots"], "--tokens"),
        (["--router", "nowhere:Router"], "cannot import 'nowhere'"),
        (["--router", "os:system"], "os has no subclass of torch.nn.Module that is called 'system'"),
    ],
)
def test_a_bad_setting_is_named(flags, message, workspace, capsys):
    assert message in error_of(capsys, *TINY, *flags)
    assert not Path("run").exists()


def test_a_runs_config_repeats_it(workspace):
    assert train("first", "--preset", "fast", "--tokens", 300) == 0
    assert [row["tokens"] for row in metrics(workspace / "first")] == [64, 128, 192, 256, 320]
    assert turnout("train", "prose.txt", "--config", "first/config.json", "--out", "second") == 0
    assert_same_run(workspace / "first", workspace / "second")
    assert turnout("train", "prose.txt", "--config", "first/config.json", "--out", "third", "--steps", 2) == 0
    assert len(metrics(workspace / "third")) == 2


def test_a_kept_checkpoint_is_a_model_and_resumes_muon_bit_for_bit(workspace):
    assert train("run", "--preset", "fast", *sets("keep_checkpoints=2")) == 0
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["step-12", "step-8"]
    assert library.load("run/checkpoints/step-8").config.convolution
    shutil.copytree("run/checkpoints/step-8", "branch")
    assert turnout("train", "--out", "branch", "--resume") == 0
    assert untimed(metrics(workspace / "branch")) == untimed(metrics(workspace / "run"))[8:]
    torch.testing.assert_close(tensors(workspace / "branch"), tensors(workspace / "run"), rtol=0, atol=0)
    assert train("run", "--overwrite") == 0
    assert not list(Path("run/checkpoints").iterdir())


def test_files_of_ones_own_among_the_kept_checkpoints_stay(workspace):
    assert train("run", "--steps", 4, *sets("keep_checkpoints=1")) == 0
    Path("run/checkpoints/step-4/notes.md").write_text("mine")
    Path("run/checkpoints/step-99").mkdir()
    shutil.copy("run/checkpoint.safetensors", "run/checkpoints/step-99")
    assert turnout("train", "--out", "run", "--resume", "--steps", 8) == 0
    assert Path("run/checkpoints/step-8/checkpoint.safetensors").exists()
    assert train("run", "--overwrite") == 0
    left = sorted(path.as_posix().removeprefix("run/checkpoints/") for path in Path("run").glob("*/*/*"))
    assert left == ["step-4/notes.md", "step-99/checkpoint.safetensors"]


def test_a_balancer_changes_only_how_a_preset_is_balanced(workspace, capsys):
    assert train("own", "--preset", "fast") == train("bias", "--preset", "fast", "--balancer", "bias") == 0
    changed = json_of(capsys, "compare", "own", "bias")["different_settings"]
    assert changed.keys() == {"router_options", "coefficient", "bias_update"}
    again = ("train", "prose.txt", "--config", "own/config.json", "--preset", "fast-dense", "--out", "dense")
    assert "--preset would change nothing" in error_of(capsys, *again)


def test_a_budget_of_minutes_is_met_and_can_be_raised(workspace, monkeypatch, capsys):
    monkeypatch.setattr(
        "turnout.train.loop.time", type("Clock", (), {"perf_counter": count(0, 0.25).__next__})
    )
    assert train("run", "--minutes", 0.5) == 0
    rows = metrics(workspace / "run")
    assert rows[-1]["seconds"] == pytest.approx(30, abs=1)
    assert settings_of("run")["steps"] == len(rows)
    planned = TrainingConfig(steps=len(rows), warmup_steps=2)
    assert [row["learning_rate"] for row in rows] == [planned.learning_rate_at(row["step"]) for row in rows]
    assert json_of(capsys, "train", "--out", "run", "--resume")["step"] == len(rows)
    assert "--minutes must be higher" in error_of(
        capsys, "train", "--out", "run", "--resume", "--minutes", 0.4
    )
    assert json_of(capsys, "train", "--out", "run", "--resume", "--minutes", 0.75)[
        "seconds"
    ] == pytest.approx(45, abs=1)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [1, 1, 1, 1]),
        ("linear", [1, 0.75, 0.5, 0.25]),
        ("cosine", [1, 0.5 + 0.5**1.5, 0.5, 0.5 - 0.5**1.5]),
    ],
)
def test_schedules(schedule, rates):
    config = TrainingConfig(steps=5, warmup_steps=2, learning_rate=1.0, schedule=schedule)
    assert list(map(config.learning_rate_at, range(1, 6))) == pytest.approx([0.5, *rates])


@pytest.mark.parametrize("preset", ["dense", "kimi-k3", "hybrid"])
def test_zero_outputs_start_from_a_uniform_prediction_and_learn(preset, workspace):
    assert train("run", "--preset", preset, *sets("zero_init_outputs=true")) == 0
    first, *_, last = metrics(workspace / "run")
    assert first["loss"] == pytest.approx(math.log(257))
    assert last["loss"] < first["loss"] - 0.1
    assert all(
        weights.any()
        for name, weights in tensors(workspace / "run").items()
        if name.startswith("model.") and weights.dim() > 1
    )


def test_train_model_is_the_command_with_a_callback(workspace):
    logged = []
    result = library.train_model(
        "prose.txt", "python", config="tiny.toml", settings={"top_k": 3}, callback=logged.append
    )
    assert train("command", "--top-k", 3) == 0
    assert_same_run(workspace / "python", workspace / "command")
    assert [row["step"] for row in logged] == list(range(1, 13))
    assert result.metrics == logged[-1]
    assert {type(value) for row in logged for value in row.values()} == {int, float}
    assert result.metrics["max_loads/1"] == metrics(workspace / "command")[-1]["max_loads"][1]
    torch.testing.assert_close(result.model.state_dict(), library.load("python").state_dict())
    assert Path("python/report.html").exists()
    assert library.train_model([], "python", resume=True).metrics == result.metrics


def test_flops_are_those_that_torch_counts():
    model, tokens = (
        small_decoder(dtype=torch.float32, depth=2, mtp_modules=0),
        torch.randint(VOCABULARY, (3, 20)),
    )
    with (
        FlopCounterMode(display=False) as counter,
        torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
    ):
        model(tokens).sum().backward()
    config = model.config
    masked = 12 * config.depth * config.heads * config.d_head * (20 - 1) / 2  # torch counts future keys too
    norms = 6 * (2 * config.depth + 1) * config.d_model
    assert flops_per_token(model, 20) == counter.get_total_flops() / tokens.numel() - masked + norms


@pytest.mark.slow
def test_compiling_changes_little(workspace, fresh_compiler):
    flags = ("--preset", "fast", "--depth", 1, "--steps", 3)
    assert train("eager", *flags) == train("compiled", *flags, "--compile") == 0
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
    for eager, compiled in zip(metrics(workspace / "eager"), metrics(workspace / "compiled"), strict=True):
        assert compiled["grad_norm"] == pytest.approx(eager["grad_norm"], rel=1e-3)


def test_a_dense_baseline_runs_in_the_same_loop():
    model = small_decoder(preset="dense")
    with pytest.raises(ValueError, match="holds no MoE layer"):
        library.Balancer(model)
    balancer = library.Balancer(model, bias_update="sign", allow_dense=True)
    with library.watch(model, allow_dense=True) as seen:
        loss = model(torch.randint(VOCABULARY, (2, 5))).sum()
    assert balancer.loss(seen) == 0
    (loss + balancer.loss(seen)).backward()
    assert balancer.step().layers == seen.record().layers == []


@pytest.fixture
def forget_example(workspace):
    """Put the example into the working folder, and give a function that undoes its import."""
    shutil.copy(EXAMPLE, workspace)
    yield lambda: sys.modules.pop(EXAMPLE.stem, None)
    sys.modules.pop(EXAMPLE.stem, None)


def test_a_run_imports_its_router_again_only_with_consent(forget_example, capsys):
    assert train("run", "--router", "research_routers:HashRouter", "--balancer", "none", "--steps", 2) == 0
    lines = [
        ("generate", "run", "Train", "--max-tokens", 3),
        ("eval", "run", "prose.txt"),
        ("train", "--out", "run", "--resume", "--steps", 3),
        ("train", "prose.txt", "--config", "run/config.json", "--out", "again"),
        ("train", "prose.txt", "--init-from", "run", "--out", "further", "--steps", 1, "--balancer", "none"),
        (
            "compress",
            "run",
            "prose.txt",
            "--bits",
            8,
            "--max-tokens",
            64,
            "--eval-tokens",
            32,
            "--out",
            "small",
        ),
        ("eval", "small", "prose.txt"),
    ]
    for line in lines:
        forget_example()
        assert "needs the class research_routers:HashRouter" in error_of(capsys, *line)
        assert EXAMPLE.stem not in sys.modules
        assert turnout(*line, "--trust-remote-code") == 0, capsys.readouterr().err
    forget_example()
    assert turnout("report", "run") == turnout("compare", "run", "again") == 0
    assert EXAMPLE.stem not in sys.modules


def test_hash_routing_follows_the_token_alone(forget_example, capsys):
    flags = ("--router", "research_routers:HashRouter", "--balancer", "none", "--activation-checkpointing")
    assert train("run", *flags, *sets("mtp_modules=1", "steps=1")) == 0
    model, tokens = library.load("run", trust_remote_code=True), torch.tensor([[5, 9, 5, 70, 9, 71]])
    with library.watch(model) as seen:
        model(tokens)
    for routing in (seen.routings[f"blocks.{layer}.ffn"][0] for layer in range(2)):
        assert torch.equal(routing.experts[0, [0, 1]], routing.experts[0, [2, 4]])
        assert len(routing.experts[0].unique(dim=0)) > 1
    assert turnout("generate", "run", "Train", "--max-tokens", 5, "--trust-remote-code") == 0
    prune = ("compress", "run", "prose.txt", "--keep-experts", 0.5, "--max-tokens", 64, "--out", "small")
    assert turnout(*prune, "--trust-remote-code") == 1
    assert "its router reads token ids" in capsys.readouterr().err
    with pytest.raises(ValueError, match=r"HashRouter needs token_ids of \[3\], got none"):
        model.blocks[0].ffn(torch.randn(3, 32))


def test_a_custom_loss_thins_out_relu_routing(forget_example, workspace, capsys):
    def experts_per_token(out, *assignments):
        flags = (
            "--router",
            "research_routers:ReLURouter",
            "--balancer",
            "none",
            "--learning-rate",
            0.02,
            "--top-k",
            4,
        )
        layer = json_of(capsys, *TINY[:-1], out, *flags, *sets(*assignments))["record"]["layers"][0]
        return sum(layer["counts"]) / layer["tokens"]

    options = ("custom_loss_options.coefficient=5", "custom_loss_options.target=0.5")
    thinned = experts_per_token("sparse", "custom_loss=research_routers:Sparsity", *options)
    assert 0 < thinned < experts_per_token("plain") / 2
    assert metrics(workspace / "sparse")[0]["custom_loss"] > 0
    assert "custom_loss" not in metrics(workspace / "plain")[0]
