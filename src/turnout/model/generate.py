"""Sampling tokens, with optional speculative decoding (Leviathan et al. 2023, arXiv:2211.17192)."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import torch
from jaxtyping import Float, Int64
from torch import Tensor

from turnout._sizes import check_sizes
from turnout.layer.moe import MoE
from turnout.model.decoder import Decoder
from turnout.model.mtp import MTPModule
from turnout.model.sampling import draw_token, next_token_probs

Draw = Callable[[Tensor], tuple[int, Tensor]]  # samples from logits: a token, and its distribution


@dataclass
class Speculation:
    """Statistics of speculative decoding. `judged` counts draft tokens up to each pass's first rejection."""

    drafts: int
    passes: int = 0
    judged: int = 0
    accepted: int = 0

    @property
    def acceptance_rate(self) -> float:
        return self.accepted / max(self.judged, 1)

    @property
    def tokens_per_pass(self) -> float:
        return 1 + self.accepted / max(self.passes, 1)

    @property
    def expected_tokens_per_pass(self) -> float:
        """The expected tokens per pass, (1 − a^(γ+1)) / (1 − a), for γ drafts and acceptance rate a."""
        return sum(self.acceptance_rate**power for power in range(self.drafts + 1))


class Sampler:
    """Samples from a `Decoder`: `sampler(prompt)` yields tokens without end.

    When the context is full, it drops the older half of the tokens and rebuilds the KV cache.

    Args:
        temperature: 0 always takes the likeliest token.
        top_p: nucleus sampling: draw from the fewest tokens that hold this share of the probability.
        top_k: draw from this many of the likeliest tokens. It applies before `top_p`.
        drafts: speculative decoding: this many MTP modules each propose a token, and one pass checks them.
            The text has the same distribution. `speculation` counts what is accepted.
    """

    def __init__(
        self,
        model: Decoder,
        *,
        temperature: float = 1.0,
        top_p: float = 1.0,
        seed: int = 0,
        drafts: int = 0,
        top_k: int | None = None,
    ) -> None:
        if not 0 <= temperature < math.inf:
            raise ValueError(f"temperature must be a finite number of at least 0, got {temperature}")
        if not 0 < top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, got {top_p}")
        check_sizes(drafts=drafts, least=0)
        if top_k is not None:
            check_sizes(top_k=top_k)
        if drafts > len(model.mtp):
            raise ValueError(
                f"each draft needs a multi-token prediction module, and the model has {len(model.mtp)}: "
                f"for {drafts}, train with mtp_modules = {drafts}"
            )
        if drafts and any(isinstance(layer, MoE) and layer.capacity_factor for layer in model.modules()):
            raise ValueError(
                "drafts would compete for capacity and change the text: call model.drop_nothing()"
            )
        self._model, self._temperature, self._top_p, self._top_k = model, temperature, top_p, top_k
        self._generator = torch.Generator().manual_seed(seed)
        self.speculation = Speculation(drafts)

    def __call__(self, prompt: Sequence[int]) -> Iterator[int]:
        if len(prompt) == 0:
            raise ValueError("the prompt needs at least one token")
        return self._continued(list(map(int, prompt[-self._model.config.context :])))

    @torch.no_grad()
    def _continued(self, text: list[int]) -> Iterator[int]:
        while True:
            yield from self._until_full(text)
            text = text[-max(1, self._model.config.context // 2) :]

    def _until_full(self, text: list[int]) -> Iterator[int]:
        """Yield tokens, and append them to `text`, until the context is full."""
        model, context, most = self._model, self._model.config.context, self.speculation.drafts
        cache, drafter = model.new_cache(undo=most), Drafter(model, most)
        while len(text) <= context:
            # Never past the context, so that it starts again where it would with no drafts.
            count = min(most, context - len(text)) if cache.length else 0
            drafts, proposals = drafter.propose(text, count, self._draw_from_logits)
            start, unread = cache.length, text[cache.length :] + drafts
            hidden = model.hidden_states(torch.tensor([unread], device=model.head.weight.device), None, cache)
            added = self._verified(drafts, proposals, model.head(model.norm(hidden[0, -count - 1 :])))
            cache.rewind(count + 1 - len(added))
            drafter.remember(hidden, start)
            text += added
            yield from added

    def _verified(
        self, drafts: list[int], proposals: list[Tensor], logits: Float[Tensor, "drafts_and_one vocabulary"]
    ) -> list[int]:
        """Return the drafts before the first rejected one, and one newly sampled token."""
        tally, all_probs = self.speculation, self._probs(logits)
        tally.passes += 1
        for index, (draft, proposal) in enumerate(zip(drafts, proposals, strict=True)):
            tally.judged += 1
            probs = all_probs[index]
            uniform = float(torch.rand((), generator=self._generator))
            if uniform * float(proposal[draft]) >= float(probs[draft]):
                excess = (probs - proposal).clamp(min=0)
                return [*drafts[:index], self._draw(excess if excess.any() else probs)]
            tally.accepted += 1
        return [*drafts, self._draw(all_probs[-1])]

    def _draw_from_logits(self, logits: Tensor) -> tuple[int, Tensor]:
        probs = self._probs(logits)
        return self._draw(probs), probs

    def _probs(self, logits: Tensor) -> Tensor:
        return next_token_probs(logits.cpu().double(), self._temperature, self._top_p, self._top_k)

    def _draw(self, weights: Tensor) -> int:
        if self._temperature == 0:  # one token has all the weight, and `multinomial` draws noise for each
            return int(weights.argmax())
        return int(torch.multinomial(weights, 1, generator=self._generator))


class Drafter:
    """Drafts tokens for one sequence's speculative decoding.

    At position i, MTP module j reads module j − 1's hidden state and token i + j.
    """

    def __init__(self, model: Decoder, modules: int) -> None:
        context = model.config.context
        self._model, self._mtp = model, [cast(MTPModule, module) for module in model.mtp][:modules]
        self._caches = [module.block.new_cache(context, undo=n) for n, module in enumerate(self._mtp)]
        # The hidden states that each module reads, by position. The first reads the decoder's.
        self._states = model.head.weight.new_empty(modules, 1, context, model.config.d_model)

    def remember(self, hidden: Float[Tensor, "1 length d_model"], start: int) -> None:
        """Store the decoder's hidden states. Those of rejected drafts are overwritten before any read."""
        if self._mtp:
            self._states[0, :, start : start + hidden.shape[1]] = hidden

    def propose(self, text: list[int], count: int, draw: Draw) -> tuple[list[int], list[Tensor]]:
        """Return `count` draft tokens and their distributions. The decoder must have run on `text[:-1]`."""
        drafts: list[int] = []
        proposals, end = [], len(text) - 1
        for index, (module, cache) in enumerate(zip(self._mtp[:count], self._caches, strict=False)):
            start = cache.length
            ahead = torch.tensor([(text[start:] + drafts)[index + 1 :]], device=self._states.device)
            states, embedded = self._states[index, :, start:end], self._model.embedding(ahead)
            hidden = module(states, embedded, None, cache, token_ids=ahead)
            if index + 1 < len(self._mtp):
                self._states[index + 1, :, start:end] = hidden
            cache.rewind(min(index, end - start))  # it read drafts there, which may yet be rejected
            draft, proposal = draw(self._model.head(module.norm(hidden[0, -1])))
            drafts.append(draft)
            proposals.append(proposal)
        return drafts, proposals


class TokenChooser:
    """Draws the next token of each row from its logits, and keeps the tokens so far.

    Args:
        vocabulary: only token ids below this can be drawn.
        should_stop: called with each step's tokens. If it returns true, they are dropped and decoding stops.
    """

    def __init__(
        self,
        generator: torch.Generator,
        *,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int | None = None,
        vocabulary: int | None = None,
        should_stop: Callable[[Tensor], object] = lambda tokens: False,
    ) -> None:
        self._generator, self._temperature, self._top_p, self._top_k = generator, temperature, top_p, top_k
        self._vocabulary, self._should_stop = vocabulary, should_stop
        self.columns: list[Tensor] = []
        self.has_stopped = False

    def __call__(self, logits: Float[Tensor, "batch vocabulary"]) -> Int64[Tensor, "batch 1"]:
        rows = logits.detach().cpu().float().numpy()[:, : self._vocabulary]
        drawn = [
            draw_token(row, self._generator, self._temperature, self._top_p, self._top_k) for row in rows
        ]
        tokens = torch.tensor(drawn, dtype=torch.int64)[:, None]
        self.has_stopped = bool(self._should_stop(tokens[:, 0]))
        if not self.has_stopped:
            self.columns.append(tokens)
        return tokens.to(logits.device)
