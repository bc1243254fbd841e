"""Asking for a back end by name, in transformers and in `turnout train`."""

from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import turnout.hf  # noqa: F401
from tests.hf.families import call, saved_model, tiny_model
from tests.kernels.problems import device_for, relative_error
from tests.runs import error_of, json_of, metrics
from turnout import quantize
from turnout.kernels import backends

TOKENS = torch.tensor([[5, 6, 7, 200]])
SHORT = "[training]\nsteps = 1\nbatch_size = 1\neval_tokens = 4\nfinal_eval_tokens = 4\n"
TRAIN = ("train", "prose.txt", "--config", "short.toml", "--context", 4)


@contextmanager
def backends_that_ran():
    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if operation.namespace == "turnout":
                names.update(argument for argument in args if isinstance(argument, str))
            return operation(*args, **kwargs or {})

    names = set()
    with Spy():
        yield names
    names.intersection_update(backends.BACKENDS)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])  # with a fused activation, and without
def test_transformers_runs_triton(family):
    device, results = device_for("triton"), []
    model = tiny_model(family, num_experts_per_tok=1).to(device)
    for implementation in ("eager", "turnout_triton"):
        model.set_experts_implementation(implementation)
        with backends_that_ran() as ran:
            logits = call(model, TOKENS.to(device))
            weights = model.model.layers[0].mlp.experts.gate_up_proj
            results.append([logits, *torch.autograd.grad(logits.square().sum(), weights)])
    assert ran == {"triton"}
    assert max(map(relative_error, *results)) < 1e-5


def test_quantising_does_not_swap_a_named_back_end_for_another():
    model = tiny_model("mixtral").to(device_for("triton"))
    model.set_experts_implementation("turnout_triton")
    with backends_that_ran() as ran:
        call(quantize(model, experts="int8"), TOKENS.to(model.device))
    assert ran == {"triton"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "origin", [("--depth", 1), ("--init-from", "mixtral")], ids=["decoder", "transformers"]
)
def test_train_runs_triton_and_does_not_store_the_choice(origin, workspace, capsys):
    (workspace / "short.toml").write_text(SHORT)
    saved_model("mixtral", num_hidden_layers=1)
    with backends_that_ran() as ran:
        answer = json_of(capsys, *TRAIN, *origin, "--out", "triton", "--backend", "triton")
    assert ran == {answer["backend"]} == {"triton"}
    json_of(capsys, *TRAIN, *origin, "--out", "auto")
    (actual,), (expected,) = metrics(workspace / "triton"), metrics(workspace / "auto")
    for name in ("loss", "grad_norm", "val_loss"):
        assert actual[name] == pytest.approx(expected[name], rel=1e-4)
    resumed = json_of(capsys, "train", "--out", "triton", "--resume", "--steps", 2, "--backend", "reference")
    assert resumed["backend"] == "reference"


def test_train_refuses_a_back_end_that_would_not_run(workspace, monkeypatch, capsys):
    monkeypatch.setattr(backends, "missing_triton", lambda device: "it needs a GPU")
    start = ("train", "prose.txt", "--config", "tiny.toml", "--out", "run", "--backend")
    assert "the triton back end cannot run: it needs a GPU" in error_of(capsys, *start, "triton")
    assert "unknown back end 'cuda'" in error_of(capsys, *start, "cuda")
    assert "has no experts" in error_of(capsys, *start, "torch", "--preset", "dense")
    assert not (workspace / "run").exists()
