"""Turnout's own decoder on the native step, against the same decoder on its own code."""

from copy import deepcopy

import pytest
import torch

import turnout
from tests.kernels.problems import relative_error
from tests.native.counting import native_calls
from turnout.model import Decoder, DecoderConfig
from turnout.model.native import use_native_step

TOKENS = torch.randint(50, (2, 12), generator=torch.Generator().manual_seed(0))
SIZES = {"d_model": 32, "depth": 2, "heads": 4, "kv_heads": 2, "num_experts": 8, "top_k": 2, "d_hidden": 16}


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def twins(**settings):
    stock = Decoder(DecoderConfig(**SIZES | settings), 50).eval()
    for name, tensor in stock.named_parameters():
        tensor.normal_(1 if "norm" in name else 0, 0.3)
    use_native_step(fast := deepcopy(stock))
    fast(TOKENS)  # the first pass is checked
    return stock, fast


@pytest.mark.parametrize(
    "settings", [{}, {"dense_layers": 1, "shared_experts": 1}, {"activation": "relu2"}], ids=str
)
def test_a_pass_and_cached_decoding_are_native_and_give_the_same_logits(settings):
    stock, fast = twins(**settings)
    cache = fast.new_cache(12)
    with native_calls() as calls:
        whole, parts = fast(TOKENS), [fast(part, cache=cache) for part in TOKENS[:, :10].split([8, 1, 1], 1)]
    parts.append(stock(TOKENS[:, 10:], cache=cache))
    assert calls == {"step": 4}
    for actual in (whole, torch.cat(parts, 1)):
        assert relative_error(actual, stock(TOKENS)) < 2e-5
    with pytest.raises(ValueError, match="the cache holds 12 tokens, and 13 were asked for"):
        fast(TOKENS[:, :1], cache=cache)


@pytest.mark.parametrize(
    "settings", [{"router": "sigmoid"}, {"capacity_factor": 1.0}, {"streams": 2}], ids=str
)
def test_other_decoders_run_on_their_own_code(settings):
    stock, fast = twins(**settings)
    assert torch.equal(fast(TOKENS), stock(TOKENS))


def test_watching_and_replaying():
    stock, fast = twins()
    with native_calls() as calls, turnout.watch(fast) as ours, turnout.watch(stock) as theirs:
        fast(TOKENS), stock(TOKENS)
    for actual, expected in zip(ours.record().layers, theirs.record().layers, strict=True):
        assert (actual.counts, actual.score) == (expected.counts, pytest.approx(expected.score, rel=1e-5))
    others = turnout.Routes({name: (own + 3) % 8 for name, own in ours.routes().experts.items()})
    with native_calls() as replayed, turnout.replay(fast, others), turnout.replay(stock, others):
        assert relative_error(fast(TOKENS), stock(TOKENS)) < 2e-5
    assert calls == replayed == {"step": 1}


def test_a_hook_is_not_ignored():
    stock, fast = twins()
    for model in (stock, fast):
        model.blocks[1].ffn.register_forward_hook(lambda _, __, y: 2 * y)
    assert torch.equal(fast(TOKENS), stock(TOKENS))
