"""The first documents of each domain as padded batches. Text is read once, and its tokens wait on disk."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

import numpy as np
from torch import Tensor

from turnout._sizes import shares
from turnout.data.corpus import Tokens
from turnout.data.text import Domain
from turnout.data.tokenizers import Tokenizer, encoded
from turnout.data.windows import consecutive_windows, padded_batch

_BATCH_TOKENS = 2048


@dataclass(frozen=True)
class TokenizedDomain:
    """A domain's first `tokens` tokens, stored in a file. `is_whole` says whether it has no more."""

    name: str
    tokens: int
    is_whole: bool
    file: IO[bytes]
    start: int

    def batches(self, *, can_pad: bool) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield batches of tokens, each with a mask that is True for the real ones."""
        rows: list[Tokens] = []
        longest = 0
        for row in self._windows():
            is_full = (len(rows) + 1) * max(longest, len(row)) > _BATCH_TOKENS
            if rows and (is_full or not (can_pad or len(row) == longest)):
                yield _padded(rows)
                rows, longest = [], 0
            rows.append(row)
            longest = max(longest, len(row))
        yield _padded(rows)

    def _windows(self) -> Iterator[Tokens]:
        self.file.seek(self.start)
        room = self.tokens
        while room:
            window = np.load(self.file)[:room]
            room -= len(window)
            yield window


@contextmanager
def tokenized(
    domains: Sequence[Domain], tokenizer: Tokenizer, context: int, max_tokens: int
) -> Iterator[list[TokenizedDomain]]:
    """Tokenise an equal share of `max_tokens` from each domain. What a short one leaves goes to others."""
    if max_tokens < len(domains):
        raise ValueError(f"--max-tokens must be at least {len(domains)}, one for each domain")
    with tempfile.TemporaryFile() as file:
        starts, sizes = [], []
        for domain in domains:
            starts.append(file.tell())
            sizes.append(0)
            for window in _windows(domain, tokenizer, context):
                np.save(file, np.array(window, np.int32))
                sizes[-1] += len(window)
                if sizes[-1] > max_tokens:
                    break
            if not sizes[-1]:
                raise ValueError(f"{domain.name} holds no text")
        rows = zip(domains, shares(sizes, max_tokens), sizes, starts, strict=True)
        yield [TokenizedDomain(domain.name, n, n == size, file, start) for domain, n, size, start in rows]


def _windows(domain: Domain, tokenizer: Tokenizer, context: int) -> Iterator[Tokens]:
    """Tokenise a domain piece by piece, into windows that never span two documents."""
    opening = tokenizer.opening
    for document in domain.documents():
        waiting: Tokens = np.empty(0, int)
        for piece in encoded(document, tokenizer):
            waiting = np.concatenate([waiting, piece])
            whole, waiting = np.split(waiting, [len(waiting) - len(waiting) % (context - len(opening))])
            yield from consecutive_windows(whole, context, opening)
        yield from consecutive_windows(waiting, context, opening)


def _padded(rows: list[Tokens]) -> tuple[Tensor, Tensor]:
    tokens = padded_batch(rows)
    return tokens.clamp(min=0), tokens >= 0
