"""--out is checked and reserved before the work, and finished work is never lost."""

import errno
import os
import shutil
import signal
import tempfile
from contextlib import nullcontext
from pathlib import Path, PureWindowsPath

import pytest

from tests.hf.families import saved_model
from tests.runs import error_of, metrics, train, turnout
from turnout import _output, load
from turnout.data import text
from turnout.train import distill, run
from turnout.train.checkpoint import Checkpoint

FEW = ("--steps", 1, "--batch-size", 1, "--context", 8)
COMMANDS = {
    "compress": (
        "compress",
        "model",
        "prose.txt",
        "--bits",
        4,
        "--max-tokens",
        64,
        "--eval-tokens",
        16,
        "--context",
        8,
    ),
    "distill": ("distill", "model", "prose.txt", "--teacher", "model", "--eval-tokens", 8, *FEW),
    "export": ("export", "model"),
    "upcycle": ("upcycle", "dense"),
    "train": ("train", "prose.txt", "--config", "tiny.toml", *FEW),
    "audit": ("audit", "model", "prose.txt", "--max-tokens", 16),
}
SAVE_MODELS = ("compress", "distill", "export", "upcycle")


@pytest.fixture(autouse=True)
def _models(workspace, monkeypatch):
    monkeypatch.setattr("turnout.compress.metrics._TIMED_TOKENS", 1)
    saved_model("model")
    saved_model("dense", "llama")


@pytest.fixture
def no_work(monkeypatch):
    monkeypatch.delattr("turnout.saved.transformers.SavedTransformersModel._load_with_adapter")
    monkeypatch.delattr(run, "Trainer")


@pytest.fixture
def as_on_windows(monkeypatch, workspace):
    """Record each attempt to rename or remove a file that is open or mapped, which Windows refuses."""
    refused = []

    def in_use():
        opened = (os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())
        mapped = (line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines())
        return [
            Path(name)
            for name in (*opened, *mapped)
            if name.startswith(str(workspace)) and Path(name).is_file()
        ]

    def checked(function):
        def call(*paths, **options):
            if not options.get("dir_fd"):
                targets = [Path(path).resolve() for path in paths]
                refused.extend(file for file in in_use() if any(map(file.is_relative_to, targets)))
            return function(*paths, **options)

        return call

    for module, name in ((os, "rename"), (os, "replace"), (os, "unlink"), (shutil, "rmtree")):
        monkeypatch.setattr(module, name, checked(getattr(module, name)))
    return refused


@pytest.mark.parametrize("command", COMMANDS)
def test_a_link_to_a_folder_that_is_not_there_yet_and_no_file_moves_while_in_use(command, as_on_windows):
    Path("out").symlink_to("scratch/mine")
    assert turnout(*COMMANDS[command], "--out", "out") == 0
    assert Path("out").is_symlink()
    assert any(Path("scratch/mine").glob("*.json"))
    assert not list(Path().rglob("*.partial"))
    assert not as_on_windows


@pytest.mark.usefixtures("no_work")
@pytest.mark.parametrize("command", COMMANDS)
def test_a_folder_that_cannot_be_written_is_refused_before_the_work(command, capsys, monkeypatch):
    def refuse(**options):
        raise PermissionError(errno.EACCES, "Permission denied", f"{options['dir']}/tmp1")

    Path("loop").symlink_to("loop")
    for out in ("loop/a", "prose.txt/a", "a" * 300):
        assert out in error_of(capsys, *COMMANDS[command], "--out", out)
    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)  # the tests may run as root
    assert (
        error_of(capsys, *COMMANDS[command], "--out", "a/b")
        == "error: cannot write to a/b: Permission denied\n"
    )


@pytest.mark.usefixtures("no_work")
@pytest.mark.parametrize("command", [*SAVE_MODELS, "train"])
def test_a_disk_that_is_too_small_is_refused_before_the_work(command, capsys, monkeypatch, workspace):
    usage, before = shutil.disk_usage(".")._replace(free=90_000), sorted(workspace.iterdir())
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert "error: a/b needs at least" in error_of(capsys, *COMMANDS[command], "--out", "a/b")
    assert sorted(workspace.iterdir()) == before


@pytest.mark.usefixtures("no_work")
@pytest.mark.parametrize("command", SAVE_MODELS)
def test_a_reserved_folder_is_refused(command, capsys):
    with _output.reserved(Path("out")) as first:
        (first.draft / "mine").touch()
        assert "another command is writing to out" in error_of(capsys, *COMMANDS[command], "--out", "out")
    assert list(Path("out").iterdir()) == [Path("out/mine")]


@pytest.mark.parametrize("failure", ["folder taken", "check interrupted"])
def test_a_student_outlives_a_failure_after_it_is_saved(failure, capsys, monkeypatch):
    def reload_checked(*arguments):
        if failure == "check interrupted":
            raise KeyboardInterrupt
        Path("out").mkdir()
        Path("out/config.json").write_text("someone else's")
        return plain(*arguments)

    plain = distill.reload_checked
    monkeypatch.setattr(distill, "reload_checked", reload_checked)
    assert turnout(*COMMANDS["distill"], "--out", "out") != 0
    (kept,) = Path().glob("out.kept-*")
    assert f"is kept in {kept.absolute()}" in capsys.readouterr().err
    assert load(kept).config.model_type == "mixtral"
    assert failure != "folder taken" or Path("out/config.json").read_text() == "someone else's"


def test_what_an_earlier_command_left_outlives_a_mistyped_one(capsys):
    left = _output.Output(Path("out"), Path(".out.work.partial"))
    shutil.copytree("model", left.draft)
    left.keep_on_failure()
    (left.scratch / "scores.json").touch()
    assert turnout(*COMMANDS["compress"], "mistyped.txt", "--out", "out") == 1
    (kept,) = Path().glob("out.kept-*")
    assert str(kept) in capsys.readouterr().err
    assert (kept / "model.safetensors").exists()
    assert [path.name for path in left.scratch.iterdir()] == ["scores.json"]


def test_stopping_an_overwriting_run_loses_neither(monkeypatch):
    assert train("out") == 0
    monkeypatch.setattr("turnout.cli.steps.deferred_signals", lambda: nullcontext([signal.SIGINT]))
    assert train("out", "--overwrite") == 128 + signal.SIGINT
    (kept,) = Path().glob("out.kept-*")
    assert [Checkpoint.open(folder).state.step for folder in (kept, Path("out"))] == [12, 1]
    assert [len(metrics(folder)) for folder in (kept, Path("out"))] == [12, 1]


@pytest.mark.parametrize("config", [None, '{"model": "resnet"}'])
def test_another_program_s_files_are_not_taken_for_a_run(config, capsys):
    Path("theirs").mkdir()
    files = {
        "checkpoint.safetensors": "half a download",
        "metrics.jsonl": '{"step": 1}',
        "config.json": config,
    }
    for name in filter(files.get, files):
        Path("theirs", name).write_text(files[name])
    assert "theirs is not a run" in error_of(capsys, *COMMANDS["train"], "--out", "theirs", "--overwrite")
    assert train("ours", "--steps", 1) == 0
    os.truncate("ours/checkpoint.safetensors", 10)
    assert train("ours", "--steps", 1, "--overwrite") == 0


@pytest.mark.parametrize("path", [r"C:\My texts\café #1.txt", r"\\server\share\a%20.txt"])
def test_a_run_finds_its_text_again_on_windows(path, monkeypatch):
    monkeypatch.setattr(text, "Path", PureWindowsPath)
    assert text.path_of(PureWindowsPath(path).as_uri()) == PureWindowsPath(path)
