"""`turnout compress`, and what can be done with its models."""

import json
import re
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import turnout as library
from tests.hf.families import call, saved_model
from tests.kernels.problems import relative_error
from tests.runs import PROSE, error_of, json_of, output_of, train, turnout
from tests.surgery.oracles import Masked
from turnout.compress import calibration, pipeline, search

QUICK = ("prose.txt", "--max-tokens", 256, "--eval-tokens", 64, "--context", 16, "--device", "cpu")
TOKENS = torch.randint(4, 250, (2, 12), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _few_timings(monkeypatch):
    monkeypatch.setattr("turnout.compress.metrics._TIMED_TOKENS", 1)
    monkeypatch.setattr("turnout.compress.search._FRONTIER_POINTS", 4)


def compress(capsys, model, *flags, out="small"):
    return json_of(capsys, "compress", model, *QUICK, "--out", out, *flags)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def test_16_experts_in_4_groups_keep_3_in_each_and_load_in_transformers(workspace, capsys):
    parent = saved_model("parent", "deepseek_v3", n_routed_experts=16, n_group=4, topk_group=2)
    before, result = contents("parent"), compress(capsys, "parent", "--keep-experts", 0.75)
    for layer in result["layers"]:
        assert [expert // 4 for expert in layer["kept"]] == [group for group in range(4) for _ in range(3)]
        scores = torch.tensor([-1 if one is None else one for one in layer["saliency"]])
        assert scores[layer["kept"]].sum() == pytest.approx(scores.view(4, 4).topk(3).values.sum())
    stock, info = AutoModelForCausalLM.from_pretrained("small", output_loading_info=True)
    assert not any(info.values())
    assert stock.config.n_routed_experts == 12
    with Masked(parent, [layer["kept"] for layer in result["layers"]]):
        expected = call(parent, TOKENS)
    assert relative_error(call(stock, TOKENS), expected) < 1e-5
    assert AutoTokenizer.from_pretrained("small").encode("é") == AutoTokenizer.from_pretrained(
        "parent"
    ).encode("é")
    assert contents("parent") == before
    assert sorted(path.name for path in workspace.iterdir()) == ["parent", "prose.txt", "small", "tiny.toml"]


def test_the_figures_are_those_of_the_saved_model(workspace, capsys):
    parent = saved_model("parent", "granitemoe", tie_word_embeddings=True)
    (workspace / "other.txt").write_text(PROSE[500:532])
    flags = (
        "--bits",
        4,
        "--dense-bits",
        8,
        "--keep-width",
        0.5,
        "--held-out",
        "other.txt",
        "--memory",
        "1MiB",
    )
    result, child = compress(capsys, "parent", *flags), library.load("small")
    windows = torch.tensor(library.load_tokenizer("small").encode(PROSE[500:532])[:32]).view(2, 16)
    ours, theirs = (call(model, windows).detach()[:, :-1].log_softmax(-1) for model in (child, parent))
    after, file = result["after"], (workspace / "small/turnout.safetensors").read_bytes()
    assert after["perplexity"] == pytest.approx(
        float(child(windows, labels=windows).loss.detach().exp()), rel=0.02
    )
    assert after["kl"] == pytest.approx(float((theirs.exp() * (theirs - ours)).sum(-1).mean()), rel=0.2)
    assert after["bytes"] == len(file) - 8 - int.from_bytes(file[:8], "little")
    assert after["sequences"] == (2**20 - after["bytes"]) // (128 * 2 * 2 * 2 * 16 * 4)
    assert child.lm_head.weight is child.model.embed_tokens.weight
    with pytest.raises(OSError, match=r"model\.safetensors"):  # and not a model of random weights
        AutoModelForCausalLM.from_pretrained("small")
    (workspace / "small/report.html").unlink()
    assert "KL from the original" in output_of(capsys, "report", "small")
    assert "Quality against size" in (workspace / "small/report.html").read_text(encoding="utf-8")


def test_each_domain_has_its_own_quality(workspace, capsys, monkeypatch):
    monkeypatch.setattr("turnout.compress.memory._VALUES_AT_ONCE", 1000)  # three tokens' logits
    parent, texts = saved_model("parent"), {"trains.txt": PROSE[:16], "<digits>.txt": "1234567890" * 9}
    for name, text in texts.items():
        (workspace / name).write_text(text)
    held_out = [part for name in texts for part in ("--held-out", name)]
    result, child = compress(capsys, "parent", "--keep-experts", 0.5, *held_out), library.load("small")
    for (name, text), count in zip(texts.items(), (16, 48), strict=True):
        windows = torch.tensor(library.load_tokenizer("small").encode(text)[:count]).view(-1, 16)
        ours, theirs = (call(model, windows).detach()[:, :-1].log_softmax(-1) for model in (child, parent))
        for key, own in {"before": theirs, "after": ours}.items():
            loss, kl = (
                -own.gather(2, windows[:, 1:, None]).mean(),
                (theirs.exp() * (theirs - own)).sum(2).mean(),
            )
            expected = {"tokens": len(windows) * 15, "perplexity": float(loss.exp()), "kl": float(kl)}
            assert result[key]["domains"][name] == pytest.approx(expected, rel=1e-3)
    kl = f"{result['after']['domains']['<digits>.txt']['kl']:.4f}"
    assert re.search(rf"<digits>.txt 45 \S+ \S+ \S+ {kl}", output_of(capsys, "report", "small"))
    assert "<td>&lt;digits&gt;.txt</td><td>45</td>" in Path("small/report.html").read_text(encoding="utf-8")


def test_the_needs_come_first_and_too_little_memory_is_refused(workspace, capsys, monkeypatch):
    saved_model("parent")
    monkeypatch.setattr(pipeline, "loaded_parent", lambda *_: sys.exit(7))
    monkeypatch.setattr("turnout.saved.devices.memory_of", lambda _: 1 << 28)
    line = ("compress", "parent", *QUICK, "--out", "small", "--keep-experts", 0.5, "--heal", 1)
    assert "compressing parent needs at least" in error_of(capsys, *line)
    monkeypatch.setattr("turnout.saved.devices.memory_of", lambda _: 1 << 32)
    with suppress(SystemExit):
        turnout(*line)
    statement = r"Needs about \S+ MB of memory \(\S+ kB of it to heal\) and \S+ kB of disk space\n"
    assert re.fullmatch(statement, capsys.readouterr().err)


def test_experts_that_calibration_never_reached_are_listed(workspace, capsys):
    model = saved_model("parent", "deepseek_v3")
    model.model.layers[1].mlp.gate.e_score_correction_bias[5] = -10
    model.save_pretrained("parent")
    printed = output_of(
        capsys, "compress", "parent", *QUICK, "--out", "small", "--keep-experts", 0.75, "--saliency", "reap"
    )
    layer = json.loads((workspace / "small/compression.json").read_text())["layers"][1]
    assert (5 in layer["unseen"], 5 in layer["kept"], layer["saliency"][5]) == (True, False, None)
    assert "never reached" in printed


@pytest.mark.parametrize("kind", ["transformers", "own"])
def test_a_search_meets_its_budgets_and_its_model_runs_everywhere(kind, workspace, capsys):
    if kind == "own":
        (workspace / "tiny.toml").write_text(
            (workspace / "tiny.toml")
            .read_text()
            .replace("num_experts = 4", "num_experts = 8\nmtp_modules = 1")
        )
        train("parent", "--preset", "hybrid")
    else:
        saved_model(
            "parent", "nemotron_h", layers_block_type=["mamba", "moe", "mamba", "attention", "mamba", "moe"]
        )
    budgets = ("--budget", "42kB", "--active-budget", "85%", "--cache-budget", "90%", "--cache-context", 16)
    result = compress(capsys, "parent", *budgets, "--rounds", 2, "--heal", 2)
    before, after = result["before"], result["after"]
    assert 30_000 < (workspace / "small/turnout.safetensors").stat().st_size <= 42_000
    assert after["active_parameters"] <= 0.85 * before["active_parameters"]
    assert after["cache_bytes"] <= 0.9 * before["cache_bytes"]
    assert result["states"]
    audit = json_of(capsys, "audit", "small", "prose.txt", "--max-tokens", 64)
    assert [(one["num_experts"], one["top_k"]) for one in audit["layers"]] == [
        (len(one["kept"]), one["top_k"]) for one in result["layers"]
    ]
    texts = (
        json_of(capsys, "generate", "small", "Train", "--max-tokens", 6, *flags)["text"]
        for flags in ([], ["--offload", "disk"])
    )
    assert len(set(texts)) == 1
    assert (
        json_of(capsys, "eval", "small", "prose.txt", "--max-tokens", 64)["perplexity"]
        < 2 * after["perplexity"]
    )
    assert "is quantised" in error_of(capsys, "compress", "small", "--bits", 4, "--out", "again")
    assert "use turnout.load" in error_of(capsys, "export", "small", "--out", "again")


def test_an_impossible_budget_names_the_smallest_before_calibration(workspace, capsys, monkeypatch):
    saved_model("parent")
    with monkeypatch.context() as patch:
        patch.delattr(calibration, "_recorded")
        message = error_of(capsys, "compress", "parent", *QUICK, "--out", "small", "--budget", "1kB")
        smallest = int(message.split("smallest possible is ")[1].split()[0].replace(",", ""))
        assert f"{smallest:,} bytes" in error_of(
            capsys, "compress", "parent", *QUICK, "--out", "small", "--budget", smallest - 1
        )
    assert sorted(path.name for path in workspace.iterdir()) == ["parent", "prose.txt", "tiny.toml"]
    compress(capsys, "parent", "--budget", smallest)
    assert 0.97 * smallest < (workspace / "small/turnout.safetensors").stat().st_size <= smallest


def test_an_interrupted_search_leaves_no_model_and_resumes(workspace, capsys, monkeypatch):
    saved_model("parent")
    flags, scored, plain = ("--budget", "20%", "--heal", 2), [], search.score
    compress(capsys, "parent", *flags, out="unbroken")

    def score(model, part, *rest):
        if len(scored) == 3 and not resumed:
            raise KeyboardInterrupt
        scored.append(part.name)
        return plain(model, part, *rest)

    def fail(*_):
        raise OSError("the disk is full")

    monkeypatch.setattr(search, "score", score)
    resumed = False
    assert turnout("compress", "parent", *QUICK, "--out", "small", *flags) != 0
    resumed = True
    assert "the same command resumes" in capsys.readouterr().err
    monkeypatch.delattr(calibration, "_recorded")
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "figures", fail)
        assert turnout("compress", "parent", *QUICK, "--out", "small", *flags) == 1
    assert not (workspace / "small").exists()
    monkeypatch.delattr("turnout.compress.step_cache.distill")
    compress(capsys, "parent", *flags)
    assert len(scored) == len(set(scored)) > 3
    assert (workspace / "small/turnout.safetensors").read_bytes() == (
        workspace / "unbroken/turnout.safetensors"
    ).read_bytes()
    assert not list(workspace.glob(".*"))


@pytest.mark.parametrize("flags", [[], ["--heal-experts", "--bits", "8"]])
def test_healing_brings_a_pruned_run_closer_to_its_parent(flags, workspace, capsys):
    train("parent", "--steps", 60)
    result = compress(capsys, "parent", "--keep-experts", 0.5, "--heal", 25, *flags)
    assert result["after"]["kl"] < 0.6 * result["unhealed"]["kl"]


def test_a_hybrid_can_lose_its_only_mamba(workspace, capsys):
    train("parent", "--preset", "hybrid", "--steps", 1)
    result = compress(capsys, "parent", "--cache-budget", 16 * 2 * 16 * 4, "--bits", 16, "--dense-bits", 16)
    assert result["after"]["cache_bytes"] <= 2048
    assert None in compress(capsys, "parent", "--cache-budget", 1, out="none")["states"].values()


def test_a_config_that_asks_for_its_own_loss_and_an_odd_width(workspace, capsys):
    saved_model("parent", output_router_logits=True, intermediate_size=64)
    (workspace / "small/.new.0123abcd.partial").mkdir(parents=True)  # as a killed run leaves it
    assert (
        compress(capsys, "parent", "--keep-width", 0.7, "--keep-experts", 0.5)["layers"][0]["d_hidden"] == 48
    )
    assert library.load("small")(TOKENS).aux_loss > 0
    assert not list((workspace / "small").glob(".*"))
    compress(capsys, "parent", "--budget", "45%", "--bits", 16, "--dense-bits", 16, out="uneven")
    assert library.load("uneven")(TOKENS).aux_loss is None


def test_a_pruned_run_trains_on_and_exports(workspace, capsys):
    train("parent")
    result = compress(capsys, "parent", "--keep-experts", 0.75, "--keep-width", 0.5)
    assert json_of(capsys, "export", "small", "--out", "stock")["relative_error"] < 1e-5
    run = json_of(
        capsys,
        "train",
        "prose.txt",
        "--init-from",
        "small",
        "--out",
        "run",
        "--steps",
        8,
        "--balancer",
        "bias",
    )
    assert [layer["num_experts"] for layer in run["record"]["layers"]] == [3, 3]
    assert run["val_loss"] < torch.tensor(result["after"]["perplexity"]).log()
    assert library.load("run").blocks[0].ffn.router.selection_bias.any()


def test_bad_input_gets_one_line_and_writes_nothing(workspace, capsys):
    saved_model("parent")
    saved_model("dense", "llama")
    saved_model("switch", "switch_transformers")
    shutil.copytree("parent", "taken")
    (workspace / "short.txt").write_text("ab")
    before = contents(workspace)
    for arguments, message in [
        (["parent"], "say how to compress"),
        (["dense", "--bits", 4], "it has no MoE layers"),
        (["switch", "--bits", 4], "does not continue text"),
        (["parent", "--keep-experts", 0.1], "leaves 1 of 8 experts, and a layer that chooses 2 needs 2"),
        (["parent", "--keep-experts", 75], "is a share"),
        (["parent", "--keep-experts", "nan"], "is a share"),
        (["parent", "--keep-experts", 0.99], "would change nothing"),
        (["parent", "--keep-experts", 0.5, "--budget", "50%"], "leave --keep-experts out"),
        (["parent", "--budget", "lots"], "like 900MB or 1.5GiB, or a share like 40%"),
        (["parent", "--budget", "0.4"], "needs its % sign"),
        (["parent", "--budget", "10GB"], "within its budget already"),
        (["parent", "--dense-bits", 4, "--heal", 5], "--heal would change nothing"),
        (["parent", "--cache-budget", "50%"], "100.0% of what the model has"),
        (["parent", "--bits", 4, "--rounds", 2], "needs a budget"),
        (["parent", "--bits", 4, "--context", 4096], "takes at most 128"),
        (["parent", "short.txt", "--bits", 4], "too short"),
        (["parent", "--bits", 4, "--out", "taken"], "not an empty folder"),
        (["parent", "--bits", 4, "--out", "parent/small"], "never changed"),
    ]:
        assert message in error_of(capsys, "compress", "--out", "small", *arguments)
    assert contents(workspace) == before
