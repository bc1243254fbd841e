"""`turnout compare` on training runs."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.hf.families import byte_tokenizer
from tests.runs import PROSE, TINY, error_of, json_of, metrics, output_of, turnout

RUNS = {
    "base": (),
    "fast <b>": ("--learning-rate", 0.02),
    "dense": ("--preset", "dense", "--depth", 3, "--steps", 7),
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    (folder / "prose.txt").write_text(PROSE, encoding="utf-8")
    (folder / "tiny.toml").write_text(TINY)
    for name, flags in RUNS.items():
        assert (
            turnout(
                "train",
                folder / "prose.txt",
                "--config",
                folder / "tiny.toml",
                "--out",
                folder / name,
                *flags,
            )
            == 0
        )
    return folder


@pytest.fixture(autouse=True)
def _among_the_runs(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "runs"))


def test_runs_of_any_shapes_are_ranked_and_their_settings_listed(capsys):
    answer, losses = (
        json_of(capsys, "compare", *RUNS),
        {name: metrics(Path(name))[-1]["final_val_loss"] for name in RUNS},
    )
    assert {run["name"]: run["val_loss"] for run in answer["runs"]} == losses
    assert [(run["tokens"], run["max_load"] is None) for run in answer["runs"]] == [
        (768, False),
        (768, False),
        (448, True),
    ]
    assert answer["different_settings"] == {
        "depth": [2, 2, 3],
        "dense_layers": [0, 0, 3],
        "steps": [12, 12, 7],
        "learning_rate": [0.003, 0.02, 0.003],
    }
    (lowest, best), (second, runner_up), _ = sorted((loss, name) for name, loss in losses.items())
    verdict = f"Run {best} has the lowest validation loss: {lowest:.4f} nats per token, "
    verdict += f"{second - lowest:.4f} below {runner_up}."
    assert output_of(capsys, "compare", *RUNS).startswith(verdict)


def test_two_runs_with_the_same_layers_keep_the_comparison_of_their_routing(capsys):
    of_records = json_of(capsys, "compare", "base/record.json", "fast <b>/record.json")
    assert json_of(capsys, "compare", "base", "fast <b>").items() > of_records.items()
    assert "layers" not in json_of(capsys, "compare", "base", "dense")


def test_the_page_draws_every_validation_by_tokens_and_by_time():
    assert turnout("compare", *RUNS, "--out", "pages/all.html") == 0
    page = Path("pages/all.html").read_text(encoding="utf-8")
    by_tokens, by_time, load = (
        json.loads(chart)["data"] for chart in re.findall('application/json">(.*?)</script>', page)
    )
    for name, over_tokens, over_time in zip(RUNS, by_tokens, by_time, strict=True):
        rows = [row for row in metrics(Path(name)) if "val_loss" in row]
        assert over_tokens["y"] == over_time["y"] == [row["val_loss"] for row in rows]
        assert (over_tokens["x"], over_time["x"]) == tuple(
            [row[key] for row in rows] for key in ("tokens", "seconds")
        )
    assert [line["name"] for line in load] == ["base", "fast &lt;b&gt;"]
    assert "fast <b>" not in page


def test_other_tokenizers_are_ranked_in_bits_per_byte(capsys):
    byte_tokenizer().save_pretrained("tokenizer")
    assert (
        turnout("train", "prose.txt", "--config", "tiny.toml", "--tokenizer", "tokenizer", "--out", "pieces")
        == 0
    )
    assert re.match(
        r"Run \w+ has the lowest validation loss: [\d.]+ bits per byte",
        output_of(capsys, "compare", "base", "pieces"),
    )


def test_what_makes_a_comparison_unfair_is_said(capsys):
    assert (
        turnout(
            "train",
            "--config",
            "tiny.toml",
            "--context",
            8,
            "--seed",
            1,
            "--out",
            "other",
            "--set",
            "final_eval_tokens=64",
        )
        == 0
    )
    caveats = " ".join(json_of(capsys, "compare", "base", "other")["caveats"])
    assert "different tokens" in caveats
    assert "contexts differ" in caveats
    assert "different samples" in caveats
    assert "one seed" not in caveats


def test_mistakes_are_named(capsys):
    Path("mine.html").write_text("mine")
    assert "mine.html exists" in error_of(capsys, "compare", "base", "dense", "--out", "mine.html")
    assert "such as comparison.html" in error_of(capsys, "compare", "base", "dense", "--out", "folder")
    assert "missing is none" in error_of(capsys, "compare", "base", "missing", "dense")
    Path("dense/metrics.jsonl").write_text("")
    assert "dense has no validation loss" in error_of(capsys, "compare", "base", "dense", "fast <b>")
    assert "no comparison of runs" in error_of(capsys, "compare", "base", "base", "--out", "base/report.html")


def test_two_runs_without_metrics_compare_as_records(capsys):
    Path("base/metrics.jsonl").unlink()
    of_records = json_of(capsys, "compare", "base/record.json", "fast <b>/record.json")
    assert json_of(capsys, "compare", "base", "fast <b>") == of_records
