"""`turnout export`, checked in stock transformers."""

from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.model.parts import error
from tests.runs import PROSE, error_of, json_of, turnout
from turnout import Record, load, load_tokenizer
from turnout.saved import translation

TEXT = "Train 5\r\n\tleaves  at café ☕ <|end_of_document|> </s>\x00 "


def trained(workspace, preset, *flags, lines=""):
    settings = "[training]\nsteps = 8\nbatch_size = 4\nwarmup_steps = 0\nlearning_rate = 0.02\n"
    (workspace / "small.toml").write_text(f"{settings}[model]\ndepth = 2\nd_head = 16\n{lines}")
    assert (
        turnout("train", "prose.txt", "--config", "small.toml", "--preset", preset, "--out", "run", *flags)
        == 0
    )


@pytest.mark.parametrize(
    ("preset", "lines"),
    [
        ("mixtral", ""),
        ("mixtral", "window = 7\nrope_base = 500.0"),
        ("deepseek-v3", ""),
        ("deepseek-v3", "shared_experts = 2\ndense_layers = 0\nrouter_options = { renormalize = false }"),
    ],
)
@torch.no_grad()
def test_transformers_gives_the_same_logits_and_text(workspace, capsys, preset, lines):
    with torch.enable_grad():
        trained(workspace, preset, lines=lines)
    assert json_of(capsys, "export", "run", "--out", "a/hf")["relative_error"] < 1e-5
    theirs, loading = AutoModelForCausalLM.from_pretrained("a/hf", output_loading_info=True)
    assert not any(loading.values())
    tokenizer = AutoTokenizer.from_pretrained("a/hf")
    tokens = tokenizer(TEXT, return_tensors="pt")["input_ids"]
    assert tokens[0].tolist() == list(TEXT.encode())
    assert (tokenizer.decode(tokens[0]), tokenizer.eos_token_id) == (TEXT, 256)
    assert error(theirs(tokens).logits, load("run")(tokens)) < 1e-5

    batch = tokenizer(["Train", "café closed"], padding=True, padding_side="left", return_tensors="pt")
    written = tokenizer.decode(theirs.generate(**batch, max_new_tokens=12)[0], skip_special_tokens=True)
    assert (
        written == json_of(capsys, "generate", "run", "Train", "--temperature", 0, "--max-tokens", 12)["text"]
    )


def test_a_trained_tokenizer_and_a_narrow_dtype_go_along(workspace, capsys):
    own = Tokenizer(models.BPE())
    own.pre_tokenizer, own.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    own.train_from_iterator(
        [PROSE], trainers.BpeTrainer(vocab_size=80, special_tokens=["</s>", "<|end_of_document|>"])
    )
    own.post_processor = processors.TemplateProcessing("</s> $A", special_tokens=[("</s>", 0)])
    own.save("tokenizer.json")
    trained(workspace, "deepseek-v3", "--tokenizer", "tokenizer.json")
    (workspace / "hf").mkdir()
    assert json_of(capsys, "export", "run", "--out", "hf", "--dtype", "bfloat16")["left_out"] == [
        "mtp_modules"
    ]
    ours, tokenizer = load("run"), load_tokenizer("run")
    theirs, exported = AutoModelForCausalLM.from_pretrained("hf"), AutoTokenizer.from_pretrained("hf")
    assert exported.encode(TEXT) == tokenizer.encode(TEXT)
    assert exported.eos_token_id == tokenizer.end_of_document
    assert theirs.dtype == torch.bfloat16
    bias = ours.blocks[1].ffn.router.selection_bias
    assert bias.any()
    assert torch.equal(theirs.model.layers[1].mlp.gate.e_score_correction_bias, bias)


@pytest.mark.parametrize(
    ("preset", "lines", "message"),
    [
        ("hybrid", "", "no such model with the mixers mamba2, attention"),
        ("dense", "", "dense_layers = 2, which transformers' Mixtral lacks"),
        ("mixtral", "top_k = 1", "renormalize = False"),
        ("mixtral", "router_options = { selection_bias = true }", "selection_bias = True"),
        ("deepseek-v3", "streams = 2", "streams = 2"),
        ("deepseek-v3", "shared_experts = 0", "needs a shared expert"),
    ],
)
def test_what_transformers_cannot_hold_is_named(workspace, capsys, preset, lines, message):
    trained(workspace, preset, "--steps", 1, lines=lines)
    assert message in error_of(capsys, "export", "run", "--out", "hf")
    assert not (workspace / "hf").exists()


def test_nothing_is_overwritten_and_a_wrong_model_is_not_left(workspace, capsys, monkeypatch):
    trained(workspace, "deepseek-v3")
    before = {path: path.is_file() and path.read_bytes() for path in workspace.rglob("*")}
    for out in ("run", "prose.txt", "."):
        assert "is not an empty folder" in error_of(capsys, "export", "run", "--out", out)
    routed = translation._routed

    def with_one_silent_expert(moe):
        for name, weight in routed(moe):
            yield name, weight.index_fill(0, torch.tensor(busiest), 0) if "down" in name else weight

    busiest = torch.tensor(Record.load("run/record.json").layers[0].counts).argmax().item()
    monkeypatch.setattr(translation, "_routed", with_one_silent_expert)
    assert "logits differ" in error_of(capsys, "export", "run", "--out", "hf")
    assert {path: path.is_file() and path.read_bytes() for path in workspace.rglob("*")} == before


def test_the_working_folder_is_filled_and_not_replaced(workspace, monkeypatch):
    trained(workspace, "mixtral", "--steps", 1)
    (workspace / "here").mkdir()
    monkeypatch.chdir("here")
    assert turnout("export", "../run", "--out", ".") == 0
    assert {"config.json", "model.safetensors"} < {path.name for path in Path().iterdir()}
    assert not list(Path().glob(".*"))
