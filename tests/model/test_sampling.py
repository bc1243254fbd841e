from collections import Counter
from itertools import islice, product

import pytest
import torch
from scipy.stats import chisquare

from tests.model.parts import small_decoder
from turnout.model import Sampler
from turnout.model.config import MIXERS
from turnout.model.sampling import next_token_probs


def drawn(sampler, prompt, count):
    return list(islice(sampler(prompt), count))


def test_greedy_sampling_follows_the_model_and_outlasts_the_context():
    model, text = small_decoder(depth=2, context=8), [1, 2, 3]
    for token in drawn(Sampler(model, temperature=0), text, 30):
        assert token == model(torch.tensor([text]))[0, -1].argmax()
        text = [*text, token] if len(text) < 8 else [*text, token][-4:]


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [
        (1, 1, [0.2, 0.5, 0.3]),
        (1, 0.7, [0, 5 / 8, 3 / 8]),
        (0.5, 1, [4 / 38, 25 / 38, 9 / 38]),
        (1e-300, 1, [0, 1, 0]),
    ],
)
def test_temperature_and_top_p(temperature, top_p, expected):
    logits = torch.tensor([0.2, 0.5, 0.3]).log()
    first, second = next_token_probs(torch.stack([logits, logits.flip(0)]), temperature, top_p)
    assert first.tolist() == second.flip(0).tolist() == pytest.approx(expected)


@pytest.mark.parametrize("drafts", [pytest.param(1, marks=pytest.mark.slow), 3])
@pytest.mark.parametrize(
    "settings",
    [*({"preset": name} for name in ("deepseek-v3", "motif-3", "hybrid")), {"mixers": ["latent", "mamba2"]}],
    ids=str,
)
def test_speculation_gives_the_greedy_text(settings, drafts):
    model = small_decoder(vocabulary=3, depth=2, mtp_modules=3, **settings)
    model.embedding.weight.data /= 10  # so that the text depends on more than the last token
    sampler = Sampler(model, temperature=0, drafts=drafts)
    for length in (1, 5, 23, 24, 30):
        prompt = torch.randint(3, (length,)).tolist()
        assert drawn(sampler, prompt, 40) == drawn(Sampler(model, temperature=0), prompt, 40)
    assert 0 < sampler.speculation.accepted < sampler.speculation.judged


@pytest.mark.parametrize("mixer", MIXERS)
@torch.no_grad()
def test_drafts_and_checks_see_what_a_whole_pass_sees(mixer, monkeypatch):
    """Wrong drafts would leave the text right and make it slow, so the logits themselves are compared."""
    model = small_decoder(vocabulary=4, depth=1, mixers=[mixer], window=5, context=40, mtp_modules=3)
    sampler, text, checks = Sampler(model, drafts=3), [1], []
    verified = sampler._verified

    def compared(drafts, proposals, logits):
        own, *ahead = model(torch.tensor([text + drafts]), with_mtp=True)
        torch.testing.assert_close(logits, own[0, len(text) - 1 :])
        for module, proposal in enumerate(proposals):
            torch.testing.assert_close(proposal, ahead[module][0, len(text) - 1 + module].softmax(0))
        checks.append(verified(drafts, proposals, logits))
        return checks[-1]

    monkeypatch.setattr(sampler, "_verified", compared)
    for token in islice(sampler([1]), 40):
        text.append(token)
    assert len(set(map(len, checks))) > 2
    assert sampler.speculation.tokens_per_pass == pytest.approx(40 / len(checks))


@pytest.mark.slow
@torch.no_grad()
def test_speculation_keeps_the_distribution():
    model = small_decoder(vocabulary=3, depth=1, dense_layers=1, mtp_modules=2)
    texts = torch.tensor(list(product([0], *[range(3)] * 4)))
    probs = next_token_probs(model(texts)[:, :-1], 1.5, 0.9).gather(2, texts[:, 1:, None]).prod(1)[:, 0]
    sampler = Sampler(model, temperature=1.5, top_p=0.9, drafts=2)
    counts = Counter(tuple(drawn(sampler, [0], 4)) for _ in range(1500))
    seen, expected = torch.tensor([counts[tuple(text[1:])] for text in texts.tolist()]).double(), 1500 * probs
    assert not seen[probs == 0].any()
    is_common = expected >= 5
    pooled = (torch.cat([one[is_common], one[~is_common].sum()[None]]) for one in (seen, expected))
    assert is_common.sum() > 20
    assert chisquare(*pooled).pvalue > 0.01
    assert 0.3 < sampler.speculation.acceptance_rate < 0.8  # the drafts are far from right


@pytest.mark.parametrize(("drafts", "expected"), [(1, 1.850), (2, 2.573), (3, 3.187)])
def test_the_formula_for_tokens_per_pass(drafts, expected):
    tally = Sampler(small_decoder(depth=1, mtp_modules=3), drafts=drafts).speculation
    tally.judged, tally.accepted = 100, 85
    assert tally.expected_tokens_per_pass == pytest.approx(expected, abs=6e-4)


def test_speculation_is_refused_where_it_would_not_be_exact():
    model = small_decoder("switch", depth=1, mtp_modules=1)
    with pytest.raises(ValueError, match="drafts would compete for capacity"):
        Sampler(model, drafts=1)
    with pytest.raises(ValueError, match="the model has 1: for 2, train with mtp_modules = 2"):
        Sampler(model, drafts=2)
