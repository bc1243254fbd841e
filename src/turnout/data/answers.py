"""Finding the tokens of a chat's answers, which are all that fine-tuning learns from."""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from os.path import commonprefix

import numpy as np
from numpy.typing import NDArray

from turnout.data.examples import Chat, called_functions
from turnout.data.tokenizers import NO_TEMPLATE, PretrainedTokenizer

_MARK = "\ue000"  # of Unicode's private use area

Span = tuple[int, int]  # of characters


def chat_tokens(chat: Chat, tokenizer: PretrainedTokenizer) -> tuple[NDArray[np.integer], NDArray[np.bool_]]:
    """Tokenise a chat without the `opening`, and mark the answers' tokens and those that end their turns."""
    has_template = bool(tokenizer.original.chat_template)
    if has_template:
        text = tokenizer.rendered(chat := tokenizer.for_template(chat))
        text, spans = _closed(chat, text, tokenizer), list(_answer_spans(chat, text, tokenizer))
    else:
        warnings.warn(NO_TEMPLATE, stacklevel=1)
        text, spans = chat.as_plain_text(), list(_plain_spans(chat))
    tokens, offsets = tokenizer.encode_with_offsets(text)
    is_answer = np.zeros(len(tokens), bool)
    for start, end in spans:
        is_answer |= (offsets[:, 1] > start) & (offsets[:, 0] < end)
    if not has_template:
        is_last = chat.messages[-1]["role"] == "assistant"
        tokens, is_answer = np.append(tokens, tokenizer.end_of_document), np.append(is_answer, is_last)
    opening = list(tokenizer.opening)
    first = len(opening) if tokens[: len(opening)].tolist() == opening else 0
    return tokens[first:], is_answer[first:]


def _answers(chat: Chat) -> Iterator[int]:
    """Number the assistant's turns. `"weight": 0` leaves one out, as in OpenAI's files."""
    turns = enumerate(chat.messages)
    return (number for number, turn in turns if turn["role"] == "assistant" and turn.get("weight", 1))


def _up_to(chat: Chat, count: int) -> Chat:
    return replace(chat, messages=chat.messages[:count])


def _plain_spans(chat: Chat) -> Iterator[Span]:
    for number in _answers(chat):
        end = len(_up_to(chat, number + 1).as_plain_text())
        yield (
            end - len(replace(chat, messages=[chat.messages[number]]).as_plain_text()) + len("assistant:"),
            end,
        )


def _closed(chat: Chat, text: str, tokenizer: PretrainedTokenizer) -> str:
    """End the last answer with a token on which a model stops. In GLM that is the next turn's first."""
    last = chat.messages[-1]
    if last["role"] != "assistant" or _ends_turn(text, tokenizer):
        return text
    end = None
    with suppress(ValueError):
        end = tokenizer.end_of_turn("tool" if "tool_calls" in last else "user")
    return text + tokenizer.decode([tokenizer.end_of_document if end is None else end])


def _ends_turn(text: str, tokenizer: PretrainedTokenizer) -> bool:
    return text.rstrip().endswith(tokenizer.special_tokens)


def _answer_spans(chat: Chat, text: str, tokenizer: PretrainedTokenizer) -> Iterator[Span]:
    """Find each answer in the chat's rendered `text`, with its last token. Few templates mark them."""
    closed = _closed(chat, text, tokenizer)
    for number in _answers(chat):
        start, end = _by_prefixes(chat, number, text, tokenizer) or _by_marks(chat, number, text, tokenizer)
        if start == end:
            warnings.warn("the chat template leaves some answers out, so they are not learnt", stacklevel=1)
        elif _ends_turn(turn := text[start:end], tokenizer):
            yield start, start + len(turn.rstrip())  # a model never gets to write the white space after it
        else:
            yield start, _after_special_token(closed, end, tokenizer, "tool_calls" in chat.messages[number])


def _by_prefixes(chat: Chat, number: int, text: str, tokenizer: PretrainedTokenizer) -> Span | None:
    """Render the chat without the turn and with it. Some templates refuse that, or rewrite earlier turns."""
    with suppress(ValueError):
        prompt = tokenizer.rendered(_up_to(chat, number), asks_for_answer=True)
        answered = tokenizer.rendered(_up_to(chat, number + 1))
        if text.startswith(answered) and answered.startswith(prompt):
            return len(prompt), len(answered)
    return None


def _by_marks(chat: Chat, number: int, text: str, tokenizer: PretrainedTokenizer) -> Span:
    """Render the chat with marks in place of all that the turn says, and see where the text differs."""
    turns = deepcopy(chat.messages)
    calls = {"tool_calls": turns[number]["tool_calls"]} if "tool_calls" in turns[number] else {}
    turns[number] = {"role": "assistant", "content": _MARK} | calls
    for function in called_functions(turns[number]):
        function["arguments"] = _MARK if isinstance(function.get("arguments"), str) else {_MARK: _MARK}
    marked = tokenizer.rendered(replace(chat, messages=turns))
    start = _shared(text, marked)
    end = len(text) - _shared(text[start:][::-1], marked[start:][::-1])
    if calls and start < end:  # the function's name comes before the first mark
        header = _header_of_answers(tokenizer)
        start = place + len(header) if header and (place := text.rfind(header, 0, start)) >= 0 else start
    return start, end


def _header_of_answers(tokenizer: PretrainedTokenizer) -> str:
    """Return what the template writes before an answer, both when it asks for one and in an earlier turn."""
    question = {"role": "user", "content": "Hello"}
    chat = Chat([question, {"role": "assistant", "content": _MARK}, question], None, "the conversation")
    asked, prompt = (tokenizer.rendered(_up_to(chat, 1), asks_for_answer=asks) for asks in (False, True))
    return prompt[_shared(asked, prompt) : _shared(prompt, tokenizer.rendered(chat))]


def _shared(first: str, second: str) -> int:
    return len(commonprefix([first, second]))  # noqa: RUF071 (these are no paths)


def _after_special_token(text: str, end: int, tokenizer: PretrainedTokenizer, may_skip_text: bool) -> int:
    found = ((text.find(token, end), token) for token in tokenizer.special_tokens)
    place, token = min(((place, token) for place, token in found if place >= 0), default=(end, ""))
    return place + len(token) if may_skip_text or not text[end:place].strip() else end
