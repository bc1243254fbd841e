"""Tokenizers behind one interface: raw bytes, or a Hugging Face tokenizer."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from turnout._validation import Settings
from turnout.data.examples import Chat
from turnout.data.text import Document

END_OF_DOCUMENT = "<|end_of_document|>"
NO_TEMPLATE = 'the model has no chat template, so each turn is read as "role: content"'
_MARK = "TurnoutMark"
# Many chat templates write today's date, and then a run could not resume tomorrow. This macro fixes it.
# transformers passes no function into a template, so the macro formats the date itself.
_DATE_PARTS = {"%-d": "1"} | {f"%{code}": date(2025, 1, 1).strftime(f"%{code}") for code in "aAbBdHImMpSyY"}
_FIXED_DATE = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('{code}', '{value}')" for code, value in _DATE_PARTS.items())
    + " }}{% endmacro %}"
)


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
        self._written_roles = {"user", "assistant"}
        marked = tokenizer("a")["input_ids"]
        first = tokenizer("a", add_special_tokens=False)["input_ids"][0]
        self.opening: Sequence[int] = marked[: marked.index(first)]
        ends = (tokenizer.eos_token_id, tokenizer.bos_token_id, tokenizer.pad_token_id, 0)
        self.end_of_document: int = next(end for end in ends if end is not None and end < vocabulary)

    def encode(self, text: str) -> NDArray[np.integer]:
        return self._checked(self.original(text, add_special_tokens=False, verbose=False)["input_ids"])

    def encode_with_offsets(self, text: str) -> tuple[NDArray[np.integer], NDArray[np.integer]]:
        """Also return the characters at which each token starts and ends, as [tokens, 2]."""
        if not self.original.is_fast:
            raise ValueError(f"the tokenizer of {self._name} cannot say where its tokens lie in a text")
        result = self.original(text, add_special_tokens=False, verbose=False, return_offsets_mapping=True)
        return self._checked(result["input_ids"]), np.array(result["offset_mapping"], int).reshape(-1, 2)

    @cached_property
    def special_tokens(self) -> tuple[str, ...]:
        return tuple(token.content for token in self.original.added_tokens_decoder.values() if token.special)

    def _checked(self, tokens: list[int]) -> NDArray[np.integer]:
        if (highest := max(tokens, default=0)) >= self.vocabulary:
            raise ValueError(
                f"the tokenizer of {self._name} gives token {highest}, but the model has {self.vocabulary}"
            )
        return np.array(tokens, np.uint32)

    def for_template(self, chat: Chat) -> Chat:
        """Give the chat's roles and tool calls the template's form, or raise if it would drop a turn."""
        roles = {turn["role"] for turn in chat.messages}
        if "developer" in roles and "developer" not in str(self.original.chat_template):
            turns = [
                turn | {"role": "system"} if turn["role"] == "developer" else turn for turn in chat.messages
            ]
            chat = replace(chat, messages=turns)
        if any("tool_calls" in turn for turn in chat.messages):
            with suppress(ValueError):  # a few templates take the arguments only as text
                self.rendered(parsed := chat.with_parsed_arguments())
                chat = parsed
        self._check_roles(chat)
        return chat

    def encode_chat(self, chat: Chat) -> NDArray[np.integer]:
        tokens, opening = self.encode(self.rendered(self.for_template(chat))), list(self.opening)
        return tokens[len(opening) :] if tokens[: len(opening)].tolist() == opening else tokens

    def encode_prompt(self, chat: Chat) -> NDArray[np.integer]:
        """Tokenise a chat and the start of the next answer, with today's date. Nothing goes before it."""
        self._check_roles(chat)
        if not len(tokens := self.encode(self.rendered(chat, asks_for_answer=True, is_today=True))):
            raise ValueError(f"{chat.place}: the chat template of {self._name} writes nothing for it")
        return tokens

    def end_of_turn(self, next_role: str | None = None) -> int | None:
        """Find the special token that the chat template puts after an answer. Some configs leave it out."""
        turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _MARK}]
        turns += [{"role": next_role, "content": "Hello"}] if next_role else []
        after = self.rendered(Chat(turns, None, "the conversation")).partition(_MARK)[2]
        first = self.encode(after.lstrip())[:1].tolist()
        added = self.original.added_tokens_decoder
        return next((token for token in first if token in added and added[token].special), None)

    def _check_roles(self, chat: Chat) -> None:
        """Raise if the template would skip one of the chat's roles, as many do without a word."""
        for role in sorted({turn["role"] for turn in chat.messages} - self._written_roles):
            marked = [turn | {"content": _MARK} if turn["role"] == role else turn for turn in chat.messages]
            if _MARK not in self.rendered(replace(chat, messages=marked)):
                raise ValueError(
                    f"{chat.place}: the chat template of {self._name} would drop its {role} turn"
                )
            self._written_roles.add(role)

    def rendered(self, chat: Chat, *, asks_for_answer: bool = False, is_today: bool = False) -> str:
        """Write a chat through the template, by default with a fixed date."""
        try:
            template = self.original.get_chat_template(tools=chat.tools)
            template = _FIXED_DATE + template if "strftime_now" in template and not is_today else template
            return self.original.apply_chat_template(
                chat.messages,
                tools=chat.tools,
                chat_template=template,
                add_generation_prompt=asks_for_answer,
                tokenize=False,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            reason = f"the chat template of {self._name} refuses it: {error}"
            raise ValueError(f"{chat.place}: {reason}") from error

    def decode(self, tokens: Sequence[int]) -> str:
        return self.original.decode(list(tokens), clean_up_tokenization_spaces=False)

    def pieces(self) -> dict[str, int]:
        """Map tokens to ids, without added tokens, of which a chat model often has more than its base."""
        added = self.original.get_added_vocab()
        return {piece: number for piece, number in self.original.get_vocab().items() if piece not in added}


def encoded(document: Document, tokenizer: Tokenizer) -> Iterator[NDArray[np.integer]]:
    """Tokenise a document piece by piece, without the `opening`. A chat goes through the chat template."""
    if not isinstance(document, Chat):
        yield from map(tokenizer.encode, document)
    elif not document.messages:
        return
    elif isinstance(tokenizer, PretrainedTokenizer) and tokenizer.original.chat_template:
        yield tokenizer.encode_chat(document)
    else:
        warnings.warn(NO_TEMPLATE, stacklevel=1)
        yield tokenizer.encode(document.as_plain_text())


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
