"""`chat` and `generate --chat`. A tiny model runs, and where the words matter a script picks its tokens."""

import io
import json
import re
import signal
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from tests.hf.families import byte_tokenizer, tiny_model
from tests.runs import error_of, json_of, train, turnout
from turnout.hf.decoding import Decoding

TEMPLATE = (
    "{% for turn in messages %}{{ turn.role[0] }}:{{ turn.content }}<s>{% endfor %}"
    "{{ 'a:' if add_generation_prompt }}"
)
END, CONTEXT = "<s>", 64  # only the template says that this token ends a turn
TOKENIZER = byte_tokenizer()
TOKENIZER.add_special_tokens({"bos_token": END})


def save_chat_model(folder, template=TEMPLATE):
    model = tiny_model("granitemoe", max_position_embeddings=CONTEXT, initializer_range=0.3)
    model.save_pretrained(folder)
    TOKENIZER.chat_template = template
    TOKENIZER.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def prompts(monkeypatch):
    """The text of each prompt that reaches the model."""
    seen, generate = [], Decoding.generate

    def noting(self, tokens, *rest):
        seen.append(TOKENIZER.decode(tokens[0]))
        generate(self, tokens, *rest)

    monkeypatch.setattr(Decoding, "generate", noting)
    return seen


@pytest.fixture
def script(monkeypatch):
    """Make the model write these texts, and call the functions between them. Gives each step's logits."""

    def follow(*parts):
        def tokens():
            for part in parts:
                if callable(part):
                    part()
                else:
                    yield from TOKENIZER.encode(part)

        logits, remaining = [], tokens()

        def draw(row, *_):
            logits.append(torch.tensor(row))
            return next(remaining)

        monkeypatch.setattr("turnout.model.generate.draw_token", draw)
        return logits

    return follow


@pytest.fixture
def chat(model, monkeypatch, capsys):
    """Pipe bytes or text into `turnout chat`, or give it a terminal. Gives both outputs."""

    def run(given, *flags, status=0):
        given = given.encode() if isinstance(given, str) else given
        stdin = io.TextIOWrapper(io.BytesIO(given), "utf-8") if isinstance(given, bytes) else given
        monkeypatch.setattr("sys.stdin", stdin)
        capsys.readouterr()
        assert turnout("chat", model, *flags) == status, capsys.readouterr().err
        return capsys.readouterr()

    return run


@pytest.fixture(autouse=True)
def _usual_ctrl_c():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    yield
    signal.signal(signal.SIGINT, previous)


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def rows_of(output):
    return [json.loads(line) for line in output.out.splitlines()]


def test_the_template_gets_the_system_prompt_and_the_turns_so_far(chat, script, prompts):
    script("One", END, "Two</s>", "Three", END)
    output = chat("Hi\r\n\nx\\\ny\n/clear\nBye\n/exit\nunread\n", "--system", "Be")
    assert output.out == "One\nTwo\nThree\n"
    assert prompts == ["s:Be<s>u:Hi<s>a:", "s:Be<s>u:Hi<s>a:One<s>u:x\ny<s>a:", "s:Be<s>u:Bye<s>a:"]


def test_generate_answers_as_transformers_does(model, capsys):
    result = json_of(
        capsys, "generate", model, "Hi", "--chat", "--system", "Be", "--max-tokens", 5, "--top-k", 1
    )
    tokens = torch.tensor([TOKENIZER.encode("s:Be<s>u:Hi<s>a:")])
    stock = tiny_model("granitemoe", initializer_range=0.3)
    expected = stock.generate(tokens, max_new_tokens=5, do_sample=False)[0, tokens.shape[1] :]
    assert result["text"] == result["completion"] == TOKENIZER.decode(expected)
    assert (result["prompt"], result["tokens"], result["stop"]) == ("Hi", 5, "max_tokens")


def test_text_appears_as_it_is_drawn_in_whole_characters(chat, capsys, monkeypatch):
    shown, tokens = [], iter(TOKENIZER.encode(f"aé🚂{END}"))

    def draw(*_):
        shown.append(capsys.readouterr().out)
        return next(tokens)

    monkeypatch.setattr("turnout.model.generate.draw_token", draw)
    assert chat("Hi\n").out == "\n"
    assert shown == ["", "a", "", "é", "", "", "", "🚂"]


def test_the_kept_cache_gives_the_logits_of_a_fresh_pass(chat, script, prompts):
    logits = script("One", END, "Two", END, "Six", END)
    rows = rows_of(chat("Hi\nAnd\n/clear\nHo\n", "--json"))
    assert [(row["cached_tokens"], row["prefill_tokens"]) for row in rows] == [(0, 7), (10, 9), (3, 4)]
    stock = tiny_model("granitemoe", initializer_range=0.3)
    for prompt, row, actual in zip(prompts, rows, torch.stack(logits).split(4), strict=True):
        expected = stock(torch.tensor([TOKENIZER.encode(prompt + row["text"])])).logits[0, -4:]
        assert (actual - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize(("presses", "kept", "cached"), [(1, "Onc", 9), (2, "On", 0)])
def test_ctrl_c_ends_the_answer_and_the_chat_goes_on(chat, script, prompts, presses, kept, cached):
    """The first waits for the end of the step, and the second does not."""
    script("On", *[ctrl_c] * presses, "c")
    first, second = rows_of(chat(Terminal("Hi", lambda: script("Yes", END), "And"), "--json"))
    assert (first["text"], first["stop"]) == (kept, "interrupt")
    assert (second["text"], second["stop"], second["cached_tokens"]) == ("Yes", "end", cached)
    assert prompts[1] == f"u:Hi<s>a:{kept}<s>u:And<s>a:"


def test_ctrl_c_drops_a_message_that_is_being_typed_or_read(chat, script, prompts):
    script(ctrl_c)
    output = chat(Terminal("half\\", ctrl_c, "Long", lambda: script("Yes", END), "Hi"))
    assert prompts == ["u:Long<s>a:", "u:Hi<s>a:"]
    assert output.out == "Yes\n"
    assert "Interrupted." in output.err


def test_an_unknown_command_gets_a_hint_only_in_a_terminal(chat, script, prompts):
    script("No", END)
    assert chat(Terminal("/help")).err.count("/clear") == 2
    assert chat("/usr\n").out == "No\n"
    assert prompts == ["u:/usr<s>a:"]


def test_ctrl_c_ends_generate_with_its_text_so_far(model, script, capsys):
    script("On", ctrl_c, "ce upon")
    assert turnout("generate", model, "Go: ") == 128 + signal.SIGINT
    assert capsys.readouterr().out == "Go: Onc\n"


class Terminal(io.StringIO):
    """Types the lines, calls the functions between them, and ends with Ctrl-D."""

    def __init__(self, *parts):
        super().__init__()
        self._parts = iter(parts)

    def isatty(self):
        return True

    def readline(self):
        while callable(part := next(self._parts, "")):
            part()
        return part and f"{part}\n"


def test_prefill_and_decoding_are_timed_apart(chat, script, monkeypatch):
    def run(*flags):
        clock = (0.25 * tick + 1.75 * (tick > 0) for tick in count())  # 2 s, and then 4 tokens a second
        monkeypatch.setattr("turnout.cli.answers.time", SimpleNamespace(perf_counter=clock.__next__))
        script("Good", END)
        return chat("Hi\n", *flags)

    assert run().err == "Prefill: 7 tokens at 3.5 tokens/s. Decoding: 4 tokens at 4.0 tokens/s.\n"
    (row,) = rows_of(run("--json"))
    rates = [row[f"{kind}tokens_per_second"] for kind in ("prefill_", "decoding_", "")]
    assert rates == pytest.approx([3.5, 4, 4 / 3])


def test_a_message_past_the_context_is_refused_and_the_chat_goes_on(chat, script, prompts):
    script("One", END, "abcdefgh")
    output = chat(f"Hi\n{'x' * 48}\n{'x' * 45}\n".encode() + b"\xff\n", "--json", status=1)
    too_long, cut_off, not_text = output.err.splitlines()
    assert re.fullmatch(r"error: .* has 64 tokens, .* at most 64\b.*/clear", too_long)
    assert cut_off.startswith("warning: the text was cut off at 64 tokens")
    assert not_text == "error: the message is not UTF-8 text"
    assert [(row["text"], row["stop"]) for row in rows_of(output)] == [("One", "end"), ("abc", "context")]
    assert prompts[1] == f"u:Hi<s>a:One<s>u:{'x' * 45}<s>a:"


def test_the_model_cannot_steer_the_terminal(chat, script):
    text = "\x1b[2J\r\x9b\u202e\n\tok"
    script(text, END, text, END)
    assert chat("Hi\n").out == "\\x1b[2J\\r\\x9b\\u202e\n\tok\n"
    assert (output := chat("Hi\n", "--json")).out.rstrip().isprintable()
    assert rows_of(output)[0]["text"] == text


def test_bad_input_gets_one_line(model, workspace, capsys):
    save_chat_model("base", None)
    save_chat_model("deaf", TEMPLATE.replace("in messages", "in messages if turn.role != 'system'"))
    save_chat_model("broken", "{{ raise_exception('never') }}")
    assert train("run", "--steps", 1) == 0
    for arguments, message in [
        (["chat", "base"], "base has no chat template"),
        (["chat", "run"], "run has no chat template"),
        (["generate", "base", "Hi", "--chat"], "base has no chat template"),
        (["chat", "deaf", "--system", "Be"], "would drop its system turn"),
        (["chat", "broken"], "refuses it: never"),
        (["chat", model, "--temperature", "nan"], "--temperature must be"),
        (["generate", model, "Hi", "--system", "Be"], "--system needs --chat"),
        (["generate", model, "\udcff"], "the prompt is not UTF-8"),
        (["generate", model, "x" * 70, "--chat"], "the prompt has 75 tokens; the model takes at most 64"),
    ]:
        assert message in error_of(capsys, *arguments)
