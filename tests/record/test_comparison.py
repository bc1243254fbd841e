import pytest
import torch

from tests.routers import record_of, steered, two_way
from turnout import Balancer, watch
from turnout.record.comparison import compare


def weighted(record, coefficient, **settings):
    return record.model_copy(update={"coefficient": coefficient, **settings})


def test_lost_confidence_is_not_moved_tokens():
    score = compare(record_of(two_way(*[0.9] * 4)), record_of(two_way(*[0.51] * 4))).score
    assert (score.change, score.confidence, score.moved_tokens) == pytest.approx((-0.78, -0.78, 0))


def test_moved_tokens_are_not_confidence():
    score = compare(record_of(two_way(0.7, 0.7, 0.7, 0.7)), record_of(two_way(0.99, 0.99, 0.41, 0.41))).score
    assert (score.change, score.confidence, score.moved_tokens) == pytest.approx((-0.4, 0, -0.4), abs=1e-6)


def test_a_coefficient_is_no_change_in_routing():
    record = record_of(two_way(*[0.9] * 4))
    result = compare(weighted(record, 0.01), weighted(record, 0.001))
    assert (
        result.weighted_loss.a,
        result.weighted_loss.b,
        result.weighted_loss.coefficient,
    ) == pytest.approx((0.018, 0.0018, -0.0162))
    assert (result.weighted_loss.moved_tokens, result.weighted_loss.confidence, result.warnings) == (0, 0, [])


@pytest.mark.parametrize("scope", ["sequence", "micro_batch", "global"])
def test_the_causes_add_up_to_the_change_in_the_real_loss(scope):
    def step(coefficient, scope):
        layer = steered(8, 2)
        balancer = Balancer(layer, coefficient=coefficient, scope=scope)
        with watch(layer) as seen:
            layer(torch.randn(3, 20, 8) + torch.randn(3, 1, 8))
        return balancer.loss(seen).item(), balancer.step(update=False)

    (before, a), (after, b) = step(0.01, "sequence"), step(0.03, scope)
    result = compare(a, b)
    causes = result.weighted_loss.model_dump(include={"moved_tokens", "confidence", "coefficient", "scope"})
    assert sum(causes.values()) == pytest.approx(after - before, rel=1e-5)
    assert any("scopes differ" in warning for warning in result.warnings) == (scope != "sequence")


def test_a_missing_coefficient_and_a_diverged_router_get_a_warning():
    warnings = compare(
        weighted(record_of(torch.randn(9, 4)), 0.01), record_of(torch.randn(9, 4) / 0)
    ).warnings
    assert [warning[:22] for warning in warnings] == ["B has no coefficient, ", "the probabilities in B"]


@pytest.mark.parametrize(("field", "value"), [("stage", "training"), ("convention", "transformers")])
def test_records_that_mean_different_things_get_a_warning(field, value):
    record = record_of(torch.randn(9, 4))
    (warning,) = compare(record, weighted(record, 0, **{field: value})).warnings
    assert f"{field}s differ" in warning


def test_other_shapes_are_refused():
    with pytest.raises(ValueError, match="4 experts in A and 5 in B"):
        compare(record_of(torch.randn(9, 4)), record_of(torch.randn(9, 5)))
    with pytest.raises(ValueError, match="A has 1 MoE layers and B has 2"):
        compare(record_of(torch.randn(9, 4)), record_of(*torch.randn(2, 9, 4)))
