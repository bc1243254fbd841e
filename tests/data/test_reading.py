"""The same documents in every format that people keep them in give the same tokens."""

import bz2
import gzip
import json
import lzma
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet
from tokenizers import processors

from tests.hf.families import byte_tokenizer, saved_model
from tests.runs import error_of, json_of, metrics, train, turnout, untimed
from turnout.data.corpus import Corpus
from turnout.data.text import check_field, find_domains
from turnout.data.tokenizers import ByteTokenizer, PretrainedTokenizer

pytestmark = pytest.mark.usefixtures("workspace")
TEXTS = ['Café "7"\nopens.', "", "{ and \u2028 and \U0001f682"]
ROWS = [{"id": 2**40 + number, "score": 0.5, "text": text} for number, text in enumerate(TEXTS)]
EXPECTED = [token for text in TEXTS if text for token in (ByteTokenizer.end_of_document, *text.encode())]
TEMPLATE = "<s>{% for turn in messages %}[{{ turn.role }}]{{ turn.content }}</s>{% endfor %}"


def read(path, field=None, tokenizer=None):
    check_field([Path(path)], field)
    (tokens,) = Corpus.build(find_domains([Path(path)], field), tokenizer or ByteTokenizer()).domains.values()
    return tokens.tolist()


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def zstd(data):
    return pyarrow.compress(data, "zstd", asbytes=True)


def as_parquet(rows):
    sink = pyarrow.BufferOutputStream()
    parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(rows)), sink, row_group_size=2)
    return sink.getvalue().to_pybytes()


LAYOUTS = {
    "lines": lambda rows: lines(rows).encode(),
    "windows": lambda rows: lines(rows).replace("\n", "\r\n").encode("utf-8-sig"),
    "array": lambda rows: json.dumps(rows).encode(),
    "indented array": lambda rows: ("\n" + json.dumps(rows, indent=1)).encode("utf-8-sig"),
    "indented objects": lambda rows: "\n".join(json.dumps(row, indent=2) for row in rows).encode(),
}
PACKERS = {"": bytes, ".gz": gzip.compress, ".ZST": zstd, ".bz2": bz2.compress, ".xz": lzma.compress}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_json_under_any_name_and_compression(layout):
    data = LAYOUTS[layout](ROWS)
    for name in ("a.json", "a.v1.JSONL", "a.ndjson"):
        for suffix, pack in PACKERS.items():
            Path(name + suffix).write_bytes(pack(data[:9]) + pack(data[9:]))  # as `cat` joins shards
            assert read(name + suffix) == EXPECTED


def test_parquet_compressed_text_and_a_folder_of_shards():
    Path("set").mkdir()
    Path("set/0.parquet").write_bytes(as_parquet(ROWS))
    Path("set/1.json.gz").write_bytes(gzip.compress(lines(ROWS).encode()))
    Path("set/2.txt.zst").write_bytes(zstd(b"plain\r\n"))
    assert read("set") == [*EXPECTED, *EXPECTED, 256, *b"plain\n"]


@pytest.mark.parametrize(
    "name", ["a.jsonl.gz", "a.jsonl.ZST", "a.txt.bz2", "a.json.xz", "a.parquet", "a.json"]
)
def test_a_file_that_is_cut_short_or_misnamed_is_refused(name):
    whole = (
        as_parquet(ROWS * 9)
        if "parquet" in name
        else PACKERS.get(Path(name).suffix, bytes)(LAYOUTS["array"](ROWS * 9))
    )
    for data in (whole[:-7], whole[: len(whole) // 2], b"<html>Not found</html>"):
        Path(name).write_bytes(data)
        with pytest.raises(ValueError, match=f"^{name}.* (is cut short|is not JSON)"):
            read(name)


@pytest.mark.parametrize("text", [None, 7, ["a"], {"a": "b"}])
@pytest.mark.parametrize(("name", "place"), [("a.json", "item 4"), ("a.jsonl", "line 4")])
def test_no_other_value_becomes_text(name, place, text):
    Path(name).write_bytes(LAYOUTS["lines" if "line" in place else "array"]([*ROWS, {"text": text}]))
    with pytest.raises(ValueError, match=f"{name}, {place}: its 'text' is .*, and not text"):
        read(name)


@pytest.mark.parametrize("name", ["a.json", "a.parquet"])
def test_a_named_field(name):
    rows = [{"title": "no", "content": text} for text in TEXTS]
    Path(name).write_bytes(as_parquet(rows) if "parquet" in name else LAYOUTS["array"](rows))
    assert read(name, "content") == EXPECTED
    with pytest.raises(ValueError, match="--text-field with one of its fields: 'title', 'content'"):
        read(name)
    with pytest.raises(ValueError, match="no TEXT has the --text-field 'contents'"):
        read(name, "contents")


def test_json_that_is_no_data_set_stays_text_with_a_warning():
    Path("code").mkdir()
    texts = ['{"name": "a"}', "[1, 2, 3]", "// settings\n{}", '{"messages": {"hello": "salut"}}']
    for number, text in enumerate(texts):
        Path(f"code/{number}.json").write_text(text)
    with pytest.warns(UserWarning, match="is read as raw JSON") as caught:
        assert read("code") == [token for text in texts for token in (256, *text.encode())]
    assert len(caught) == 1


def test_a_data_set_in_a_folder_is_not_taken_for_other_json_and_a_field_is_not_skipped():
    Path("set").mkdir()
    Path("set/a.json").write_text('[{"text": null}, {"text": "a"}]')
    with pytest.raises(ValueError, match="item 1: its 'text' is null"):
        read("set")
    Path("set/a.json").write_text(f'[{{"text": "a", "hash": {2**64 - 1}}}, {{"text": "b", "body": "c"}}]')
    assert read("set") == [256, *b"a", 256, *b"b"]
    Path("set/b.jsonl").write_text('{"body": "d"}')
    with pytest.raises(ValueError, match="item 2 has the --text-field 'body', which the first row lacks"):
        read("set", "body")


def test_a_turn_that_the_template_skips_is_renamed_or_refused():
    tokenizer = chat_tokenizer(
        "{% for t in messages if t.role in ('system', 'user') %}{{ t.content }}{% endfor %}"
    )
    rows = [{"messages": [{"role": role, "content": "So: "}, ASKS]} for role in ("developer", "tool")]
    Path("a.jsonl").write_text(lines(rows[:1]))
    assert tokenizer.decode(read("a.jsonl", None, tokenizer)) == "</s>So: Add\n\n1 2"
    Path("a.jsonl").write_text(lines(rows))
    with pytest.raises(ValueError, match=r"line 2: .* would drop its tool turn"):
        read("a.jsonl", None, tokenizer)


def test_memory_does_not_grow_with_an_array():
    Path("a.json").write_text(json.dumps([{"text": "x" * (1 << 14)}] * (1 << 10)))
    tracemalloc.start()
    Corpus.build(find_domains([Path("a.json")]), ByteTokenizer())
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2 << 20


def chat_tokenizer(template=TEMPLATE):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    tokenizer.chat_template = template
    return PretrainedTokenizer(tokenizer, 260, "the model")


ASKS, ANSWERS = {"role": "user", "content": "Add\n\n1 2"}, {"role": "assistant", "content": "3"}
CHATS = [
    {"messages": [ASKS, ANSWERS]},
    {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Add\n\n1 2"}]},
            ANSWERS | {"content": [{"text": "3"}]},
        ]
    },
    {"conversations": [{"from": "human", "value": "Add\n\n1 2"}, {"from": "gpt", "value": "3", "weight": 1}]},
    {"prompt": "Add\n\n1 2", "completion": "3"},
    {"prompt": [ASKS], "completion": [ANSWERS]},
    {"instruction": "Add", "input": "1 2", "output": "3"},
    {"instruction": "Add\n\n1 2", "input": "", "output": "3"},
]


@pytest.mark.parametrize("row", CHATS, ids=lambda row: "-".join(row))
def test_every_chat_schema_goes_through_the_template_with_one_start_token(row):
    tokenizer = chat_tokenizer()
    Path("a.json").write_text(json.dumps([row | {"system": "Count"}]))
    Path("a.parquet").write_bytes(as_parquet([row, {"text": "b"}]))
    chat = "[user]Add\n\n1 2</s>[assistant]3</s>"
    assert tokenizer.decode(read("a.json", None, tokenizer)) == f"</s>[system]Count</s>{chat}"
    assert tokenizer.decode(read("a.parquet", None, tokenizer)) == f"</s>{chat}</s>b"
    assert read("a.parquet", None, tokenizer).count(tokenizer.end_of_document) == 4
    with pytest.warns(UserWarning, match="no chat template"):
        assert bytes(read("a.json")[1:]) == b"system: Count\n\nuser: Add\n\n1 2\n\nassistant: 3"


def test_tools_reach_the_template_and_its_date_is_fixed():
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "add"}}]}
    Path("a.jsonl").write_text(lines([{"chosen": [ASKS, call], "tools": '[{"name": "sum"}]'}]))
    tokenizer = chat_tokenizer(
        "{{ tools[0].name }} {{ messages[1].tool_calls[0].function.name }} {{ strftime_now('%Y') }}"
    )
    assert tokenizer.decode(read("a.jsonl", "chosen", tokenizer)) == "</s>sum add 2025"


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        ({"role": "narrator", "content": "a"}, "has the role 'narrator'"),
        ({"role": "user", "content": None}, "content is null"),
        ({"role": "user", "content": [{"type": "image"}]}, "holds an image"),
        ("hello", "is not a message"),
        (ASKS, "the chat template of the model refuses it: take turns"),
    ],
)
def test_a_chat_that_cannot_be_read_is_named(turn, message):
    Path("a.jsonl").write_text(lines([CHATS[0], {"messages": [ASKS, turn]}]))
    template = "{% if messages[1].role == 'user' %}{{ raise_exception('take turns') }}{% endif %}a"
    with pytest.raises(ValueError, match=f"a.jsonl, line 2: .*{message}"):
        read("a.jsonl", None, chat_tokenizer(template))


@pytest.mark.slow
def test_every_command_reads_a_field_of_chats_as_it_reads_their_text(capsys):
    saved_model("model")
    chat_tokenizer().original.save_pretrained("model")
    Path("a.json.gz").write_bytes(gzip.compress(lines([{"chosen": [ASKS, ANSWERS]}] * 20).encode()))
    Path("a.jsonl").write_text(lines([{"text": "[user]Add\n\n1 2</s>[assistant]3</s>"}] * 20))
    few = ("--steps", 1, "--batch-size", 1, "--context", 8)
    for command, key in [
        (("audit", "model"), "layers"),
        (("compare", "model", "model"), "score"),
        (("eval", "model"), "loss"),
        (("train", "--init-from", "model", *few), "loss"),
        (("distill", "model", "--teacher", "model", "--off-policy", *few), "held_out_loss"),
        (("compress", "model", "--keep-experts", 0.5, "--context", 16), "layers"),
    ]:
        results = []
        for text in (["a.json.gz", "--text-field", "chosen"], ["a.jsonl"]):
            out = ("--out", command[0] + text[0]) if command[0] in ("train", "distill", "compress") else ()
            results.append(json.dumps(json_of(capsys, *command, *text, *out)[key]).replace(text[0], "a"))
        assert results[0] == results[1], command


def test_a_run_remembers_its_field():
    Path("a.jsonl").write_text(lines([{"text": "no", "body": "Trains leave."}] * 40))
    start = ("train", "a.jsonl", "--config", "tiny.toml", "--text-field", "body", "--out", "run")
    assert turnout(*start, "--steps", 2) == turnout("train", "--resume", "--out", "run", "--steps", 3) == 0


def test_a_command_never_reads_its_own_output(workspace, capsys):
    Path("texts").mkdir()
    Path("prose.txt").rename("texts/prose.txt")
    start = ("train", "texts", "--config", "tiny.toml", "--tensorboard", "--steps", 2)
    assert (
        turnout(*start, "--out", "texts") == turnout(*start, "--resume", "--out", "texts", "--steps", 3) == 0
    )
    assert "is Turnout's own output" in error_of(capsys, "eval", "texts", "texts/report.html")
    script = (
        "from turnout.data.text import *; print('log', flush=True)\n"
        "print(len(list(find_domains([Path('texts')])[0].documents())))"
    )
    with Path("texts/log.txt").open("w") as log:
        subprocess.run([sys.executable, "-c", script], stdout=log, check=True)
    assert Path("texts/log.txt").read_text() == "log\n1\n"


def test_a_run_under_a_name_that_is_not_utf8(workspace, capsys):
    name = os.fsdecode(b"caf\xe9")
    Path(name).mkdir()
    Path("prose.txt").rename(f"{name}/prose.txt")
    assert turnout("train", name, "--config", "tiny.toml", "--out", f"{name}/run", "--steps", 2) == 0
    assert turnout("train", "--resume", "--out", f"{name}/run", "--steps", 3) == 0
    flags = ("--bits", 4, "--max-tokens", 64, "--eval-tokens", 32, "--out", f"{name}/small")
    assert turnout("compress", f"{name}/run", name, *flags) == 0
    assert turnout("audit", f"{name}/small", name, "--max-tokens", 64, "--out", f"{name}/audit") == 0
    assert turnout("report", f"{name}/audit") == turnout("report", f"{name}/small") == 0
    assert "is not UTF-8" in error_of(capsys, "export", f"{name}/run", "--out", f"{name}/stock")


def test_the_validation_curve_stays_on_one_sample(workspace):
    Path("tiny.toml").write_text(Path("tiny.toml").read_text() + "eval_tokens = 32\nlearning_rate = 1e-30")
    assert train("run") == 0
    rows = [row for row in untimed(metrics(workspace / "run")) if "val_loss" in row]
    assert [row["val_loss"] for row in rows] == pytest.approx([rows[0]["val_loss"]] * 3, rel=1e-6)
    assert rows[-1]["final_val_loss"] != pytest.approx(rows[0]["val_loss"], rel=1e-3)
