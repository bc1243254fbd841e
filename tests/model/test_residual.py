import pytest
import torch

from tests.model.parts import assert_agree, error, rms, stirred
from turnout.model import HyperConnection
from turnout.model.residual import MIXINGS, doubly_stochastic


def sinkhorn(logits):
    matrix = logits.exp()
    for _ in range(20):
        matrix = matrix / matrix.sum(0)
        matrix = matrix / matrix.sum(1, keepdim=True)
    return matrix


def cayley(logits):
    skew, identity = (logits - logits.T) / 2, torch.eye(len(logits))
    return (identity + skew) @ (identity - skew).inverse()


@pytest.mark.parametrize(("mixing", "project"), [("doubly_stochastic", sinkhorn), ("orthogonal", cayley)])
@pytest.mark.parametrize("tokens", [1, 3, 7])
def test_it_equals_a_float64_loop(mixing, project, tokens):
    rule, x = stirred(HyperConnection(5, 3, mixing=mixing)), torch.randn(tokens, 15).double().requires_grad_()
    rows = []
    for streams in x.view(-1, 3, 5):
        parts = zip(rule.scales, rule.weight.split([3, 3, 9]), rule.bias.split([3, 3, 9]), strict=True)
        pre, post, logits = (scale * weight @ rms(streams.flatten()) + bias for scale, weight, bias in parts)
        update = (2 * post.sigmoid()).outer((pre.sigmoid() @ streams).sin())
        rows.append((project(logits.view(3, 3)) @ streams + update).flatten())
    assert_agree(rule(x, torch.sin), expected := torch.stack(rows), [x, *rule.parameters()], 1e-10)
    with torch.autocast("cpu", torch.bfloat16):  # the streams stay wide
        assert error(rule.float()(x.float(), torch.sin), expected) < 1e-6
    assert error(rule.bfloat16()(x.bfloat16(), torch.sin), expected) < 0.02


def test_one_stream_is_the_plain_residual():
    rule, x = HyperConnection(5, 1), torch.randn(2, 3, 5)
    assert torch.equal(rule.collapse(rule(rule.expand(x), torch.sin)), x + x.sin())
    assert not list(rule.parameters())


@pytest.mark.parametrize("mixing", MIXINGS)
def test_new_streams_act_as_the_plain_residual(mixing):
    rule, x = HyperConnection(16, mixing=mixing), torch.randn(50, 16)
    assert error(rule.collapse(rule(rule.expand(x), rms)), x + rms(x)) < 0.01


@pytest.mark.parametrize("mixing", MIXINGS)
def test_the_identity_path_keeps_its_norm_through_64_layers(mixing):
    """There are two units in a layer. Each stream starts as a unit vector, so the result is the path."""
    for _ in range(10):
        x, free = torch.eye(4).flatten(), torch.eye(4).double()
        for _ in range(2 * 64):
            rule = HyperConnection(4, mixing=mixing).requires_grad_(False)
            free = rule.bias[8:].normal_().view(4, 4).double() @ free
            x = rule(x, torch.zeros_like)
        assert torch.linalg.matrix_norm(x.view(4, 4), 2) == pytest.approx(1, abs=0.1)
        assert torch.linalg.matrix_norm(free, 2) > 1e6


def test_sinkhorn_survives_logits_that_exp_cannot():
    logits = (torch.randn(500, 4, 4) * 1000).requires_grad_()
    matrices = doubly_stochastic(logits)
    assert error(matrices.sum(-1), torch.ones(500, 4)) < 1e-6
    assert torch.autograd.grad(matrices.square().sum(), logits)[0].isfinite().all()


def test_misuse_is_named():
    with pytest.raises(ValueError, match=r"x must be \[\.\.\., 32\], as `expand` gives it, got \[2, 8\]"):
        HyperConnection(8)(torch.ones(2, 8), torch.sin)
    with pytest.raises(ValueError, match="unknown mixing 'free'"):
        HyperConnection(8, mixing="free")
