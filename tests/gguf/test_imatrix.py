"""`turnout score` on llama.cpp's importance matrices."""

import gguf
import numpy as np
import pytest
import torch

from tests.gguf import llama_cpp
from tests.hf.families import byte_tokenizer
from tests.runs import error_of, json_of, turnout

LOADS = {2: [50, 40, 6, 4], 10: [25, 25, 50, 0]}  # 50 tokens, each with two experts


def imatrix(path, loads=LOADS, tokens=50, experts="ffn_down_exps"):
    writer = gguf.GGUFWriter(path, "")
    writer.add_type("imatrix")
    for layer in sorted(loads, key=str):  # as llama.cpp orders them
        tensors = {experts: loads[layer]} | ({"ffn_gate_inp": [tokens]} if tokens else {})
        for name, counts in tensors.items():
            writer.add_tensor(f"blk.{layer}.{name}.weight.in_sum2", np.ones((len(counts), 8), "f4"))
            writer.add_tensor(f"blk.{layer}.{name}.weight.counts", np.array(counts, "f4")[:, None])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def layers_of(capsys, *arguments):
    layers = json_of(capsys, "score", *arguments)["layers"]
    return [(layer["name"], layer["top_k"], layer["tokens"], layer["counts"]) for layer in layers]


@pytest.mark.parametrize("name", ["imatrix.gguf", "imatrix_unsloth.gguf_file", "imatrix.dat", "a.gguf.at_10"])
def test_counts_and_top_k_come_from_the_file(tmp_path, capsys, name):
    assert layers_of(capsys, imatrix(tmp_path / name)) == [(f"blk.{n}", 2, 50, LOADS[n]) for n in (2, 10)]


def test_top_k_is_asked_for_if_unknown_and_checked_if_known(tmp_path, capsys):
    bare = imatrix(tmp_path / "bare.gguf", tokens=None, experts="ffn_gate_up_exps")
    assert "pass --top-k" in error_of(capsys, "score", bare)
    assert layers_of(capsys, bare, "--top-k", 2)[0] == ("blk.2", 2, 50, LOADS[2])
    assert "pass --top-k" in error_of(capsys, "score", imatrix(tmp_path / "odd.gguf", tokens=45))
    assert "takes 2 experts" in error_of(capsys, "score", imatrix(tmp_path / "whole.gguf"), "--top-k", 1)
    (tmp_path / "log.csv").write_text("0.2,0.8\n")
    assert turnout("score", tmp_path / "log.csv") == 2
    assert "--top-k" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("loads", "message"),
    [
        ({0: [50]}, "no counts of experts"),
        ({0: [50, 50, 50, 50]}, "no counts of experts"),
        ({0: [50, 49.5, 0.5, 0]}, "blk.0 holds 49.5"),
        ({0: [50, 51, -1, 0]}, "blk.0 holds -1"),
        ({0: [50, 50, np.nan, 0]}, "blk.0"),
    ],
)
def test_what_is_no_count_is_refused(tmp_path, capsys, loads, message):
    assert message in error_of(capsys, "score", imatrix(tmp_path / "imatrix.gguf", loads), "--top-k", 2)


def test_other_files_are_named_for_what_they_are(tmp_path, capsys):
    writer = gguf.GGUFWriter(model := tmp_path / "model.gguf", "llama")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    with model.open("ab") as file:
        file.truncate(3 << 30)  # past the limit of a log
    assert "run `turnout audit" in error_of(capsys, "score", model)
    (tmp_path / "imatrix.dat").write_bytes(b"\x01\0\0\0\x05\0\0\0blk.0")
    assert "old format" in error_of(capsys, "score", tmp_path / "imatrix.dat")
    assert "leave out --values" in error_of(
        capsys, "score", imatrix(tmp_path / "i.gguf"), "--values", "logits"
    )


@pytest.mark.slow
def test_llama_cpps_counts_are_those_of_the_model(tmp_path, capsys):
    from transformers import MixtralConfig, MixtralForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = MixtralConfig(**sizes, vocab_size=260, num_hidden_layers=2, num_experts_per_tok=3)
    model, tokenizer = MixtralForCausalLM(config), byte_tokenizer()
    model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    file = llama_cpp.convert(tmp_path / "model", tmp_path / "model.gguf", "--outtype", "f32")
    text = "".join(f"Train {n} leaves platform {n % 7}. " for n in range(9))[:192]
    (tmp_path / "text.txt").write_text(text)
    flags = ["-c", 64, "-b", 64, "-t", 1, "-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    llama_cpp.run("llama-imatrix", "-m", file, "-f", tmp_path / "text.txt", "-o", tmp_path / "i.gguf", *flags)

    tokens = torch.tensor(tokenizer(text)["input_ids"]).view(3, 64)
    routers = model(tokens, output_router_logits=True).router_logits
    expected = [logits.topk(3).indices.flatten().bincount(minlength=8).tolist() for logits in routers]
    assert layers_of(capsys, tmp_path / "i.gguf") == [(f"blk.{n}", 3, 192, expected[n]) for n in range(2)]
