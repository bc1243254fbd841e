"""Which tokens are learnt, and how they are packed."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.finetune.chats import TEMPLATE, chat_tokenizer, chats, write_rows
from tests.hf.families import VOCABULARY
from turnout.data.answers import chat_tokens
from turnout.data.examples import example_in
from turnout.data.packing import PADDING, Examples, ShuffledRows
from turnout.data.text import Domain, find_domains, uri_of
from turnout.data.tokenizers import PretrainedTokenizer
from turnout.finetune.data import Data
from turnout.finetune.recipe import Recipe

DROPS_REASONING = TEMPLATE.replace("m.content", "m.content if loop.last else m.content.split('|')[-1]")


def learnt(rows, template=TEMPLATE, context=200):
    write_rows("rows.jsonl", rows)
    tokenizer = PretrainedTokenizer(chat_tokenizer(template), VOCABULARY, "base")
    sequences = Examples.read(find_domains([Path("rows.jsonl")]), tokenizer).sequences(context)
    targets = torch.cat([sequences.tensor(number)[2] for number in range(len(sequences.spans))])
    return tokenizer.original.decode(targets[targets >= 0])


def chat(*turns):
    roles = {"s": "system", "u": "user", "a": "assistant"}
    return {"messages": [{"role": roles[turn[0]], "content": turn[2:]} for turn in turns]}


@pytest.mark.usefixtures("workspace")
class TestTargets:
    @pytest.mark.parametrize("context", [200, 5])
    def test_only_answers_and_their_ends_are_learnt(self, context):
        rows = [chat("s be brief", "u hi", "a hi", "u né?", "a né!", "u bye"), chat("u x", "a y")]
        assert learnt(rows, context=context) == "hi</s>né!</s>y</s>"

    def test_a_template_that_rewrites_earlier_turns(self):
        rows = [chat("u a", "a think|b", "u c", "a more|d")]
        assert learnt(rows, DROPS_REASONING) == "b</s>more|d</s>"

    def test_an_answer_of_weight_zero_is_left_out(self):
        (row := chat("u a", "a bad", "u no", "a good"))["messages"][1]["weight"] = 0
        assert learnt([row]) == "good</s>"

    def test_a_prompt_and_its_completion(self):
        prompt, completion = chat("u x", "a an example", "u a"), chat("a b")
        assert learnt([{"prompt": prompt["messages"], "completion": completion["messages"]}]) == "b</s>"

    def test_a_template_that_never_ends_a_turn(self):
        template = "{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}"
        assert (
            learnt([chat("u a", "a b")], template + "{{ 'assistant:' if add_generation_prompt }}")
            == "b\n</s>"
        )

    def test_without_a_template(self):
        with pytest.warns(UserWarning, match="template"):
            assert learnt([chat("u a", "a b")], None).split() == ["b</s>"]

    def test_plain_text_is_learnt_whole(self):
        assert learnt([{"text": "one"}, {"text": "three"}], context=3) == "ne</s>hree</s>"

    def test_chats_without_answers_are_refused(self):
        with pytest.raises(ValueError, match="no chat with an answer"):
            learnt([chat("u a")])


@settings(max_examples=30)
@given(lengths=st.lists(st.integers(1, 40), min_size=1, max_size=12), context=st.integers(2, 30))
def test_an_epoch_has_every_target_once(lengths, context):
    tokenizer = PretrainedTokenizer(chat_tokenizer(), VOCABULARY, "base")
    texts = [[chr(97 + number) * length] for number, length in enumerate(lengths)]
    examples = Examples.read([Domain("texts", lambda: iter(texts))], tokenizer)
    rows = examples.sequences(context).rows(packed=True)
    tokens, positions, targets = ShuffledRows(rows, seed=1).batch(len(rows), len(rows)).unbind(1)
    assert tokens.shape[1] <= context
    expected = "".join(text[0][1:] for text in texts)
    assert sorted(tokenizer.original.decode(targets[targets >= 0], skip_special_tokens=True)) == sorted(
        expected
    )
    assert (targets[tokens == PADDING] < 0).all()
    assert (positions[:, 1:][tokens.diff() != 0] == 0).all()  # another document starts again


def test_a_chat_is_never_in_both_parts(workspace):
    write_rows("rows.jsonl", chats(range(30)))
    tokenizer = PretrainedTokenizer(chat_tokenizer(), VOCABULARY, "base")
    sequences = Examples.read(find_domains([Path("rows.jsonl")]), tokenizer).sequences(8)
    training, held_out = ({*part.spans[:, 0]} for part in sequences.split(0.1, 10_000))
    assert (len(training), len(held_out), training & held_out) == (27, 3, set())


def test_an_answer_in_a_long_chat_sees_what_preceded_it(workspace):
    write_rows("rows.jsonl", [chat("u " + "x" * 15 + "question", "a yes", "u " + "y" * 40, "a " + "z" * 30)])
    tokenizer = PretrainedTokenizer(chat_tokenizer(), VOCABULARY, "base")
    sequences = Examples.read(find_domains([Path("rows.jsonl")]), tokenizer).sequences(24)
    pieces = [sequences.tensor(number) for number in range(len(sequences.spans))]
    assert "question</s>\n<s>a:yes" in tokenizer.decode(pieces[0][0])
    assert all(piece.shape[1] == 24 and (piece[2, :11] < 0).all() for piece in pieces)


def test_a_row_with_a_text_too_is_read_as_its_chat(workspace):
    write_rows("rows.jsonl", [{"instruction": "a", "output": "b", "text": "a b"}])
    for field, is_chat in ((None, True), ("text", False)):
        tokenizer = PretrainedTokenizer(chat_tokenizer(), VOCABULARY, "base")
        data = Data.read(
            [Path("rows.jsonl")],
            Recipe(text_field=field, validation=uri_of(Path("prose.txt"))),
            tokenizer,
            None,
            workspace,
        )
        assert data.training.examples.is_chat.tolist() == [is_chat]


# The templates that TRL ships: their special tokens, and those on which an answer and a tool call stop.
PUBLISHED = {
    "glm4moe": ("<|user|> <|assistant|> <|system|> <|observation|>", "<|user|>", "<|observation|>"),
    "gptoss": ("<|start|> <|end|> <|message|> <|channel|> <|call|> <|return|>", "<|return|>", "<|call|>"),
    "qwen3": ("<|im_start|> <|im_end|>", "<|im_end|>", "<|im_end|>"),
    "qwen3_5_think": ("<|im_start|> <|im_end|>", "<|im_end|>", "<|im_end|>"),
    "llama3_1": ("<|start_header_id|> <|end_header_id|> <|eot_id|>", "<|eot_id|>", "<|eot_id|>"),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_templates_teach_answers_tool_calls_and_when_to_stop(name):
    specials, end_of_answer, end_of_call = PUBLISHED[name]
    file = Path(find_spec("trl").origin).with_name("chat_templates") / f"{name}.jinja"
    (original := chat_tokenizer(file.read_text(encoding="utf-8"))).add_tokens(
        specials.split(), special_tokens=True
    )
    tokenizer = PretrainedTokenizer(original, 1000, name)
    row = chat("s SYSTEM", "a WELCOME", "u QUESTION", "a LOOKING", "u RESULT", "a FINAL")
    call = {"type": "function", "function": {"name": "timetable", "arguments": '{"town": "Leeds"}'}}
    row["messages"][3]["tool_calls"], row["messages"][4]["role"] = [call], "tool"

    def answers(turns):
        tokens, is_answer = chat_tokens(example_in({"messages": turns}, "row"), tokenizer)
        return tokenizer.decode(tokens[is_answer])

    text = answers(row["messages"])
    assert re.search(f"WELCOME.*timetable.*town.*Leeds.*{re.escape(end_of_call)}.*FINAL", text, re.DOTALL)
    assert text.endswith("FINAL" + end_of_answer)
    assert not re.search(r"SYSTEM|QUESTION|RESULT|\\", text)
    assert answers(row["messages"][:4]).endswith(end_of_call)
