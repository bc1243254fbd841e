"""The text for compressing a model: calibration windows, tokens for distillation, and held-out windows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from torch import Tensor

from turnout._sizes import shares
from turnout.data.corpus import Corpus, Tokens
from turnout.data.text import Domain
from turnout.data.tokenizers import Tokenizer
from turnout.data.windows import consecutive_windows, padded_batch

_BATCH_TOKENS, _SHORTEST_SHARE = 512, 128
_FEWEST_TOKENS = 4  # two windows, with something to predict in each


@dataclass(frozen=True)
class CalibrationText:
    """Tokens for compression. `calibration` (at least two) and `held_out` are batches without padding.

    Attributes:
        domains: the name of each held-out batch's domain.
    """

    calibration: list[Tensor]
    held_out: list[Tensor]
    training: list[Tokens]
    opening: Sequence[int] = ()
    domains: Sequence[str] = ()

    @classmethod
    def read(
        cls,
        domains: Sequence[Domain],
        held_out: Sequence[Domain],
        tokenizer: Tokenizer,
        scratch: Path,
        *,
        context: int,
        max_tokens: int,
        eval_tokens: int,
    ) -> "CalibrationText":
        """Tokenise an equal share of each domain's start. Without `held_out`, hold out its last tenth."""
        corpus = Corpus.build(domains, tokenizer, scratch)
        if held_out:
            training = list(corpus.domains.values())
            others = Corpus.build(held_out, tokenizer, scratch).domains
        else:
            training, others = corpus.split()
        # The first token of each is the end of a document, or the last of the training text.
        calibration = list(_starts(dict(zip(corpus.domains, training, strict=True)), max_tokens).values())
        measured = _starts(others, eval_tokens)
        for name, parts in (("calibrate", calibration), ("measure", measured.values())):
            if (longest := max(map(len, parts))) < _FEWEST_TOKENS:
                reason = f"it leaves {longest} tokens to {name} on, and that needs {_FEWEST_TOKENS}"
                raise ValueError(f"the text is too short: {reason}")
        opening = list(tokenizer.opening)
        half = sum(map(len, calibration)) // 2
        size = min(context, len(opening) + max(map(len, calibration)) // 2) if half < context else context
        batches = _batches(calibration, opening, size, min(_BATCH_TOKENS, half))
        named = [
            (name, batch)
            for name, part in measured.items()
            for batch in _batches([part], opening, context, _BATCH_TOKENS)
        ]
        return cls(batches, [batch for _, batch in named], training, opening, [name for name, _ in named])


def _starts(domains: Mapping[str, Tokens], count: int) -> dict[str, Tokens]:
    """Take `count` tokens from the domains' starts, skipping domains evenly if shares would be too short."""
    names, parts = list(domains), [tokens[1:] for tokens in domains.values()]
    while len(parts) > 2 and count < _SHORTEST_SHARE * len(parts) and sum(map(len, parts[::2])) >= count:
        names, parts = names[::2], parts[::2]
    sizes = shares(list(map(len, parts)), count)
    return {name: part[:size] for name, part, size in zip(names, parts, sizes, strict=True)}


def _batches(parts: list[Tokens], opening: list[int], context: int, batch_tokens: int) -> list[Tensor]:
    windows = (window for part in parts for window in consecutive_windows(part, context, opening))
    return [
        batch
        for length, alike in groupby(windows, len)
        if length > 1
        for batch in padded_batch(alike).split(max(1, batch_tokens // length))
    ]
