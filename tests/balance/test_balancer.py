import copy
import cProfile
import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.routers import Stack, assert_same_gradients, gradients, steered, textbook_score, two_way
from turnout import Balancer, MoE, watch

SCOPES = ["sequence", "micro_batch", "global"]
SURE_OF_A, SURE_OF_B = two_way(*[0.9] * 4), two_way(*[0.1] * 4)


def loss_of(balancer, model, x, **options):
    with watch(model, **options) as seen:
        model(x)
    return balancer.loss(seen)


def train_step(model, batches, **options):
    balancer = Balancer(model, coefficient=0.5, z_coefficient=0.1, **options)
    model.zero_grad()
    for batch in batches:
        with watch(model) as seen:
            task_loss = model(batch).square().mean()
        ((task_loss + balancer.loss(seen)) / len(batches)).backward()
    return gradients(model), balancer.step()


@pytest.mark.parametrize("scope", SCOPES)
def test_the_router_gets_the_coefficient_times_the_textbook_gradient(scope):
    layer, x = MoE(8, 6, 4, 2), torch.randn(1, 40, 8) + 1
    balancer = Balancer(layer, coefficient=0.03, z_coefficient=0.002, scope=scope)
    with watch(layer) as seen:
        task_loss = layer(x).sum() * 0
    (task_loss + balancer.loss(seen)).backward()
    logits = x[0] @ layer.router.weight.T
    z = logits.logsumexp(-1).square().mean()
    (expected,) = torch.autograd.grad(0.03 * textbook_score(logits, 2) + 0.002 * z, layer.router.weight)
    assert_same_gradients({"router": layer.router.weight.grad}, {"router": expected})
    assert balancer.step().weighted_z_loss == pytest.approx(0.002 * z.item())


def test_layers_do_not_cancel():
    layers = nn.ModuleList([steered(), steered()])
    with watch(layers) as seen:
        layers[0](SURE_OF_A)
        layers[1](SURE_OF_B)
    assert Balancer(layers, coefficient=1).loss(seen).item() == pytest.approx(1.8)


@pytest.mark.parametrize(("coefficient", "expected"), [(0.01, 0.018), (0.001, 0.0018), (0, 0)])
def test_the_coefficient_changes_the_loss_and_not_the_score(coefficient, expected):
    layer = steered()
    balancer = Balancer(layer, coefficient=coefficient)
    loss = loss_of(balancer, layer, SURE_OF_A)
    loss.backward()
    record = balancer.step()
    assert (loss.item(), record.weighted_loss, record.score) == pytest.approx((expected, expected, 1.8))
    assert record.layers[0].counts == [4, 0]


@pytest.mark.parametrize(
    ("scope", "losses", "recorded"), [("micro_batch", [1.8, 1.8], 1.8), ("global", [1.8, 1], 1)]
)
def test_scope_over_micro_batches(scope, losses, recorded):
    layer = steered()
    balancer = Balancer(layer, coefficient=1, scope=scope)
    for _ in range(2):  # the second step must not remember the first
        assert [loss_of(balancer, layer, x).item() for x in (SURE_OF_A, SURE_OF_B)] == pytest.approx(losses)
        record = balancer.step(update=False)
        assert (record.weighted_loss, record.score, record.scope) == pytest.approx((recorded, 1, scope))


def test_sequences_are_rows_or_runs_of_an_id():
    layer, rows = steered(), torch.stack([SURE_OF_A, SURE_OF_B])
    balancer = Balancer(layer, coefficient=1, scope="sequence")
    assert loss_of(balancer, layer, rows).item() == pytest.approx(1.8)
    packed, ids = rows.view(1, 8, 2), torch.tensor([[7] * 4 + [3] * 4])
    assert loss_of(balancer, layer, packed).item() == pytest.approx(1)
    assert loss_of(balancer, layer, packed, sequence_ids=ids).item() == pytest.approx(1.8)
    with pytest.raises(ValueError, match="sequence_ids"):
        loss_of(balancer, layer, SURE_OF_A)


@pytest.mark.parametrize("scope", SCOPES)
def test_repeating_a_micro_batch_changes_no_gradient(scope):
    model, batch = Stack(), torch.randn(2, 10, 8) + 1
    once, record = train_step(model, [batch], scope=scope)
    repeated, repeated_record = train_step(model, [batch] * 4, scope=scope)
    assert_same_gradients(repeated, once)
    assert repeated_record.layers[1].counts == [4 * count for count in record.layers[1].counts]


@pytest.mark.parametrize("scope", SCOPES)
def test_five_tokens_alone_and_among_pads(scope):
    layer, x = MoE(8, 6, 4, 2, bias=True), torch.randn(1, 16, 8)
    mask = torch.isin(torch.arange(16), torch.tensor([1, 2, 7, 11, 15]))[None]
    x[~mask] = math.nan

    def run(x, mask):
        balancer = Balancer(layer, z_coefficient=0.01, scope=scope)
        layer.zero_grad()
        with watch(layer) as seen:
            y = layer(x, mask)
        loss = balancer.loss(seen)
        (y.sum() + loss).backward()
        return y, loss, balancer.step().layers[0], gradients(layer)

    y, loss, record, grads = run(x, mask)
    y_alone, loss_alone, record_alone, grads_alone = run(x[mask][None], None)
    torch.testing.assert_close((y[mask], loss), (y_alone[0], loss_alone))
    assert not y[~mask].any()
    assert (record.tokens, record.counts, record.kept) == (5, record_alone.counts, record_alone.kept)
    assert_same_gradients(grads, grads_alone)

    _, loss, record, grads = run(x, torch.zeros_like(mask))
    assert (loss, record.tokens, record.score) == (0, 0, 0)
    assert not any(grad.any() for grad in grads.values())


@pytest.mark.parametrize("backward_inside", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_checkpointing_changes_nothing(fresh_compiler, compiled, backward_inside):
    model, batch = Stack(), torch.randn(20, 8)
    expected, expected_record = train_step(model, [batch])
    model = copy.deepcopy(model)
    model.zero_grad()
    model.run = partial(checkpoint, use_reentrant=False)
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    balancer = Balancer(model, coefficient=0.5, z_coefficient=0.1)
    with watch(model) as seen:
        total = run(batch).square().mean() + balancer.loss(seen)
        if backward_inside:
            total.backward()
    if not backward_inside:
        total.backward()
    assert_same_gradients(gradients(model), expected)
    for record in (balancer.step(), seen.record()):
        assert [layer.counts for layer in record.layers] == [layer.counts for layer in expected_record.layers]


def test_reentrant_checkpointing_is_refused():
    model = Stack(run=partial(checkpoint, use_reentrant=True))
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        train_step(model, [torch.randn(20, 8, requires_grad=True)])


def test_a_loss_that_is_never_delivered_raises_unless_the_step_was_skipped():
    layer = steered()
    balancer = Balancer(layer)
    loss_of(balancer, layer, SURE_OF_A).backward()
    loss_of(balancer, layer, SURE_OF_A)
    with pytest.raises(RuntimeError, match="got no gradient"):
        balancer.step()
    loss_of(balancer, layer, SURE_OF_A)
    assert balancer.step(update=False).layers[0].tokens == 4
    assert balancer.step(update=False).layers[0].tokens == 0


def test_a_loss_that_can_move_nothing_raises():
    layer = steered()
    with torch.no_grad(), pytest.raises(RuntimeError, match="left no graph"):
        loss_of(Balancer(layer), layer, SURE_OF_A)
    layer.router.requires_grad_(False)
    with pytest.raises(RuntimeError, match="frozen"):
        loss_of(Balancer(layer), layer, SURE_OF_A)


def test_only_loss_submits_and_only_once():
    layer = steered()
    balancer = Balancer(layer)
    with watch(layer) as seen:
        layer(SURE_OF_A)
    with watch(layer):
        layer(SURE_OF_B)
    assert balancer.loss(seen) is balancer.loss(seen)
    balancer.loss(seen).backward()
    assert balancer.step().layers[0].counts == [4, 0]
    with pytest.raises(RuntimeError, match="nothing was submitted"):
        balancer.step()


def test_a_layer_that_did_not_run_does_not_dilute_the_loss():
    layers = nn.ModuleList([steered(), steered()])
    balancer = Balancer(layers, coefficient=1)
    with watch(layers) as seen:
        layers[1](SURE_OF_A)
    assert balancer.loss(seen).item() == pytest.approx(1.8)
    assert [layer.tokens for layer in balancer.step(update=False).layers] == [0, 4]


def test_bad_input_is_named():
    layer = steered()
    with pytest.raises(ValueError, match="coefficient must be a finite number"):
        Balancer(layer, coefficient=math.nan)
    with pytest.raises(ValueError, match="unknown scope 'batch'"):
        Balancer(layer, scope="batch")
    with pytest.raises(ValueError, match="watch the same model"):
        loss_of(Balancer(layer), steered(), SURE_OF_A)


def test_a_late_micro_batch_of_one_watch_costs_what_an_early_one_does():
    """It counts Python's calls, which do not depend on the machine's load."""
    layer, costs = steered(), []
    balancer = Balancer(layer)
    with watch(layer, mask=torch.ones(4, dtype=torch.bool)) as seen:
        for _ in range(20):
            layer(SURE_OF_A)
            with cProfile.Profile() as profile:
                balancer.loss(seen)
            costs.append(sum(entry.callcount for entry in profile.getstats()))
    assert min(costs[-3:]) <= min(costs[2:5])
    assert balancer.step(update=False).layers[0].counts == [80, 0]
