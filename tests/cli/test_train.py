import json
import math
import re
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from tests.hf.families import byte_tokenizer
from tests.runs import PROSE, error_of, json_of, metrics, tensors, train, turnout, untimed
from turnout import Record
from turnout.train.checkpoint import Checkpoint
from turnout.train.folder import RunFolder
from turnout.train.trainer import Trainer

pytestmark = pytest.mark.usefixtures("workspace")


def before_step(monkeypatch, number, action):
    step = Trainer.step

    def patched(trainer, current):
        if current == number:
            action(trainer)
        return step(trainer, current)

    monkeypatch.setattr(Trainer, "step", patched)


def assert_same_run(actual, expected):
    torch.testing.assert_close(tensors(actual), tensors(expected), rtol=0, atol=0)
    assert untimed(metrics(actual)) == untimed(metrics(expected))
    assert Record.load(actual / "record.json") == Record.load(expected / "record.json")


def test_it_learns_and_says_where_the_tokens_went(workspace, capsys):
    assert train("run", "--steps", 83) == 0
    rows = metrics(workspace / "run")
    assert [row["step"] for row in rows] == list(range(1, 84))
    assert rows[0]["loss"] == pytest.approx(math.log(257), abs=0.5)
    assert rows[-1]["val_loss"] < 1.5
    assert all(row["tokens_per_second"] > 0 and row["grad_norm"] > 0 for row in rows)
    record = Record.load(workspace / "run/record.json")
    assert [layer.tokens for layer in record.layers] == [(len(PROSE.encode()) + 1) // 10] * 2
    printed = capsys.readouterr()
    assert "native back end" in printed.err
    assert f"{record.layers[1].max_load:.2f}" in printed.out.partition("blocks.1.ffn")[2]
    assert printed.out.endswith(f"Report: {workspace / 'run/report.html'}\n")
    assert len({path.stat().st_mode for path in (workspace / "run").glob("[a-z]*")}) == 1


def test_without_text_it_trains_on_two_built_in_domains(workspace, capsys):
    with (workspace / "tiny.toml").open("a") as config:
        config.write("final_eval_tokens = 500\neval_tokens = 500")
    assert turnout("train", "--out", "run", "--config", "tiny.toml", "--json") == 0
    result = json.loads(capsys.readouterr().out)
    assert list(result["record"]["domains"]) == ["python-docs", "python-code"]
    assert result["val_loss"] == metrics(workspace / "run")[-1]["val_loss"]


@pytest.mark.parametrize("flags", [[], ["--dtype", "bfloat16", "--accumulate", 2]])
@pytest.mark.parametrize("ending", ["crash", "ctrl-c"])
def test_resuming_continues_bit_for_bit(workspace, monkeypatch, ending, flags):
    assert train("whole", *flags) == 0
    with monkeypatch.context() as patch:
        before_step(patch, 7, lambda _: 1 / 0 if ending == "crash" else signal.raise_signal(signal.SIGINT))
        assert train("broken", *flags) == (1 if ending == "crash" else 130)
    assert Checkpoint.open(workspace / "broken").state.step == (4 if ending == "crash" else 7)
    with (workspace / "broken/metrics.jsonl").open("a") as file:
        file.write('{"step": 8, "lo')
    assert turnout("train", "--out", "broken", "--resume") == 0
    assert_same_run(workspace / "broken", workspace / "whole")


def test_a_finished_run_can_be_extended_but_not_changed(workspace, capsys):
    train("run")
    assert train("run", "--resume") == 0
    assert train("run", "--resume", "--steps", 15) == 0
    assert [row["step"] for row in metrics(workspace / "run")] == list(range(1, 16))
    assert train("run", "--resume", "--depth", 3) == 1
    assert "cannot resume with depth = 3: the run has 2" in capsys.readouterr().err
    (workspace / "prose.txt").write_text(PROSE.upper(), encoding="utf-8")
    assert train("run", "--resume", "--steps", 20) == 1
    assert "the text differs" in capsys.readouterr().err


def test_a_resumed_run_keeps_its_new_settings_and_no_record_from_discarded_steps(workspace, monkeypatch):
    with monkeypatch.context() as patch:
        before_step(patch, 7, lambda _: 1 / 0)
        train("run")
        assert Record.load(workspace / "run/record.json").step == 5
        path = workspace / "run/metrics.jsonl"
        path.write_text(path.read_text().replace("{", '{"note": "mine", ') + "\0\0\n")
        before_step(patch, 5, lambda _: 1 / 0)
        train("run", "--resume", "--steps", 9)
    assert not (workspace / "run/record.json").exists()
    assert turnout("train", "--out", "run", "--resume") == 0
    assert [row.get("note") for row in metrics(workspace / "run")] == ["mine"] * 4 + [None] * 5


def test_resuming_keeps_a_last_line_whose_line_end_an_editor_removed(workspace):
    assert train("run", "--steps", 3) == 0
    path = workspace / "run/metrics.jsonl"
    path.write_text(path.read_text().rstrip())
    assert train("run", "--resume", "--steps", 5) == 0
    assert [row["step"] for row in metrics(workspace / "run")] == [1, 2, 3, 4, 5]


def test_flags_can_make_a_config_file_fit(workspace):
    config = workspace / "tiny.toml"
    config.write_text(config.read_text().replace("depth = 2", "depth = 2\ndense_layers = 3"))
    assert (train("run"), train("run", "--depth", 4, "--steps", 1)) == (1, 0)


def test_files_of_another_program_are_never_overwritten(workspace, capsys):
    (workspace / "config.json").write_text("mine")
    assert train(".", "--overwrite") == 1
    assert "is not a run, but holds config.json" in capsys.readouterr().err
    assert (workspace / "config.json").read_text() == "mine"


def test_checkpointing_changes_no_bit_and_the_seed_does(workspace):
    train("plain")
    train("checkpointed", "--activation-checkpointing")
    train("reseeded", "--seed", 1)
    assert_same_run(workspace / "checkpointed", workspace / "plain")
    assert metrics(workspace / "reseeded")[0]["loss"] != metrics(workspace / "plain")[0]["loss"]


def test_accumulation_equals_a_larger_batch(workspace):
    with (workspace / "tiny.toml").open("a") as config:
        config.write('[balance]\nscope = "sequence"\ncoefficient = 1')
    train("large", "--batch-size", 8)
    train("accumulated", "--batch-size", 2, "--accumulate", 4)
    for key in ("loss", "grad_norm", "weighted_loss", "max_loads"):
        assert metrics(workspace / "accumulated")[0][key] == pytest.approx(
            metrics(workspace / "large")[0][key]
        )


@pytest.mark.parametrize("step", [6, 8])
def test_nan_stops_the_run_and_leaves_the_last_good_checkpoint(workspace, monkeypatch, capsys, step):
    def spoil_the_update(trainer):
        trainer.optimizer.register_step_post_hook(lambda *_: trainer.model.head.weight.data.fill_(math.nan))

    before_step(monkeypatch, step, spoil_the_update)
    assert train("run") == 1
    assert "is NaN at step" in capsys.readouterr().err
    assert Checkpoint.open(workspace / "run").state.step == 4
    assert all(tensor.isfinite().all() for tensor in tensors(workspace / "run").values())


def test_an_earlier_run_is_replaced_only_when_asked(workspace, capsys):
    train("run")
    (workspace / "run/notes.txt").write_text("mine")
    before = metrics(workspace / "run")
    assert train("run") == 1
    assert "--resume" in capsys.readouterr().err
    assert train("run", "--overwrite", "missing.txt") == 1
    with RunFolder(workspace / "run").locked():
        assert train("run", "--overwrite") == 1
    assert metrics(workspace / "run") == before
    assert train("run", "--overwrite", "--steps", 2) == 0
    assert len(metrics(workspace / "run")) == 2
    assert (workspace / "run/notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("prose.txt", None, "prose.txt does not exist"),
        ("prose.txt", b"", "prose.txt holds no text"),
        ("prose.txt", b"short", "the text is too short"),
        ("prose.txt", PROSE.encode("latin-1"), "prose.txt is not UTF-8 text"),
        ("prose.txt", PROSE.encode("utf-16"), "prose.txt is not UTF-8 text"),
        ("tiny.toml", None, "tiny.toml: No such file"),
        ("tiny.toml", b"[model", "tiny.toml is not valid TOML"),
        ("tiny.toml", b"[model]\nexperts = 4", "tiny.toml: unknown key 'model.experts'"),
        ("tiny.toml", b"[model]\ntop_k = 9", "top_k is 9, but there are only 8 experts"),
        ("tiny.toml", b"[model]\ndepth = 0", "model.depth: Input should be greater than 0"),
        ("tiny.toml", b"[model]\ndepth = 10000", "needs at least"),
        ("tiny.toml", b"[training]\nlearning_rate = nan", "training.learning_rate"),
        ("tiny.toml", b"[training]\ndevice = 'tpu'", "device 'tpu' is not available"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_one_line_and_writes_nothing(workspace, capsys, name, contents, message):
    (workspace / name).unlink()
    if contents is not None:
        (workspace / name).write_bytes(contents)
    assert train("run") == 1
    printed = capsys.readouterr()
    assert message in printed.err
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert not (workspace / "run").exists()


def test_a_dense_model_trains_and_reports(workspace):
    config = workspace / "tiny.toml"
    config.write_text(config.read_text().replace("depth = 2", "depth = 2\ndense_layers = 2"))
    assert train("run") == 0
    rows = metrics(workspace / "run")
    assert rows[-1]["val_loss"] < rows[0]["loss"]
    assert rows[-1]["scores"] == []


def test_a_hugging_face_tokenizer_travels_with_the_run(workspace, capsys):
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([PROSE], vocab_size=300, show_progress=False)
    tokenizer.save("tokenizer.json")
    assert train("run", "--tokenizer", "tokenizer.json") == 0
    (workspace / "tokenizer.json").unlink()
    capsys.readouterr()
    assert turnout("eval", "run", "prose.txt", "--json") == 0
    assert json.loads(capsys.readouterr().out)["tokens"] == len(tokenizer.encode(PROSE).ids)
    assert train("other", "--tokenizer", "prose.txt") == 1
    assert "cannot load the tokenizer" in capsys.readouterr().err


def test_a_sigterm_that_follows_a_failure_lets_it_be_named(workspace):
    """As torchrun sends it to the ranks that outlive one."""
    program = """if True:
        import signal, sys
        from turnout.cli import main
        from turnout.train.trainer import Trainer
        Trainer.step = lambda *_: int("lost")
        Trainer.close = lambda _: signal.raise_signal(signal.SIGTERM)
        status = main(["train", "prose.txt", "--config", "tiny.toml", "--out", "run"])
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        sys.exit(status)
    """
    job = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (job.returncode, job.stderr.endswith("'lost'\n")) == (1, True), job.stderr


def test_overwriting_takes_nothing_that_the_run_did_not_write(workspace, capsys):
    arguments = ("train", "prose.txt", "--config", "tiny.toml", "--steps", 1, "--overwrite", "--out")
    (workspace / "theirs").mkdir()
    save_file({"weight": torch.ones(1)}, workspace / "theirs/checkpoint.safetensors")
    assert "is not a run, but holds checkpoint.safetensors" in error_of(capsys, *arguments, "theirs")
    assert list(tensors(workspace / "theirs")) == ["weight"]

    assert turnout(*arguments, "run") == 0
    (workspace / "run/transformers").mkdir()
    assert "transformers may not be the run's" in error_of(capsys, *arguments, "run")
    (workspace / "run/transformers").rmdir()
    (workspace / "run/checkpoint.safetensors").write_bytes(b"damaged")
    assert turnout(*arguments, "run") == 0


@pytest.mark.parametrize("name", ["record.json", "metrics.jsonl"])
def test_resuming_says_how_to_get_past_a_damaged_file(workspace, capsys, name):
    assert train("run", "--steps", 2) == 0
    (workspace / "run" / name).write_text("{\n")
    assert turnout("train", "--out", "run", "--resume", "--steps", 3) == 1
    assert re.search(f"{name}.*delete that file", capsys.readouterr().err)
    (workspace / "run" / name).unlink()
    assert json_of(capsys, "train", "--out", "run", "--resume", "--steps", 3)["step"] == 3


def test_a_run_without_its_checkpoint_is_named(workspace, capsys):
    assert train("run", "--steps", 1) == 0
    (workspace / "run/checkpoint.safetensors").unlink()
    assert "its model is the checkpoint.safetensors" in error_of(capsys, "generate", "run", "a")


def test_a_tokenizer_s_code_runs_only_on_request(workspace, capsys, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(workspace / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("builtins.input", lambda prompt: "y")
    byte_tokenizer().save_pretrained("own")
    (workspace / "own/words.py").write_text(
        "from transformers import PreTrainedTokenizerFast\nclass Words(PreTrainedTokenizerFast): pass\n"
    )
    settings = {"tokenizer_class": "Words", "auto_map": {"AutoTokenizer": [None, "words.Words"]}}
    (workspace / "own/tokenizer_config.json").write_text(json.dumps(settings))
    assert train("run", "--steps", 1, "--tokenizer", "own") == 1
    assert "custom code" in capsys.readouterr().err
    assert train("run", "--steps", 1, "--tokenizer", "own", "--trust-remote-code") == 0
