"""Turning tokens into text while they are generated."""

from collections.abc import Sequence

from turnout.data.tokenizers import Tokenizer

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"  # what the first bytes of an unfinished character decode to


class TextStream:
    """Decodes tokens one at a time, and holds a character back until its last byte has come.

    Each token is decoded after those before it, because many tokenizers drop the space before a text's first
    word. `before` holds the tokens that the stream continues.
    """

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = ()) -> None:
        self._decode = tokenizer.decode
        self._start_after(list(before))

    def add(self, token: int) -> str:
        """Return the text that this token completes, which may be none."""
        self._tokens.append(token)
        text = self._decode(self._tokens)
        piece = text.rstrip(_REPLACEMENT)[self._given :]
        self._given += len(piece)
        if piece and not text.endswith(_REPLACEMENT):  # so that a step's cost does not grow with the text
            self._start_after(self._tokens[self._context :])
        return piece

    def rest(self) -> str:
        """Return what is held back when the tokens end."""
        return self._decode(self._tokens)[self._given :]

    def _start_after(self, tokens: list[int]) -> None:
        self._tokens, self._context, self._given = tokens, len(tokens), len(self._decode(tokens))
