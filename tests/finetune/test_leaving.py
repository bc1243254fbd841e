"""An adapter on its way out: merged, as a GGUF file, and on a quantised base."""

from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import turnout
from tests.gguf import llama_cpp, models
from tests.gguf.models import TOKENS, logits, token_errors
from tests.hf.test_lora import config_for
from tests.runs import error_of, json_of, metrics, output_of
from turnout._units import in_bytes
from turnout.gguf.families import FAMILIES
from turnout.loading import open_model
from turnout.saved.models import Loading
from turnout.surgery.experts import packed_parts

pytestmark = pytest.mark.usefixtures("workspace")


def adapted(family, skipped=()):
    """Save a model in "base" and a random adapter in "adapter". Return their logits in stock PEFT."""
    before = logits(models.saved(Path("base"), family))
    model = AutoModelForCausalLM.from_pretrained("base")
    model = get_peft_model(model, config_for(model, skipped=skipped))
    model.save_pretrained("adapter")
    after = logits(model)
    assert token_errors(before, after).median() > 0.1
    return after


@pytest.mark.slow
@pytest.mark.parametrize("family", models.SETTINGS)
def test_llama_cpp_runs_the_adapter_beside_its_own_conversion(capsys, family):
    crashes = ["o_proj", "down_proj"] if family == "glm4_moe" else []  # in build 9222 of llama.cpp
    expected = adapted(family, [*FAMILIES[family].unadapted, *crashes])
    json_of(capsys, "export", "adapter", "--out", "adapter.gguf")
    if FAMILIES[family].has_mtp:
        models.add_mtp_layer(Path("base"))
    llama_cpp.convert(Path("base"), Path("base.gguf"), "--outtype", "f32")
    actual = llama_cpp.logits(Path("base.gguf"), TOKENS, adapter=Path("adapter.gguf"))
    assert token_errors(actual, expected).median() < 2e-3


@pytest.mark.parametrize("out", [("merged",), ("merged.gguf", "--merge")], ids=str)
def test_merging(capsys, out):
    expected = adapted("granitemoe")
    json_of(capsys, "export", "adapter", "--out", *out)
    assert token_errors(logits(turnout.load(out[0], activations=None)), expected).median() < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "out"), [("granitemoe", "small.gguf"), ("gpt_oss", "small.gguf"), ("qwen2_moe", "small")]
)
def test_the_journey_from_a_4_bit_model(capsys, family, out):
    models.saved(Path("base"), family)
    sizes = ("--context", 32, "--eval-tokens", 128)
    json_of(
        capsys,
        "compress",
        "base",
        "prose.txt",
        "--bits",
        4,
        "--dense-bits",
        8,
        *sizes,
        "--max-tokens",
        128,
        "--out",
        out,
    )
    flags = ("--steps", 8, "--learning-rate", 5e-3, "--general", "prose.txt", "--out", "adapter")
    json_of(capsys, "finetune", out, "prose.txt", *sizes, *flags)
    losses = [row["val_loss"] for row in metrics(Path("adapter")) if "val_loss" in row]
    assert losses[-1] < losses[0] - 0.5

    def exact(name):
        return logits(turnout.load(name, activations="exact"))

    expected = exact("adapter")
    gain = token_errors(exact(out), expected).median()
    json_of(capsys, "export", "adapter", "--dtype", "float32", "--out", "unpacked")
    assert token_errors(logits(AutoModelForCausalLM.from_pretrained("unpacked")), expected).median() < 1e-4
    json_of(capsys, "export", "adapter", "--merge", "--out", "merged.gguf")
    assert token_errors(exact("merged.gguf"), expected).median() < 0.1 * gain
    json_of(
        capsys,
        "compress",
        "adapter",
        "prose.txt",
        "--bits",
        4,
        *sizes,
        "--max-tokens",
        256,
        "--out",
        "again.gguf",
    )
    assert token_errors(exact("again.gguf"), expected).median() < 0.5 * gain
    assert json_of(capsys, "generate", "adapter", "Train", "--max-tokens", 2, "--temperature", 0)["tokens"]
    if out.endswith(".gguf"):
        json_of(capsys, "export", "adapter", "--out", "adapter.gguf")
        actual = llama_cpp.logits(Path(out), TOKENS, adapter=Path("adapter.gguf"))
        assert token_errors(actual, expected).median() < 0.1 * gain


@pytest.mark.slow
def test_compress_measures_a_merged_adapter_as_its_gguf_file_would_run(capsys):
    models.saved(Path("base"), "granitemoe")
    sizes = "prose.txt --context 32 --eval-tokens 32"
    json_of(capsys, *f"compress base {sizes} --max-tokens 64 --bits 4 --dense-bits 4 --out q.gguf".split())
    json_of(capsys, *f"finetune q.gguf {sizes} --steps 1 --out adapter".split())
    merged = open_model("adapter", Loading("cpu")).load_mapped(Path())
    parts = [part for tensor in merged.parameters() for part in packed_parts(tensor)]
    assert {part.activations for part in parts if part.format == "Q8_0"} == {"int8"}

    command = f"compress adapter {sizes} --max-tokens 64 --keep-experts 0.75 --cache-context 8 --out a.gguf"
    printed = output_of(capsys, *command.split())
    assert "× the adapter's base of" in printed
    config = merged.config
    values = 8 * config.num_hidden_layers * 2 * merged.model.layers[0].self_attn.k_proj.out_features
    assert f"KV cache at 8 tokens {in_bytes(2 * values)}" in printed  # in 16 bits


def test_factors_that_llama_cpp_would_ignore_are_refused(capsys):
    adapted("deepseek_v3")
    assert "would ignore" in error_of(capsys, "export", "adapter", "--out", "adapter.gguf")


def test_what_a_gguf_adapter_cannot_hold_is_named(capsys):
    models.saved(Path("base"), "mixtral")
    model = AutoModelForCausalLM.from_pretrained("base")
    get_peft_model(model, LoraConfig(target_modules=["q_proj"], use_dora=True)).save_pretrained("adapter")
    error = error_of(capsys, "export", "adapter", "--out", "adapter.gguf")
    assert "DoRA" in error
    assert "--merge" in error


@pytest.mark.slow
def test_healing_through_lora_changes_the_experts_and_lowers_the_kl(capsys):
    models.saved(Path("base"), "granitemoe")
    command = ("compress", "base", "prose.txt", "--keep-experts", 0.5, "--context", 64, "--max-tokens", 256)
    flags = (*command, "--eval-tokens", 256, "--heal", 8, "--learning-rate", 1e-4)
    plain = json_of(capsys, *flags, "--heal-rank", 0, "--out", "plain")
    lora = json_of(capsys, *flags, "--heal-rank", 4, "--out", "lora")
    assert lora["after"]["kl"] < lora["unhealed"]["kl"] == plain["unhealed"]["kl"]
    assert plain["after"]["kl"] < plain["unhealed"]["kl"]
    banks = [turnout.load(name).model.layers[0].block_sparse_moe.experts for name in ("plain", "lora")]
    assert torch.linalg.matrix_rank(banks[1].down_proj - banks[0].down_proj, rtol=1e-3).max() == 4
