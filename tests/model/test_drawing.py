"""Drawing tokens without a sort, against a plain sorted list."""

import math

import pytest
import torch
from scipy.stats import chisquare

from tests.model.parts import small_decoder
from turnout.model import Sampler
from turnout.model.generate import TokenChooser
from turnout.model.running import generate
from turnout.model.sampling import next_token_probs

SETTINGS = [(1, 1, None), (0.7, 0.9, None), (2, 0.05, None), (1.5, 1, 30), (1.5, 0.6, 30), (1, 0.9, 10**6)]


def by_sorting(logits, temperature, top_p, top_k):
    weights = [math.exp(logit / temperature) for logit in logits.tolist()]
    ranked = sorted(range(len(weights)), key=lambda token: -weights[token])[:top_k]
    probs, above, total = torch.zeros(len(weights), dtype=torch.float64), 0, sum(weights[t] for t in ranked)
    for token in ranked:
        probs[token] = weights[token] if above < top_p * total else 0
        above += weights[token]
    return probs / probs.sum()


def chosen(logits, count, **settings):
    return TokenChooser(torch.Generator().manual_seed(0), **settings)(logits.expand(count, -1))[:, 0]


@pytest.fixture(params=["distinct", "tied"])
def logits(request):
    logits = 2 * torch.randn(1300)  # two whole blocks and a part
    return logits.round() if request.param == "tied" else logits


@pytest.mark.parametrize(("temperature", "top_p", "top_k"), SETTINGS)
def test_the_distribution(logits, temperature, top_p, top_k):
    rows = torch.stack([logits, logits.flip(0) / 4]).double()
    for row, probs in zip(rows, next_token_probs(rows, temperature, top_p, top_k), strict=True):
        torch.testing.assert_close(probs, by_sorting(row, temperature, top_p, top_k), rtol=1e-9, atol=0)


@pytest.mark.parametrize(("temperature", "top_p", "top_k"), SETTINGS)
def test_draws_follow_it(logits, temperature, top_p, top_k):
    expected = 2000 * by_sorting(logits, temperature, top_p, top_k)
    tokens = chosen(logits, 2000, temperature=temperature, top_p=top_p, top_k=top_k)
    seen = tokens.bincount(minlength=len(logits)).double()
    assert not seen[expected == 0].any()
    order = expected.argsort(descending=True)[: int((expected > 0).sum())]
    _, bins = (expected[order].cumsum(0) // 20.001).unique(return_inverse=True)  # rare tokens are pooled
    assert chisquare(bins.bincount(seen[order]), bins.bincount(expected[order])).pvalue > 0.001


@pytest.mark.parametrize(
    "settings", [{"temperature": 0}, {"top_k": 1}, {"top_p": 1e-300}, {"temperature": 1e300, "top_k": 1}]
)
def test_ties_go_to_the_lower_token(settings):
    assert chosen(torch.tensor([0.0, 3, 3, 1]), 50, **settings).tolist() == [1] * 50


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_extremes(dtype):
    logits = torch.tensor([-3e38, 1, 3e38, 0], dtype=dtype)
    assert chosen(logits, 20, temperature=1e-320).tolist() == [2] * 20
    assert chosen(logits, 20, temperature=1e-3, vocabulary=2).tolist() == [1] * 20
    assert set(chosen(logits, 100, temperature=1e300).tolist()) == {0, 1, 2, 3}


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite(bad, temperature):
    with pytest.raises(FloatingPointError, match="not finite"):
        chosen(torch.tensor([1, bad, 0]), 1, temperature=temperature)


def test_a_decoder_computes_only_the_last_logits():
    model, prompts, rows = small_decoder(depth=1), torch.tensor([[1, 2, 3, 4], [4, 1, 1, 2]]), []
    with model.head.register_forward_hook(lambda _, x, y: rows.append(y.shape[:-1].numel())):
        added = generate(model, prompts, 5, TokenChooser(torch.Generator(), temperature=0))
    assert rows == [2] * 5
    assert torch.equal(added, model(torch.cat([prompts, added], 1))[:, 3:-1].argmax(-1))


def test_the_sampler_takes_top_k():
    model = small_decoder(depth=1)
    drawn = {next(Sampler(model, temperature=100, top_k=2, seed=seed)([1, 2])) for seed in range(20)}
    assert drawn == set(model(torch.tensor([[1, 2]]))[0, -1].topk(2).indices.tolist())
    with pytest.raises(ValueError, match="top_k"):
        Sampler(model, top_k=0)
