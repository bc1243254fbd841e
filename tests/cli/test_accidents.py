"""Commands that are killed, interrupted or out of disk. The last good state must survive."""

import os
import random
import resource
import signal
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from tests.ranks import FORKS, TIME_OUT
from tests.runs import error_of, metrics, tensors, train, turnout, untimed
from turnout import load
from turnout.train.checkpoint import Checkpoint
from turnout.train.trainer import Trainer

STEPS = ("--steps", 40, "--save-every", 1)
NEW = ("train", "prose.txt", "--config", "tiny.toml", "--out", "broken", *STEPS)
RESUME = ("train", "--out", "broken", "--resume")


def _command(folder, arguments, largest_file, accident):
    os.chdir(folder)
    if largest_file is not None:  # a write past it fails halfway, as on a full disk
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if accident:
        accident()
    sys.exit(turnout(*arguments))


def started(*arguments, largest_file=None, accident=None):
    process = FORKS.Process(target=_command, args=(Path.cwd(), arguments, largest_file, accident))
    process.start()
    return process


# A command sends these signals to itself: on a busy machine it could end before another process had.
def _signal_in_third_step(signals, share):
    """After this share of the function calls that the second step made, with its logging and saving."""
    calls, step = [], Trainer.step

    def count(*_):
        calls[-1] += 1
        if len(calls) > 2 and sum(calls[2:]) >= share * calls[1]:
            sys.setprofile(None)
            for number in signals:
                signal.raise_signal(number)

    def counted(*arguments):
        calls.append(0)
        if len(calls) == 2:
            sys.setprofile(count)
        return step(*arguments)

    Trainer.step = counted


def _signal_beside_file(signals, pattern, operations=1):
    """Just before the last of that many file operations at which a new path of this pattern exists."""
    seen, stale = [], set(Path().glob(pattern))

    def count(event, _):
        is_operation = event in ("open", "os.chmod", "os.rename", "shutil.rmtree")
        if is_operation and len(seen) < operations and set(Path().glob(pattern)) - stale:
            seen.append(event)
            for number in signals if len(seen) == operations else ():
                signal.raise_signal(number)

    sys.addaudithook(count)


def status_of(process):
    process.join(TIME_OUT)
    process.kill()
    return process.exitcode


def assert_ends_as_the_unbroken_run(workspace):
    assert status_of(started(*RESUME)) == 0
    assert status_of(started(*NEW, "--out", "whole")) == 0
    broken, whole = workspace / "broken", workspace / "whole"
    assert untimed(metrics(broken)) == untimed(metrics(whole))
    torch.testing.assert_close(tensors(broken), tensors(whole), rtol=0, atol=0)
    assert sorted(one.name for one in broken.iterdir()) == sorted(one.name for one in whole.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("signals", [[signal.SIGKILL], [signal.SIGINT], [signal.SIGINT] * 2], ids=str)
def test_a_run_that_is_stopped_at_random_moments_and_in_saves(workspace, signals):
    chance, saved, folder = random.Random(0), 0, workspace / "broken"
    for attempt in range(6):
        if attempt % 2:  # a save has written its draft, and has yet to chmod, sync or move it
            draft = "broken/.checkpoint*/checkpoint.safetensors"
            accident = partial(_signal_beside_file, signals, draft, 1 + attempt // 2)
        else:
            accident = partial(_signal_in_third_step, signals, chance.uniform(attempt, attempt + 2) / 6)
        process = started(*(RESUME if attempt else NEW), accident=accident)
        assert status_of(process) in (-signals[0], 128 + signals[0])
        before, saved = saved, Checkpoint.open(folder).state.step
        assert before + (0 if attempt % 2 else 2) <= saved < 40
    assert_ends_as_the_unbroken_run(workspace)


def test_a_run_whose_disk_fills(workspace):
    """Each of its files in turn is the one that does not fit."""
    assert train("sized", "--steps", 1) == 0
    size = (workspace / "sized/checkpoint.safetensors").stat().st_size
    assert status_of(started(*NEW, largest_file=size // 2)) == 1
    for largest_file in (0, 500, 30_000, size - 100):
        assert status_of(started(*RESUME, largest_file=largest_file)) == 1
        assert Checkpoint.open(workspace / "broken").state.step == 0
    assert status_of(started(*RESUME, largest_file=2 * size)) == 1
    assert Checkpoint.open(workspace / "broken").state.step == 40
    assert_ends_as_the_unbroken_run(workspace)


@pytest.mark.parametrize(("largest_file", "is_saved"), [(50_000, False), (1_000_000, True)])
def test_a_compression_whose_disk_fills_leaves_only_a_whole_model(workspace, largest_file, is_saved):
    assert train("run") == 0
    before = set(workspace.iterdir())
    flags = ("--bits", 8, "--max-tokens", 64, "--eval-tokens", 32, "--out", "small")
    assert status_of(started("compress", "run", "prose.txt", *flags, largest_file=largest_file)) == 1
    left = set(workspace.iterdir()) - before
    assert [folder.name[:11] for folder in left] == ["small.kept-"] * is_saved
    assert all(load(folder).blocks[0].ffn.experts.w_in.format == "int8" for folder in left)


def test_overwriting_keeps_the_earlier_run_until_the_new_one_has_a_checkpoint(workspace, capsys):
    def contents():
        return {path: path.read_bytes() for path in Path("broken").rglob("*") if path.is_file()}

    assert train("broken", "--tensorboard") == 0
    before, again = contents(), (*NEW, "--overwrite", "--save-every", 30)
    assert status_of(started(*again, largest_file=100_000)) == 1
    assert turnout(*again, "--tensorboard", "--learning-rate", 1e30) == 1
    assert "The earlier run in broken is kept" in capsys.readouterr().err
    assert contents() == before
    assert turnout(*again, "--steps", 7, "--tensorboard") == train("fresh", "--steps", 7) == 0
    assert untimed(metrics(workspace / "broken")) == untimed(metrics(workspace / "fresh"))
    torch.testing.assert_close(tensors(workspace / "broken"), tensors(workspace / "fresh"), rtol=0, atol=0)
    assert [path.parent.name for path in contents().keys() ^ before.keys()] == ["tensorboard"] * 2


@pytest.mark.parametrize("share", [0, 0.0001, 0.01, 0.5, 0.99999])
def test_a_truncated_checkpoint_is_named_and_nothing_is_changed(workspace, capsys, share):
    assert train("broken", "--steps", 2) == 0
    path = workspace / "broken/checkpoint.safetensors"
    os.truncate(path, int(share * path.stat().st_size))
    before = {one: one.read_bytes() for one in path.parent.iterdir()}
    for command in (RESUME, ("generate", "broken", "Go"), ("audit", "broken"), ("plan", "broken")):
        assert "checkpoint.safetensors is damaged" in error_of(capsys, *command)
    assert {one: one.read_bytes() for one in path.parent.iterdir()} == before


def test_a_compression_that_is_terminated_leaves_nothing(workspace):
    assert train("run", "--steps", 1) == 0
    before = sorted(workspace.rglob("*"))
    accident = partial(_signal_beside_file, [signal.SIGTERM], ".small.work.partial/*/batch-0.records")
    process = started("compress", "run", "prose.txt", "--bits", "int4", "--out", "small", accident=accident)
    assert status_of(process) == 128 + signal.SIGTERM
    assert sorted(workspace.rglob("*")) == before
