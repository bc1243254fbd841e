"""MXFP4 and FP8 checkpoints load packed, and `export --dtype` unpacks them. transformers is the reference."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import turnout as library
from tests.hf.families import call, saved_model
from tests.kernels.problems import relative_error
from tests.memory import anonymous_growth, on_linux
from tests.runs import error_of, json_of, train
from tests.saved.test_inheritance import QUICK, TOKENS, settings, tensors, with_mtp_layer, with_vision_tower
from tests.saved.test_loading import quantized_folder
from turnout.formats.quantized import PackedWeights, QuantizedTensor
from turnout.loading import open_model
from turnout.saved.models import Loading

SIZES = {"hidden_size": 64, "intermediate_size": 96}


@pytest.fixture(autouse=True)
def _cache(workspace, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", workspace / "assets")
    torch.manual_seed(0)


def rewrite(stored, **changes):
    save_file({name: one.contiguous() for name, one in stored.items()}, "parent/model.safetensors")
    Path("parent/config.json").write_text(json.dumps(settings("parent") | changes))


def as_mxfp4(**sizes):
    """Save gpt-oss as it is published, and return its tensors dequantised by transformers."""
    saved_model("parent", "gpt_oss", **SIZES | sizes)
    stored, plain = tensors("parent"), tensors("parent")
    for name in [name for name in stored if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 125, blocks.shape[:-1], dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    rewrite(stored, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": skipped})
    return plain


def as_fp8(block=(32, 32), scale_dtype=torch.float32, skipped=()):
    """Quantise the projections of the saved parent, and return its tensors dequantised block by block."""
    stored, plain = tensors("parent"), tensors("parent")
    for name, weight in plain.items():
        is_projection = "_proj" in name or ".experts." in name
        if not is_projection or weight.dim() < 2 or "visual" in name or any(map(name.__contains__, skipped)):
            continue
        rows, columns = block or weight.shape[-2:]
        grid = (*weight.shape[:-2], -(-weight.shape[-2] // rows), -(-weight.shape[-1] // columns))
        exponents = torch.randint(117, 121, grid, dtype=torch.uint8)
        scales = (exponents - 127.0).exp2() * (1 if scale_dtype.itemsize == 1 else 1 + torch.rand(grid))
        scales = exponents if scale_dtype == torch.uint8 else scales.to(scale_dtype)
        stored[name] = (20 * torch.randn(weight.shape)).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = scales if block else scales.squeeze()
        values, factors = (
            stored[name].float(),
            (scales - 127.0).exp2() if scales is exponents else scales.float(),
        )
        for i in range(grid[-2]):
            for j in range(grid[-1]):
                span = (..., slice(i * rows, (i + 1) * rows), slice(j * columns, (j + 1) * columns))
                values[span] *= factors[..., i, j, None, None]
        plain[name] = values
        if not block:
            stored[name.replace(".weight", ".activation_scale")] = torch.tensor(0.5)
    config = {"quant_method": "fp8", "weight_block_size": block, "modules_to_not_convert": list(skipped)}
    rewrite(stored, quantization_config=config)
    return plain


def packed_names(model):
    return {name for name, tensor in model.state_dict().items() if isinstance(tensor, PackedWeights)}


def assert_runs_and_unpacks(capsys, plain, auto=AutoModelForCausalLM):
    """The export is exactly `plain`, and the packed model gives the logits that transformers gets from it."""
    json_of(capsys, "export", "parent", "--out", "unpacked", "--dtype", "float32")
    torch.testing.assert_close(tensors("unpacked"), {n: t.float() for n, t in plain.items()}, rtol=0, atol=0)
    model, expected = library.load("parent", dtype=torch.float32), auto.from_pretrained("unpacked")
    assert relative_error(call(model, TOKENS), call(expected, TOKENS)) < 1e-5
    assert {name for name in model.state_dict() if name.endswith(("up_proj", "down_proj"))} <= packed_names(
        model
    )
    return model


def test_gpt_oss(capsys):
    model = assert_runs_and_unpacks(capsys, as_mxfp4())
    assert settings("unpacked") | {"quantization_config": 0} == settings("parent") | {
        "quantization_config": 0
    }
    assert "quantization_config" not in settings("unpacked")
    theirs = AutoModelForCausalLM.from_pretrained("parent", quantization_config=Mxfp4Config(dequantize=True))
    assert relative_error(call(model, TOKENS), expected := call(theirs, TOKENS)) < 1e-5
    assert 1e-4 < relative_error(call(library.load("parent", activations="int8"), TOKENS), expected) < 0.1
    assert "--dtype" in error_of(capsys, "export", "parent", "--out", "other")


def test_qwen3_with_a_layer_left_unquantised(capsys):
    saved_model("parent", "qwen3_moe", moe_intermediate_size=64, **SIZES)
    model = assert_runs_and_unpacks(capsys, as_fp8(skipped=["model.layers.0.self_attn.q_proj"]))
    assert packed_names(model) & {f"model.layers.{n}.self_attn.q_proj.weight" for n in (0, 1)} == {
        "model.layers.1.self_attn.q_proj.weight"
    }
    theirs = AutoModelForCausalLM.from_pretrained(
        "parent", quantization_config=FineGrainedFP8Config(dequantize=True)
    )
    assert relative_error(call(model, TOKENS), call(theirs, TOKENS)) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "block", "scale_dtype"),
    [
        ("deepseek_v3", (128, 128), torch.float32),
        ("qwen3_moe", (128, 128), torch.bfloat16),
        ("glm4_moe", (64, 32), torch.float8_e8m0fnu),
        ("minimax_m2", (1, 32), torch.uint8),
        ("mixtral", None, torch.float32),  # a scale for each tensor
        ("nemotron_h", (128, 128), torch.float32),  # its experts have no gate
    ],
)
def test_blocks_that_do_not_divide_the_sizes(capsys, family, block, scale_dtype):
    dense = {"first_k_dense_replace": 1} if family == "deepseek_v3" else {}
    width = {} if family in ("mixtral", "minimax_m2") else {"moe_intermediate_size": 160}
    saved_model("parent", family, hidden_size=144, intermediate_size=200, **dense | width)
    assert_runs_and_unpacks(capsys, as_fp8(block, scale_dtype))


@pytest.mark.slow
def test_fp4_experts_in_an_fp8_checkpoint():
    saved_model("parent", "deepseek_v4", moe_intermediate_size=64, hidden_size=64)
    stored = tensors("parent")
    for name in [name for name in stored if ".experts." in name]:
        rows, columns = stored[name].shape
        stored[name] = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8)
        exponents = torch.randint(121, 125, (rows, columns // 32), dtype=torch.uint8)
        stored[name.replace(".weight", ".scale")] = exponents.view(torch.float8_e8m0fnu)
    rewrite(stored, quantization_config={"quant_method": "fp8", "scale_fmt": "ue8m0"})
    theirs = AutoModelForCausalLM.from_pretrained(
        "parent", quantization_config=FineGrainedFP8Config(dequantize=True)
    )
    assert len(packed_names(model := library.load("parent"))) == 4
    assert relative_error(call(model, TOKENS), call(theirs, TOKENS)) < 1e-5


@pytest.mark.slow
def test_an_mtp_layer_is_unpacked_too(capsys):
    with_mtp_layer()
    assert_runs_and_unpacks(capsys, as_fp8())


@pytest.mark.slow
def test_stacked_and_transposed_experts_beside_a_vision_tower(capsys):
    from transformers import AutoModelForImageTextToText

    with_vision_tower()
    assert_runs_and_unpacks(capsys, as_fp8(), AutoModelForImageTextToText)


@pytest.mark.slow
def test_blocks_that_the_kernel_cannot_read_are_unpacked():
    saved_model("parent", "qwen3_moe")
    plain, model = as_fp8((8, 8)), library.load("parent")
    rewrite(plain, quantization_config=None)
    assert not packed_names(model)
    assert torch.equal(call(model, TOKENS), call(library.load("parent"), TOKENS))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mxfp4", "fp8"])
def test_commands_run_it_without_dequantising(capsys, monkeypatch, kind):
    from peft import LoraConfig, get_peft_model

    plain = as_mxfp4() if kind == "mxfp4" else saved_model("parent", "qwen3_moe", **SIZES) and as_fp8()
    json_of(capsys, "export", "parent", "--out", "plain", "--dtype", "float32")
    assert len(tensors("plain")) == len(plain)
    dequantize = QuantizedTensor.dequantize
    monkeypatch.setattr(QuantizedTensor, "dequantize", None)
    text = ("prose.txt", "--max-tokens", 64, "--context", 16)
    expected = json_of(capsys, "eval", "plain", *text)["loss"]
    for flags in ((), ("--offload", "cpu"), ("--offload", "disk")):
        assert json_of(capsys, "eval", "parent", *text, *flags)["loss"] == pytest.approx(expected, rel=1e-5)
    json_of(capsys, "audit", "parent", *text, "--out", "audit")
    distilling = ("--teacher", "parent", "--steps", 1, "--context", 16, "--eval-tokens", 16)
    json_of(capsys, "distill", "plain", "prose.txt", *distilling, "--out", "student")

    lora = LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    (adapted := get_peft_model(library.load("parent"), lora)).save_pretrained("adapter")
    assert relative_error(call(library.load("adapter"), TOKENS), call(adapted, TOKENS)) < 1e-5
    assert json_of(capsys, "generate", "adapter", "a", "--max-tokens", 3, "--temperature", 0)["tokens"] == 3
    assert "FILE.gguf" in error_of(capsys, "compress", "parent", *QUICK, "--keep-experts", 0.5, "--out", "x")
    assert "is quantised" in error_of(capsys, "distill", "parent", "prose.txt", *distilling, "--out", "x")

    monkeypatch.setattr(QuantizedTensor, "dequantize", dequantize)  # merging has to
    json_of(capsys, "export", "adapter", "--out", "merged", "--dtype", "float32")
    assert relative_error(call(library.load("merged"), TOKENS), call(adapted, TOKENS)) < 1e-5


@on_linux
@pytest.mark.slow
def test_loading_and_unpacking_need_little_anonymous_memory(capsys):
    as_mxfp4()
    call(library.load("parent"), TOKENS)  # these import what is needed
    json_of(capsys, "export", "parent", "--out", "tiny", "--dtype", "float32")
    as_mxfp4(hidden_size=128, intermediate_size=256, num_local_experts=128, num_hidden_layers=4)
    packed_bytes = 4 * 128 * 3 * 128 * 256 * 17 // 32
    assert open_model("parent", Loading("cpu")).scratch_bytes() == packed_bytes
    with anonymous_growth() as growth:
        call(library.load("parent"), TOKENS)
        json_of(capsys, "export", "parent", "--out", "unpacked", "--dtype", "float32")
    # Unpacking an expert at a time takes an eighth of them, and a copy would take all.
    assert growth[0] < packed_bytes / 2


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_a_compressed_folder_is_unpacked(capsys, family):
    model = quantized_folder(family)
    json_of(capsys, "export", "small", "--out", "unpacked", "--dtype", "float32")
    assert tensors("unpacked").keys() == tensors("parent").keys()
    assert settings("unpacked") == settings("parent")
    assert (
        relative_error(call(AutoModelForCausalLM.from_pretrained("unpacked"), TOKENS), call(model, TOKENS))
        < 1e-5
    )


@pytest.mark.slow
def test_a_compressed_decoder_is_unpacked(capsys):
    train("run", "--steps", 1)
    json_of(capsys, "compress", "run", *QUICK, "--bits", 4, "--dense-bits", 8, "--out", "small")
    json_of(capsys, "export", "small", "--out", "unpacked", "--dtype", "float32")
    theirs = AutoModelForCausalLM.from_pretrained("unpacked")
    assert relative_error(call(theirs, TOKENS), library.load("small")(TOKENS)) < 1e-5


def test_a_wrong_export_is_caught(capsys, monkeypatch):
    as_mxfp4()
    monkeypatch.setattr("turnout.saved.transformers.unpacked_on_disk", lambda tensor, folder: tensor * 2)
    assert "differs once reloaded" in error_of(capsys, "export", "parent", "--out", "x", "--dtype", "float32")
    assert not Path("x").exists()


def test_damage_and_other_formats_are_named(capsys, monkeypatch):
    saved_model("parent", "qwen3_moe")
    as_fp8()
    stored, scales = tensors("parent"), "model.layers.1.mlp.experts.2.up_proj.weight_scale_inv"

    def refusal(tensors=stored, **changes):
        rewrite(tensors, **changes)
        return error_of(capsys, "generate", "parent", "a")

    assert f"{scales}, are missing" in refusal({name: stored[name] for name in stored if name != scales})
    assert "experts.2.up_proj.weight: weights of [24, 32]" in refusal(stored | {scales: torch.ones(2, 2)})
    with monkeypatch.context() as patch:
        patch.setattr("shutil.disk_usage", lambda _: type("Usage", (), {"free": 1000}))
        assert "set HF_ASSETS_CACHE" in refusal()
    assert "two positive" in refusal(quantization_config={"quant_method": "fp8", "weight_block_size": [0, 1]})
    mlx = {"group_size": 32, "bits": 4, "mode": "mxfp4"}
    for method, changes in {
        "awq": {"quantization_config": {"quant_method": "awq"}},
        "bitsandbytes": {"quantization_config": {"load_in_4bit": True}},
        "modelopt (NVFP4)": {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}},
        "MLX": {"quantization_config": mlx, "quantization": mlx},
    }.items():
        assert f"quantised with {method}, which Turnout cannot read: use" in refusal(**changes)
