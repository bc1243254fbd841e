from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings

from tests.routers import exact_tally, routings
from turnout.observe.tally import tally
from turnout.routing.router import TopKRouter


def tally_of(routing):
    return tally([routing], routing.num_experts, torch.device("cpu"))


@settings(max_examples=40)
@given(routing=routings())
def test_the_sums_agree_with_float64(routing_code, routing):
    torch.testing.assert_close(tally_of(routing)[:-1], exact_tally(routing), rtol=1e-6, atol=1e-9)
    assert tally_of(routing)[-1] == sum(max(experts) >= 0 for experts in routing.experts.tolist())


def test_the_compiled_sums_do_not_depend_on_the_threads(set_threads):
    routing = TopKRouter(16, 50, 4)(torch.randn(3000, 16))
    set_threads(1)
    expected = tally_of(routing)
    set_threads(7)
    assert torch.equal(tally_of(routing), expected)


def test_a_malformed_routing_is_refused_before_it_is_read():
    routing = TopKRouter(16, 5, 2)(torch.randn(30, 16))
    with pytest.raises(ValueError, match="expert number 5 is out of range"):
        tally_of(replace(routing, experts=torch.full((30, 2), 5)))
    with pytest.raises(ValueError, match=r"mask must be torch.bool \[30\]"):
        tally_of(replace(routing, mask=torch.ones(3, dtype=torch.bool)))
