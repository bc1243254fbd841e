import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.oracles import deepspeed, megatron
from tests.routers import dense_gates, routed, steered, two_way
from turnout import watch


def test_by_probability_each_expert_keeps_its_surest_token():
    layer = steered(capacity_factor=0.5, drop_order="probability")
    _, routing = routed(layer, torch.tensor([[-1.0, -5], [5, 4], [-3, 0]]))
    assert routing.kept_experts.tolist() == [[0], [-1], [1]]


@pytest.mark.parametrize(("factor", "kept"), [(0.8, 2), (40, 5)])
def test_dropped_tokens_give_zeros_and_are_reported(factor, kept):
    layer = steered()
    layer.capacity_factor = factor
    with watch(layer) as seen:
        y = layer(two_way(*[0.9] * 5))
    (record,) = seen.record().layers
    assert (record.counts, record.kept, record.dropped) == ([5, 0], [kept, 0], 5 - kept)
    assert y.any(-1).tolist() == [True] * kept + [False] * (5 - kept)
    assert record.score == pytest.approx(1.8)


def test_a_dropped_choice_never_reaches_its_expert():
    layer, given = steered(capacity_factor=0.8), []
    layer.experts.register_forward_pre_hook(lambda _, args: given.append(args[1]))
    layer(two_way(*[0.9] * 5))
    assert given[0].flatten().tolist() == [0, 0, -1, -1, -1]


@pytest.mark.parametrize("order", ["position", "first_choices", "probability"])
@given(
    length=st.integers(0, 30),
    top_k=st.integers(1, 4),
    factor=st.sampled_from(["0.1", "0.8", "1", "1.1", "1.25", "2/3", "5"]),
    seed=st.integers(0, 99),
)
def test_every_order_equals_a_queue(order, length, top_k, factor, seed):
    torch.manual_seed(seed)
    logits, mask = torch.randn(2, length, 5).round(), torch.rand(2, length) < 0.8
    layer = steered(5, top_k, capacity_factor=float(Fraction(factor)), drop_order=order)
    _, routing = routed(layer, logits, mask)
    experts, probs = routing.experts[mask].tolist(), routing.probs[mask].tolist()
    priority = {
        "position": lambda slot: slot,
        "first_choices": lambda slot: slot[::-1],
        "probability": lambda slot: (-probs[slot[0]][experts[slot[0]][slot[1]]], slot),
    }[order]
    seats = [math.ceil(Fraction(factor) * len(experts) * top_k / 5)] * 5
    dropped = [[False] * top_k for _ in experts]
    for token, place in sorted(((t, j) for t in range(len(experts)) for j in range(top_k)), key=priority):
        seats[experts[token][place]] -= 1
        dropped[token][place] = seats[experts[token][place]] < 0
    assert routing.dropped[mask].tolist() == dropped
    assert not routing.dropped[~mask].any()
    assert torch.equal(routing.gates, layer.router(logits, mask).gates * ~routing.dropped)


@pytest.mark.parametrize("top_k", [1, 3])
def test_renormalising_restores_each_tokens_own_sum(top_k):
    layer = steered(8, top_k, renormalize=False, capacity_factor=0.8, renormalize_after_drop=True)
    _, routing = routed(layer, logits := torch.randn(64, 8))
    expected = logits.softmax(-1).topk(top_k).values.sum(-1) * ~routing.dropped.all(-1)
    torch.testing.assert_close(routing.gates.sum(-1), expected, rtol=1e-5, atol=0)


def test_a_whole_number_of_seats_is_not_rounded_up():
    _, routing = routed(steered(capacity_factor=1.1), two_way(*[0.9] * 100))
    assert 1.1 * 50 > 55 == (~routing.dropped).sum()


@pytest.mark.parametrize(("order", "policy"), [("position", "position"), ("probability", "probs")])
def test_drops_equal_deepspeeds(order, policy):
    logits = torch.randn(64, 8) + torch.arange(8) / 4
    _, combine, _, _ = deepspeed().topkgating(logits, 3, 1.25, 0, drop_policy=policy)
    _, routing = routed(
        steered(8, 3, capacity_factor=1.25, drop_order=order, renormalize_after_drop=True), logits
    )
    assert routing.dropped.any()
    torch.testing.assert_close(dense_gates(routing), combine.sum(-1), rtol=1e-5, atol=0)


def test_drops_by_probability_equal_megatrons():
    logits = torch.randn(64, 8) + torch.arange(8) / 4
    chosen = megatron().topk_routing_with_score_function(logits, 2, use_pre_softmax=True)
    gates, _ = megatron().apply_router_token_dropping(*chosen, 2, 1.0, "probs")
    _, routing = routed(
        steered(8, 2, renormalize=False, capacity_factor=1.0, drop_order="probability"), logits
    )
    assert routing.dropped.any()
    torch.testing.assert_close(dense_gates(routing), gates, rtol=1e-5, atol=0)
