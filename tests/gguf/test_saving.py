"""Exporting as GGUF: quantised, pruned, adapted and translated models, and those that GGUF cannot hold."""

import numpy as np
import pytest
import torch
from gguf import GGUFReader, quants
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForImageTextToText

import turnout
from tests import runs
from tests.gguf import llama_cpp, models
from tests.gguf.models import TOKENS, YARN, logits, token_errors
from tests.saved.test_packed import as_fp8, as_mxfp4
from turnout.gguf.container import GGUFFile
from turnout.gguf.saving import planned
from turnout.hf.experts import projections_of
from turnout.loading import open_model
from turnout.saved.folders import save_model
from turnout.saved.models import Loading
from turnout.surgery.experts import expert_layers


def opened(path, dtype="auto"):
    return open_model(str(path), Loading("cpu", dtype))


def exported(source, out, *flags):
    assert runs.turnout("export", source, "--out", out, *flags) == 0
    return out


def dequantized(path):
    """Read each tensor's type and values with the `gguf` package."""
    tensors = GGUFReader(path).tensors
    return {t.name: (t.tensor_type.name, np.array(quants.dequantize(t.data, t.tensor_type))) for t in tensors}


@pytest.mark.parametrize(
    ("family", "format", "type", "tolerance"),
    [
        ("mixtral", "int4", "Q4_0", 0),
        pytest.param(
            "gpt_oss", "int8", "Q8_0", 2**-11, marks=pytest.mark.slow
        ),  # a scale is rounded to float16
        pytest.param("qwen3_5_moe_text", "int4", "Q4_0", 0, marks=pytest.mark.slow),
        pytest.param("deepseek_v3", "mxfp8", "Q8_0", 2**-7, marks=pytest.mark.slow),
    ],
)
@pytest.mark.filterwarnings("ignore:GGUF has no mxfp8")
def test_a_compressed_folder_keeps_its_values(tmp_path, family, format, type, tolerance):
    model = turnout.quantize(models.saved(tmp_path / "parent", family), experts=format, dense=format)
    save_model(tmp_path / "small", opened(tmp_path / "parent"), model)
    path = exported(tmp_path / "small", tmp_path / "small.gguf")
    tensors = dequantized(path)
    for name, weights in zip(
        ("gate", "up", "down"), projections_of(expert_layers(model)[-1].bank.module), strict=True
    ):
        (found, values), expected = tensors[f"blk.1.ffn_{name}_exps.weight"], weights.dequantize().numpy()
        assert found == type
        assert np.abs(values - expected).max() <= tolerance * np.abs(expected).max()
    assert {tensors[name][0] for name in tensors if "attn_output.w" in name or "ssm_out" in name} == {type}
    actual = logits(turnout.load(path, activations="exact"))
    assert token_errors(actual, logits(model)).median() < max(8 * tolerance, 1e-5)


@pytest.mark.slow
@pytest.mark.usefixtures("workspace")
def test_mxfp4_keeps_the_converters_bytes(tmp_path):
    as_mxfp4(vocab_size=models.VOCABULARY)
    models.tokenizer().save_pretrained("parent")
    theirs = GGUFFile.open(llama_cpp.convert("parent", tmp_path / "theirs.gguf", "--outtype", "f32")).tensors
    ours = GGUFFile.open(exported("parent", "ours.gguf")).tensors
    assert ours["blk.0.ffn_up_exps.weight"].type == "MXFP4"
    assert all(torch.equal(ours[name].data, tensor.data) for name, tensor in theirs.items())


@pytest.mark.slow
@pytest.mark.usefixtures("workspace")
def test_fp8_becomes_q8_0_with_a_note(tmp_path, capsys):
    models.saved(tmp_path / "parent", "mixtral")
    as_fp8((48, 128))
    tensors = dequantized(path := exported("parent", "model.gguf"))
    assert capsys.readouterr().err.count("GGUF has no fp8, so such weights become Q8_0") == 1
    assert tensors["blk.0.ffn_up_exps.weight"][0] == tensors["blk.0.attn_q.weight"][0] == "Q8_0"
    actual = logits(turnout.load(path, activations="exact"))
    assert token_errors(actual, logits(turnout.load("parent"))).median() < 0.04


@pytest.mark.slow
def test_a_vision_tower_is_left_out(tmp_path, capsys):
    text = models.random_model("qwen3_5_moe_text")
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 256}
    config = AutoConfig.for_model("qwen3_5_moe", text_config=text.config.to_dict(), vision_config=vision)
    whole = AutoModelForImageTextToText.from_config(config)
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    for part in (whole, models.tokenizer()):
        part.save_pretrained(tmp_path / "model")
    result = runs.json_of(capsys, "export", tmp_path / "model", "--out", tmp_path / "model.gguf")
    assert result["left_out"] == ["the vision tower"]
    assert token_errors(llama_cpp.logits(tmp_path / "model.gguf", TOKENS), logits(text)).max() < 1e-3


def test_rows_that_no_block_divides_stay_in_16_bits(tmp_path):
    model = turnout.quantize(models.saved(tmp_path / "parent", "olmoe", intermediate_size=40))
    plan = planned(opened(tmp_path / "parent"), model, dtype=torch.bfloat16)
    plan.write(path := tmp_path / "model.gguf")
    types = {name.removeprefix("blk.0."): type for name, (type, _) in dequantized(path).items()}
    names = ("ffn_up_exps", "ffn_down_exps", "attn_q", "ffn_gate_inp")
    assert [types[f"{name}.weight"] for name in names] == ["Q4_0", "BF16", "BF16", "F32"]
    assert plan.bytes == path.stat().st_size


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the MTP layer never runs")
@pytest.mark.parametrize(
    ("family", "flags"),
    [
        pytest.param("glm4_moe", (), marks=pytest.mark.exhaustive),
        pytest.param("gpt_oss", ("--fuse-qkv",), marks=pytest.mark.exhaustive),
        ("qwen3_5_moe_text", ("--fuse-gate-up-exps",)),
    ],
)
def test_pruning_a_file_keeps_all_other_bytes(tmp_path, family, flags):
    models.saved(tmp_path / "model", family)
    if family != "gpt_oss":
        models.add_mtp_layer(tmp_path / "model")
    path = llama_cpp.convert(tmp_path / "model", tmp_path / "f32.gguf", "--outtype", "f32", *flags)
    source = opened(llama_cpp.quantize(path, tmp_path / "parent.gguf", "Q4_K_M"), torch.bfloat16)
    model, kept = source.load(), torch.tensor([1, 2, 4, 7])
    for layer in (layers := expert_layers(model)):
        layer.with_experts(kept).install(model)
    planned(source, model, kept={layer.name: kept for layer in layers}).write(out := tmp_path / "pruned.gguf")
    before, after = GGUFFile.open(source.name), GGUFFile.open(out)
    architecture = before.metadata["general.architecture"]
    assert after.metadata == before.metadata | {f"{architecture}.expert_count": 4}
    assert (after.types, list(after.tensors)) == (before.types, list(before.tensors))
    for name, (type, shape, data) in before.tensors.items():
        new = after.tensors[name]
        rows, new_rows = data.view(shape[0], -1), new.data.view(new.shape[0], -1)
        is_pruned = any(part in name for part in ("_exps", "gate_inp.", "probs"))
        assert (new.type, new.shape) == (type, (4, *shape[1:]) if is_pruned else shape)
        if is_pruned and name.startswith("blk.2."):  # its experts are those of the router's rows
            routers = [file.tensors["blk.2.ffn_gate_inp.weight"].data.tolist() for file in (before, after)]
            assert torch.equal(new_rows, rows[[routers[0].index(row) for row in routers[1]]]), name
        else:
            assert torch.equal(new_rows, rows[kept] if is_pruned else rows), name
    if flags != ("--fuse-qkv",):  # newer than the tests' llama.cpp
        assert token_errors(llama_cpp.logits(out, TOKENS), logits(turnout.load(out))).median() < 0.04
    assert token_errors(logits(opened(out, torch.bfloat16).load()), logits(model)).max() < 1e-3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the MTP layer never runs")
@pytest.mark.parametrize("as_gguf", [False, True])
def test_narrower_experts_leave_a_file_that_llama_cpp_runs(tmp_path, as_gguf):
    models.saved(path := tmp_path / "model", "glm4_moe")
    models.add_mtp_layer(path)
    if as_gguf:
        path = llama_cpp.quantize(exported(path, tmp_path / "f32.gguf"), tmp_path / "parent.gguf", "Q8_0")
    model = (source := opened(path)).load()
    expert_layers(model)[0].with_channels(torch.arange(32, 64).expand(8, -1)).install(model)
    planned(source, model).write(out := tmp_path / "narrow.gguf")
    assert GGUFFile.open(out).tensors["blk.2.ffn_down_exps.weight"][:2] == (
        "Q8_0" if as_gguf else "F32",
        (8, 256, 32),
    )
    assert token_errors(llama_cpp.logits(out, TOKENS), logits(model)).median() < (0.04 if as_gguf else 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("olmoe", {"tie_word_embeddings": True}),
        ("granitemoe", {"attention_bias": True, "rope_parameters": YARN | {"attention_factor": 1.5}}),
        ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "topk_group": 2}),
        (
            "glm4_moe",
            {"num_nextn_predict_layers": 1, "use_qk_norm": False},
        ),  # the config promises an MTP layer
    ],
)
def test_llama_cpp_runs_settings_that_its_converter_gets_wrong(tmp_path, family, settings):
    expected = logits(models.saved(tmp_path / "model", family, **settings))
    path = exported(tmp_path / "model", tmp_path / "model.gguf")
    assert token_errors(llama_cpp.logits(path, TOKENS), expected).max() < 1e-3


@pytest.mark.slow
def test_an_adapter_is_merged(tmp_path):
    parent = logits(models.saved(tmp_path / "base", "qwen3_moe"))
    config = LoraConfig(r=4, target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    model = get_peft_model(turnout.load(tmp_path / "base"), config)
    model.save_pretrained(tmp_path / "adapter")
    actual = llama_cpp.logits(exported(tmp_path / "adapter", tmp_path / "merged.gguf", "--merge"), TOKENS)
    assert token_errors(actual, logits(model)).max() < 1e-3 < 0.1 < token_errors(actual, parent).median()


@pytest.mark.slow
@pytest.mark.usefixtures("workspace")
@pytest.mark.parametrize("preset", [pytest.param("mixtral", marks=pytest.mark.exhaustive), "deepseek-v3"])
def test_a_run_is_translated_and_stays_quantized(tmp_path, preset):
    (tmp_path / "small.toml").write_text("[training]\nsteps = 2\nbatch_size = 2\n[model]\ndepth = 2\n")
    assert (
        runs.turnout("train", "prose.txt", "--config", "small.toml", "--preset", preset, "--out", "run") == 0
    )
    model = turnout.load("run")
    with torch.no_grad():
        expected = model(tokens := TOKENS[:, : model.config.context])[0]
    assert token_errors(llama_cpp.logits(exported("run", "run.gguf"), tokens), expected).median() < 1e-3
    (tmp_path / "small").mkdir()
    save_model(tmp_path / "small", opened("run"), turnout.quantize(model, dense="int4"))
    types = {
        name: type for name, (type, _) in dequantized(exported(tmp_path / "small", "small.gguf")).items()
    }
    assert types["blk.1.ffn_up_exps.weight"] == types.get("blk.0.attn_q.weight", "Q4_0") == "Q4_0"


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("phimoe", {}, "it is a phimoe model, and Turnout writes Granite MoE"),
        ("qwen3_moe", {"norm_topk_prob": False}, "its norm_topk_prob is False"),
        ("mixtral", {"sliding_window": 8}, "its sliding_window is 8"),
        ("mixtral", {"hidden_act": "gelu"}, "its hidden_act is gelu"),
        ("olmoe", {"rope_parameters": YARN | {"rope_type": "dynamic"}}, "its RoPE scaling is dynamic"),
    ],
)
def test_a_model_that_llama_cpp_would_run_otherwise_is_refused(tmp_path, capsys, family, settings, reason):
    models.saved(tmp_path / "model", family, hidden_size=32, **settings)
    assert reason in runs.error_of(capsys, "export", tmp_path / "model", "--out", tmp_path / "model.gguf")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_unevenly_pruned_layers_are_refused(tmp_path):
    model = models.saved(tmp_path, "mixtral", hidden_size=32)
    expert_layers(model)[0].with_experts(torch.arange(4)).install(model)
    with pytest.raises(ValueError, match="its layers differ in their experts' number"):
        planned(opened(tmp_path), model)
