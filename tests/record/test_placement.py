from itertools import permutations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import LinearConstraint, milp

from turnout import Record
from turnout.record.layer import LayerRecord
from turnout.record.placement import plan_placement


def record_of(kept, expert_ranks=None):
    size = len(kept)
    sums = {"tokens": sum(kept), "counts": kept, "kept": kept, "prob_sums": [0] * size}
    return Record(
        layers=[LayerRecord(name="moe", num_experts=size, top_k=1, expert_ranks=expert_ranks, **sums)]
    )


def planned_peak(loads, ranks):
    homes = plan_placement(record_of(loads), ranks)["moe"]
    assert np.bincount(homes).tolist() == [len(loads) // ranks] * ranks
    return max(record_of(loads, homes).layers[0].rank_counts)


@settings(max_examples=30)
@given(st.lists(st.integers(0, 50), min_size=6, max_size=6), st.sampled_from([1, 2, 3, 6]))
def test_it_matches_trying_every_placement(loads, ranks):
    every = np.array(list(permutations(loads))).reshape(-1, ranks, 6 // ranks)
    assert planned_peak(loads, ranks) == every.sum(-1).max(-1).min()


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_it_matches_an_integer_program_at_16_experts(ranks):
    loads = np.random.default_rng(ranks).lognormal(4, 0.7, 16).astype(int)
    by_rank = np.eye(ranks)
    constraints = [  # on x[rank, expert], and last the peak
        LinearConstraint(np.c_[np.tile(np.eye(16), ranks), np.zeros(16)], 1, 1),
        LinearConstraint(np.c_[np.kron(by_rank, np.ones(16)), np.zeros(ranks)], 16 // ranks, 16 // ranks),
        LinearConstraint(np.c_[np.kron(by_rank, loads), -np.ones(ranks)], ub=0),
    ]
    best = milp(np.eye(16 * ranks + 1)[-1], constraints=constraints, integrality=1)
    assert planned_peak(loads.tolist(), ranks) == round(best.fun)


@pytest.mark.parametrize(("experts", "ranks"), [(64, 8), (256, 32), (896, 64)])
def test_many_experts_come_within_a_percent_of_even_load(experts, ranks):
    loads = np.random.default_rng(0).lognormal(7, 0.6, experts).astype(int).tolist()
    assert planned_peak(loads, ranks) <= 1.01 * sum(loads) / ranks


def test_a_placement_that_cannot_be_bettered_stays():
    assert plan_placement(record_of([5, 5, 5, 5], [1, 0, 1, 0]), 2) == {"moe": [1, 0, 1, 0]}


def test_the_record_keeps_the_ranks_only_while_they_agree(tmp_path):
    record = record_of([9, 3, 2, 2], [0, 0, 1, 1])
    record.save(tmp_path / "record.json")
    (layer,) = (Record.load(tmp_path / "record.json") + record).layers
    assert (layer.rank_counts, layer.straggler_factor) == ([24, 8], 1.5)
    assert (record + record_of([1] * 4, [0, 1, 0, 1])).layers[0].straggler_factor is None


def test_ranks_must_divide_the_experts():
    with pytest.raises(ValueError, match=r"8 experts cannot be spread evenly over 3 ranks.* 1, 2, 4 would"):
        plan_placement(record_of([1] * 8), 3)
