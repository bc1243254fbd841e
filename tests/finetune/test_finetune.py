"""`turnout finetune`, as a user runs it."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import turnout
from tests import runs
from tests.finetune.chats import QUICK, answer_loss, chat_tokenizer, chats, save_base
from tests.runs import error_of, json_of, metrics, output_of, untimed
from turnout.finetune.esft import most_used
from turnout.finetune.trainer import AdapterTrainer

HELD_OUT = chats(range(40, 46))
COMMAND = ("finetune", "base", "chats.jsonl", *QUICK, "--learning-rate", 3e-3)


def stock(adapter):
    return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), adapter)


def factors(folder):
    return load_file(f"{folder}/adapter_model.safetensors")


def routes(model):
    tokenizer, chosen = chat_tokenizer(), []
    for row in HELD_OUT:
        tokens = tokenizer.apply_chat_template(row["messages"], return_dict=False)[
            :-2
        ]  # the last is a target
        with torch.no_grad(), turnout.watch(model) as seen:
            model(torch.tensor([tokens]))
        chosen.append(torch.cat(list(seen.routes().experts.values())).long())
    return torch.nn.functional.one_hot(torch.cat(chosen, 1)).sum(-2)


def test_its_figures_are_those_of_stock_peft(base, capsys):
    result = json_of(capsys, *COMMAND, "--steps", 8, "--out", "out")
    rows, effect, adapted = metrics(Path("out")), result["validation"], stock("out")
    assert [row["step"] for row in rows] == list(range(9))
    assert (
        rows[0]["val_loss"] == effect["loss_before"] == pytest.approx(answer_loss(base, HELD_OUT), abs=1e-5)
    )
    assert (
        rows[-1]["val_loss"]
        == effect["loss_after"]
        == pytest.approx(answer_loss(adapted, HELD_OUT), abs=1e-5)
    )
    assert effect["loss_after"] < effect["loss_before"] - 0.1
    assert result["general"]["loss_after"] != result["general"]["loss_before"]
    before, after = routes(base), routes(adapted)
    changed = (after > before).sum((1, 2)) / after.sum((1, 2))
    assert effect["changed_routes"] == pytest.approx(changed.tolist(), abs=1e-6)
    assert min(effect["changed_routes"]) > 0
    assert [layer["counts"] for layer in effect["routing_after"]["layers"]] == after.sum(1).tolist()
    assert not any("mlp.gate." in name for name in factors("out"))
    assert output_of(capsys, "report", "out").startswith("Validation loss fell from")
    assert "What fine-tuning did to the routing" in Path("out/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "family", ["gpt_oss", "nemotron_h", pytest.param("deepseek_v3", marks=pytest.mark.slow)]
)
def test_packed_chats_do_not_see_each_other(base, capsys, family):
    base = save_base("other", family)
    assert runs.turnout("finetune", "other", "chats.jsonl", *QUICK, "--steps", 1, "--out", "out") == 0
    assert ("its own row" in capsys.readouterr().err) == (family == "nemotron_h")
    assert metrics(Path("out"))[0]["val_loss"] == pytest.approx(answer_loss(base, HELD_OUT), abs=1e-5)


def test_it_resumes_bit_for_bit(base, capsys, monkeypatch):
    flags = ("--steps", 6, "--batch-size", 2, "--coefficient", 0.1, "--modules", "experts,routers")
    whole, step = json_of(capsys, *COMMAND, *flags, "--out", "whole"), AdapterTrainer.step

    def interrupted(self, number):
        if number == 3:
            os.kill(os.getpid(), signal.SIGINT)
        return step(self, number)

    with monkeypatch.context() as patch:
        patch.setattr(AdapterTrainer, "step", interrupted)
        assert runs.turnout(*COMMAND, *flags, "--out", "parts") == 128 + signal.SIGINT
    assert "unfinished, at step 3 of 6" in output_of(capsys, "report", "parts")
    resume = ("finetune", "base", "chats.jsonl", "--out", "parts", "--resume")
    assert "cannot resume with --rank 2" in error_of(capsys, *resume, "--rank", 2)
    assert "the data differs" in error_of(capsys, *resume[:2], "prose.txt", *resume[3:])
    Path("base").rename("moved")
    save_base("base", initializer_range=0.03)
    assert "other weights than this run began with" in error_of(capsys, *resume)
    shutil.rmtree("base")
    parts = json_of(capsys, "finetune", "moved", *resume[2:])
    assert (parts["validation"], parts["general"]) == (whole["validation"], whole["general"])
    assert untimed(metrics(Path("parts"))) == untimed(metrics(Path("whole")))
    torch.testing.assert_close(factors("parts"), factors("whole"), rtol=0, atol=0)


@pytest.mark.parametrize(
    "flags",
    [("--batch-size", 1, "--accumulate", 2), ("--batch-size", 2, "--activation-checkpointing")],
    ids=str,
)
def test_ways_to_save_memory_change_nothing(base, capsys, flags):
    losses = [
        json_of(capsys, *COMMAND, "--steps", 3, *given, "--out", out)["val_loss"]
        for out, given in (("a", ("--batch-size", 2)), ("b", flags))
    ]
    assert losses[1] == pytest.approx(losses[0], abs=1e-4)


@pytest.mark.slow
def test_two_ranks_give_the_result_of_one(base, capsys):
    flags = (*COMMAND, "--steps", 3, "--batch-size", 3, "--coefficient", 0.1)
    alone = json_of(capsys, *flags, "--out", "alone")
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    command = [*launch, "-m", "turnout", *map(str, flags), "--out", "ranks", "--json"]
    shared = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    for key in ("loss_before", "loss_after", "changed_routes"):
        assert shared["validation"][key] == pytest.approx(alone["validation"][key], abs=1e-4)


def test_esft_trains_only_the_most_used_experts(base, capsys):
    chosen = json_of(capsys, *COMMAND, "--steps", 4, "--batch-size", 4, "--esft", 0.5, "--out", "out")[
        "trained_experts"
    ]
    merged = stock("out").merge_and_unload()
    for experts, old, new in zip(chosen, base.model.layers, merged.model.layers, strict=True):
        assert 0 < len(experts) <= 4
        for name in ("gate_up_proj", "down_proj"):
            differs = (getattr(old.mlp.experts, name) != getattr(new.mlp.experts, name)).flatten(1).any(1)
            assert differs.nonzero().flatten().tolist() == experts
    assert [most_used(torch.tensor([1.0, 5, 0, 4]), share) for share in (0.5, 0.6, 1)] == [
        [1],
        [1, 3],
        [0, 1, 3],
    ]


@pytest.mark.slow
def test_the_load_balancing_loss_evens_the_load(base, capsys):
    def score(coefficient):
        flags = ("--modules", "routers", "--steps", 20, "--coefficient", coefficient, "--out", coefficient)
        return json_of(capsys, *COMMAND, *flags)["validation"]["routing_after"]["score"]

    assert score(10) < score(0) - 0.02


def test_plain_text_and_a_dense_model_with_the_defaults(base, capsys):
    save_base("dense", "llama")
    result = json_of(
        capsys, "finetune", "dense", "prose.txt", "--eval-tokens", 256, "--steps", 4, "--out", "out"
    )
    assert result["validation"]["loss_after"] < result["validation"]["loss_before"]
    assert "routes" not in output_of(capsys, "report", "out")


def test_overwriting_and_other_people_s_files(base, capsys):
    command = (*COMMAND, "--steps", 1, "--out")
    json_of(capsys, *command, "out")
    assert "--resume" in error_of(capsys, *command, "out")
    assert json_of(capsys, *command, "out", "--overwrite", "--rank", 2)["settings"]["rank"] == 2
    assert stock("out").peft_config["default"].r == 2
    stock("out").save_pretrained("theirs")
    assert "holds another model" in error_of(capsys, *command, "theirs", "--overwrite")
    assert "is an adapter" in error_of(capsys, "finetune", "out", "chats.jsonl", "--out", "more")
    for other in (("train", "prose.txt", "--overwrite"), ("audit", "base", "prose.txt")):
        assert "--out" in error_of(capsys, *other, "--out", "out")


REFUSED = {
    "--modules takes": ("--modules", "heads"),
    "--modules leaves them all out": ("--esft", 0.5, "--modules", "mlp"),
    "esft: Input should be": ("--esft", 2),
    "takes at most 128": ("--context", 500),
    "is given twice": ("--validation", "chats.jsonl"),
    "overlaps --validation": ("--validation", "."),
    "nothing to resume": ("--resume",),
    "missing.txt does not exist": ("--general", "missing.txt"),
    "learning_rate": ("--learning-rate", "nan"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input_gets_one_line_and_writes_nothing(base, capsys, message):
    assert message in error_of(capsys, *COMMAND, *REFUSED[message], "--out", "out")
    assert not Path("out").exists()
