"""`turnout train` on several ranks."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.ranks import LOOPBACK, TIME_OUT
from tests.runs import TINY, error_of, json_of, metrics, train, turnout, untimed
from turnout import Record
from turnout.train.checkpoint import Checkpoint

pytestmark = pytest.mark.usefixtures("workspace")
NEW = ("prose.txt", "--config", "tiny.toml")


@contextmanager
def torchrun(processes, *arguments, program=("-m", "turnout", "train")):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [sys.executable, *launcher, "--nproc-per-node", processes, *program, *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(list(map(str, command)), env=os.environ | LOOPBACK, text=True, **pipes) as job:
        try:
            yield job
        finally:
            job.terminate()


def finished(processes, *arguments, **options):
    with torchrun(processes, *arguments, **options) as job:
        out, error = job.communicate(timeout=TIME_OUT)
    assert job.returncode == 0, error
    return out, error


def assert_same_metrics(actual, expected):
    assert len(metrics(actual)) == len(metrics(expected))
    for ours, theirs in zip(metrics(actual), metrics(expected), strict=True):
        for key in ("loss", "mtp_loss", "val_loss", "grad_norm", "weighted_loss", "max_loads"):
            assert ours.get(key, 0) == pytest.approx(theirs.get(key, 0), rel=1e-4), (ours["step"], key)


@pytest.mark.slow
def test_two_ranks_train_as_one_does_and_the_result_opens_in_one(workspace, capsys):
    flags = ("--steps", 20, "--batch-size", 3, "--accumulate", 2)
    assert train("one", *flags) == 0
    out, error = finished(2, *NEW, "--out", "two", "--expert-parallel", 2, *flags)
    assert_same_metrics(workspace / "two", workspace / "one")
    assert out.count("straggler factor") == error.count("Training ") == 1
    assert "Straggler factor" in (workspace / "two/report.html").read_text(encoding="utf-8")
    assert len(metrics(workspace / "two")[0]["straggler_factors"]) == 2
    assert Record.load(workspace / "two/record.json").layers[0].expert_ranks == [0, 0, 1, 1]
    one, two = (json_of(capsys, "eval", name, "prose.txt")["loss"] for name in ("one", "two"))
    assert two == pytest.approx(one, rel=1e-4)
    assert train("two", "--overwrite", "--steps", 1) == 0
    assert not list((workspace / "two").glob("*shards*"))


@pytest.mark.slow
def test_muon_and_a_router_of_ones_own_train_on_two_ranks_as_on_one(workspace):
    shutil.copy(Path(__file__).parents[2] / "examples/research_routers.py", workspace)
    flags = (
        "--preset",
        "fast",
        "--router",
        "research_routers:HashRouter",
        "--balancer",
        "none",
        "--steps",
        5,
    )
    assert train("one", *flags) == 0
    finished(2, *NEW, "--out", "two", "--expert-parallel", 2, *flags)
    assert_same_metrics(workspace / "two", workspace / "one")


@pytest.mark.slow
def test_every_part_of_the_decoder_trains_on_two_ranks_as_on_one(workspace):
    """One rank has no sequence, and the short documents give the micro-batches unequal MTP targets."""
    lines = (json.dumps({"text": "Train " * (number % 3) + str(number)}) for number in range(300))
    (workspace / "short.jsonl").write_text("\n".join(lines))
    parts = '[model]\nmixers = ["mamba2", "differential_latent"]\nmtp_modules = 2\n'
    (workspace / "tiny.toml").write_text(TINY.replace("[model]\n", parts))
    flags = (
        "short.jsonl",
        "--config",
        "tiny.toml",
        "--preset",
        "motif-3",
        "--batch-size",
        1,
        "--accumulate",
        3,
    )
    assert turnout("train", *flags, "--out", "one") == 0
    finished(2, *flags, "--out", "two", "--expert-parallel", 2)
    assert_same_metrics(workspace / "two", workspace / "one")


@pytest.mark.slow
def test_the_example_learns_the_same_on_one_rank_and_on_two():
    example = Path(__file__).parents[2] / "examples/expert_parallel.py"
    outputs = (finished(processes, program=[example])[0] for processes in (1, 2))
    one, two = ([float(loss) for loss in re.findall(r"loss ([\d.]+)", out)] for out in outputs)
    assert two == pytest.approx(one, abs=0.002)
    assert one[-1] < one[0] / 2


@pytest.mark.slow
def test_a_run_resumes_on_any_layout(workspace):
    """The batch leaves one of four ranks idle, and the loss is per sequence beside a bias."""
    with (workspace / "tiny.toml").open("a") as config:
        config.write('decay_share = 0.0\n[balance]\nscope = "sequence"\nbias_update = "quantile"')
    assert train("whole", "--batch-size", 3, "--steps", 20) == 0
    assert train("moved", "--batch-size", 3, "--steps", 4) == 0
    resume = ("--out", "moved", "--resume", "--steps")
    finished(4, *resume, 8, "--expert-parallel", 2, "--activation-checkpointing")
    out, _ = finished(4, *resume, 12, "--expert-parallel", 4, "--placement", "moved/record.json", "--json")
    assert json.loads(out)["expert_parallel"] == 4
    finished(2, *resume, 16)
    assert turnout("train", *resume, 20) == 0
    for ours, theirs in zip(metrics(workspace / "moved"), metrics(workspace / "whole"), strict=True):
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx(
            (theirs["loss"], theirs["grad_norm"]), rel=1e-4
        )


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it finds the ranks in /proc")
@pytest.mark.parametrize(("rank", "number"), [(1, signal.SIGKILL), (0, signal.SIGKILL), (1, signal.SIGINT)])
def test_a_killed_rank_ends_the_job_and_resuming_repeats_the_unbroken_run(workspace, rank, number):
    flags = ("--expert-parallel", 2, "--steps", 60, "--save-every", 1, "--exchange-format", "mxfp8")
    with torchrun(2, *NEW, "--out", "broken", *flags) as job:
        log, deadline = workspace / "broken/metrics.jsonl", time.monotonic() + TIME_OUT
        while not log.exists() or log.read_text().count("\n") < 6:
            assert job.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.01)
        ranks = sorted(map(int, Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()))
        os.kill(ranks[rank], number)
        _, error = job.communicate(timeout=TIME_OUT)
    assert job.returncode != 0
    assert ("which is saved" if number == signal.SIGINT else "lost contact with another") in error
    assert 5 <= Checkpoint.open(workspace / "broken").state.step < 60
    finished(2, "--out", "broken", "--resume", "--expert-parallel", 2)
    finished(2, *NEW, "--out", "whole", *flags)
    assert untimed(metrics(workspace / "broken")) == untimed(metrics(workspace / "whole"))
    assert len(list((workspace / "broken").glob("*shards*"))) == 1


@pytest.mark.parametrize(
    ("processes", "flags", "message"),
    [
        (3, ["--expert-parallel", 3], "4 experts cannot be spread evenly over 3 ranks"),
        (3, ["--expert-parallel", 2], "needs a multiple of 2 processes, and this job has 3"),
        (1, ["--expert-parallel", 2], "torchrun --nproc-per-node 2"),
        (1, ["--expert-parallel", 0], "--expert-parallel must be a whole number of at least 1"),
        (2, ["--expert-parallel", 2, "--preset", "dense"], "this model is dense"),
        (1, ["--exchange-format", "mxfp8"], "needs --expert-parallel"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused_before_any_work(
    workspace, monkeypatch, capsys, processes, flags, message
):
    monkeypatch.setenv("WORLD_SIZE", str(processes))
    assert message in error_of(capsys, "train", "unread.txt", "--config", "tiny.toml", "--out", "run", *flags)
    assert not (workspace / "run").exists()
