import json
from pathlib import Path

import pytest

from tests.hf.families import saved_model
from tests.runs import json_of, metrics, output_of, train, turnout
from turnout._folder import Folder
from turnout.report.history import History
from turnout.report.run_status import RunStatus
from turnout.train.metrics import StepMetrics

UNUSED = dict.fromkeys(["seconds", "tokens_per_second", "grad_norm", "learning_rate", "z_loss"], 0)


def status_of(losses, validation=None, **settings):
    rows = (
        StepMetrics(step=step, loss=loss, weighted_loss=0, scores=[], max_loads=[], **UNUSED)
        for step, loss in enumerate(losses, start=1)
    )
    rows = (row.model_copy(update={"val_loss": (validation or {}).get(row.step)}) for row in rows)
    return RunStatus(History.of(rows), {"steps": len(losses)} | settings, None)


def test_the_page_has_the_settings_and_the_first_best_and_last_loss(workspace, capsys):
    assert train("run", "--learning-rate", 0.0123) == 0
    rows, page = metrics(workspace / "run"), Path("run/report.html").read_text(encoding="utf-8")
    output = " ".join(capsys.readouterr().out.split())
    assert output.startswith("Finished 12 steps in ")
    assert f"a validation loss of {rows[-1]['final_val_loss']:.4f} nats per token" in output
    for key in ("loss", "val_loss"):
        known = [row for row in rows if key in row]
        three = known[0], min(known, key=lambda row: row[key]), known[-1]
        assert "".join(f"<td>{row[key]:.3f} at step {row['step']}</td>" for row in three) in page
    assert "<dt>learning_rate</dt><dd>0.0123</dd>" in page
    assert json_of(capsys, "report", "run")["status"] == "finished"

    Path("run/metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[:7]))
    assert output_of(capsys, "report", "run").startswith("Unfinished, at step 7 of 12, with a training loss")
    Path("run/config.json").write_text("{")
    assert json_of(capsys, "report", "run")["status"] == "unfinished"


def test_a_run_that_stopped_at_a_nan_says_so_until_it_is_resumed(workspace, capsys):
    assert train("run", "--learning-rate", 1e30) == 1
    step = len(metrics(workspace / "run")) + 1
    assert f"Diverged at step {step}: the " in Path("run/report.html").read_text(encoding="utf-8")
    assert json_of(capsys, "report", "run")["status"] == "diverged"
    resumed = json_of(capsys, "train", "--out", "run", "--resume", "--learning-rate", 0.001)
    assert resumed["status"] == "finished"
    assert not Folder(Path("run")).divergence.exists()


@pytest.mark.parametrize(
    ("losses", "state"),
    [
        ([5, 4, 3] + [2] * 50 + [3.5] * 20, "diverged"),
        ([5] + [40] * 30 + [9] * 30, "diverged"),
        ([5, 4, 3] + [2] * 50 + [6] + [2] * 20, "finished"),  # a spike that it recovered from
        ([5, 4, 3] + [2] * 70 + [6], "finished"),  # one bad batch
        ([0.4] + [2.8, 1.6, 1.6, 0.4, 1.6, 2.8, 1.6, 1.6] * 5, "finished"),  # an easy text and a hard one
    ],
)
def test_a_loss_that_blows_up_without_a_nan_is_divergence(losses, state):
    assert status_of(losses).state == state


def test_a_run_by_the_clock_is_not_finished_at_its_estimated_length():
    assert status_of([3, 2, 1], minutes=1).state == "unfinished"


def test_a_run_without_balancing_is_told_so(workspace, capsys):
    assert train("run", "--balancer", "none", "--learning-rate", 0.03) == 0
    output = output_of(capsys, "report", "run")
    assert "Balancing is off in this run" in output
    assert "For a finished model" not in output


@pytest.mark.parametrize("rate", [1e30, 3])
def test_a_diverged_adapter_is_not_offered(rate, workspace, capsys):
    saved_model(workspace / "model")
    flags = "--steps 3 --context 32 --eval-tokens 32 --modules attention,experts --out tuned"
    turnout("finetune", "model", "prose.txt", *flags.split(), "--learning-rate", rate)
    if rate == 3:  # a tiny random model's loss cannot rise far
        saved = json.loads(Path("tuned/finetune.json").read_text())
        saved["validation"]["loss_after"] = saved["validation"]["loss_before"] + 2
        Path("tuned/finetune.json").write_text(json.dumps(saved))
    output = output_of(capsys, "report", "tuned")
    assert (output.startswith("Diverged"), "Try it" in output) == (True, False)
    assert json_of(capsys, "report", "tuned")["status"] == "diverged"


def test_overfitting_is_named():
    assert "lowest at step 2" in " ".join(status_of([3, 2, 1], {1: 3, 2: 2, 3: 2.5}).sentences())
    assert "lowest" not in " ".join(status_of([3, 2, 1], {1: 3, 2: 2, 3: 2.001}).sentences())
