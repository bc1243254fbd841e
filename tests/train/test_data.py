"""What a run trains and validates on: named splits, shards of tokens, weights, and the token cache."""

import json
import math
import os
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.hf.families import byte_tokenizer
from tests.runs import PROSE, error_of, json_of, metrics, tensors, train, turnout, untimed
from turnout.data import token_cache
from turnout.data.shards import Joined
from turnout.data.splits import held_out_files
from turnout.data.tokenizers import ByteTokenizer, HuggingFaceTokenizer, SavedTokenizer
from turnout.data.windows import MixedWindows, TrainingWindows
from turnout.train.data import Sources, TrainingData

TINY = ("--config", "tiny.toml", "--out", "run", "--steps", 2)


def write(**texts):
    for name, text in texts.items():
        (path := Path(name.replace("__", "/").replace("_txt", ".txt"))).parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")


def read(*texts, validation=(), tokenizer=None):
    sources = Sources(list(map(Path, texts)), list(map(Path, validation))).with_splits_found()
    return TrainingData.read(sources, tokenizer or ByteTokenizer())


def texts_of(domains):
    return {
        name: bytes(token for token in tokens.tolist() if token < 256).decode()
        for name, tokens in domains.items()
    }


@pytest.mark.parametrize(
    ("names", "validation", "tests"),
    [
        ("train.txt val.txt test.txt notes.txt", "val.txt", "test.txt"),
        ("wiki.train.raw wiki.valid.raw", "wiki.valid.raw", ""),
        ("fineweb_train_000001.bin fineweb_val_000000.bin", "fineweb_val_000000.bin", ""),
        (
            "train-00001-of-00002.parquet validation-00000-of-00001.parquet",
            "validation-00000-of-00001.parquet",
            "",
        ),
        ("train/00.jsonl.zst val/07.jsonl.zst TEST/1.jsonl.zst", "val/07.jsonl.zst", "TEST/1.jsonl.zst"),
        ("train/00.jsonl val.jsonl test.jsonl", "val.jsonl", "test.jsonl"),
        ("train/1/a_train_0.jsonl validation/1/a_holdout_0.jsonl", "validation/1/a_holdout_0.jsonl", ""),
        ("train_a.md train_b.md eval.md", "eval.md", ""),
        ("train/a.py train/a.txt test/b.py test/b.txt", "", ""),
        ("train.py validation.py test.py", "", ""),
        ("train.txt interval.txt dev-requirements.txt docs/test.txt", "", ""),
        ("val.txt test.txt", "", ""),
    ],
)
def test_splits_are_known_by_their_names(names, validation, tests):
    found = held_out_files([Path("root", name) for name in names.split()], Path("root"))
    assert found == tuple([Path("root", name) for name in part.split()] for part in (validation, tests))


def test_a_folders_own_split_is_held_out_and_announced(workspace, capsys):
    write(data__train_txt=PROSE, data__val_txt="v" * 99, data__test_txt="t" * 50)
    data = read("data")
    assert (texts_of(data.training), texts_of(data.validation)) == ({"data": PROSE}, {"val.txt": "v" * 99})
    assert turnout("train", "data", *TINY) == 0
    assert "Held out for validation: val.txt (99 tokens). Not used: test.txt" in capsys.readouterr().err
    assert json_of(capsys, "train", "--out", "run", "--resume", "--steps", 3)["validation_tokens"] == {
        "val.txt": 99
    }
    Path("data").rename("moved")
    assert turnout("train", "moved", "--out", "run", "--resume", "--steps", 4) == 0
    write(moved__val_txt="w" * 99)
    assert "the text differs" in error_of(capsys, "train", "--out", "run", "--resume", "--steps", 5)


def test_a_resumed_run_finds_its_validation_and_its_weights_after_a_move(workspace):
    write(data__train_txt=PROSE, data__val_txt="unused")
    weight = ("--set", "domain_weights.data=1")
    assert turnout("train", "data", "--validation", "prose.txt", *TINY, *weight) == 0
    Path("data").rename("moved")
    assert turnout("train", "moved", "--out", "run", "--resume", "--steps", 3) == 0
    assert turnout("train", "--out", "run", "--resume", "--steps", 4) == 0


def test_named_validation_is_never_trained_on(workspace, capsys):
    write(data__a_txt=PROSE, data__b_txt="held out")
    data = read("data", validation=["data/b.txt"])
    assert (texts_of(data.training), texts_of(data.validation)) == ({"data": PROSE}, {"b.txt": "held out"})
    assert "all of prose.txt is held out" in error_of(
        capsys, "train", "prose.txt", "--validation", "prose.txt", *TINY
    )
    assert train("run") == 0
    assert "Held out for validation: the last tenth of prose.txt (" in capsys.readouterr().err


def test_a_validation_file_named_as_text_gets_a_warning(workspace):
    write(train_txt=PROSE, val_txt=PROSE)
    with pytest.warns(
        UserWarning, match="trains on val.txt: if it is for validation, pass it as --validation"
    ):
        assert list(read("train.txt", "val.txt").training) == ["train.txt", "val.txt"]


def shard(tokens, magic=None):
    header = np.zeros(256 * bool(magic), "<i4")
    header[:3] = [magic, 1, len(tokens)][: len(header)]
    return header.tobytes() + np.array(tokens, "<u4" if magic == 20240801 else "<u2").tobytes()


@pytest.mark.parametrize("magic", [None, 20240520, 20240801])
def test_shards_train_as_their_text_does(magic, workspace, capsys):
    tokens, folder = [256, *PROSE.encode()], workspace / "shards"
    folder.mkdir()
    for number, part in enumerate(np.array_split(tokens, 12)):
        (folder / f"part_{number:02}.bin").write_bytes(shard(part, magic))
    assert train("text") == turnout("train", folder, "--config", "tiny.toml", "--out", "run") == 0
    assert untimed(metrics(workspace / "run")) == untimed(metrics(workspace / "text"))
    assert len({json_of(capsys, "eval", "run", text)["loss"] for text in (folder, "prose.txt")}) == 1


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (shard([7, 300] * 50), "holds token 300, but the tokenizer has only 257"),
        (shard([7] * 100, 20240520)[:-20], "it has 90 of its header's 100 tokens"),
        (shard([7] * 100)[:-1], "no file of 16-bit tokens: it has 199 bytes"),
        (b"", "it has 0 bytes"),
        (np.full(100, 7, "<u4").tobytes(), "seems to have 32 bits"),
    ],
    ids=["vocabulary", "header", "odd", "empty", "wide"],
)
def test_a_bad_shard_is_named(contents, message, workspace, capsys):
    Path("a.bin").write_bytes(contents)
    assert message in error_of(capsys, "train", "a.bin", *TINY)


@given(sizes=st.lists(st.integers(1, 5), min_size=1, max_size=4), cuts=st.tuples(*[st.integers(0, 22)] * 4))
def test_joined_shards_slice_as_one_array(sizes, cuts):
    whole = np.arange(sum(sizes))
    first, second = slice(*cuts[:2]), slice(*cuts[2:])
    part = Joined(np.split(whole, np.cumsum(sizes)[:-1]))[first][second]
    assert (len(part), np.asarray(part).tolist()) == (
        len(whole[first][second]),
        whole[first][second].tolist(),
    )


def test_mixed_windows_keep_their_shares_and_visit_each_window_once_an_epoch():
    sources = [TrainingWindows([np.arange(41) + 100 * number], 1, seed=0) for number in range(3)]
    firsts = MixedWindows(sources, [0.5, 2, 1.5]).batch(0, 80)[:, 0].tolist()
    assert Counter(token // 100 for token in firsts) == {0: 10, 1: 40, 2: 30}
    assert Counter(token // 100 for token in firsts[:8]) == {0: 1, 1: 4, 2: 3}
    assert len(set(firsts)) == 80


def test_a_domain_of_weight_0_is_only_validated_on(workspace, capsys):
    write(other_txt="Z" * 3000)
    weights = ("--set", "domain_weights.prose.txt=1", "--set", "domain_weights.other.txt=0")
    assert set(json_of(capsys, "train", "prose.txt", "other.txt", *TINY, *weights)["record"]["domains"]) == {
        "prose.txt",
        "other.txt",
    }
    assert not tensors(workspace / "run")["optimizer.embedding.weight.exp_avg"][ord("Z")].any()
    message = error_of(capsys, "train", "prose.txt", "other.txt", *TINY, *weights[:2], "--overwrite")
    assert "a weight for each of 'prose.txt', 'other.txt', and has 'prose.txt'" in message


@pytest.fixture
def pieces():
    """A tokenizer of bytes, and of the word "Train"."""
    (tokenizer := byte_tokenizer()).add_tokens(["Train"])
    return HuggingFaceTokenizer(
        SavedTokenizer(definition=tokenizer.backend_tokenizer.to_str(), end_of_document=3)
    )


def test_tokens_are_kept_until_the_file_or_the_tokenizer_changes(pieces, workspace, monkeypatch):
    uncached = read("prose.txt", tokenizer=pieces)
    monkeypatch.setattr("turnout.train.data.token_folder", lambda _: workspace)
    monkeypatch.setattr(token_cache, "_FEWEST_BYTES", 0)

    def tokenises(tokenizer):
        with patch.object(tokenizer, "encode", wraps=tokenizer.encode) as encode:
            data = read("prose.txt", tokenizer=tokenizer)
        return encode.called, data.fingerprint == uncached.fingerprint

    assert [tokenises(pieces), tokenises(pieces)] == [(True, True), (False, True)]
    (entry,) = workspace.glob("*.tokens")
    entry.write_bytes(entry.read_bytes()[:900])
    assert tokenises(pieces) == (True, True)
    other = HuggingFaceTokenizer(
        SavedTokenizer(definition=byte_tokenizer().backend_tokenizer.to_str(), end_of_document=3)
    )
    assert tokenises(other) == (True, False)
    before = Path("prose.txt").stat()
    write(prose_txt=PROSE.replace("7", "8"))
    os.utime("prose.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert tokenises(pieces) == (True, False)


def test_bits_per_byte_count_the_bytes_of_the_validation_text(pieces, workspace, capsys):
    Path("tokenizer.json").write_text(pieces.saved.definition, encoding="utf-8")
    Path("held.jsonl").write_text("".join(json.dumps({"text": "Train 5 Train"}) + "\n" for _ in range(9)))
    answer = json_of(
        capsys, "train", "prose.txt", "--validation", "held.jsonl", "--tokenizer", "tokenizer.json", *TINY
    )
    tokens = 9 * 5 + 8  # with the ends of documents between them
    assert answer["validation_tokens"] == {"held.jsonl": tokens}
    assert answer["final_val_bits_per_byte"] == pytest.approx(
        answer["final_val_loss"] * tokens / (9 * 13) / math.log(2)
    )
