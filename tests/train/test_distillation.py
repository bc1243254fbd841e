"""Distillation ends where the theory says, and `turnout distill` joins specialists."""

import re
import signal

import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.hf.families import byte_tokenizer, saved_model
from tests.runs import error_of, json_of, train, turnout
from turnout import load
from turnout.data.windows import TrainingWindows
from turnout.model import Decoder, DecoderConfig
from turnout.train import distillation
from turnout.train.distillation import Distillation, Lesson, Teacher, distill

FIRST, SECOND = torch.tensor([[0.70, 0.20, 0.05, 0.05], [0.02, 0.20, 0.28, 0.50]])


def decoder():
    return Decoder(DecoderConfig(depth=1, d_model=16, d_head=8, num_experts=2, context=8), 4).eval()


def teacher(probs, inputs=None):
    model = decoder()
    model.head.register_forward_hook(lambda _, __, logits: probs.log().expand_as(logits))
    model.register_forward_pre_hook(lambda _, args: None if inputs is None else inputs.append(args[0]))
    return model


def windows(*tokens):
    return TrainingWindows([np.random.default_rng(0).choice(tokens, 1000)], 8, seed=0)


@pytest.mark.parametrize("divergence", ["reverse", "forward"])
def test_it_converges_to_the_geometric_or_the_arithmetic_mean(divergence):
    geometric = FIRST**0.75 * SECOND**0.25
    means = {"reverse": geometric / geometric.sum(), "forward": 0.75 * FIRST + 0.25 * SECOND}
    assert (means["reverse"] - means["forward"]).abs().max() > 0.06
    student, inputs = decoder(), []
    lesson = Lesson(windows(0, 1, 2, 3), [Teacher(teacher(FIRST, inputs), 3), Teacher(teacher(SECOND), 1)])
    list(distill(student, [lesson], Distillation(120, 32, 8, 2e-2, prompt_tokens=5, divergence=divergence)))
    probs = student(torch.randint(4, (50, 8)))[:, 4:].softmax(-1)
    assert (probs - means[divergence]).abs().mean((0, 1)).max() < 0.01
    # The text is even, so these tokens are the student's own.
    sampled = torch.cat(inputs[-30:])[:, 5:].flatten().bincount() / (30 * 32 * 3)
    assert (sampled - means[divergence]).abs().max() < 0.04


@pytest.mark.slow
def test_two_specialists_become_a_student_that_beats_each_on_the_other_s_domain(workspace, capsys):
    (workspace / "sums.txt").write_text("".join(f"{n % 9}+{n % 5}={n % 9 + n % 5}; " for n in range(900)))
    train("prose", "--steps", 80)
    turnout("train", "sums.txt", "--config", "tiny.toml", "--out", "sums", "--steps", 80)
    before = (workspace / "prose/checkpoint.safetensors").read_bytes()
    teachers = ("--teacher", "prose", "--teacher", "sums", "--by-domain")
    flags = ("--steps", 60, "--learning-rate", 3e-3, "--coefficient", 0.01, "--out", "both")
    result = json_of(capsys, "distill", "prose", "prose.txt", "sums.txt", *teachers, *flags)
    for text, stranger in (("prose.txt", "sums"), ("sums.txt", "prose")):
        ours, theirs = (json_of(capsys, "eval", model, text)["loss"] for model in ("both", stranger))
        assert ours < theirs / 2
        assert result["held_out_loss"][text]["after"] == pytest.approx(ours, rel=0.25)
    assert (workspace / "prose/checkpoint.safetensors").read_bytes() == before


def test_a_transformers_student_with_frozen_experts(workspace, capsys):
    saved_model("student").bfloat16().save_pretrained("student")
    saved_model("teacher", "qwen3_moe", vocab_size=272)
    (chat := byte_tokenizer()).add_special_tokens({"eos_token": "<end>"})  # which the student lacks
    chat.save_pretrained("teacher")
    flags = ("--steps", 12, "--context", 8, "--learning-rate", 3e-3, "--freeze-experts", "--out", "taught")
    result = json_of(capsys, "distill", "student", "prose.txt", "--teacher", "teacher", *flags)
    assert result["last_kl"] < result["first_kl"]
    for (name, before), after in zip(
        load("student").named_parameters(), load("taught").parameters(), strict=True
    ):
        assert after.dtype == torch.bfloat16
        assert torch.equal(before, after) == (".experts." in name) or "norm" in name


def test_through_lora_a_bfloat16_student_keeps_its_embeddings_and_trains_the_rest(workspace, capsys):
    saved_model("student", "qwen2_moe").bfloat16().save_pretrained("student")
    saved_model("teacher")
    flags = ("--steps", 12, "--context", 8, "--learning-rate", 1e-3, "--rank", 2, "--off-policy")
    result = json_of(
        capsys, "distill", "student", "prose.txt", "--teacher", "teacher", *flags, "--out", "new"
    )
    assert result["last_kl"] < result["first_kl"]
    for (name, before), after in zip(
        load("student").named_parameters(), load("new").parameters(), strict=True
    ):
        assert after.dtype == torch.bfloat16
        assert torch.equal(before, after) == bool(re.search("embed|lm_head|shared_expert_gate", name)), name


@pytest.mark.parametrize("divergence", ["forward", "reverse"])
def test_the_divergence_in_chunks_has_the_gradient_of_the_whole(monkeypatch, divergence):
    monkeypatch.setattr(distillation, "_LOGITS_IN_CACHE", 4 * 11)
    student, *teachers = torch.randn(3, 2, 5, 11).unbind()
    arguments = student.requires_grad_(), teachers, [1, 3], divergence
    chunked, whole = (
        distillation._ChunkedDivergence.apply(*arguments),
        distillation.divergence_from(*arguments),
    )
    torch.testing.assert_close(chunked, whole)
    torch.testing.assert_close(*(torch.autograd.grad(2 * loss, student) for loss in (chunked, whole)))


def test_ctrl_c_saves_the_student_so_far(workspace, capsys):
    train("run", "--steps", 1)
    with register_optimizer_step_post_hook(lambda *_: signal.raise_signal(signal.SIGINT)):
        assert turnout("distill", "run", "prose.txt", "--teacher", "run", "--out", "new") == 130
    assert "stopped after step 1" in capsys.readouterr().err
    assert isinstance(load("new"), Decoder)


def test_ctrl_c_keeps_what_the_experts_adapters_have_learnt(workspace):
    saved_model("student")
    saved_model("teacher", num_hidden_layers=1)
    flags = ("--teacher", "teacher", "--rank", 2, "--context", 8, "--eval-tokens", 32, "--out", "new")
    with register_optimizer_step_post_hook(lambda *_: signal.raise_signal(signal.SIGINT)):
        assert turnout("distill", "student", "prose.txt", *flags) == 130
    before, after = (load(name).model.layers[0].mlp.experts.down_proj for name in ("student", "new"))
    assert torch.linalg.matrix_rank(after - before, rtol=1e-2).max() == 2


def test_bad_input_gets_one_line(workspace, capsys):
    train("run", "--steps", 1)
    saved_model("other")
    for flags, message in [
        (["--teacher", "other"], "another tokenizer"),
        (["--teacher", "run", "--teacher", "run", "--by-domain"], "one TEXT for each teacher"),
        (["--teacher", "run", "--weight", 1, "--weight", 2], "for each of the 1 teachers"),
        (["--teacher", "run", "--weight", -1], "above 0"),
        (["--teacher", "run", "--prompt-tokens", 16], "below the context"),
        (["--teacher", "run", "--learning-rate", "nan"], "finite"),
    ]:
        assert message in error_of(capsys, "distill", "run", "prose.txt", "--out", "new", *flags)
    assert not (workspace / "new").exists()
