import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from turnout.data.corpus import Corpus
from turnout.data.text import find_domains
from turnout.data.tokenizers import ByteTokenizer
from turnout.data.windows import TrainingWindows
from turnout.train.config import TrainingConfig

END = ByteTokenizer.end_of_document


def read(*paths):
    corpus = Corpus.build(find_domains(paths), ByteTokenizer())
    return {name: tokens.tolist() for name, tokens in corpus.domains.items()}


def test_json_lines_keep_their_document_boundaries(tmp_path):
    lines = [json.dumps({"id": 1, "text": "a\nb"}), "", '{"text": ""}', '{"text": "c\u2028"}']
    (tmp_path / "a.jsonl").write_text("\n".join(lines), encoding="utf-8")
    assert read(tmp_path / "a.jsonl") == {"a.jsonl": [END, *b"a\nb", END, *"c\u2028".encode()]}


@pytest.mark.parametrize("line", ["{", '{"body": "a"}', '{"text": 3}', '"a"'])
def test_a_bad_json_line_is_named(tmp_path, line):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n' + line)
    with pytest.raises(ValueError, match=r"a\.jsonl, line 2"):
        read(tmp_path / "a.jsonl")


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    (tmp_path / "a.txt").write_bytes("é\r\nb\r\n".encode("utf-8-sig"))
    assert read(tmp_path / "a.txt") == {"a.txt": [END, *"é\nb\n".encode()]}


def test_a_folder_is_one_domain_without_hidden_files_or_what_runs_wrote(tmp_path):
    written = ("checkpoint.safetensors", "metrics.jsonl", "run/checkpoint.safetensors", "run/notes.txt")
    for name in ("b.txt", "a/z.md", ".git/config", *written):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name[0])
    assert read(tmp_path) == {tmp_path.name: [END, *b"a", END, *b"b"]}


def test_links_are_followed_once_and_a_broken_one_is_named(tmp_path):
    for folder in ("text", "elsewhere"):
        (tmp_path / folder).mkdir()
    (tmp_path / "elsewhere/a.txt").write_text("a")
    (tmp_path / "text/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "text/loop").symlink_to(tmp_path / "text")
    assert read(tmp_path / "text") == {"text": [END, *b"a"]}
    assert list(read(tmp_path / "text/more")) == ["more"]
    (tmp_path / "text/broken").symlink_to(tmp_path / "gone")
    with pytest.raises(FileNotFoundError, match="broken"):
        read(tmp_path / "text")


def test_text_that_gives_no_tokens_is_no_text(tmp_path):
    class WordsOnly(ByteTokenizer):
        def encode(self, text):
            return super().encode(text.strip())

    (tmp_path / "blank.txt").write_text("\n\n")
    with pytest.raises(ValueError, match=r"blank\.txt holds no text"):
        Corpus.build(find_domains([tmp_path / "blank.txt"]), WordsOnly())


def test_files_of_one_name_stay_apart(tmp_path):
    paths = [tmp_path / folder / "text.txt" for folder in "ab"]
    for path in paths:
        path.parent.mkdir()
        path.write_text("x")
    assert list(read(*paths)) == ["a/text.txt", "b/text.txt"]


def test_memory_does_not_grow_with_the_text(tmp_path):
    (tmp_path / "one-line.txt").write_text("x" * (64 << 20))
    tracemalloc.start()
    corpus = Corpus.build(find_domains([tmp_path]), ByteTokenizer())
    TrainingWindows(corpus.split()[0], context=4, seed=0).batch(0, 4)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(corpus.domains[tmp_path.name]) == (64 << 20) + 1
    assert peak < 24 << 20


def test_the_last_tenth_of_each_domain_is_held_out():
    training, validation = Corpus({"a": np.arange(100), "b": np.arange(20)}, "").split()
    assert [part.tolist() for part in training] == [list(range(90)), list(range(18))]
    assert [part[1:].tolist() for part in validation.values()] == [list(range(90, 100)), [18, 19]]


@given(size=st.integers(9, 300), context=st.integers(1, 8), cut=st.integers(1, 8), seed=st.integers(0, 9))
def test_an_epoch_predicts_each_token_at_most_once_and_nearly_all(size, context, cut, seed):
    windows = TrainingWindows(np.split(np.arange(size), [cut]), context, seed)
    per_epoch = (size - 1) // context
    batch = windows.batch(per_epoch, per_epoch)
    assert (batch.diff() == 1).all()
    assert len(batch[:, 1:].unique()) == per_epoch * context


def test_each_epoch_has_an_order_of_its_own():
    first, second = TrainingWindows([np.arange(1001)], context=1, seed=0).batch(0, 2000)[:, 0].view(2, -1)
    correlations = np.corrcoef([np.arange(1000), first, second])
    assert np.abs(correlations - np.eye(3)).max() < 0.15


@given(steps=st.integers(1, 200), warmup_steps=st.integers(0, 100), decay_share=st.floats(0, 1))
def test_every_run_reaches_its_learning_rate(steps, warmup_steps, decay_share):
    config = TrainingConfig(steps=steps, warmup_steps=warmup_steps, decay_share=decay_share)
    assert max(map(config.learning_rate_at, range(1, steps + 1))) == config.learning_rate


def test_the_schedule_rises_holds_and_falls():
    config = TrainingConfig(steps=10, warmup_steps=2, decay_share=0.4, learning_rate=1.0)
    assert [config.learning_rate_at(step) for step in range(1, 11)] == [0.5, *[1] * 6, 0.75, 0.5, 0.25]


def test_plans_and_models_in_a_folder_are_not_text(tmp_path):
    written = ["p/plan.json", "p/report.html", "small/turnout.safetensors", "small/report.html"]
    for name in [*written, "hf/config.json", "hf/model.safetensors", "notes/plan.json"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (domain,) = find_domains([tmp_path])
    with pytest.warns(UserWarning, match="raw JSON"):
        assert ["".join(document) for document in domain.documents()] == ["notes/plan.json"]
