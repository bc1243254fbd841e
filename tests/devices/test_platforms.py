"""What differs on Apple's GPUs, on Windows, on several GPUs and with other builds of Triton."""

import mmap
import os
import sys
from types import SimpleNamespace

import pytest
import torch
from accelerate import dispatch_model

from tests.devices.pretend import MEMORY, pretend
from tests.hf.families import call, tiny_model
from tests.runs import json_of, train
from turnout import watch
from turnout.formats import FP8, MXFP8, from_block_fp8, quantize
from turnout.model.generate import TokenChooser
from turnout.model.running import generate
from turnout.model.sizes import cache_bytes
from turnout.saved.devices import check_fits, devices_for, make_changeable, memory_of, total_memory

CPU, TOKENS = torch.device("cpu"), torch.tensor([[5, 6, 7], [8, 9, 10]])


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_mps_decodes_every_float8_value_and_scale():
    every_byte = torch.arange(256, dtype=torch.uint8)
    values, scales = every_byte.view(torch.float8_e4m3fn), every_byte.view(torch.float8_e8m0fnu)
    packed = torch.cat([every_byte.expand(256, -1), every_byte[:, None].expand(-1, 8)], 1)
    with pretend("mps"):
        mxfp8 = MXFP8.from_bytes(packed.to("mps")).dequantize().cpu()
        block_fp8 = from_block_fp8(values[None], torch.full((1, 2), 3.0)).to("mps").dequantize().cpu()
    assert_same(mxfp8, scales.float()[:, None] * values.float())
    assert_same(block_fp8, 3 * values.float()[None])


@pytest.mark.parametrize(
    "rounded", [MXFP8.quantize, FP8.quantize, lambda x: quantize(x, "mxfp8")], ids=["mxfp8", "fp8", "weights"]
)
def test_mps_quantises_to_float8_as_the_cpu_does(rounded):
    x = torch.randn(5, 70) * torch.randn(5, 70).mul(4).exp()
    with pretend("mps"):
        actual = rounded(x.to("mps")).dequantize()
        assert actual.is_mps
    assert_same(actual, rounded(x).dequantize())


def test_on_mps_generation_ends_at_the_end_token():
    """There transformers learns of a stop one step late."""
    seen = []
    chooser = TokenChooser(
        torch.Generator(), should_stop=lambda tokens: seen.append(tokens) or len(seen) == 2
    )
    with pretend("mps"):
        assert generate(tiny_model("mixtral").to("mps"), TOKENS, 8, chooser).shape == (2, 1)
    assert len(seen) == 2


def test_on_mps_no_pass_after_the_end_token_is_recorded():
    model, options = tiny_model("mixtral"), {"do_sample": False, "max_new_tokens": 8}
    end = int(model.generate(TOKENS[:1], **options)[0, 3])
    with pretend("mps"), watch(model.to("mps")) as seen:
        model.generate(TOKENS[:1].to("mps"), eos_token_id=end, **options)
    assert seen.record().layers[0].tokens == 3


def test_a_device_map_may_use_the_memory_of_all_devices_once():
    gpu, host = torch.device("cuda:0"), memory_of(CPU)
    with pretend("cuda"):
        check_fits(2 * MEMORY + host, devices_for(gpu, "auto"), "it")
        with pytest.raises(MemoryError, match="cpu and cuda:0 and cuda:1 together have"):
            check_fits(2 * MEMORY + host + 1, devices_for(gpu, "balanced"), "it")
        with pytest.raises(MemoryError, match="it needs at least 9 GiB, and cuda:1 has 8 GiB"):
            check_fits(9 << 30, devices_for(gpu, "cuda:1"), "it")
        assert devices_for(gpu, None) == [gpu]
    with pretend("mps"):
        assert total_memory(devices_for(torch.device("mps"), "auto")) == host


@pytest.mark.parametrize("is_tied", [False, True])
def test_layers_in_cpu_memory_can_be_changed_beside_a_gpu(is_tied):
    model = tiny_model("mixtral", tie_word_embeddings=is_tied)
    expected, count = call(model, TOKENS), len(list(model.parameters()))
    places = dict.fromkeys(["model.embed_tokens", "model.layers.1", "model.norm", "lm_head"], "cpu")
    with pretend("cuda"):
        dispatch_model(model, places | {"model.rotary_emb": "cuda:0", "model.layers.0": "cuda:0"})
        assert model.lm_head.weight.is_meta
        make_changeable(model, "it")
        assert cache_bytes(model, 8) == cache_bytes(tiny_model("mixtral"), 8)  # it works on a copy
        (logits := call(model, TOKENS)).sum().backward()
        assert [layer.mlp.experts.down_proj.grad.device.type for layer in model.model.layers] == [
            "cuda",
            "cpu",
        ]
    assert len(list(model.parameters())) == count
    assert (logits - expected).norm() < 1e-5 * expected.norm()


def test_layers_on_disk_cannot_be_changed(tmp_path):
    model = dispatch_model(tiny_model("mixtral"), {"model": "cpu", "lm_head": "disk"}, offload_dir=tmp_path)
    with pytest.raises(ValueError, match="left part of it on disk"):
        make_changeable(model, "it")


def test_commands_need_neither_madvise_nor_sysconf(workspace, monkeypatch, capsys):
    class WindowsMap(mmap.mmap):
        madvise = None

    monkeypatch.delattr(os, "sysconf")
    monkeypatch.setattr(mmap, "mmap", WindowsMap)
    for name in [name for name in vars(mmap) if name.startswith("MADV_")]:
        monkeypatch.delattr(mmap, name)
    assert train("run", "--steps", 1) == 0
    evaluate = ("eval", "run", "prose.txt", "--max-tokens", 64)
    assert json_of(capsys, *evaluate, "--offload", "disk")["loss"] == json_of(capsys, *evaluate)["loss"]


@pytest.mark.parametrize(
    ("module", "version"), [(SimpleNamespace(__version__="3.7.1"), "3.7.1"), (None, None)]
)
def test_info_finds_triton_whatever_its_distribution_is_called(module, version, monkeypatch, capsys):
    assert json_of(capsys, "info")["versions"]["transformers"] == sys.modules["transformers"].__version__
    monkeypatch.setitem(sys.modules, "triton", module)
    assert json_of(capsys, "info")["versions"]["triton"] == version
