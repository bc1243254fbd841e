import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from turnout.routing.reductions import best_experts
from turnout.routing.router import TopKRouter

SCORES = st.sampled_from([0.0, -0.0, 1.0, -1.0, 2.0**-149, math.inf, -math.inf]) | st.floats(
    width=32, allow_nan=False
)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@given(data=st.data(), size=st.integers(1, 40))
def test_the_best_come_first_and_ties_go_to_the_lower_expert(routing_code, dtype, data, size):
    rows = data.draw(st.lists(st.lists(SCORES, min_size=size, max_size=size), min_size=1, max_size=3))
    top_k = data.draw(st.integers(1, size))
    expected = [sorted(range(size), key=lambda expert, row=row: -row[expert])[:top_k] for row in rows]
    assert best_experts(torch.tensor(rows, dtype=dtype), top_k).tolist() == expected


def test_nan_scores_still_name_distinct_experts(routing_code):
    scores = torch.randn(3, 37)
    scores[0], scores[1, ::2], scores[2, 5] = math.nan, -math.nan, math.nan
    for row in best_experts(scores, 20).tolist():
        assert len(set(row) & set(range(37))) == 20


@pytest.mark.parametrize(
    ("top_k", "renormalize", "gates"),
    [(1, None, [0.45]), (2, None, [0.6, 0.4]), (2, False, [0.45, 0.3]), (1, True, [1])],
)
@pytest.mark.filterwarnings("ignore:with top_k=1")
def test_gates(top_k, renormalize, gates):
    router = TopKRouter(1, 4, top_k, renormalize=renormalize)
    with torch.no_grad():
        router.weight.copy_(torch.tensor([[0.15], [0.45], [0.1], [0.3]]).log())
        routing = router(torch.ones(1))
    assert routing.experts.tolist() == [1, 3][:top_k]
    assert routing.gates.tolist() == pytest.approx(gates)


def test_decisions_stay_wide():
    router, x = TopKRouter(64, 16, 2), torch.randn(100, 64)
    with torch.autocast("cpu", torch.bfloat16):
        logits = router(x).logits
    assert torch.equal(logits, router(x).logits)
    narrow = router.bfloat16()(x.bfloat16())
    torch.testing.assert_close(narrow.logits, x.bfloat16().float() @ router.weight.float().T)
    assert narrow.probs.dtype == narrow.gates.dtype == torch.float32
