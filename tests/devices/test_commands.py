"""Every command that runs a model works on a pretend GPU, and gives what it gives on the CPU."""

import io
from functools import reduce
from operator import getitem

import pytest
import typer.main

from tests.cli.test_chat import save_chat_model
from tests.devices.pretend import MEMORY, pretend
from tests.hf.families import saved_model
from tests.runs import PROSE, TINY, json_of, turnout
from turnout.cli.app import TRACEBACK_VARIABLE, app
from turnout.plan import probes
from turnout.train.presets import PRESETS

pytestmark = pytest.mark.slow

SHORT = "[training]\nsteps = 2\nbatch_size = 2\neval_tokens = 32\nfinal_eval_tokens = 32\n"
TEXT = "prose.txt --context 16 --max-tokens 64"
COMPRESS = f"compress MODEL {TEXT} --eval-tokens 32 --out OUT"
DISTILL = "distill MODEL prose.txt --teacher MODEL --out OUT --steps 2 --batch-size 2 --context 4"
TRAIN = "train prose.txt --config short.toml --context 16 --out OUT"
# A command line, and the path to a figure in its answer.
LINES = {
    "eval": (f"eval MODEL {TEXT}", "loss"),
    "offload": (f"eval MODEL {TEXT} --offload disk", "loss"),
    "audit": (f"audit MODEL {TEXT} --out OUT", "layers", 1, "prob_sums"),
    "compare": (f"compare MODEL MODEL {TEXT}", "layers", 1, "score", "a"),
    "generate": ("generate MODEL Train --max-tokens 4", "text"),
    "prune": (f"{COMPRESS} --keep-experts 0.5 --keep-width 0.5 --bits 4 --heal 1", "after", "perplexity"),
    "search": (f"{COMPRESS} --budget 50% --bits 8 --dense-bits 8", "after", "perplexity"),
    "distill": (f"{DISTILL} --eval-tokens 32 --coefficient 0.01", "held_out_loss", "prose.txt", "after"),
    "upcycle": ("upcycle DENSE --out OUT --experts 2 --top-k 1", "total_parameters"),
    "train": (f"{TRAIN} --init-from MODEL --activation-checkpointing", "val_loss"),
}
# What "auto" may choose for a model that two GPUs cannot hold.
SPREAD = {
    "model.embed_tokens": "cuda:0",
    "model.rotary_emb": "cuda:0",
    "model.layers.0": "cuda:1",
    "model.layers.1": "cpu",
    "model.norm": "cpu",
    "lm_head": "cpu",
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, text in {"prose.txt": PROSE[:3000], "tiny.toml": TINY, "short.toml": SHORT}.items():
        (folder / name).write_text(text, encoding="utf-8")
    train = ("train", folder / "prose.txt", "--config", folder / "tiny.toml", "--steps", 2, "--out")
    assert turnout(*train, folder / "decoder") == 0
    assert turnout(*train, folder / "dense-decoder", "--preset", "dense") == 0
    saved_model(folder / "transformers")
    saved_model(folder / "dense-transformers", "llama")
    return folder


@pytest.fixture
def ask(models, tmp_path_factory, monkeypatch, capsys):
    """Runs a command line on whatever device "auto" picks, and gives the figure at this path."""
    monkeypatch.chdir(models)
    monkeypatch.setenv(TRACEBACK_VARIABLE, "1")
    # Pretending is slow, and these two would take most of the time.
    monkeypatch.setattr("turnout.compress.metrics._TIMED_TOKENS", 1)
    monkeypatch.setattr("turnout.cli.compress._HEAL_TOKENS", 32)

    def answer(origin, line, *path):
        names = {"MODEL": origin, "DENSE": f"dense-{origin}", "OUT": tmp_path_factory.mktemp("out")}
        return reduce(getitem, path, json_of(capsys, *(names.get(word, word) for word in line.split())))

    return answer


def like(figure):
    return figure if isinstance(figure, str) else pytest.approx(figure, rel=1e-3)


def test_no_command_is_left_out():
    tried = {line.split()[0] for line, *_ in LINES.values()} | {"plan", "info", "chat", "finetune"}
    assert set(typer.main.get_command(app).commands) - tried == {"score", "report", "export"}  # on the CPU


@pytest.mark.parametrize("origin", ["decoder", "transformers"])
@pytest.mark.parametrize("name", LINES)
def test_a_command(name, origin, ask):
    expected = ask(origin, *LINES[name])
    for kind in ("cuda", "mps"):
        with pretend(kind) as ran:
            assert ask(origin, *LINES[name]) == like(expected)
        assert "aten::mm" in ran


@pytest.mark.parametrize("flags", ["", "--offload cpu", "--activation-checkpointing --coefficient 0.1"])
def test_fine_tuning(flags, ask):
    line = "finetune MODEL prose.txt --general prose.txt --context 16 --eval-tokens 32 --steps 2 --out OUT"
    line += f" --learning-rate 0.01 {flags}"
    expected = ask("transformers", line, "validation")
    assert expected["loss_after"] != like(expected["loss_before"])
    for kind in ("cuda", "mps"):
        with pretend(kind) as ran:
            assert ask("transformers", line, "validation", "loss_after") == like(expected["loss_after"])
        assert "aten::mm" in ran


def test_a_chat_keeps_its_cache(ask, tmp_path, monkeypatch, capsys):
    def answers():
        monkeypatch.setattr("sys.stdin", io.StringIO("Hi\nAnd\n"))
        assert turnout("chat", tmp_path, "--max-tokens", 4) == 0
        return capsys.readouterr()

    save_chat_model(tmp_path)
    expected = answers().out
    for kind in ("cuda", "mps"):
        with pretend(kind) as ran:
            output = answers()
        assert output.out == expected
        assert "from the KV cache" in output.err
        assert "aten::mm" in ran


def test_a_gguf_file_is_searched_for_and_runs(ask, tmp_path):
    saved_model(tmp_path / "parent", "granitemoe", intermediate_size=32)
    with pretend("mps") as ran:
        line = f"compress {tmp_path}/parent {TEXT} --eval-tokens 32 --budget 50% --out {tmp_path}/a.gguf"
        assert ask("", line, "after", "kl") < 0.01
        on_device = ask("", f"eval {tmp_path}/a.gguf {TEXT}", "loss")
    assert "aten::mm" in ran
    assert on_device == like(ask("", f"eval {tmp_path}/a.gguf {TEXT}", "loss"))


@pytest.mark.parametrize("name", ["eval", "generate", "prune", "distill", "upcycle"])
def test_a_device_map_over_two_gpus_and_the_cpu(name, ask, monkeypatch):
    (line, *path), expected = LINES[name], ask("transformers", *LINES[name])
    monkeypatch.setattr("transformers.modeling_utils._get_device_map", lambda *_: dict(SPREAD))
    with pretend("cuda"):
        assert ask("transformers", f"{line} --device-map auto", *path) == like(expected)


@pytest.mark.parametrize(
    "flags",
    [
        *(f"--preset {name}" for name in PRESETS),
        "--router gshard --capacity-factor 1 --dtype bfloat16",
        "--router noisy_top_k --product-format mxfp8",
    ],
)
def test_any_decoder_trains_resumes_and_generates(flags, ask, tmp_path):
    with pretend("mps"):  # which refuses all that CUDA does
        line = f"{TRAIN.replace('OUT', str(tmp_path))} --depth 2 {flags}"
        assert ask("decoder", f"{line} --steps 1", "device") == "mps:0"
        assert ask("decoder", f"{line} --resume", "step") == 2
        assert ask(tmp_path, "generate MODEL Train --max-tokens 3", "tokens") == 3


def test_info_and_plan_describe_the_gpu(ask, monkeypatch):
    monkeypatch.setattr(probes, "_ROUNDS", 1)
    monkeypatch.setattr(probes, "matmul_probes", lambda dtype, device: probes.bandwidth_probes(device))
    with pretend("cuda"):
        assert ask("decoder", "info", "devices") == ["cuda", "cuda:0", "cuda:1", "cpu"]
        assert ask("decoder", "plan MODEL --hardware local", "scenario", "hardware", "memory") == MEMORY
