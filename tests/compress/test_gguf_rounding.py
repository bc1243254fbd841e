"""Rounding to GGUF's types, read back by the `gguf` package, and the estimates of what that costs."""

import gguf
import pytest
import torch
import torch.nn.functional as F

from turnout import MoE
from turnout.compress import gguf_noise
from turnout.compress.gptq import lower_factor, rounded_to_gguf
from turnout.formats import quantize
from turnout.formats.gguf_packing import GRIDS
from turnout.kernels import torch_calls
from turnout.observe.banks import Bank

# The squared error of llama.cpp's own quantiser on normal values, given equal importance.
LLAMA_CPP = {
    "Q2_K": 0.0723, "Q3_K": 0.0209, "Q4_K": 0.00503, "Q4_0": 0.00668,
    "Q5_K": 0.00126, "Q5_0": 0.00164, "Q6_K": 0.000301, "Q8_0": 0.0000287,
}  # fmt: skip


def rounded(weights, factor, format):
    packed = rounded_to_gguf(weights, factor, format).numpy()
    return torch.from_numpy(gguf.dequantize(packed, gguf.GGMLQuantizationType[format]))


def squared_error(actual, expected):
    return float((actual - expected).square().sum() / expected.square().sum())


@pytest.mark.parametrize("format", GRIDS)
def test_rounding_is_as_close_as_llama_cpp_s_and_gptq_reaches_what_its_hessian_allows(format):
    weights, x = (
        0.02 * torch.randn(2, 64, 512),
        torch.randn(2000, 512) @ (torch.eye(512) + 0.06 * torch.randn(512, 512)),
    )
    nearest, hessian = rounded(weights, None, format), (x.T @ x).expand(2, -1, -1)
    assert squared_error(nearest, weights) < 1.1 * LLAMA_CPP[format]
    errors = [
        squared_error(w @ x.T, weights @ x.T)
        for w in (rounded(weights, lower_factor(hessian), format), nearest)
    ]
    assert errors[0] / errors[1] == pytest.approx(gguf_noise.gptq_share(hessian), rel=0.15)
    assert errors[0] < 0.6 * errors[1]


@pytest.mark.parametrize("format", GRIDS)
def test_awkward_rows_stay_finite_and_close(format):
    normal = torch.randn(256)
    rows = [torch.ones(256), -torch.ones(256), normal.abs(), -normal.abs(), 1e3 * normal, 1e-3 * normal]
    rows += [normal.index_fill(0, torch.tensor(7), 300), normal * (torch.arange(256) < 32), torch.zeros(256)]
    weights = torch.stack(rows)[None]
    for factor in (None, lower_factor(torch.zeros(1, 256, 256))):
        result = rounded(weights, factor, format)[0]
        assert max(map(squared_error, result[:-1], rows)) < 2 * LLAMA_CPP[format] + 0.002
        assert not result[-1].any()
    with pytest.raises(ValueError, match="not finite"):
        rounded(weights / 0, None, format)


@pytest.mark.parametrize("format", ["Q3_K", "Q5_0"])
def test_the_estimated_kl_is_that_of_really_rounding_each_projection(format):
    moe, x, gradient = MoE(256, 256, 2, 1), torch.randn(600, 256), torch.randn(600, 256) * torch.rand(256)
    experts, gates = torch.randint(2, (600, 1)), torch.rand(600, 1)
    w_in, w_out = moe.experts.w_in.data, moe.experts.w_out.data
    w_in[:, :256] *= 3
    w_out *= 2 * torch.rand(256, 1)

    def output(gate, up, down):
        y = torch.stack([F.silu(x @ gate[e].T) * (x @ up[e].T) @ down[e].T for e in range(2)], 1)
        return y[torch.arange(600), experts[:, 0]] * gates

    with torch.no_grad():
        estimates = gguf_noise.of_experts(Bank.of_turnout(moe.experts), x, experts, gates, gradient)
    exact = [*w_in.chunk(2, 1), w_out]
    for number, noise in enumerate(estimates):
        changed = [rounded(w, None, format) if place == number else w for place, w in enumerate(exact)]
        change = output(*changed) - output(*exact)
        measured = float((gradient * change).sum(1).square().sum() / 2)
        assert noise.kl(format) - noise.of_inputs(format) == pytest.approx(measured, rel=0.3)


def test_the_estimate_for_int8_inputs_follows_an_outlier_s_block():
    weight, x, gradient = torch.randn(64, 256), torch.randn(3000, 256), torch.randn(3000, 64)
    x[:, 5] *= 30
    noise = gguf_noise.of_matrix(weight, x, gradient)
    for format, block in (("Q8_0", 32), ("Q4_K", 256)):
        blocks = x.unflatten(1, (-1, block))
        steps = blocks.abs().amax(-1, keepdim=True) / 127
        change = ((blocks / steps).round() * steps - blocks).flatten(1) @ weight.T
        assert noise.of_inputs(format) == pytest.approx(
            float((gradient * change).sum(1).square().sum() / 2), rel=0.15
        )


def test_the_gradient_through_a_large_packed_head_is_taken_in_parts(monkeypatch):
    monkeypatch.setattr(torch_calls, "_UNPACKED_AT_ONCE", 1000)
    head, gradient = quantize(torch.randn(1, 100, 64), "int4"), torch.randn(5, 100)
    result = torch_calls.packed_linear(gradient, head.mT, None, torch.tensor([5]))
    assert squared_error(result, gradient @ head.dequantize()[0]) < 1e-10
