"""Drawing tokens from a decoder."""

from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from turnout.model.decoder import Decoder


@torch.no_grad()
def sample(
    model: Decoder, prompt: Sequence[int], *, temperature: float, top_p: float, seed: int
) -> Iterator[int]:
    """Continue `prompt` without end. When the context is full, it starts again from the latter half."""
    generator = torch.Generator().manual_seed(seed)
    context, device = model.config.context, model.head.weight.device
    window, caches = list(prompt[-context:]), model.new_caches()
    while True:
        logits = model(torch.tensor([window[caches[0].length :]], device=device), caches=caches)
        probs = next_token_probs(logits[0, -1].float().cpu(), temperature, top_p)
        window.append(int(torch.multinomial(probs, 1, generator=generator)))
        yield window[-1]
        if len(window) > context:
            window, caches = window[-max(1, context // 2) :], model.new_caches()


def next_token_probs(
    logits: Float[Tensor, " vocabulary"], temperature: float, top_p: float
) -> Float[Tensor, " vocabulary"]:
    """Only the fewest likeliest tokens that reach `top_p` keep their share. Temperature 0 is greedy."""
    if not logits.isfinite().all():
        raise FloatingPointError("the model's logits are not finite: try a wider dtype")
    if temperature == 0:
        return torch.zeros_like(logits).index_fill_(0, logits.argmax(), 1)
    probs = ((logits - logits.max()).double() / temperature).softmax(0)
    ranked, order = probs.sort(descending=True, stable=True)
    beyond = ranked.cumsum(0)[:-1] >= top_p
    probs[order[1:][beyond]] = 0
    return (probs / probs.sum()).to(logits.dtype)
