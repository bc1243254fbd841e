"""Random cases for the kernels of training, and their formulas."""

import torch
from hypothesis import strategies as st

from tests.kernels.problems import assert_agree, differentiate
from turnout.kernels.attention import rotary_attention, self_attention
from turnout.kernels.convolution import causal_convolution
from turnout.kernels.dense_adapter import add_adapter
from turnout.kernels.rms_norm import rms_norm

_DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
_WIDTHS = st.sampled_from([64, 128]) | st.integers(2, 70)
attention_cases = st.fixed_dictionaries(
    {
        "sizes": st.tuples(
            *[st.integers(1, 3)] * 3, st.integers(2, 50) | st.integers(2, 200), _WIDTHS, _WIDTHS
        ),
        "masking": st.sampled_from(["causal", "packed", "window", "padded", "random"]),
        "has_sinks": st.booleans(),
        "dtype": _DTYPES,
    }
)
dense_adapter_cases = st.fixed_dictionaries(
    {
        "sizes": st.tuples(st.integers(1, 90), _WIDTHS, st.integers(2, 300), st.integers(1, 11)),
        "dtype": _DTYPES,
    }
)
norm_cases = st.fixed_dictionaries(
    {"rows": st.integers(1, 900), "width": _WIDTHS.map(lambda n: n + 6), "dtype": _DTYPES}
)
rotary_cases = st.fixed_dictionaries(
    {
        "sizes": st.tuples(*[st.integers(1, 3)] * 3, st.integers(1, 70), st.integers(2, 35)),
        "epsilon": st.sampled_from([0.0, 0.1]),
        "dtype": _DTYPES,
    }
)
convolution_cases = st.fixed_dictionaries(
    {"sizes": st.tuples(st.integers(1, 9), st.integers(1, 90), _WIDTHS, st.integers(1, 5)), "dtype": _DTYPES}
)


def _compare(function, formula, inputs, grad_y):
    doubled = {name: None if one is None else one.double() for name, one in inputs.items()}
    expected = differentiate(formula, doubled, grad_y, inputs)
    assert_agree(differentiate(function, inputs, grad_y, inputs), expected, grad_y.dtype)


def check_attention(sizes, masking, has_sinks, dtype):
    torch.manual_seed(0)
    batch, kv_heads, group, length, d_key, d_value = sizes
    ages = torch.arange(length)[:, None] - torch.arange(length)
    documents = (torch.rand(batch, length) < 0.03).cumsum(1)
    mask = {
        "causal": (ages >= 0)[None],
        "packed": (ages >= 0) & (documents[:, None] == documents[..., None]),
        "window": ((ages >= 0) & (ages < 9))[None],
        "padded": (ages >= 0) & (torch.arange(length) >= torch.randint(length - 1, (batch, 1, 1))),
        "random": torch.rand(batch, length, length) < 0.5,
    }[masking]

    def heads(count, width):
        return torch.randn(batch, length, count, width).to(dtype).transpose(1, 2)

    def formula(queries, keys, values, sinks):
        keys, values = (one.repeat_interleave(group, 1) for one in (keys, values))
        weights = (queries @ keys.mT * d_key**-0.5).exp() * mask[:, None]
        total = weights.sum(-1, keepdim=True) + (sinks.exp()[:, None, None] if has_sinks else 1e-100)
        return (weights / total @ values).transpose(1, 2)

    def function(**inputs):
        return self_attention(**inputs, scale=d_key**-0.5, mask=None if masking == "causal" else mask)

    inputs = {"queries": heads(kv_heads * group, d_key), "keys": heads(kv_heads, d_key)}
    inputs |= {
        "values": heads(kv_heads, d_value),
        "sinks": torch.randn(kv_heads * group) if has_sinks else None,
    }
    _compare(function, formula, inputs, heads(kv_heads * group, d_value).transpose(1, 2))


def check_norm(rows, width, dtype):
    torch.manual_seed(0)
    weight, (x, grad_y) = torch.randn(width).to(dtype), torch.randn(2, 2, rows, width).to(dtype)
    _compare(
        lambda x, weight: rms_norm(x, weight, 0.1),
        lambda x, weight: x * weight / (x.square().mean(-1, keepdim=True) + 0.1).sqrt(),
        {"x": x, "weight": weight},
        grad_y,
    )


def check_rotary_attention(sizes, epsilon, dtype):
    torch.manual_seed(0)
    batch, kv_heads, group, length, pairs = sizes
    heads, angles = kv_heads * group, torch.randn(length, pairs)

    def turned(x):
        x = x / (x.square().mean(-1, keepdim=True) + epsilon).sqrt() if epsilon else x
        plane = torch.complex(*x.chunk(2, -1)) * (1j * angles.double()).exp()
        return torch.cat([plane.real, plane.imag], -1)

    def formula(projected):
        queries, keys, values = projected.transpose(1, 2).split([heads, kv_heads, kv_heads], 1)
        keys, values = (one.repeat_interleave(group, 1) for one in (keys, values))
        weights = (turned(queries) @ turned(keys).mT * (2 * pairs) ** -0.5).exp().tril()
        return (weights / weights.sum(-1, keepdim=True) @ values).transpose(1, 2)

    _compare(
        lambda projected: rotary_attention(projected, angles.cos(), angles.sin(), heads, epsilon),
        formula,
        {"projected": torch.randn(batch, length, heads + 2 * kv_heads, 2 * pairs).to(dtype)},
        torch.randn(batch, length, heads, 2 * pairs).to(dtype),
    )


def check_convolution(sizes, dtype):
    torch.manual_seed(0)
    *shape, taps = sizes
    width, (x, grad_y) = shape[-1], torch.randn(2, *shape).to(dtype)

    def formula(x, weights):
        return torch.conv1d(x.mT, weights.flip(0).T[:, None], None, 1, taps - 1, 1, width).mT[:, : shape[1]]

    _compare(causal_convolution, formula, {"x": x, "weights": torch.randn(taps, width)}, grad_y)


def check_dense_adapter(sizes, dtype):
    torch.manual_seed(0)
    rows, width, outputs, rank = sizes
    base, x, grad_y = (torch.randn(2, rows, size).to(dtype) for size in (outputs, width, outputs))
    inputs = {
        "base": base,
        "x": x,
        "a": torch.randn(rank, width) * width**-0.5,
        "b": torch.randn(outputs, rank),
    }
    _compare(
        lambda **given: add_adapter(**given, scale=0.7),
        lambda base, x, a, b: base + 0.7 * x @ a.T @ b.T,
        inputs,
        grad_y,
    )
