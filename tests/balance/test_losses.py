import math

import pytest
import torch

from tests.routers import textbook_score, two_way
from turnout import balance_loss, z_loss


def score(logits, top_k=1, mask=None):
    return balance_loss(logits.softmax(-1), logits.topk(top_k).indices, mask)


@pytest.mark.parametrize(
    ("probs_of_a", "expected"),
    [
        ((0.8, 0.7, 0.3, 0.2), 1),
        ((0.99, 0.99, 0.49, 0.49), 1),
        ((0.9,) * 4, 1.8),
        ((0.51,) * 4, 1.02),
        ((0.5001,) * 4, 1.0002),
        ((0.51, 0.51, 0.51, 0.01), 0.885),
        ((0.6, 0.6, 0.6, 0.2), 1),
        ((0.9,) * 4 + (0.1,) * 4, 1),
        ((0.9, 0.9, 0.9, 0.1), 1.2),
    ],
)
def test_known_scores(probs_of_a, expected):
    assert float(score(two_way(*probs_of_a))) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(("probs_of_a", "slope"), [((0.51,) * 4, 0.12495), ((0.99, 0.99, 0.49, 0.49), 0.0)])
def test_known_gradients(probs_of_a, slope):
    logits = two_way(*probs_of_a).requires_grad_()
    score(logits).backward()
    torch.testing.assert_close(logits.grad, torch.tensor([[slope, -slope]] * 4), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("top_k", [1, 2, 4])
def test_even_load_scores_one_for_any_k(top_k):
    logits = torch.stack([torch.arange(8.0).roll(shift) for shift in range(8)])
    assert float(score(logits, top_k)) == pytest.approx(1)


def test_random_logits_against_the_definition_and_transformers():
    mixtral = pytest.importorskip("transformers.models.mixtral.modeling_mixtral")
    logits = torch.randn(50, 7) + torch.arange(7) / 3
    torch.testing.assert_close(score(logits, 3), textbook_score(logits, 3))
    torch.testing.assert_close(3 * score(logits, 3), mixtral.load_balancing_loss_func((logits,), 7, 3))


def test_padding_plays_no_part_whatever_it_holds():
    logits, mask = torch.randn(16, 4), torch.arange(16) < 5
    probs, experts = logits.softmax(-1), logits.topk(2).indices
    probs[~mask], experts[~mask], logits[~mask] = math.nan, 99, math.nan
    torch.testing.assert_close(balance_loss(probs, experts, mask), textbook_score(logits[:5], 2))
    torch.testing.assert_close(z_loss(logits, mask), logits[:5].exp().sum(-1).log().square().mean())
    nothing = torch.zeros_like(mask)
    assert balance_loss(probs, experts, nothing) == z_loss(logits, nothing) == 0
    assert balance_loss(probs[:0], experts[:0]) == z_loss(logits[:0]) == 0


def test_narrow_probabilities_are_summed_wide():
    probs = torch.tensor([0.75, 0.25], dtype=torch.bfloat16).expand(100_000, 2)
    assert balance_loss(probs, torch.zeros(100_000, 1, dtype=torch.int64)) == 1.5


@pytest.mark.parametrize(
    ("experts", "mask", "message"),
    [
        (torch.zeros(3, 1).long(), None, r"got \[4, 2\] and \[3, 1\]"),
        (torch.zeros(4, 3).long(), None, "top_k is 3, but there are only 2 experts"),
        (torch.full((4, 1), 2), None, "expert number 2 is out of range"),
        (torch.zeros(4, 1), None, "experts int64"),
        (torch.zeros(4, 1).long(), torch.ones(4), "mask must be torch.bool"),
        (torch.zeros(4, 1).long(), torch.ones(3).bool(), r"mask must be \[4\]"),
    ],
)
def test_bad_input_is_named(experts, mask, message):
    with pytest.raises((ValueError, TypeError), match=message):
        balance_loss(torch.full((4, 2), 0.5), experts, mask)
