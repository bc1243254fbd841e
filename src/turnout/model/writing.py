"""Continuing one prompt to the end of its document, with any language model."""

from collections.abc import Callable, Sequence
from itertools import islice, takewhile
from typing import Any

import torch
from torch import Tensor

from turnout.model.decoder import Decoder
from turnout.model.running import continued
from turnout.model.sampling import Sampler, Speculation


def write(
    model: Any,
    prompt: Sequence[int],
    count: int,
    *,
    end: int,
    context: int | None,
    temperature: float,
    top_p: float,
    seed: int,
    drafts: int | None,
    on_token: Callable[[], object],
) -> tuple[list[int], Speculation]:
    """Up to `count` tokens. `drafts` of None takes one for each MTP module."""

    def goes_on(token: int) -> bool:
        on_token()
        return token not in ends

    if isinstance(model, Decoder):
        model.drop_nothing()  # a short prompt would lose many of its choices
        ends, drafts = {end}, len(model.mtp) if drafts is None else drafts
        sampler = Sampler(model, temperature=temperature, top_p=top_p, seed=seed, drafts=drafts)
        return list(islice(takewhile(goes_on, sampler(prompt)), count)), sampler.speculation
    if drafts:
        raise ValueError("--drafts needs the multi-token prediction modules of a model that Turnout trained")
    if context and len(prompt) >= context:
        raise ValueError(
            f"the prompt has {len(prompt):,} tokens, and the model takes at most {context:,} in all"
        )
    own_ends = model.generation_config.eos_token_id  # a chat model may have several
    ends = {end, *(own_ends if isinstance(own_ends, list) else [own_ends])}

    def should_stop(tokens: Tensor) -> bool:
        return not goes_on(int(tokens))

    count = min(count, context - len(prompt)) if context else count
    generator = torch.Generator().manual_seed(seed)
    options: dict[str, Any] = {"temperature": temperature, "top_p": top_p, "should_stop": should_stop}
    return continued(model, torch.tensor([prompt]), count, generator, **options)[0].tolist(), Speculation(0)
