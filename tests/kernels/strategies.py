"""Drawing random problems."""

import torch
from hypothesis import strategies as st

from tests.kernels.problems import ACTIVATIONS, LinearMap, Problem


@st.composite
def problems(draw, dtypes=(torch.float32, torch.bfloat16, torch.float16)):
    widths = st.sampled_from([7, 8, 16, 33, 64, 100, 129]) | st.integers(3, 70)
    num_experts = draw(st.integers(1, 40))
    dtype = draw(st.sampled_from(dtypes))
    activation = draw(st.sampled_from(ACTIVATIONS))
    # Products of activations in the thousands do not fit in float16. Under a cap, the gradient would hang on
    # the few sums that cancel, which the reference cannot resolve in float32 either.
    large = 8.0 if dtype == torch.float16 or activation == "capped_swiglu" else 3000.0
    return Problem(
        tokens=draw(st.sampled_from([0, 1, 2, 13, 64, 205]) | st.integers(0, 50)),
        d_model=draw(widths),
        d_hidden=draw(widths),
        num_experts=num_experts,
        top_k=draw(st.integers(1, min(num_experts, 5))),
        activation=activation,
        dtype=dtype,
        biases=(draw(st.booleans()), draw(st.booleans())),
        routing=draw(st.sampled_from(["even", "skewed", "collapsed", "repeated"])),
        empty_share=draw(st.sampled_from([0.0, 0.0, 0.3, 1.0])),
        scale=draw(st.sampled_from([1.0, large])),
        seed=draw(st.integers(0, 2**16)),
    )


def linear_maps(widest=1025, most_rows=530):
    widths = st.sampled_from([1, 7, 64, widest // 4 + 1, widest]) | st.integers(2, 130)
    sizes = st.lists(st.sampled_from([0, 1, 2, 13, most_rows * 3 // 8, most_rows]), min_size=2, max_size=5)
    dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
    return st.builds(LinearMap, sizes, widths, widths, dtypes, st.booleans())
