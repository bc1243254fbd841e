"""The tokenizer that `turnout.load_tokenizer` returns."""

import operator
from collections.abc import Iterable
from typing import SupportsIndex

from turnout.data.tokenizers import Tokenizer


class ListTokenizer:
    """Encodes to lists of ints. The uint8 and uint32 arrays used inside would overflow in users' code."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.opening, self.end_of_document = list(tokenizer.opening), tokenizer.end_of_document

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text).tolist()

    def decode(self, tokens: Iterable[SupportsIndex]) -> str:
        return self._tokenizer.decode([operator.index(token) for token in tokens])
