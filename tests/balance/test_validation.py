"""Validation passes stay out of a training step, however they are run."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from tests.routers import steered, two_way
from turnout import Balancer, watch

TRAINING, VALIDATION = two_way(0.9, 0.8, 0.7, 0.1), two_way(*[0.1] * 50)
COUNTS, BIAS = [3, 1], pytest.approx([-0.001, 0.001])  # of the training batch alone
# Whether the model is in training mode, and the gradient mode.
VALIDATIONS = {
    "eval, no_grad": (False, torch.no_grad),
    "eval, inference_mode": (False, torch.inference_mode),
    "eval, grad": (False, nullcontext),
    "train, no_grad": (True, torch.no_grad),
    "train, inference_mode": (True, torch.inference_mode),
}


def validate(layer, balancer, how):
    is_training, mode = VALIDATIONS[how]
    with mode(), watch(layer.train(is_training)) as seen:
        layer(VALIDATION)
        balancer.loss(seen)


def train(layer, balancer, how="train"):
    reentrant = partial(checkpoint, layer, use_reentrant=True)
    with watch(layer.train(how != "eval")) as seen:
        y = reentrant(TRAINING.clone().requires_grad_()) if how == "reentrant" else layer(TRAINING)
    loss = balancer.loss(seen)
    (y.sum() + loss if balancer.coefficient else y.sum()).backward()
    return loss


@pytest.mark.parametrize("training", ["train", "eval", "reentrant"])
@pytest.mark.parametrize("validation", VALIDATIONS)
def test_validation_moves_no_bias_and_enters_no_record(training, validation):
    layer = steered(selection_bias=True)
    balancer = Balancer(layer, coefficient=0)
    validate(layer, balancer, validation)
    train(layer, balancer, training)
    validate(layer, balancer, validation)
    assert balancer.step().layers[0].counts == COUNTS
    assert layer.router.selection_bias.tolist() == BIAS


@pytest.mark.parametrize("training", ["train", "eval"])
def test_the_global_loss_pools_only_the_batches_that_were_trained_on(training):
    layer = steered()
    balancer = Balancer(layer, coefficient=1, scope="global")
    for _ in range(2):
        validate(layer, balancer, "eval, grad")
        assert train(layer, balancer, training).item() == pytest.approx(2 * (0.75 * 0.625 + 0.25 * 0.375))
    assert balancer.step().layers[0].counts == [6, 2]


@pytest.mark.parametrize("coefficient", [0, 0.1])
@pytest.mark.parametrize("validation", VALIDATIONS)
def test_one_watch_around_both(validation, coefficient):
    layer, (is_training, mode) = steered(selection_bias=True), VALIDATIONS[validation]
    balancer = Balancer(layer, coefficient=coefficient)
    with watch(layer) as seen:
        with mode():
            layer.train(is_training)(VALIDATION)
        (layer.train()(TRAINING).sum() + balancer.loss(seen)).backward()
    assert balancer.step().layers[0].counts == COUNTS
    assert seen.record().layers[0].tokens == 54


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_reentrant_pass_is_told_from_a_reference_pass(fresh_compiler, compiled):
    layer = steered(selection_bias=True)
    balancer = Balancer(layer, coefficient=0)
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    with watch(layer) as seen:
        y = checkpoint(run, TRAINING.clone().requires_grad_(), use_reentrant=True)
        with torch.no_grad():
            run(TRAINING.flip(-1))
        (y.sum() + balancer.loss(seen)).backward()
    assert balancer.step().layers[0].counts == COUNTS


def test_a_step_of_validation_alone_gives_its_record_and_warns_before_it_moves_a_bias():
    layer = steered(selection_bias=True)
    balancer = Balancer(layer, coefficient=0)
    validate(layer, balancer, "eval, no_grad")
    assert balancer.step(update=False).layers[0].counts == [0, 50]
    assert not layer.router.selection_bias.any()
    validate(layer, balancer, "eval, no_grad")
    with pytest.warns(UserWarning, match=r"step\(update=False\)"):
        balancer.step()


def test_training_in_eval_mode_still_owes_its_loss():
    layer = steered()
    balancer = Balancer(layer)
    train(layer, balancer, "eval")
    with watch(layer) as seen:
        y = layer(TRAINING)
    balancer.loss(seen)
    y.sum().backward()
    with pytest.raises(RuntimeError, match="got no gradient"):
        balancer.step()


def only_the_first_rank_trains():
    layer = steered(selection_bias=True)
    balancer = Balancer(layer, coefficient=0)
    validate(layer, balancer, "eval, no_grad")
    if dist.get_rank() == 0:
        train(layer, balancer)
    return balancer.step().layers[0].counts, layer.router.selection_bias.tolist()


def test_a_rank_that_has_only_validated_adds_nothing(on_ranks):
    assert on_ranks(2, only_the_first_rank_trains) == [(COUNTS, BIAS)] * 2
