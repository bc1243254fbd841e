"""The trainer and the evaluation, against loops written out in full."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.routers import assert_same_gradients, gradients, textbook_score
from turnout.data.corpus import Corpus
from turnout.data.perplexity import evaluate
from turnout.model.decoder import Decoder
from turnout.train.config import new_config
from turnout.train.data import TrainingData
from turnout.train.trainer import Trainer

MODEL = {"depth": 2, "d_model": 16, "d_head": 8, "num_experts": 4, "context": 8}
VOCABULARY = 20


def new_trainer(**training):
    balance = {"coefficient": 0.5, "z_coefficient": 0.1}
    config = new_config({"model": MODEL, "training": {"batch_size": 4} | training, "balance": balance})
    torch.manual_seed(0)
    data = data_of(np.random.default_rng(0).integers(VOCABULARY, size=500))
    return Trainer(Decoder(config.model, VOCABULARY), config, data)


def data_of(tokens, end_of_document=None):
    (training,), validation = Corpus({"text": tokens}, "").split()
    tokenizer = SimpleNamespace(opening=(), vocabulary=VOCABULARY, end_of_document=end_of_document)
    return TrainingData({"text": training}, validation, tokenizer, "")


def test_its_steps_are_those_of_adamw_on_the_balanced_loss():
    settings = {"beta1": 0.3, "beta2": 0.7, "weight_decay": 0.4, "clip_norm": 0.05, "learning_rate": 0.02}
    trainer = new_trainer(steps=4, warmup_steps=2, decay_share=0.5, **settings)
    model, router_logits = copy.deepcopy(trainer.model), []
    for block in model.blocks:
        block.ffn.register_forward_pre_hook(
            lambda layer, args: router_logits.append(args[0].flatten(0, 1) @ layer.router.weight.T)
        )
    parameters = list(model.parameters())
    moments = [torch.zeros(2, *parameter.shape) for parameter in parameters]
    for step, rate in enumerate([0.01, 0.02, 0.02, 0.01], start=1):
        router_logits.clear()
        windows = trainer.windows.batch(4 * (step - 1), 4)
        task_loss = F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())
        penalties = [
            0.5 * textbook_score(z, 2) + 0.1 * z.logsumexp(-1).square().mean() for z in router_logits
        ]
        grads = torch.autograd.grad(task_loss + sum(penalties) / 2, parameters)
        norm = torch.cat([grad.flatten() for grad in grads]).norm()
        assert norm > 0.05
        for parameter, grad, (first, second) in zip(parameters, grads, moments, strict=True):
            first.lerp_(grad * 0.05 / norm, 0.7)
            second.lerp_((grad * 0.05 / norm).square(), 0.3)
            direction = first / (1 - 0.3**step) / ((second / (1 - 0.7**step)).sqrt() + 1e-8)
            parameter.data -= rate * (direction + (0.4 * parameter.data if parameter.dim() > 1 else 0))

        result = trainer.step(step)
        assert (result.loss, result.grad_norm) == pytest.approx((task_loss.item(), norm.item()), rel=1e-4)
    for actual, expected in zip(trainer.model.parameters(), parameters, strict=True):
        assert (actual - expected).norm() < 1e-4 * expected.norm()


def test_the_mtp_losses_are_means_over_the_steps_targets_within_documents():
    training = {"batch_size": 2, "accumulate": 3, "clip_norm": 1e9, "mtp_weight": 0.7}
    settings = {"model": MODEL | {"mtp_modules": 2}, "training": training, "balance": {"coefficient": 0.0}}
    config, text = new_config(settings), np.random.default_rng(0).integers(5, size=500)
    trainer = Trainer(Decoder(config.model, 5), config, data_of(text, end_of_document=4))
    model, windows, losses = copy.deepcopy(trainer.model), trainer.windows.batch(0, 6), []
    for ahead, logits in enumerate(model(windows[:, :-1], with_mtp=True)):
        nats = [
            -logits[row, t].log_softmax(0)[window[t + 1]]
            for row, window in enumerate(windows)
            for t in range(ahead, 8)
            if 4 not in window[t - ahead + 1 : t + 1]
        ]
        losses.append(sum(nats) / len(nats))
    (losses[0] + 0.7 / 2 * (losses[1] + losses[2])).backward()
    result = trainer.step(1)
    assert (result.loss, result.mtp_loss) == pytest.approx((losses[0].item(), sum(losses[1:]).item() / 2))
    assert_same_gradients(gradients(trainer.model), gradients(model))


def test_the_product_format_reaches_the_experts():
    wide, narrow = (new_trainer(product_format=name).step(1).loss for name in ("none", "mxfp8"))
    assert 0 < abs(narrow - wide) < 0.01 * wide


def test_one_micro_batch_repeated_gives_the_same_gradient():
    once, repeated = new_trainer(), new_trainer(accumulate=4)
    windows = once.windows.batch(0, 4)
    repeated.windows.batch = lambda first, count: windows.repeat(4, 1)
    for trainer in (once, repeated):
        trainer.step(1)
    assert_same_gradients(gradients(repeated.model), gradients(once.model))


@pytest.mark.parametrize(
    ("training", "dtypes"),
    [
        ({}, [torch.float32]),
        ({"dtype": "bfloat16"}, [torch.bfloat16]),
        ({"activation_checkpointing": True}, [torch.float32] * 2),
    ],
)
def test_the_dtype_and_checkpointing_reach_the_blocks(training, dtypes):
    trainer, seen = new_trainer(**training), []
    trainer.model.blocks[0].mixer.register_forward_hook(lambda _, __, output: seen.append(output.dtype))
    trainer.step(1)
    assert seen == dtypes


def test_a_sample_weighs_the_text_as_the_whole_does():
    model = new_trainer().model
    model.head.register_forward_hook(lambda _, __, logits: logits * 0 + torch.arange(VOCABULARY))
    # The loss falls steadily along the long text, and is at its highest on the many short ones.
    domains = {"long": np.arange(16_001) * VOCABULARY // 16_001} | {
        str(n): np.zeros(9, int) for n in range(100)
    }
    whole, sample = (
        evaluate(model, domains, context=model.config.context, batch_size=64, max_tokens=n).loss
        for n in (None, 800)
    )
    assert (whole.tokens, sample.tokens) == (16_800, 800)
    assert sample.mean == pytest.approx(whole.mean, rel=0.02)
