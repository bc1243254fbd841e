"""Keeps tokenised files on disk, so that a sweep of runs tokenises them once."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from turnout._files import replacing
from turnout._version import __version__
from turnout.data.shards import mapped_bytes
from turnout.data.text import Domain
from turnout.data.tokenizers import PretrainedTokenizer, Tokenizer

_FEWEST_BYTES = 1 << 20  # a smaller text is tokenised in about a second
_LENGTH_BYTES = 8


def entry_for(folder: Path, domain: Domain, tokenizer: Tokenizer) -> Path | None:
    """Name the file for this domain's tokens, or return None if they should not be kept.

    The name covers the tokenizer, how the files are read, and each one's path, size and times of change.
    """
    if not (definition := _definition(tokenizer)) or not all(map(Path.is_file, domain.files)):
        return None
    files = [(str(file.resolve()), file.stat()) for file in domain.files]
    if sum(status.st_size for _, status in files) < _FEWEST_BYTES:
        return None
    stamps = [(name, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for name, status in files]
    key = (__version__, definition, tokenizer.vocabulary, tokenizer.end_of_document, domain.reading, stamps)
    return folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()}.tokens"


def _definition(tokenizer: Tokenizer) -> str | None:
    """Describe all that decides the tokens. Bytes need no cache, and give None."""
    if not isinstance(tokenizer, PretrainedTokenizer):
        return tokenizer.saved.definition if tokenizer.saved else None
    original = tokenizer.original
    return f"{original.backend_tokenizer.to_str()}{original.chat_template}" if original.is_fast else None


def cached(path: Path, pieces: Iterable[bytes]) -> NDArray[np.uint8]:
    """Map an entry's bytes. Write it first, unless it ends with its own length, as a whole one does."""
    data = mapped_bytes(path) if path.exists() else np.empty(0, np.uint8)
    if data[-_LENGTH_BYTES:].tobytes() != max(len(data) - _LENGTH_BYTES, 0).to_bytes(_LENGTH_BYTES):
        with replacing(path) as draft, draft.open("wb") as file:
            file.writelines(pieces)
            file.write(file.tell().to_bytes(_LENGTH_BYTES))
        data = mapped_bytes(path)
    return data[:-_LENGTH_BYTES]
