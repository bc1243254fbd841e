"""Tokenizers behind one interface: raw bytes, or a Hugging Face tokenizer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from turnout._validation import Settings

END_OF_DOCUMENT = "<|end_of_document|>"


class SavedTokenizer(Settings):
    definition: str  # the contents of a tokenizer.json
    end_of_document: int


class Tokenizer(Protocol):
    """Converts text to token ids and back. `opening` holds the tokens, such as BOS, that start a sequence."""

    opening: Sequence[int]
    vocabulary: int
    end_of_document: int
    saved: SavedTokenizer | None

    def encode(self, text: str) -> NDArray[np.integer]: ...

    def decode(self, tokens: Sequence[int]) -> str: ...

    def pieces(self) -> dict[str, int]:
        """Map each token to its id. Distillation needs the teacher's and the student's maps to be equal."""


class ByteTokenizer:
    vocabulary, end_of_document = 257, 256
    opening: Sequence[int] = ()
    saved: SavedTokenizer | None = None

    def encode(self, text: str) -> NDArray[np.integer]:
        return np.frombuffer(text.encode(), np.uint8)

    def decode(self, tokens: Sequence[int]) -> str:
        marker = END_OF_DOCUMENT.encode()
        pieces = (marker if token == self.end_of_document else bytes([token]) for token in tokens)
        return b"".join(pieces).decode(errors="replace")

    def pieces(self) -> dict[str, int]:
        return {}


class HuggingFaceTokenizer:
    opening: Sequence[int] = ()

    def __init__(self, saved: SavedTokenizer) -> None:
        import tokenizers

        self._tokenizer = tokenizers.Tokenizer.from_str(saved.definition)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = True  # text that spells a special token stays text
        self.saved: SavedTokenizer | None = saved
        self.end_of_document = saved.end_of_document
        self.vocabulary: int = max(saved.end_of_document, *self._tokenizer.get_vocab().values()) + 1

    def encode(self, text: str) -> NDArray[np.integer]:
        return np.array(self._tokenizer.encode(text, add_special_tokens=False).ids, np.uint32)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens), skip_special_tokens=False)

    def pieces(self) -> dict[str, int]:
        return self._tokenizer.get_vocab(with_added_tokens=False)


class PretrainedTokenizer:
    """A transformers model's tokenizer. Special tokens written in the text, as in a chat, get their ids."""

    saved: SavedTokenizer | None = None  # transformers saves it

    def __init__(self, tokenizer: Any, vocabulary: int, name: str) -> None:
        self.original, self.vocabulary, self._name = tokenizer, vocabulary, name
        marked = tokenizer("a")["input_ids"]
        first = tokenizer("a", add_special_tokens=False)["input_ids"][0]
        self.opening: Sequence[int] = marked[: marked.index(first)]
        ends = (tokenizer.eos_token_id, tokenizer.bos_token_id, tokenizer.pad_token_id, 0)
        self.end_of_document: int = next(end for end in ends if end is not None and end < vocabulary)

    def encode(self, text: str) -> NDArray[np.integer]:
        tokens = self.original(text, add_special_tokens=False, verbose=False)["input_ids"]
        if (highest := max(tokens, default=0)) >= self.vocabulary:
            raise ValueError(
                f"the tokenizer of {self._name} gives token {highest}, but the model has {self.vocabulary}"
            )
        return np.array(tokens, np.uint32)

    def decode(self, tokens: Sequence[int]) -> str:
        return self.original.decode(list(tokens), clean_up_tokenization_spaces=False)

    def pieces(self) -> dict[str, int]:
        """Map tokens to ids, without added tokens, of which a chat model often has more than its base."""
        added = self.original.get_added_vocab()
        return {piece: number for piece, number in self.original.get_vocab().items() if piece not in added}


def restore_tokenizer(saved: SavedTokenizer | None) -> Tokenizer:
    return ByteTokenizer() if saved is None else HuggingFaceTokenizer(saved)


def tokenizer_named(name: str, trust_remote_code: bool = False) -> Tokenizer:
    """Load a tokenizer from "bytes", a Hugging Face name or folder, or the path of a tokenizer.json."""
    if name == "bytes":
        return ByteTokenizer()
    if name.endswith(".json") and not Path(name).is_file():
        raise FileNotFoundError(f"the tokenizer {name} does not exist")
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    loaded: Any
    try:
        if Path(name).is_file():
            loaded = PreTrainedTokenizerFast(tokenizer_file=name)
        else:
            loaded = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
        definition = loaded.backend_tokenizer.to_str()
    except Exception as error:  # the tokenizers library raises bare Exceptions
        raise ValueError(f"cannot load the tokenizer {name!r}: {error}") from error
    # A tokenizer that has no token for the end of a document gets a new one.
    end = loaded.eos_token_id if loaded.eos_token_id is not None else max(loaded.get_vocab().values()) + 1
    return HuggingFaceTokenizer(SavedTokenizer(definition=definition, end_of_document=end))
