"""A conversation's prompts, and its answers as a stream of text."""

from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from tests.hf.families import VOCABULARY, byte_tokenizer
from turnout.data.conversation import Conversation
from turnout.data.streaming import TextStream
from turnout.data.tokenizers import ByteTokenizer, PretrainedTokenizer


def sentencepiece():
    """As Mixtral's: it drops a text's first space, and spells unknown characters in bytes."""
    pieces = ["▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    numbers = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(numbers, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    return PretrainedTokenizer(PreTrainedTokenizerFast(tokenizer_object=tokenizer), len(pieces), "pieces")


def streamed(tokenizer, tokens, before=()):
    stream = TextStream(tokenizer, before)
    return "".join(map(stream.add, tokens)) + stream.rest()


@pytest.mark.parametrize("tokenizer", [ByteTokenizer(), sentencepiece()], ids=["bytes", "sentencepiece"])
@given(prompt=st.text("ab é", max_size=3), text=st.text("ab é🚂\n\ufffd"))
def test_a_stream_continues_its_prompt(tokenizer, prompt, text):
    before, tokens = tokenizer.encode(prompt).tolist(), tokenizer.encode(prompt + text).tolist()
    if tokens[: len(before)] == before:
        assert streamed(tokenizer, tokens[len(before) :], before) == text


@given(st.lists(st.sampled_from([*"aé🚂".encode(), 0xFF])))
def test_broken_characters_are_replaced_as_in_the_whole_text(tokens):
    assert streamed(ByteTokenizer(), tokens) == bytes(tokens).decode(errors="replace")


def conversation_with(template):
    original = byte_tokenizer()
    original.chat_template = template
    return Conversation(PretrainedTokenizer(original, VOCABULARY, "model"), "model"), original.decode


def test_a_prompt_has_the_date_of_today():
    conversation, decode = conversation_with("{{ strftime_now('%Y-%m-%d') }}")
    assert str(date.today()) <= decode(conversation.prompt_for("Hi")) <= str(date.today())


@pytest.mark.parametrize(("after", "token"), [("</s>\n", 3), (" </s>", 3), ("\nUser:", None), ("", None)])
def test_only_a_special_token_ends_a_turn(after, token):
    conversation, _ = conversation_with(
        "{% for turn in messages %}{{ turn.content }}" + after + "{% endfor %}"
    )
    assert conversation.end_of_turn == token


def test_reasoning_in_channels_is_not_sent_back():
    conversation, decode = conversation_with(
        "{# <|channel|>final<|message|> #}{{ messages[-2:][0].content }}"
    )
    final = "<|start|>assistant<|channel|>final<|message|>Yes."
    conversation.add("Hi", f"<|channel|>analysis<|message|>Hm.<|end|>{final}")
    assert decode(conversation.prompt_for("And?")) == "Yes."
