"""`turnout compress --budget SIZE --out FILE.gguf`."""

from pathlib import Path

import gguf
import pytest
import torch

import turnout as library
from tests.hf.families import call, saved_model
from tests.kernels.problems import relative_error
from tests.runs import error_of, json_of, turnout
from tests.saved.test_inheritance import tensors, with_mtp_layer
from turnout.compress import gguf_search

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("workspace")]
QUICK = ("prose.txt", "--max-tokens", 512, "--eval-tokens", 64, "--context", 32, "--device", "cpu")
TOKENS = torch.arange(40, 72)[None]


@pytest.fixture(autouse=True)
def _few_timings(monkeypatch):
    monkeypatch.setattr("turnout.compress.metrics._TIMED_TOKENS", 1)


@torch.no_grad()
def parent(family="granitemoe", **sizes):
    model = saved_model("parent", family, **{"hidden_size": 256, "intermediate_size": 256} | sizes)
    for name, tensor in model.named_parameters():
        tensor *= 0.1 if ".experts." in name or "router" in name else 1
    model.save_pretrained("parent")
    return model


def types(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def compress(capsys, model, budget, out, *flags):
    result = json_of(capsys, "compress", model, *QUICK, "--budget", budget, "--out", out, *flags)
    assert 0.9 * budget < Path(out).stat().st_size <= budget
    return result


def test_bits_go_where_they_matter_and_a_packed_parent_shrinks_further(capsys, monkeypatch):
    monkeypatch.setattr(gguf_search.gguf_noise, "_VALUES_AT_ONCE", 1 << 15)  # so q and k take several chunks
    model = parent(tie_word_embeddings=True)
    with torch.no_grad():
        model.model.layers[1].block_sparse_moe.experts.down_proj *= 0.03
    model.save_pretrained("parent")
    large = compress(capsys, "parent", 2_400_000, "large.gguf")
    assert [len(layer["kept"]) for layer in large["layers"]] == [8, 8]
    chosen = types("large.gguf")
    assert chosen["blk.0.ffn_up_exps.weight"] in ("Q6_K", "Q8_0", "Q5_K")
    assert chosen["blk.1.ffn_up_exps.weight"] in ("Q2_K", "Q3_K")
    loaded = library.load("large.gguf", activations="exact")  # int8 ones may send a token to another expert
    assert relative_error(call(loaded, TOKENS), call(model, TOKENS)) < 0.1
    compress(capsys, "large.gguf", 1_900_000, "small.gguf")
    before, after = (
        {t.name: t for t in gguf.GGUFReader(name).tensors} for name in ("large.gguf", "small.gguf")
    )
    same = [
        name for name, tensor in after.items() if tensor.n_bytes == before[name].n_bytes and "_exps" in name
    ]
    assert same
    assert all(tensor.n_bytes <= before[name].n_bytes for name, tensor in after.items())
    assert all((after[name].data == before[name].data).all() for name in same)


def test_a_tight_budget_prunes_the_experts_that_no_token_takes_and_resumes(capsys, monkeypatch):
    model = parent("deepseek_v3", moe_intermediate_size=64, n_group=1)
    for layer in model.model.layers:
        layer.mlp.gate.e_score_correction_bias[1::2] = -10
    model.save_pretrained("parent")
    flags = ("compress", "parent", *QUICK, "--budget", 700_000, "--out", "small.gguf")
    with monkeypatch.context() as patch:
        patch.setattr(gguf_search, "quantized_weight", lambda *_: 1 / 0)
        assert turnout(*flags) == 1
    assert "the same command resumes" in capsys.readouterr().err
    monkeypatch.delattr(gguf_search, "rounded_to_gguf")
    monkeypatch.delattr(gguf_search.gguf_noise, "of_experts")
    result = json_of(capsys, *flags)
    assert [layer["kept"] for layer in result["layers"]] == [[0, 2, 4, 6]] * 2
    assert Path("small.gguf").stat().st_size <= 700_000
    assert not list(Path().glob(".*"))


def test_an_mtp_layer_is_rounded_and_counts_against_the_budget(capsys):
    with_mtp_layer(moe_intermediate_size=32, n_group=1)
    result = compress(capsys, "parent", 110_000, "small.gguf")
    assert result["file_bytes"] == Path("small.gguf").stat().st_size
    stored = next(t for t in gguf.GGUFReader("small.gguf").tensors if t.name == "blk.2.nextn.eh_proj.weight")
    values = torch.from_numpy(gguf.dequantize(stored.data, gguf.GGMLQuantizationType.Q4_0))
    assert relative_error(values, tensors("parent")["model.layers.2.eh_proj.weight"].float()) < 0.1
    assert types("small.gguf")["blk.2.ffn_up_exps.weight"] == "Q4_0"


def test_what_cannot_be_met_is_refused_before_any_work(capsys, monkeypatch):
    saved_model("parent", "granitemoe", intermediate_size=32)
    start = ("compress", "parent", *QUICK, "--out", "a.gguf", "--budget")
    with monkeypatch.context() as patch:
        patch.delattr("turnout.compress.pipeline.loaded_parent")
        smallest = int(error_of(capsys, *start, 1000).split("possible is ")[1].split()[0].replace(",", ""))
        assert f"{smallest:,} bytes" in error_of(capsys, *start, smallest - 1)
        assert "within its budget already" in error_of(capsys, *start, "1GB")
        assert "does not take --heal" in error_of(capsys, *start, "50%", "--heal", 1)
    compress(capsys, "parent", smallest, "a.gguf")
    assert "a.gguf exists" in error_of(capsys, *start, smallest)
