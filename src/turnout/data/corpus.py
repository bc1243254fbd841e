"""Tokenised text in memory-mapped files, and its split into training and validation tokens."""

import hashlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from turnout.data import shards, token_cache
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
    def build(
        cls,
        domains: Sequence[Domain],
        tokenizer: Tokenizer,
        scratch: Path | None = None,
        *,
        cache: Path | None = None,
        takes_shards: bool = False,
    ) -> "Corpus":
        """Tokenise the domains into a temporary file in the folder `scratch`. The system removes the file.

        Args:
            cache: a folder that keeps the tokens of large files for later calls.
            takes_shards: read .bin files as tokens. A domain of several is then a `shards.Joined`.
        """
        dtype = np.min_scalar_type(tokenizer.vocabulary - 1)
        found: dict[str, Any] = {}  # each domain's shards, its tokens, or their place in the temporary file
        with tempfile.TemporaryFile(dir=scratch) as file:
            for domain in domains:
                pieces = _encoded(domain, tokenizer, dtype)
                if takes_shards and any(map(shards.is_shard, domain.files)):
                    found[domain.name] = _shards_of(domain, tokenizer)
                elif cache and (entry := token_cache.entry_for(cache, domain, tokenizer)):
                    found[domain.name] = token_cache.cached(entry, pieces).view(dtype)
                else:
                    start = file.tell()
                    file.writelines(pieces)
                    found[domain.name] = slice(start // dtype.itemsize, file.tell() // dtype.itemsize)
            file.flush()
            mapped = np.asarray(np.memmap(file, dtype, mode="r")) if file.tell() else np.empty(0, dtype)
        found = {name: mapped[one] if isinstance(one, slice) else one for name, one in found.items()}
        by_name = {name: _joined(one) if isinstance(one, list) else one for name, one in found.items()}
        return cls(by_name, _fingerprint(found), tokenizer.end_of_document, tokenizer.opening)

    def split(self) -> tuple[list[Tokens], dict[str, Tokens]]:
        """Split each domain into training and validation (the last tenth, plus one token of context)."""
        cuts = {name: len(tokens) - max(1, len(tokens) // 10) for name, tokens in self.domains.items()}
        training = [tokens[: cuts[name]] for name, tokens in self.domains.items()]
        return training, {name: tokens[cuts[name] - 1 :] for name, tokens in self.domains.items()}


def _encoded(domain: Domain, tokenizer: Tokenizer, dtype: np.dtype[Any]) -> Iterator[bytes]:
    is_empty = True
    for document in domain.documents():
        pieces = (tokens for tokens in encoded(document, tokenizer) if len(tokens))
        for number, tokens in enumerate(pieces):
            if number == 0:
                yield np.array([tokenizer.end_of_document], dtype).tobytes()
            yield tokens.astype(dtype).tobytes()
            is_empty = False
    if is_empty:
        raise ValueError(f"{domain.name} holds no text")


def _shards_of(domain: Domain, tokenizer: Tokenizer) -> list[Tokens]:
    if other := next((file for file in domain.files if not shards.is_shard(file)), None):
        raise ValueError(
            f"{domain.name} holds both {shards.SUFFIX} files of tokens and others, such as {other.name}: "
            "name the shards themselves, as in train.bin --validation val.bin"
        )
    return [shards.read_shard(file, tokenizer.vocabulary) for file in domain.files]


def _joined(parts: list[Tokens]) -> Tokens:
    return parts[0] if len(parts) == 1 else cast(Tokens, shards.Joined(parts))


def _fingerprint(domains: dict[str, Tokens | list[Tokens]]) -> str:
    """Hash the tokens, so that a run resumes only on its own text. Of a shard, a sample counts."""
    digest, size = hashlib.sha256(), 0
    for tokens in domains.values():
        for part in tokens if isinstance(tokens, list) else [tokens]:
            digest.update((shards.sample_of(part) if isinstance(tokens, list) else part).data)
            size += part.nbytes
        digest.update(str(size).encode())
    return digest.hexdigest()
