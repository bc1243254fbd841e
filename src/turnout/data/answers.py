"""Finding the tokens of a chat's answers, which are all that fine-tuning learns from."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from os.path import commonprefix

import numpy as np
from numpy.typing import NDArray

from turnout.data.examples import Chat
from turnout.data.tokenizers import NO_TEMPLATE, PretrainedTokenizer

_MARK = "\ue000"  # of Unicode's private use area


def chat_tokens(chat: Chat, tokenizer: PretrainedTokenizer) -> tuple[NDArray[np.integer], NDArray[np.bool_]]:
    """Tokenise a chat without the `opening`, and mark the answers' tokens and those that end their turns."""
    has_template = bool(tokenizer.original.chat_template)
    if has_template:
        text = tokenizer.rendered(chat := tokenizer.with_known_roles(chat))
        spans = list(_answer_spans(chat, text, tokenizer))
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


def _plain_spans(chat: Chat) -> Iterator[tuple[int, int]]:
    for number in _answers(chat):
        end = len(_up_to(chat, number + 1).as_plain_text())
        yield (
            end - len(replace(chat, messages=[chat.messages[number]]).as_plain_text()) + len("assistant:"),
            end,
        )


def _answer_spans(chat: Chat, text: str, tokenizer: PretrainedTokenizer) -> Iterator[tuple[int, int]]:
    """Yield each answer's first and last character in the chat's `text`. Few templates mark them."""
    for number in _answers(chat):
        if number:
            prompt = tokenizer.rendered(_up_to(chat, number), asks_for_answer=True)
            answered = tokenizer.rendered(_up_to(chat, number + 1))
            if text.startswith(answered) and answered.startswith(prompt):
                yield len(prompt), _end_of_turn(text, len(prompt), len(answered), tokenizer)
                continue
        # The template writes a turn otherwise once more follow, as by dropping its reasoning.
        turns = list(chat.messages)
        turns[number] = {key: value for key, value in turns[number].items() if key == "tool_calls"}
        turns[number] |= {"role": "assistant", "content": _MARK}
        marked = tokenizer.rendered(replace(chat, messages=turns))
        start = len(commonprefix([text, marked]))  # noqa: RUF071 (these are no paths)
        end = len(text) - len(commonprefix([text[start:][::-1], marked[start:][::-1]]))  # noqa: RUF071
        yield start, _after_special_token(text, end, tokenizer, "tool_calls" in turns[number])


def _end_of_turn(text: str, start: int, end: int, tokenizer: PretrainedTokenizer) -> int:
    """Leave out the white space after the turn's last token, which a model never gets to write."""
    turn = text[start:end].rstrip()
    return start + len(turn) if turn.endswith(tokenizer.special_tokens) else end


def _after_special_token(text: str, end: int, tokenizer: PretrainedTokenizer, may_skip_text: bool) -> int:
    found = ((text.find(token, end), token) for token in tokenizer.special_tokens)
    place, token = min(((place, token) for place, token in found if place >= 0), default=(end, ""))
    return place + len(token) if may_skip_text or not text[end:place].strip() else end
