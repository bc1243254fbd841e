"""The tokenizer that `turnout.load_tokenizer` returns."""

import operator
from collections.abc import Iterable
from typing import SupportsIndex

from turnout.data.tokenizers import Tokenizer


class ListTokenizer:
    """A tokenizer that returns lists of ints, as uint8 or uint32 arrays would overflow in users' code."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.opening, self.end_of_document = list(tokenizer.opening), tokenizer.end_of_document

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text).tolist()

    def decode(self, tokens: Iterable[SupportsIndex]) -> str:
        return self._tokenizer.decode([operator.index(token) for token in tokens])
