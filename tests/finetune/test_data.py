"""Which tokens are learnt, and how they are packed."""

from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.finetune.chats import TEMPLATE, chat_tokenizer, chats, write_rows
from tests.hf.families import VOCABULARY
from turnout.data.packing import PADDING, Examples, ShuffledRows
from turnout.data.text import Domain, find_domains
from turnout.data.tokenizers import PretrainedTokenizer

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
        assert learnt([{"prompt": chat("u a")["messages"], "completion": chat("a b")["messages"]}]) == "b</s>"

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
