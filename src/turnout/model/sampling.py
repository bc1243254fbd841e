"""Choosing the next token from logits: greedy, or with temperature, top-k and top-p (nucleus) sampling.

The three apply in that order. Among equally likely tokens, the one with the lower id ranks higher.
"""

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

_BLOCK = 512  # a running sum is slow, so one goes over the sums of such blocks, and one over a single block
_LOWEST_EXPONENT = -80.0  # below it float32 becomes subnormal, which is many times slower
_HIGHEST_SCALE = 1e30  # of the logits: the inverse of a tiny temperature must fit into float32
_NOT_FINITE = "the model's logits are not finite: try float32"


def next_token_probs(
    logits: Float[Tensor, "*tokens vocabulary"], temperature: float, top_p: float, top_k: int | None = None
) -> Float[Tensor, "*tokens vocabulary"]:
    """Compute the whole distribution, as speculative decoding needs it. `draw_token` does without it."""
    if not logits.isfinite().all():
        raise FloatingPointError(_NOT_FINITE)
    if temperature == 0:
        return torch.zeros_like(logits).scatter_(-1, logits.argmax(-1, keepdim=True), 1)
    probs = ((logits - logits.amax(-1, keepdim=True)).double() / temperature).softmax(-1)
    vocabulary = probs.shape[-1]
    if top_k and top_k < vocabulary:
        probs = _likeliest(probs, probs.topk(top_k).values[..., -1:], top_k)
    if top_p == 1:
        return probs
    # The tokens below this bound hold less than 1 - top_p together, so only the others are sorted.
    candidates = int((probs >= (1 - top_p) / vocabulary).sum(-1).max())
    ranked = probs.topk(max(candidates, 1)).values
    last = (ranked.cumsum(-1)[..., :-1] < top_p).sum(-1, keepdim=True)
    return _likeliest(probs, ranked.gather(-1, last), last + 1)


def _likeliest(probs: Tensor, least: Tensor, count: Tensor | int) -> Tensor:
    """Keep the `count` likeliest tokens, of which the last has the probability `least`, and renormalise."""
    is_above, is_tied = probs > least, probs == least
    kept = probs * (is_above | is_tied & (is_tied.cumsum(-1) <= count - is_above.sum(-1, keepdim=True)))
    return kept / kept.sum(-1, keepdim=True)


def draw_token(
    logits: NDArray[np.float32],
    generator: torch.Generator,
    temperature: float,
    top_p: float,
    top_k: int | None,
) -> int:
    """Draw from the distribution that `next_token_probs` gives for one row of logits, without sorting them.

    It works in NumPy, whose operations on one row cost a fraction of torch's.
    """
    best = int(logits.argmax())  # or the first NaN
    if not (np.isfinite(highest := logits[best]) and np.isfinite(logits.min())):
        raise FloatingPointError(_NOT_FINITE)
    if temperature == 0:
        return best
    tokens = _top_k(logits, top_k) if top_k and top_k < len(logits) else None
    weights = (logits if tokens is None else logits[tokens]) * 0.5  # so that no difference overflows
    weights -= highest * 0.5
    with np.errstate(over="ignore"):
        weights *= min(2 / temperature, _HIGHEST_SCALE)
    np.exp(np.maximum(weights, _LOWEST_EXPONENT, out=weights), out=weights)
    index = _drawn(weights, generator) if top_p == 1 else _drawn_from_nucleus(weights, top_p, generator)
    return index if tokens is None else int(tokens[index])


def _drawn_from_nucleus(weights: NDArray[np.float32], top_p: float, generator: torch.Generator) -> int:
    """Draw by rejection: a token is in the nucleus if those that rank above it hold less than `top_p`.

    If it is not, the nucleus lies among those, and the next draw is from them alone.
    """
    indices, nucleus = None, top_p * float(weights.sum())
    while True:
        index = _drawn(weights, generator)
        is_above = weights > weights[index]
        is_above[:index] |= weights[:index] == weights[index]
        above = np.flatnonzero(is_above)
        if float((weights := weights[above]).sum()) < nucleus:
            return index if indices is None else int(indices[index])
        indices = above if indices is None else indices[above]


def _drawn(weights: NDArray[np.float32], generator: torch.Generator) -> int:
    """Draw an index with a probability proportional to its weight."""
    first, second = torch.rand(2, dtype=torch.float64, generator=generator).tolist()
    start = _BLOCK * _quantile(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)), first)
    return start + _quantile(weights[start : start + _BLOCK], second)


def _quantile(weights: NDArray[np.float32], share: float) -> int:
    """Find the index at which the running sum passes this share, below 1, of the total."""
    sums = weights.cumsum(dtype=np.float64)
    return int(sums[:-1].searchsorted(share * sums[-1], side="right"))


def _top_k(logits: NDArray[np.float32], count: int) -> NDArray[np.intp]:
    """List the `count` likeliest tokens. Those that are equally likely stay in the order of their ids."""
    least = np.partition(logits, -count)[-count]
    return np.concatenate([np.flatnonzero(logits > least), np.flatnonzero(logits == least)])[:count]
