"""Tokenised text in a memory-mapped file, and its split into training and validation tokens."""

import hashlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from turnout.data.text import Domain
from turnout.data.tokenizers import Tokenizer, encoded

Tokens = NDArray[np.integer]


@dataclass(frozen=True)
class Corpus:
    """Each domain's tokens. The end-of-document token precedes every document, so all text is predicted."""

    domains: dict[str, Tokens]
    fingerprint: str
    end_of_document: int | None = None
    opening: Sequence[int] = ()

    @classmethod
    def build(cls, domains: Sequence[Domain], tokenizer: Tokenizer, scratch: Path | None = None) -> "Corpus":
        """Tokenise the domains into a temporary file in the folder `scratch`. The system removes the file."""
        dtype = np.min_scalar_type(tokenizer.vocabulary - 1)
        digest, spans = hashlib.sha256(), {}
        with tempfile.TemporaryFile(dir=scratch) as file:
            for domain in domains:
                start = file.tell()
                for tokens in _encoded(domain, tokenizer):
                    data = tokens.astype(dtype).tobytes()
                    file.write(data)
                    digest.update(data)
                if file.tell() == start:
                    raise ValueError(f"{domain.name} holds no text")
                digest.update(str(file.tell()).encode())
                spans[domain.name] = slice(start // dtype.itemsize, file.tell() // dtype.itemsize)
            file.flush()
            mapped = np.asarray(np.memmap(file, dtype, mode="r"))
        by_name = {name: mapped[span] for name, span in spans.items()}
        return cls(by_name, digest.hexdigest(), tokenizer.end_of_document, tokenizer.opening)

    def split(self) -> tuple[list[Tokens], dict[str, Tokens]]:
        """Split each domain into training and validation (the last tenth, plus one token of context)."""
        cuts = {name: len(tokens) - max(1, len(tokens) // 10) for name, tokens in self.domains.items()}
        training = [tokens[: cuts[name]] for name, tokens in self.domains.items()]
        return training, {name: tokens[cuts[name] - 1 :] for name, tokens in self.domains.items()}


def _encoded(domain: Domain, tokenizer: Tokenizer) -> Iterator[Tokens]:
    for document in domain.documents():
        pieces = (tokens for tokens in encoded(document, tokenizer) if len(tokens))
        for number, tokens in enumerate(pieces):
            if number == 0:
                yield np.array([tokenizer.end_of_document])
            yield tokens
