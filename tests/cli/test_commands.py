import json
import math
import subprocess
import sys

import pytest
import torch

from tests.runs import PROSE, metrics, train, turnout
from turnout import load
from turnout.cli.progress import logged_stage


@pytest.fixture
def ask(workspace, capsys):
    """Trains "run", and then gives the JSON answer of a command."""
    assert train("run") == 0

    def answer(*arguments):
        capsys.readouterr()
        assert turnout(*arguments, "--json") == 0
        return json.loads(capsys.readouterr().out)

    return answer


def test_eval_predicts_every_token_once(workspace, ask):
    (workspace / "short.txt").write_text("Train 3 leaves platform", encoding="utf-8")
    result = ask("eval", "run", "short.txt", "prose.txt")
    model = load(workspace / "run")
    tokens = torch.tensor([256, *b"Train 3 leaves platform"])
    with torch.no_grad():
        logits = torch.cat([model(window[None])[0] for window in tokens[:-1].split(16)])
    expected = float(torch.nn.functional.cross_entropy(logits, tokens[1:]))
    assert result["domains"]["short.txt"] == pytest.approx(
        {"loss": expected, "perplexity": math.exp(expected), "tokens": 23}, rel=1e-5
    )
    assert result["tokens"] == result["record"]["layers"][0]["tokens"] == 23 + len(PROSE.encode())
    narrow = ask("eval", "run", "prose.txt", "--dtype", "bfloat16", "--max-tokens", 1600)
    assert narrow["tokens"] == pytest.approx(1600, abs=16)
    assert narrow["loss"] == pytest.approx(result["loss"], rel=0.05)


def test_generate_follows_its_seed(ask):
    first, again, other = (ask("generate", "run", "café", "--max-tokens", 30, "--seed", s) for s in (1, 1, 2))
    assert first["text"] == again["text"] != other["text"]
    assert first["text"].startswith("café")
    assert ask("generate", "run", "", "--max-tokens", 3, "--temperature", 0)["tokens"] == 3


def test_text_cannot_steer_the_terminal(workspace, ask, capsys):
    name = "[red]\x1b[2J.txt"
    (workspace / name).write_text("hello")
    capsys.readouterr()
    assert turnout("eval", "run", name) == turnout("generate", "run", name) == 0
    assert turnout("eval", "run", name + "missing") == 1
    printed = "".join(capsys.readouterr())
    assert "\x1b" not in printed
    assert printed.count(r"[red]\x1b[2J.txt") == 3


def test_report_needs_only_the_saved_figures(workspace, ask):
    for name in ("report.html", "checkpoint.safetensors"):
        (workspace / "run" / name).unlink()
    assert ask("report", "run")["val_loss"] == metrics(workspace / "run")[-1]["val_loss"]
    assert "blocks.1.ffn" in (workspace / "run/report.html").read_text(encoding="utf-8")


def test_info(ask):
    facts = ask("info")
    assert facts["auto"]["backend"] == "native"
    assert facts["backends"]["native"]["variant"] in facts["backends"]["native"]["variants"]


def test_bad_input_gets_one_line(workspace, ask, capsys):
    checkpoint = workspace / "run/checkpoint.safetensors"
    checkpoint.write_bytes(checkpoint.read_bytes()[:-100])
    for arguments, message in [
        (["generate", "nowhere", "a"], "there is no folder nowhere"),
        (["generate", "run", "a"], "is damaged"),
        (["generate", "run", "a", "--top-p", 0], "--top-p must be above 0"),
        (["report", "."], "nothing to report"),
        (["report", "nowhere"], "there is no folder nowhere"),
        (["train"], "--out"),
        (["train", "--out", "new", "--steps", "many"], "--steps"),
        (["trian"], "trian"),
    ]:
        capsys.readouterr()
        assert turnout(*arguments) != 0
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "turnout", "train", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--activation-checkpointing" in result.stdout
    assert "torch" not in result.stderr


def test_a_long_stage_leaves_lines_in_a_log(monkeypatch, capsys):
    monkeypatch.setattr("turnout.cli.progress._LOG_EVERY", 0)
    with logged_stage("Scoring", 2000) as advance:
        advance(1500)
        advance(500)
    assert capsys.readouterr().err.startswith("1,500/2,000 scoring, 0 s so far\n")
