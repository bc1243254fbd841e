"""A conversation with a chat model, written as tokens by the model's chat template."""

from typing import TypeGuard

from turnout.data.examples import Chat, Message
from turnout.data.tokenizers import PretrainedTokenizer, Tokenizer

# gpt-oss writes its reasoning and its answer into channels. Its template takes only the answer back.
_CHANNEL, _FINAL_CHANNEL = "<|channel|>", "<|channel|>final<|message|>"


def has_chat_template(tokenizer: Tokenizer) -> TypeGuard[PretrainedTokenizer]:
    return isinstance(tokenizer, PretrainedTokenizer) and bool(tokenizer.original.chat_template)


class Conversation:
    """The turns so far, after an optional system prompt. It raises at once if the model cannot chat.

    Attributes:
        end_of_turn: the special token with which the template ends an answer, if there is one.
    """

    def __init__(self, tokenizer: Tokenizer, name: str, system: str | None = None) -> None:
        if not has_chat_template(tokenizer):
            raise ValueError(
                f"{name} has no chat template: it can continue a text, in `turnout generate` without --chat"
            )
        self._tokenizer = tokenizer
        self._opening: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[Message] = []
        self.prompt_for("Hello")
        self.end_of_turn = tokenizer.end_of_turn()

    def __len__(self) -> int:
        return len(self._turns)

    def prompt_for(self, message: str) -> list[int]:
        """Write the turns so far, the user's new message, and the start of the answer."""
        messages = [*self._opening, *self._turns, {"role": "user", "content": message}]
        return self._tokenizer.encode_prompt(Chat(messages, None, "the conversation")).tolist()

    def add(self, message: str, answer: str) -> None:
        if _CHANNEL in answer and _FINAL_CHANNEL in str(self._tokenizer.original.chat_template):
            answer = answer.partition(_FINAL_CHANNEL)[2].partition(_CHANNEL)[0]
        self._turns += [{"role": "user", "content": message}, {"role": "assistant", "content": answer}]

    def clear(self) -> None:
        """Forget all but the system prompt."""
        self._turns.clear()
