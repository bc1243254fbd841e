"""The activations in Triton, each with its derivative (slope). The compiler drops one that is unused."""

import triton
import triton.language as tl


@triton.jit
def activate(x: tl.tensor, NAME: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the activation's value and derivative. For a gated activation, those of its gate branch."""
    if NAME == "swiglu":
        sigmoid = 1 / (1 + tl.exp(-x))
        value, slope = x * sigmoid, sigmoid * (1 + x * (1 - sigmoid))
    elif NAME == "capped_swiglu":
        sigmoid = 1 / (1 + tl.exp(-x))
        capped, capped_slope = _soft_cap(x, 4.0)
        value, slope = capped * sigmoid, sigmoid * (capped_slope + capped * (1 - sigmoid))
    elif NAME == "gelu" or NAME == "geglu":
        cdf = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        value, slope = x * cdf, cdf + x * tl.exp(-0.5 * x * x) * 0.3989422804014327
    elif NAME == "relu":
        value, slope = tl.where(x < 0, 0.0, x), tl.where(x > 0, 1.0, 0.0)  # `maximum` would drop a NaN
    else:
        tl.static_assert(NAME == "relu2", "the activation has no Triton form")
        positive = tl.where(x < 0, 0.0, x)
        value, slope = positive * positive, 2 * positive
    return value, slope


@triton.jit
def activate_up(x: tl.tensor, NAME: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the up-projection factor of a gated activation (soft-capped or as is), and its derivative."""
    if NAME == "capped_swiglu":
        value, slope = _soft_cap(x, 25.0)
    else:
        value, slope = x, 1.0
    return value, slope


@triton.jit
def _soft_cap(x: tl.tensor, CAP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    z = x * (1 / CAP)
    square = z * z
    # Near 0 the closed form of tanh cancels, and its series is exact to float32.
    series = z * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    tanh = tl.where(square < 1 / 16, series, 1 - 2 / (1 + tl.exp(2 * z)))
    return CAP * tanh, 1 - tanh * tanh
