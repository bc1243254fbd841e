"""Every command that runs a model gives on a real GPU what it gives on the CPU."""

import io
from contextlib import contextmanager

import pytest
import torch

from tests.cli.test_chat import save_chat_model
from tests.devices.test_commands import COMPRESS, LINES, TEXT, TRAIN, ask, like, models  # noqa: F401
from tests.hf.families import saved_model
from tests.runs import tensors, turnout
from turnout.train.presets import PRESETS

# ruff: noqa: F811
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")]


@contextmanager
def using_the_gpu():
    torch.cuda.init()
    before = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
    yield
    assert torch.cuda.memory_stats()["allocation.all.allocated"] > before


def assert_same(ask, origin, line, *path):
    with using_the_gpu():
        actual = ask(origin, f"{line} --device cuda", *path)
    assert actual == like(ask(origin, f"{line} --device cpu", *path))


@pytest.mark.parametrize("origin", ["decoder", "transformers"])
@pytest.mark.parametrize("name", LINES)
def test_a_command(name, origin, ask):
    assert_same(ask, origin, *LINES[name])


@pytest.mark.parametrize("flags", ["", "--offload cpu", "--activation-checkpointing --coefficient 0.1"])
def test_fine_tuning(flags, ask):
    line = "finetune MODEL prose.txt --context 16 --eval-tokens 32 --steps 2 --out OUT --learning-rate 0.01"
    assert_same(ask, "transformers", f"{line} {flags}", "validation", "loss_after")


def test_a_chat_keeps_its_cache(tmp_path, monkeypatch, capsys):
    def answers(device):
        monkeypatch.setattr("sys.stdin", io.StringIO("Hi\nAnd\n"))
        assert turnout("chat", tmp_path, "--max-tokens", 4, "--device", device) == 0
        return capsys.readouterr()

    save_chat_model(tmp_path)
    with using_the_gpu():
        output = answers("cuda")
    assert output.out == answers("cpu").out
    assert "from the KV cache" in output.err


def test_a_gguf_file_is_searched_for_runs_and_is_fine_tuned(ask, tmp_path):
    saved_model(tmp_path / "parent", "granitemoe", intermediate_size=32)
    line = COMPRESS.replace("OUT", file := f"{tmp_path}/a.gguf")
    assert ask(tmp_path / "parent", f"{line} --budget 50% --device cuda", "after", "kl") < 0.01
    assert_same(ask, file, *LINES["eval"])
    assert_same(ask, file, f"eval MODEL {TEXT} --offload cpu", "loss")
    line = "finetune MODEL prose.txt --context 16 --eval-tokens 32 --steps 2 --out OUT"
    assert_same(ask, file, line, "validation", "loss_after")


@pytest.mark.parametrize(
    "flags",
    [
        *(f"--preset {name}" for name in PRESETS),
        "--router gshard --capacity-factor 1 --dtype bfloat16",
        "--router noisy_top_k --product-format mxfp8",
    ],
)
def test_any_decoder_trains_resumes_and_generates(flags, ask, tmp_path):
    line = f"{TRAIN.replace('OUT', str(tmp_path))} --depth 2 {flags} --device cuda"
    assert ask("decoder", f"{line} --steps 1", "device").startswith("cuda")
    assert ask("decoder", f"{line} --resume", "step") == 2
    assert all(tensor.isfinite().all() for tensor in tensors(tmp_path).values())
    assert ask(tmp_path, "generate MODEL Train --max-tokens 3 --device cuda", "tokens") == 3


def test_info_and_plan_describe_the_gpu(ask):
    assert ask("decoder", "info", "backends", "triton", "usable")
    memory = ask("decoder", "plan MODEL --hardware local --device cuda", "scenario", "hardware", "memory")
    assert memory == torch.cuda.get_device_properties().total_memory
