"""Write a small file of every format into a new folder, with what each must give when it is opened.

With `--format-2` after the folder, write only the kinds that have a second format, and with `--finetuning`
only a fine-tuning run beside its base. `--muon` writes a run of the `fast` preset, and its compressed model.
`--plan` writes only a plan, of fine-tuning with offloaded experts, and `--verdicts` an audit and a
diverged run.
"""

import io
import json
import os
import shutil
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from safetensors.torch import save_file

import turnout
from tests.cli.test_torchrun import finished
from tests.hf.families import saved_model
from tests.record.choosy import choosy
from tests.runs import PROSE
from tests.runs import turnout as command
from turnout.audit.logs.score import score_log
from turnout.compress.outcome import Outcome
from turnout.model.running import logits_of
from turnout.plan import Hardware, estimate

MODELS = ("run", "sharded_run", "compressed", "compressed_transformers")
TOKENS = torch.tensor([list(b"Train 7 ")])
SETTINGS = """
[model]
depth = 2
d_model = 16
d_head = 8
d_hidden = 16
num_experts = 4
context = 16
mixers = ["mamba2", "latent"]
shared_experts = 1
capacity_factor = 1.0

[training]
device = "cpu"
steps = 4
batch_size = 2
final_eval_tokens = 256

[balance]
bias_update = "sign"
"""


@torch.no_grad()
def logits(model):
    return logits_of(model, TOKENS)[0][0, -2:].clone()


def write():
    Path("prose.txt").write_text(PROSE, encoding="utf-8")
    Path("settings.toml").write_text(SETTINGS, encoding="utf-8")
    saved_model(Path("wide"), num_hidden_layers=1)
    training, small = (
        "prose.txt --config settings.toml",
        "prose.txt --max-tokens 256 --context 16 --eval-tokens 64",
    )
    finished(2, *training.split(), "--out", "sharded_run", "--expert-parallel", 2)
    for line in (
        f"train {training} --out run",
        f"compress run {small} --keep-experts 0.75 --bits 4 --dense-bits 8 --out compressed",
        f"compress wide {small} --keep-width 0.67 --bits mxfp8 --dense-bits 4 --out compressed_transformers",
        "audit run prose.txt --max-tokens 64 --out audit",
        "plan run --record audit --devices 2 --out plan",
    ):
        assert command(*line.split()) == 0
    with turnout.watch(model := turnout.load("run")) as seen:
        logits(model)
    seen.record(detail=True).save("record.json")
    seen.routes().save("routes.safetensors")
    save_file({name: logits(turnout.load(name)) for name in MODELS}, "expected.safetensors")


def write_run_on_a_field():
    Path("rows.json").write_text(json.dumps([{"body": line} for line in PROSE.splitlines()[:9]]))
    Path("settings.toml").write_text(SETTINGS.replace("depth = 2", "depth = 1").replace('"mamba2", ', ""))
    flags = ("--text-field", "body", "--config", "settings.toml", "--out", "field_run")
    assert command("train", "rows.json", *flags) == 0
    for name in ("settings.toml", "field_run/report.html", "field_run/.lock"):
        Path(name).unlink(missing_ok=True)
    save_file({"field_run": logits(turnout.load("field_run"))}, "expected_of_field_run.safetensors")


def write_compression_by_domain():
    """Only the figures are kept. They are of a GGUF file, so they name its types."""
    saved_model(Path("parent"), intermediate_size=32, num_hidden_layers=1)
    for name, text in {"prose.txt": PROSE, "digits.txt": "1234567890" * 99}.items():
        Path(name).write_text(text, encoding="utf-8")
    line = "compress parent prose.txt digits.txt --max-tokens 256 --context 16 --eval-tokens 64"
    with redirect_stdout(io.StringIO()) as printed:
        assert (
            command(*f"{line} --keep-experts 0.75 --bits 4 --dense-bits 8 --json --out a.gguf".split()) == 0
        )
    Path("compression").mkdir()
    Outcome.model_validate_json(printed.getvalue()).save(Path("compression"))
    shutil.rmtree("parent")
    for name in ("prose.txt", "digits.txt", "a.gguf"):
        Path(name).unlink()


def write_records():
    torch.manual_seed(0)
    with turnout.watch(layer := choosy(0.3)) as seen:
        layer(torch.randn(2, 50, 8))
    seen.record(detail=True).save("unrouted.json")
    ids = torch.rand(2, 2, 50, 4).topk(2).indices
    counts = torch.nn.functional.one_hot(ids).sum((2, 3))
    for name, arrays in {"expert_ids": {"topk_ids": ids}, "counts": {"logical_count": counts}}.items():
        np.savez("log.npz", **arrays)
        score_log(Path("log.npz"), 2, num_experts=4).record.save(f"{name}.json")
    Path("log.npz").unlink()


def write_finetuning():
    """It names its base by a relative path, so that it opens in any copy."""
    Path("prose.txt").write_text(PROSE[:600], encoding="utf-8")
    saved_model(Path("base"), num_hidden_layers=1)
    line = "finetune base prose.txt --out tuned --steps 2 --rank 1 --context 16 --eval-tokens 32 --esft 0.9"
    with patch("turnout.finetune.model.absolute", lambda path: path):
        assert command(*line.split(), "--learning-rate", 0.01) == 0
    save_file({"tuned": logits(turnout.load("tuned"))}, "expected.safetensors")


def write_muon_run():
    Path("prose.txt").write_text(PROSE[:900], encoding="utf-8")
    Path("held.txt").write_text(PROSE[-300:], encoding="utf-8")
    line = "train prose.txt --validation held.txt --preset fast --out run --tokens 128 --depth 1 --experts 4"
    sizes = "--context 16 --batch-size 2 --set d_model=16 --set d_head=8 --device cpu"
    assert command(*line.split(), *sizes.split()) == 0
    line = "compress run prose.txt --bits 8 --max-tokens 64 --eval-tokens 32 --out compressed"
    assert command(*line.split()) == 0
    save_file({name: logits(turnout.load(name)) for name in ("run", "compressed")}, "expected.safetensors")


def write_verdicts():
    """An audit that says what could go, and a run that diverged."""
    saved_model(Path("model"), num_hidden_layers=1)
    Path("settings.toml").write_text(SETTINGS, encoding="utf-8")
    for name, text in {"prose.txt": PROSE[:900], "digits.txt": "1234567890" * 9}.items():
        Path(name).write_text(text, encoding="utf-8")
    for status, line in enumerate(
        (
            "audit model prose.txt digits.txt --max-tokens 64 --out audit",
            "train prose.txt --config settings.toml --learning-rate 1e30 --out diverged",
        )
    ):
        assert command(*line.split()) == status
    shutil.rmtree("model")
    for name in ("prose.txt", "digits.txt", "diverged/checkpoint.safetensors"):
        Path(name).unlink()


def write_plan():
    host = Hardware(flops=2e11, memory_bandwidth=4e10, memory=32 * 10**9, uses_host_memory=True)
    gpu = Hardware.named("a100").replace(memory=8 * 2**30)
    estimate("mixtral", workload="finetune", hardware=gpu, offload="cpu", host=host).save("plan.json")


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        if "--finetuning" in sys.argv:
            write_finetuning()
        elif "--plan" in sys.argv:
            write_plan()
        elif "--verdicts" in sys.argv:
            write_verdicts()
        elif "--muon" in sys.argv:
            write_muon_run()
        else:
            write_records()
            write_compression_by_domain()
            write_run_on_a_field()
        if not sys.argv[2:]:
            write()
        shutil.copytree(scratch, folder, ignore=shutil.ignore_patterns("*.html", ".lock", "wide", "*.toml"))
