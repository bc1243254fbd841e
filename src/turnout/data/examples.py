"""What a data set's row holds: a text, or a chat in one of the usual schemas."""

import json
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

Message = dict[str, Any]
_TURN_LISTS = ("messages", "conversations", "conversation")
_PAIRED = ("prompt", "completion", "instruction", "output")
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    # ShareGPT's names, and OpenAI's earlier one for a tool.
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "ipython"), "tool"),
    "human": "user",
}


@dataclass(frozen=True)
class Chat:
    """A conversation as chat templates take it. `place` names its file and row, for errors."""

    messages: list[Message]
    tools: list[Any] | None
    place: str

    def as_plain_text(self) -> str:
        """Write each turn after its role, for a model that has no chat template."""
        turns = (
            f"{turn['role']}: {turn['content']}"
            + (json.dumps(turn["tool_calls"]) if "tool_calls" in turn else "")
            for turn in self.messages
        )
        return "\n\n".join(turns)

    def with_parsed_arguments(self) -> "Chat":
        """Parse the arguments of tool calls, which OpenAI's files hold as JSON text."""
        messages = deepcopy(self.messages)
        for function in (function for turn in messages for function in called_functions(turn)):
            with suppress(KeyError, TypeError, ValueError):  # what is no JSON text stays as it is
                function["arguments"] = json.loads(function["arguments"])
        return replace(self, messages=messages)


def called_functions(turn: Message) -> list[dict[str, Any]]:
    """List the name and arguments of each of a turn's tool calls."""
    calls = turn.get("tool_calls")
    found = (call.get("function", call) for call in calls if isinstance(call, dict)) if calls else ()
    return [function for function in found if isinstance(function, dict)]


def example_in(row: Any, place: str, field: str | None = None, *, prefers_chat: bool = False) -> str | Chat:
    """Find the text or the chat in a row, in `field` if one is named. An error names `place`."""
    try:
        if not isinstance(row, dict):
            raise ValueError('it is not an object like {"text": "..."}')
        # Parquet gives every row every column, with null where it has no value.
        present = {key: value for key, value in row.items() if value is not None}
        may_be_chat = field is None and (prefers_chat or "text" not in present)
        if may_be_chat and (turns := _turns(present)) is not None:
            return _chat(turns, present, place)
        match present.get(field := field or "text"):
            case str(text):
                return text
            case [dict(), *_] as turns:
                return _chat(turns, present, place)
            case _ if field in row:
                raise ValueError(f"its {field!r} is {json.dumps(row[field], default=str):.40}, and not text")
        if nulls := [name for name in (*_TURN_LISTS, *_PAIRED) if name in row and name not in present]:
            raise ValueError(f"its {nulls[0]!r} is null")
        fields = ", ".join(map(repr, row)) or "none"
        raise ValueError(
            f"it has no {field!r} and no chat. Pass --text-field with one of its fields: {fields:.200}"
        )
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from error


def is_example(row: Any, field: str | None) -> bool:
    """Whether a row has the fields of a data set's, even if their values cannot be read."""
    if not isinstance(row, dict):
        return False
    has_turns = any(isinstance(row.get(name), list) for name in _TURN_LISTS)
    has_pair = row.keys() >= {"prompt", "completion"} or row.keys() >= {"instruction", "output"}
    return has_turns or has_pair or field in row or not isinstance(row.get("text", {}), dict)


def _turns(row: Mapping[str, Any]) -> Any:
    if name := next((name for name in _TURN_LISTS if name in row), None):
        return row[name]
    match row:
        case {"prompt": prompt, "completion": completion}:
            return [*map(_not_learnt, _as_turns("user", prompt)), *_as_turns("assistant", completion)]
        case {"instruction": instruction, "output": output}:  # Alpaca
            request = [instruction, row.get("input", "")]
            if not all(isinstance(part, str) for part in request):
                raise ValueError("its 'instruction' or 'input' is not text")
            earlier = [turn for pair in row.get("history") or () for turn in _exchange(pair)]
            return [*earlier, *_exchange(["\n\n".join(filter(None, request)), output])]
    return None


def _as_turns(role: str, value: Any) -> list[Any]:
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def _not_learnt(turn: Any) -> Any:
    return turn | {"weight": 0} if isinstance(turn, dict) else turn


def _exchange(pair: Any) -> list[Message]:
    if not isinstance(pair, list) or len(pair) != 2:
        raise ValueError("its 'history' is not a list of [request, answer] pairs")
    return [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]


def _chat(turns: Any, row: Mapping[str, Any], place: str) -> Chat:
    if not isinstance(turns, list):
        raise ValueError('its chat is not a list of messages like {"role": "user", "content": "..."}')
    messages = [_message(turn) for turn in turns]
    if row.get("system") and messages and messages[0]["role"] != "system":
        messages.insert(0, _message({"role": "system", "content": row["system"]}))
    tools = row.get("tools") or None
    return Chat(
        _as_json(messages), (json.loads(tools) if isinstance(tools, str) else _as_json(tools)) or None, place
    )


def _as_json(value: Any) -> Any:
    """Convert the decimals and dates that readers give into values that a template can print as JSON."""
    return json.loads(
        json.dumps(value, default=lambda part: float(part) if isinstance(part, Decimal) else str(part))
    )


def _message(turn: Any) -> Message:
    if not isinstance(turn, dict):
        raise ValueError('a turn is not a message like {"role": "user", "content": "..."}')
    message = {key: value for key, value in turn.items() if value is not None}
    role, content = (
        message.pop(ours, message.pop(theirs, None))
        for ours, theirs in (("role", "from"), ("content", "value"))
    )
    # A chat template may skip a role that it does not know, without a word.
    if not isinstance(role, str) or role.lower() not in _ROLES:
        raise ValueError(f"a turn has the role {role!r}, and not system, user, assistant or tool")
    if not message.get("tool_calls"):
        message.pop("tool_calls", None)
    return message | {"role": _ROLES[role.lower()], "content": _text_of(content, "tool_calls" in message)}


def _text_of(content: Any, calls_tools: bool) -> str:
    if isinstance(content, str):
        return content
    if content is None and calls_tools:
        return ""
    if not isinstance(content, list):
        raise ValueError(f"a turn's content is {json.dumps(content, default=str):.40}, and not text")
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("a turn holds an image or another part that is not text")
    return "".join(part["text"] for part in content)
