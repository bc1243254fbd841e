"""The emulated MXFP8 matmuls, against each expert's own on operands that the format itself rounded."""

from itertools import pairwise

import pytest
import torch

from tests.model.parts import error
from turnout import MoE, watch
from turnout.formats import MXFP8
from turnout.kernels.mxfp8 import mxfp8_linear


def product(left, right):
    """left·rightᵀ, with the blocks along the axis that is summed."""
    left, right = (MXFP8.quantize(one).dequantize(torch.float64) for one in (left, right))
    return left @ right.T


@pytest.mark.parametrize("sizes", [(70, 0, 5, 32), (1, 1, 1, 1), (0, 0, 0, 33)])
def test_all_three_products_round_along_their_own_sums(backend, sizes):
    if backend == "reference":
        with pytest.raises(RuntimeError, match="neither on the reference back end"):
            MoE(8, 8, 2, 1, product_format="mxfp8", backend=backend)(torch.ones(8))
        return
    ends = torch.tensor(sizes).cumsum(0).int()
    used = int(ends[-1])
    # Such different sizes round otherwise if a block has the wrong members.
    rows, grad, weights, bias = (
        (torch.randn(shape) * 2.0 ** torch.randint(-20, 20, shape)).requires_grad_()
        for shape in ((used + 3, 45), (used + 3, 70), (4, 70, 45), (4, 70))
    )
    rows.data[used:] = torch.nan  # empty slots
    y = mxfp8_linear(rows, weights, bias, ends, backend)
    grad_rows, grad_weights, grad_bias = torch.autograd.grad(y, (rows, weights, bias), grad)
    assert not y[used:].any()
    assert not grad_rows[used:].any()
    for expert, own in enumerate(slice(*pair) for pair in pairwise([0, *ends.tolist()])):
        x, dy, w = rows[own], grad[own], weights[expert]
        if not len(x):
            assert not grad_weights[expert].any()
            continue
        for actual, (left, right, added) in {
            y[own]: (x, w, bias[expert]),
            grad_rows[own]: (dy, w.T, 0),
            grad_weights[expert]: (dy.T, x.T, 0),
        }.items():
            noise = 1e-5 * (product(left.abs(), right.abs()) + abs(added))
            assert ((actual - product(left, right) - added).abs() <= noise).all()
        assert error(grad_bias[expert], dy.sum(0)) < 1e-6


@pytest.mark.parametrize("activation", ["swiglu", "polynorm"])
@pytest.mark.parametrize("autocast", [False, True])
def test_only_the_experts_products_are_narrow(activation, autocast):
    form = {"activation": activation, "shared_experts": 1, "bias": True}
    wide, narrow = MoE(64, 48, 4, 2, **form), MoE(64, 48, 4, 2, **form, product_format="mxfp8")
    narrow.load_state_dict(wide.state_dict())
    x, mask, results = torch.randn(100, 64), torch.arange(100) % 9 > 0, []
    for layer in (wide, narrow):
        with watch(layer) as seen, torch.autocast("cpu", enabled=autocast):
            y = layer(x.masked_fill(~mask[:, None], torch.nan), mask)
        y.float().square().sum().backward()
        results.append((y, seen.record()))
    assert results[0][1] == results[1][1]
    assert 0.01 < error(results[1][0], results[0][0]) < 0.1
    for master, expected in zip(narrow.parameters(), wide.parameters(), strict=True):
        assert torch.equal(master, expected)
        assert error(master.grad, expected.grad) < 0.2


@pytest.mark.usefixtures("fresh_compiler")
def test_it_compiles_and_takes_no_tokens():
    layer, x = MoE(40, 8, 4, 2, product_format="mxfp8"), torch.randn(50, 40)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    eager, traced = (torch.autograd.grad(run(x).sum(), layer.experts.w_in)[0] for run in (layer, compiled))
    assert torch.equal(eager, traced)
    layer(x[:0]).sum().backward()
    assert not layer.experts.w_in.grad.any()
    with pytest.raises(ValueError, match="unknown product_format 'fp8'"):
        MoE(8, 8, 2, 1, product_format="fp8")
