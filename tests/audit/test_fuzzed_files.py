"""Damaged records and tables give a result that makes sense, or a ValueError."""

import io
import json
import os
import warnings
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save

import turnout
from turnout.audit.logs.score import score_log
from turnout.report.terminal import load_table

ODD_VALUES = st.sampled_from(
    [None, True, -1, 0, 1, 3, 2**31, 2**62, 2**63, 10**400, 0.5, -0.5, 1e308, "NaN", "Infinity", "", [], {}]
)
ODD_BYTES = st.binary(max_size=3) | st.sampled_from(
    [
        *(bytes([one]) for one in b',;"\n\r\t -.%[]{}\0'),
        b"nan",
        b"inf",
        b"1e999",
        b"9" * 30,
        b"layer",
        b"mask",
    ]
)
PROBS = np.random.default_rng(0).dirichlet(np.ones(3), (2, 4)).round(3)


def saved_by(write, **arrays):
    write(file := io.BytesIO(), **arrays)
    return file.getvalue()


ROWS = [
    {"layer": n // 4, "sequence": n % 2, "mask": 1, "probs": list(p)}
    for n, p in enumerate(PROBS.reshape(8, 3))
]
LOGS = {
    "log.csv": "\n".join(
        ["layer,group,mask,p0,p1,p2", *("{},a,1,{},{},{}".format(r["layer"], *r["probs"]) for r in ROWS)]
    ).encode(),
    "log.json": json.dumps({"probs": PROBS.tolist(), "mask": [1, 1, 1, 0]}).encode(),
    "log.jsonl": "\n".join(map(json.dumps, ROWS)).encode(),
    "log.npy": saved_by(np.save, arr=PROBS),
    "log.npz": saved_by(np.savez_compressed, probs=PROBS),
    "log.safetensors": save({"probs": PROBS}),
    "ids.jsonl": (
        json.dumps({"routed_experts": PROBS.argsort()[..., 1:].swapaxes(0, 1).tolist()}) + "\n"
    ).encode()
    * 2,
    "long.csv": b"layer,expert,count\n0,0,3\n0,1,4\n0,2,5\n1,0,2\n1,2,2\n",
}


@cache
def record_text():
    torch.manual_seed(0)
    moe = turnout.MoE(8, 4, 4, 2, capacity_factor=1.0)
    with turnout.watch(moe) as seen:
        moe(torch.randn(4, 64, 8))
    record = seen.record(detail=True)
    return record.model_copy(update={"domains": {"prose": record}, "coefficient": 0.01}).model_dump_json()


def places(holder):
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        yield holder, key
        if isinstance(value, dict | list):
            yield from places(value)


def with_odd_values(text, data):
    contents = json.loads(text)
    for _ in range(data.draw(st.integers(1, 3))):
        holder, key = (found := list(places(contents)))[data.draw(st.integers(0, len(found) - 1))]
        holder[key] = data.draw(ODD_VALUES)
    return json.dumps(contents).encode()


def with_odd_bytes(content, data):
    for _ in range(data.draw(st.integers(1, 3))):
        start, new = data.draw(st.integers(0, len(content))), data.draw(ODD_BYTES)
        content = (
            content[:start] + new + content[start + data.draw(st.sampled_from([0, len(new), 20, 10**6])) :]
        )
    return content


EXAMPLES = settings(max_examples=int(os.environ.get("TURNOUT_FUZZ_EXAMPLES", "150")))


@pytest.mark.parametrize("by_value", [True, False])
@EXAMPLES
@given(data=st.data())
def test_a_record_that_opens_can_be_used(tmp_path, by_value, data):
    text, path = record_text(), tmp_path / "record.json"
    path.write_bytes(with_odd_values(text, data) if by_value else with_odd_bytes(text.encode(), data))
    try:
        record = turnout.Record.load(path)
    except ValueError as error:
        assert str(path) in str(error)  # noqa: PT017
        return
    json.dumps(record.judge().as_json())
    load_table(record)
    record.save(path)
    assert turnout.Record.load(path).model_dump_json() == record.model_dump_json()
    assert [one.tokens for one in (record + record).layers] == [2 * one.tokens for one in record.layers]


@pytest.mark.parametrize("name", LOGS)
@EXAMPLES
@given(data=st.data())
def test_a_log_that_opens_gives_a_true_record(tmp_path, name, data):
    by_value = name == "log.json" and data.draw(st.booleans())
    (path := tmp_path / name).write_bytes((with_odd_values if by_value else with_odd_bytes)(LOGS[name], data))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        try:
            record = score_log(path, 2, values=None, axes=None).record
        except ValueError as error:
            assert name in str(error) or "--top-k" in str(error)  # noqa: PT017
            return
    for layer in record.layers:
        if layer.mean_probs is None:
            assert sum(layer.counts) <= 2 * layer.tokens
            continue
        assert sum(layer.counts) == 2 * layer.tokens
        assert sum(layer.mean_probs) == pytest.approx(min(layer.tokens, 1), abs=0.021)


@pytest.mark.filterwarnings("ignore:3 experts are assumed")
@pytest.mark.parametrize("name", LOGS)
def test_the_undamaged_logs_open(tmp_path, name):
    (tmp_path / name).write_bytes(LOGS[name])
    assert len(score_log(tmp_path / name, 2, values=None, axes=None).record.layers) == 2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("values", [None, "scores", "logits"])
def test_numbers_whose_sum_overflows_are_refused(tmp_path, values):
    (path := tmp_path / "log.json").write_text("[[1, 2, 3], [1e308, 1e308, 1], [3, 2, 1]]")
    with pytest.raises(ValueError, match="token 1 holds a number past the limit"):
        score_log(path, 1, values=values, axes=None)


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(2**31 + 1)
    with pytest.raises(ValueError, match="at most 1 GiB"):
        turnout.Record.load(tmp_path / "huge.json")
    with pytest.raises(ValueError, match="2 GiB"):
        score_log(tmp_path / "huge.json", 2, values=None, axes=None)
