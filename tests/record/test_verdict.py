import re
from typing import get_args

import numpy as np
import pytest

from tests.record.test_findings import counted
from turnout import Record
from turnout.record.finding import Finding, Kind
from turnout.record.record import by_domain

EVEN, SHARED = [1000] * 32, [4000] + [1000] * 24 + [500] * 6 + [1000]


def stacked(*records):
    layers = (one.layers[0].model_copy(update={"name": f"{at}"}) for at, one in enumerate(records))
    return Record(layers=list(layers))


@pytest.mark.parametrize(
    ("record", "words"),
    [
        (
            counted([12_000] + [10_000] * 6 + [8000]),
            "healthy: every expert is in use, and the busiest gets 1.20×",
        ),
        (counted([12] + [4] * 7), "too few tokens to judge"),
        (counted([0, 0]), "no token reached an expert"),
        (counted([500, 500] + [0] * 6), "has collapsed: a few experts"),
        (counted([2000] + [1000] * 7), "harmless for inference on one device: some experts get well over"),
        (counted([100] + [1000] * 7), "harmless for inference on one device: some experts get well under"),
        (counted([500, 500], kept=[500, 300]), "needs attention: tokens are dropped"),
        (counted([1000, 0], probs=[np.nan] * 2), "is broken: the router's probabilities are NaN"),
        (by_domain({"a": counted([900, 100]), "b": counted([100, 900])}), "healthy.*specialised by domain"),
        (
            stacked(counted([1350] * 4 + [650] * 4), counted([650] * 4 + [1350] * 4)),
            "healthy.*1.35× the mean load, though a loss that pools the layers",
        ),
        (stacked(counted([1000] * 8), counted([8000] + [0] * 7)), "has collapsed: in 1 of 2 layers,"),
    ],
)
def test_the_verdict_is_one_sentence_on_the_worst_problem(record, words):
    verdict = record.judge().verdict
    assert re.search(words, verdict), verdict
    assert verdict.endswith(".")
    assert ". " not in verdict


def test_an_expert_that_every_token_takes_is_a_shared_expert_and_matters_in_training():
    record = stacked(counted(SHARED, top_k=8), counted(EVEN, top_k=8), counted(SHARED, top_k=8))
    judgement = record.judge()
    assert judgement.verdict == (
        "The routing is uneven, but harmless for inference on one device: in 2 of 3 layers, "
        "an expert takes nearly every token and acts as a shared expert."
    )
    worst = judgement.as_json()["findings"][0]
    assert (worst["kind"], worst["level"]) == ("collapse", "critical")
    assert "acts as a shared expert" in worst["consequence"]
    assert "Never prune" in worst["remedy_when_finished"]
    for in_training in ({"step": 3}, {"stage": "training"}):
        assert record.model_copy(update=in_training).judge().verdict.startswith("The routing is unbalanced")
    assert "shared expert" not in counted([1000, 0]).judge().findings[0].consequence


@pytest.mark.parametrize("kind", get_args(Kind))
def test_every_kind_has_a_consequence_and_two_remedies(kind):
    finding = Finding(level="warning", kind=kind, message="").model_dump()
    advice = [finding.pop(key) for key in ("consequence", "remedy_in_training", "remedy_when_finished")]
    assert len(set(advice)) == 3
    assert finding.keys() == {"level", "kind", "message", "layer", "experts"}


def test_a_mild_imbalance_is_not_called_an_overload():
    (mild,) = counted([102_000] + [100_000] * 63).judge().findings
    assert "overloaded" not in mild.message
    assert "harmless" in mild.consequence
