from collections import Counter
from itertools import combinations

import numpy as np
import pytest
import torch
from scipy import stats

from tests.routers import record_of, two_way
from turnout import Record, Routing
from turnout.observe.tally import measure_detail
from turnout.record import noise
from turnout.record.layer import Detail, LayerRecord, short_names
from turnout.record.record import by_domain

COLLAPSED = {"collapse", "overloaded", "unused"}
ROWS = {
    (0.8, 0.7, 0.3, 0.2): set(),
    (0.99, 0.99, 0.49, 0.49): {"near_ties"},
    (0.9,) * 4: COLLAPSED,
    (0.51,) * 4: COLLAPSED | {"misleading_score", "near_ties"},
    (0.511,) * 4: COLLAPSED | {"misleading_score", "near_ties"},
    (0.5001,) * 4: COLLAPSED | {"misleading_score", "near_ties"},
    (0.51, 0.51, 0.51, 0.01): {"overloaded", "underused", "misleading_score", "near_ties"},
    (0.6, 0.6, 0.6, 0.2): {"overloaded", "underused", "misleading_score"},
}


def kinds(record):
    return {finding.kind for finding in record.judge().findings}


def counted(counts, top_k=1, kept=None, probs=None):
    tokens = sum(counts) // top_k
    sums = probs or [count / top_k for count in counts]
    shape = {"num_experts": len(counts), "top_k": top_k, "tokens": tokens}
    return Record(
        layers=[LayerRecord(name="ffn", counts=counts, kept=kept or counts, prob_sums=sums, **shape)]
    )


@pytest.mark.parametrize("row", ROWS, ids=str)
def test_known_rows_raise_the_right_findings_once_there_are_enough_tokens(row):
    many, few = record_of(two_way(*row * 1000)), record_of(two_way(*row)).judge()
    assert kinds(many) == ROWS[row]
    assert many.judge().enough_tokens
    assert (few.findings, few.enough_tokens) == ([], False)
    assert "4 tokens are too few to judge" in few.notes[0]


def test_balance_that_needs_pooling():
    first, second = two_way(*[0.9] * 4000), two_way(*[0.1] * 4000)
    domains = by_domain({"prose": record_of(first), "code": record_of(second)})
    assert kinds(domains) == {"pooled_domains"}
    assert "Pooled, S is 1.000" in domains.judge().findings[0].message
    assert "alone has S = 1.800" in domains.judge().findings[0].message
    assert kinds(record_of(torch.cat([first, second]).view(2000, 4, 2))) == {"pooled_sequences"}
    assert kinds(record_of(first, second)) == COLLAPSED | {"pooled_layers"}
    assert kinds(record_of(first, first)) == COLLAPSED  # pooling hides nothing here
    assert kinds(record_of(torch.stack([first[:4], second[:4]]))) == set()


@pytest.mark.parametrize(
    ("num_experts", "top_k"), [(8, 1), (8, 2), (8, 8), (32, 8), (64, 8), (256, 8), (896, 1), (896, 16)]
)
@pytest.mark.parametrize(("sequences", "length"), [(1, 1), (3, 7), (250, 2), (8, 256)])
def test_an_unbiased_router_raises_nothing(num_experts, top_k, sequences, length):
    def domain():
        shape = (sequences, length, num_experts)
        return record_of(
            torch.randn(shape).bfloat16().float(),
            0.02 * torch.randn(shape),
            3 * torch.empty(shape).exponential_().log(),
            top_k=top_k,
        )

    assert by_domain({"a": domain(), "b": domain()}).judge().findings == []


@pytest.mark.parametrize(("tokens", "num_experts"), [(30, 8), (10**4, 8), (500, 896), (10**9, 896)])
def test_false_alarms_are_as_rare_as_stated(tokens, num_experts):
    draws = np.random.default_rng(0).multinomial(
        tokens, [1 / num_experts] * num_experts, 20_000 // num_experts
    )
    alarms = Counter(kind for counts in draws for kind in kinds(counted(counts.tolist())))
    assert max(alarms.values(), default=0) <= stats.poisson.isf(0.001, len(draws) * noise.FALSE_ALARMS)


def test_the_same_load_counts_only_with_enough_tokens():
    assert kinds(counted([12] + [4] * 7)) == set()
    assert kinds(counted([1200] + [400] * 7)) >= {"overloaded"}
    (mild,) = counted([102_000] + [100_000] * 63).judge().findings
    assert (mild.kind, mild.level, mild.experts) == ("overloaded", "info", [0])


def test_many_unused_experts_stand_out_where_one_would_not():
    assert "unused" not in kinds(counted([0] * 40 + [3] * 856))
    assert "unused" in kinds(counted([0] * 448 + [6] * 448))


def test_an_expert_that_gets_every_token_comes_first():
    worst, *others = counted([4000] + [1000] * 28 + [0] * 3, top_k=8).judge().findings
    assert (worst.level, worst.kind) == ("critical", "collapse")
    assert "partly collapsed: expert 0 gets every token" in worst.message
    assert {finding.level for finding in others} == {"warning"}


def test_a_quarter_of_the_experts_is_collapse_however_they_share():
    assert "collapse" in kinds(counted([500, 500] + [0] * 6))


def test_drops_and_divergence():
    (finding,) = counted([5, 0], kept=[2, 0]).judge().findings
    assert (finding.level, finding.kind) == ("warning", "dropped")
    assert "dropped 3 of 5 choices (60%)" in finding.message
    (finding,) = counted([510, 490], kept=[500, 490]).judge().findings
    assert (finding.level, finding.kind) == ("info", "dropped")
    assert kinds(counted([500, 500], probs=[np.nan] * 2)) == {"diverged"}


def test_the_tokens_that_a_note_asks_for_are_enough():
    (note,) = counted([2] * 64).judge().notes
    needed = int(note.split("about ")[1].split()[0].replace(",", ""))
    assert counted([needed // 64 + 1] * 64).judge().enough_tokens
    assert not counted([needed // 80] * 64).judge().enough_tokens
    assert "No token reached layer ffn" in counted([0, 0]).judge().notes[0]


@pytest.mark.parametrize(("trials", "rate"), [(4, 0.5), (512, 0.25), (8192, 16 / 896), (10**10, 0.125)])
def test_limits_are_binomial_quantiles(trials, rate):
    level = noise.FALSE_ALARMS / 10
    assert noise.most_by_chance(trials, rate, 10) == stats.binom.isf(level, trials, rate)
    assert noise.fewest_by_chance(trials, rate, 10) == stats.binom.ppf(level, trials, rate)


def test_detail_matches_a_loop():
    logits, ids = torch.randn(2, 30, 6).round(decimals=1), (torch.arange(60).view(2, 30) // 9)
    detail = record_of(logits, top_k=2, sequence_ids=ids).layers[0].detail
    sequences = [row[own == number] for row, own in zip(logits, ids, strict=True) for number in own.unique()]
    chosen = [
        [set(token.argsort(descending=True, stable=True)[:2].tolist()) for token in s] for s in sequences
    ]
    pairs = [pair for sequence in chosen for pair in combinations(sequence, 2)]
    ordered = logits.sort(descending=True).values
    assert detail.near_ties == (ordered[..., 1] == ordered[..., 2]).sum() > 0
    assert (detail.pairs, detail.matches) == (len(pairs), sum(len(a & b) for a, b in pairs))
    scores = sum(len(sequence) * record_of(sequence, top_k=2).score for sequence in sequences)
    assert detail.sequence_score_sum == pytest.approx(scores)
    assert detail + Detail() == detail


def test_ties_are_judged_on_what_chose_the_experts():
    logits, experts = torch.tensor([[2.0, 0.0, -3.0]]), torch.tensor([[0]])
    routing = {"logits": logits, "probs": logits.softmax(-1), "experts": experts, "gates": torch.ones(1, 1)}
    assert measure_detail(Routing(**routing), None).near_ties == 0
    assert measure_detail(Routing(**routing, ranking=torch.tensor([[0.9, 0.899, 0.1]])), None).near_ties == 1


def test_experts_outside_the_allowed_groups_are_no_rivals():
    def near_ties(*values):
        logits = torch.tensor([values])
        routing = Routing(logits, logits.softmax(-1), torch.tensor([[2]]), torch.ones(1, 1))
        return measure_detail(routing, None).near_ties

    assert (near_ties(3.0, 3.0, 1.0, -1.0), near_ties(3.0, 2.0, 1.0, 0.999)) == (0, 1)


def test_short_names_stay_distinct():
    long = ["model.layers.1.block_sparse_moe", "model.layers.11.block_sparse_moe"]
    assert list(short_names(long).values()) == ["1", "11"]
    assert list(short_names(["blocks.0.ffn", "blocks.1.ffn"]).values()) == ["blocks.0.ffn", "blocks.1.ffn"]
    assert len(set(short_names([long[0], f"{long[0]}.inner"]).values())) == 2
