"""`turnout compress` with an even request, into a GGUF file and from one."""

import re
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

import turnout as library
from tests.gguf import llama_cpp
from tests.hf.families import call, saved_model
from tests.kernels.problems import relative_error
from tests.runs import error_of, json_of, output_of, train
from tests.saved.test_packed import as_fp8, as_mxfp4
from tests.surgery.oracles import Masked
from turnout.compress import pipeline
from turnout.formats.quantized import QuantizedTensor

pytestmark = pytest.mark.usefixtures("workspace")
QUICK = ("prose.txt", "--max-tokens", 128, "--eval-tokens", 32, "--context", 16, "--device", "cpu")
TOKENS = torch.arange(40, 64)[None]


@pytest.fixture(autouse=True)
def _few_timings(monkeypatch):
    monkeypatch.setattr("turnout.compress.metrics._TIMED_TOKENS", 1)


def compress(capsys, model, out, *flags):
    return json_of(capsys, "compress", model, *QUICK, "--out", out, *flags)


def tensors(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def typical_error(actual, expected):
    """The median token's, as rounding gives a few of them other experts."""
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median()


def parent(family, width):
    is_apart = family.startswith("qwen")
    return saved_model(
        "parent", family, **{"moe_intermediate_size" if is_apart else "intermediate_size": width}
    )


@pytest.mark.parametrize(
    "family", ["granitemoe", pytest.param("gpt_oss", marks=[pytest.mark.slow, pytest.mark.exhaustive])]
)
def test_pruning_a_file_keeps_the_bytes_of_the_rest_and_unpacks_no_stack(family, capsys, monkeypatch):
    model = parent(family, 64)
    rounded = compress(capsys, "parent", "whole.gguf", "--bits", 8, "--dense-bits", 8)
    assert ({layer["format"] for layer in rounded["layers"]}, set(rounded["dense"])) == ({"Q8_0"}, {"Q8_0"})
    whole = library.load("whole.gguf", activations="exact")
    assert typical_error(call(whole, TOKENS), call(model, TOKENS)) < 0.05

    stacks, plain = [], QuantizedTensor.dequantize

    def dequantize(weights):
        stacks.extend([weights] if weights.shape[:-2].numel() > 1 and not weights.is_meta else [])
        return plain(weights)

    monkeypatch.setattr(QuantizedTensor, "dequantize", dequantize)
    result = compress(capsys, "whole.gguf", "small.gguf", "--keep-experts", 0.75)
    assert not stacks
    assert "report" not in result
    assert sorted(path.name for path in Path().glob("*small*")) == ["small.gguf"]
    kept, after = [layer["kept"] for layer in result["layers"]], tensors("small.gguf")
    for name, old in tensors("whole.gguf").items():
        is_pruned = re.search("_exps|ffn_gate_inp", name)
        assert np.array_equal(after[name].data, old.data[kept[int(name[4])]] if is_pruned else old.data), name
    with Masked(whole, kept):
        expected = call(whole, TOKENS)
    assert relative_error(call(library.load("small.gguf", activations="exact"), TOKENS), expected) < 1e-5


@pytest.mark.slow
def test_a_k_type_file_loses_its_least_useful_blocks_of_hidden_units(capsys):
    model = saved_model(
        "parent", "qwen3_moe", hidden_size=256, moe_intermediate_size=768, norm_topk_prob=True
    )
    for layer in model.model.layers:
        for expert, matrix in enumerate(layer.mlp.experts.down_proj.data):
            matrix.view(256, 3, 256)[:, expert % 3] *= 1e-3
    model.save_pretrained("parent")
    json_of(capsys, "export", "parent", "--out", "wide.gguf")
    llama_cpp.quantize(Path("wide.gguf"), Path("whole.gguf"), "Q4_K_M")
    message = error_of(capsys, "compress", "whole.gguf", "--out", "small.gguf", "--keep-width", 0.9)
    assert "whole blocks of 256: pass 0.67 or less" in message
    result = compress(capsys, "whole.gguf", "small.gguf", "--keep-width", 0.75, "--keep-experts", 0.75)
    before, after = tensors("whole.gguf"), tensors("small.gguf")
    for number, layer in enumerate(result["layers"]):
        names = {part: f"blk.{number}.ffn_{part}_exps.weight" for part in ("gate", "up", "down")}
        assert layer["formats"] == {part: before[name].tensor_type.name for part, name in names.items()}
        for part, name in names.items():
            for new, expert in zip(after[name].data, layer["kept"], strict=True):
                blocks = np.split(before[name].data[expert], 3, axis := int(part == "down"))
                del blocks[expert % 3]
                assert np.array_equal(new, np.concatenate(blocks, axis))
    assert result["layers"][1]["format"] == "mixed"
    ours = call(library.load("small.gguf"), TOKENS)[0]
    assert typical_error(ours, llama_cpp.logits(Path("small.gguf"), TOKENS)) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "dtype"),
    [("gpt_oss", "float32"), pytest.param("qwen2_moe", "bfloat16", marks=pytest.mark.exhaustive)],
)
def test_every_even_flag_together_and_then_again_on_the_result(family, dtype, capsys):
    parent(family, 128)
    flags = ("--keep-experts", 0.75, "--keep-width", 0.8, "--bits", 8, "--dense-bits", 4, "--dtype", dtype)
    printed = output_of(capsys, "compress", "parent", *QUICK, "--out", "first.gguf", *flags)
    size = Path("first.gguf").stat().st_size
    assert re.search(rf"6/8 96 2 Q8_0 .*Saved in first.gguf, which llama.cpp .*: {size:,} bytes", printed)
    flags = ("--keep-width", 0.7, "--bits", 4, "--dense-bits", 8, "--heal", 1)
    result = compress(capsys, "first.gguf", "second.gguf", *flags)
    assert 0 < result["after"]["kl"] < 0.5
    before, after = tensors("first.gguf"), tensors("second.gguf")
    assert after["blk.0.ffn_down_exps.weight"].data.shape == (6, 32, 2 * 18)
    # Q8_0 would only make it larger.
    assert np.array_equal(*(file["blk.0.attn_q.weight"].data for file in (before, after)))


@pytest.mark.slow
@pytest.mark.parametrize("format", ["MXFP4", "fp8"])
def test_a_quantised_checkpoint_is_pruned_into_a_file(format, capsys):
    if format == "MXFP4":
        as_mxfp4()
    else:
        saved_model("parent", "qwen3_moe", moe_intermediate_size=64, norm_topk_prob=True)
        as_fp8()
    result = compress(capsys, "parent", "small.gguf", "--keep-experts", 0.75)
    assert result["layers"][0]["format"] == {"MXFP4": "MXFP4", "fp8": "Q8_0"}[format]
    with Masked(whole := library.load("parent"), [layer["kept"] for layer in result["layers"]]):
        expected = call(whole, TOKENS)
    actual = call(library.load("small.gguf", activations="exact"), TOKENS)
    assert typical_error(actual, expected) < {"MXFP4": 1e-5, "fp8": 0.03}[format]


@pytest.mark.slow
def test_what_gguf_cannot_hold_is_refused_before_any_work(capsys, monkeypatch):
    saved_model("odd", intermediate_size=24)
    saved_model("foreign", "nemotron_h")
    train("run", "--steps", 1)
    parent("mixtral", 32)
    json_of(capsys, "export", "parent", "--out", "whole.gguf")
    monkeypatch.delattr(pipeline, "loaded_parent")
    for arguments, message in [
        (["foreign", "--bits", 4], "GGUF cannot hold foreign"),
        (["run", "--keep-experts", 0.5], "GGUF"),
        (["odd", "--bits", 4], "rows of 24 weights"),
        (["parent", "--bits", "mxfp8"], "no type for mxfp8"),
        (["whole.gguf", "--keep-width", 0.5], "whole blocks of 32: leave it out"),
        (["whole.gguf", "--keep-experts", 0.5, "--heal", 1, "--heal-experts"], "leave --heal-experts out"),
        (["whole.gguf", "--keep-experts", 0.5, "--out", "folder"], "--out FILE.gguf"),
    ]:
        assert message in error_of(capsys, "compress", "--out", "small.gguf", *arguments)
    assert not list(Path().glob("*small*"))
