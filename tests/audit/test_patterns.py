import numpy as np
import pytest
import torch

from tests.routers import record_of, two_way
from turnout.audit.patterns import frequent_pairs, specialisation, typical_tokens
from turnout.record.record import by_domain


@pytest.mark.parametrize(("num_experts", "top_k"), [(2, 2), (8, 1), (8, 2), (32, 8), (896, 16)])
def test_independent_choices_make_no_pairs(num_experts, top_k):
    assert frequent_pairs(torch.randn(5000, num_experts).topk(top_k).indices.numpy(), num_experts, 10) == []


def test_popular_experts_are_no_pair_but_linked_ones_are():
    logits = torch.randn(5000, 16)
    logits[:, :2] += 1
    logits[:, 9] = logits[:, 5] + 0.1 * torch.randn(5000)
    choices = logits.topk(3).indices.numpy()
    pairs = frequent_pairs(choices, 16, 10)
    assert pairs[0][:3] == (5, 9, ((choices == 5).any(1) & (choices == 9).any(1)).sum())
    assert pairs[0].lift > 3
    assert (0, 1) not in [pair[:2] for pair in pairs]


def test_typical_tokens_are_not_merely_frequent():
    words = np.array([0] * 60 + [1] * 8 + [2] * 3 + [3] + [-1] * 9).repeat(10)
    choices = np.array([0] * 30 + [1] * 30 + [0] * 8 + [1] * 3 + [0] + [1] * 9).repeat(10)[:, None]
    assert typical_tokens(choices, words, 3, 1) == [[1], [2], []]
    unbiased = torch.randn(8000, 64).topk(4).indices.numpy()
    assert sum(map(bool, typical_tokens(unbiased, np.arange(8000) % 300, 64, 6))) <= 3


def test_specialisation_beside_chance():
    apart = by_domain({"a": record_of(two_way(*[0.9] * 100)), "b": record_of(two_way(*[0.1] * 100))})
    assert specialisation(apart)[0] == [0.5]
    alike = by_domain(
        {name: record_of(torch.randn(size, 256), top_k=4) for name, size in (("a", 900), ("b", 3000))}
    )
    measured, by_chance = specialisation(alike)
    assert measured == pytest.approx(by_chance, rel=0.1)
