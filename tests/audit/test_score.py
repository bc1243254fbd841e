import json
import tracemalloc

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.routers import textbook_score
from tests.runs import error_of, json_of, output_of, turnout
from turnout import Record
from turnout.audit.logs.score import score_log

LOGITS = torch.randn(2, 24, 4, generator=torch.Generator().manual_seed(0)).bfloat16().double()
CLEAN = "A,B\n0.51,0.49\n0.51,0.49\n0.51,0.49\n0.01,0.99\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
BODY = CLEAN.split("\n", 1)[1]


@pytest.fixture
def log(tmp_path):
    def write(content, name="log.csv"):
        path = tmp_path / name
        if name.endswith(".json"):
            content = json.dumps(content)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


def each_line(form, header):
    return header + "".join(form.format(n, line) + "\n" for n, line in enumerate(BODY.splitlines()))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        BODY,
        CLEAN.rstrip(),
        "\ufeff" + SEMICOLONS.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        SEMICOLONS.replace(";", "\t"),
        CLEAN.replace(",", ", "),
        "sep=;\n" + SEMICOLONS,
        "Router log, layer 3;\n;\n" + SEMICOLONS.replace("\n", "\n;\n\n"),
        "Exported,2026\nby,the router\n\n" + CLEAN,
        "A title\n" + BODY,
        "Model;granite\nLayer;3;Step;1000\n\n" + SEMICOLONS,
        "A,B\n-,-\n" + BODY,
        "# p0,p1\n" + BODY,
        "# p0 p1\n" + BODY.replace(",", " "),
        "text,code\n" + BODY,
        "e10,e9\n" + "0.49,0.51\n" * 3 + "0.99,0.01\n",
        CLEAN.replace("\n", ",,\n"),
        "0,1\n" + BODY,
        each_line("{},{}", ",0,1\n"),
        each_line(",{1}", ",A,B\n"),
        each_line('"a;b,{}",{}', "token,A,B\n"),
        each_line("{},{}", "chosen,p0,p1\n"),
        'A,B\n"0,51","0,49"\n"0,51","0,49"\n"0,51","0,49"\n"0,01","0,99"\n',
        "A,B\n51%,49%\n51%,49%\n51 %,49 %\n1%,99%\n",
        "A,B\n51,49\n51,49\n51,49\n1,99\n",
        each_line("TRUE,{1}", "Mask,A,B\n") + "FALSE,,\n0,nan,#N/A\n",
        *(each_line("1,{1}", "mask,A,B\n" + pad * 60) for pad in ("0,,\n", "no,NA,NA\n", "0,x,y\n", "0\n")),
        each_line('"\t{1}', "token,A,B\n").replace(",", "\t"),
        each_line('{1}\t"', "A,B,token\n").replace(",", "\t"),
        'token,A,B\n",0.51,0.49\na,0.51,0.49\n"a,0.51,0.49\na",0.01,0.99\n',
        each_line('"\n",{1}', "token,A,B\n"),
        each_line('{1},"a\n\nb"', "A,B,token\n"),
        each_line("Total,{1}", "token,A,B\n"),
        "layer,A,B\n" + "0,0.51,0.49\n" * 3 + "0.0,0.01,0.99\n",
        CLEAN.replace("0.01", "\ufeffA,B\n0.01"),
        each_line("{},{}\n,0,1", ",0,1\n"),
    ],
)
def test_a_table_as_people_save_it(text, log, capsys):
    result = json_of(capsys, "score", log(text), "--top-k", 1)
    (layer,) = result["layers"]
    assert layer["counts"] == [3, 1]
    assert (layer["mean_probs"][0], layer["score"]) == pytest.approx((0.385, 0.885), rel=1e-12)
    assert (result["findings"], result["enough_tokens"]) == ([], False)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "it is empty"),
        ("A,B\n", "none with a number"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.replace("0.01", "0.o1"), "line 5, column 'A' holds '0.o1'"),
        ("A,B\n0.5x,0.49\n" + BODY, "line 2, column 'A' holds '0.5x'"),
        ("0.5x,0.49\n" + BODY, "line 1, column 1 holds '0.5x'"),
        (BODY.replace(".", ","), "separate the cells by semicolons"),
        ("token,expert,logit\n0,0,0.3\n0,1,-2\n", "pivot it"),
        ("L0_E0,L0_E1,L1_E0,L1_E1\n0.9,0.1,0.1,0.9\n", "add a layer column"),
        (each_line("1,{1}", "is_pad,p0,p1\n"), "unclear what column 'is_pad' means"),
        (each_line("{},{}", "position,A,B\n") + "Mean,0.385,0.615\n", "line 6 is a summary"),
        ("".join(f"{n},{63 - n}\n" for n in range(30)), "indices of the chosen experts"),
        (each_line("a,{1}", "token,A,B\n") + "Mean,0.385,0.615\n", "line 6 is a summary"),
        ("A,B\nNA,NA\n" + BODY, "line 2, column 'A' holds 'NA'"),
        ("null,null\n" + BODY, "line 1, column 1 holds 'null'"),
        (each_line("a,{1}", "token,A,B\nb,,\n"), "line 2, column 'A' is empty"),
        (each_line("0,{1}", "layer,A,B\n") + "NA,0.5,0.5\n", "line 6 names no layer"),
        (CLEAN + "# 0.5,0.5\n", "line 6, column 'A' holds '# 0.5'"),
        ('token,A,B\n"\n0.5,0.5,0\n",0.5,0.5\n', "line 2 opens a quote that takes in other rows"),
        (each_line("{1}", "layer_0,layer_1\n"), "add a layer column"),
        (CLEAN + "0.5\n", "line 6, column 'B' is empty"),
        (CLEAN + "0,5,0,5\n", "line 6 has 4 cells"),
        (CLEAN + "nan,0.5\n", "line 6 holds NaN"),
        (CLEAN + "5.1,0.49\n", "line 6 does not sum to 1"),
        (CLEAN + '"0.5,0.5\n', "not CSV"),
        ("0.9,0.8\n0.1,0.2\n", "--values scores"),
        (each_line("{},{}", "n,A,B\n"), "column 'n' holds whole numbers"),
        (each_line("x{},{}", "group,A,B\n") + "Mean,0.385,0.615\n", "line 6 is a summary"),
        (each_line("x,{1}", "layer,A,B\n") + ",0.5,0.5\n", "line 6 names no layer"),
        (each_line("{},{}", "mask,A,B\n"), "line 4 has the mask '2'"),
        (each_line("0,{1}", "mask,A,B\n"), "no real token"),
        ("layer,A,B\n" + "".join(f"{n},0.4,0.6\n" for n in range(2000)), "limit of 1,024 layers"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_broken_table_names_its_cause(content, cause, log, capsys):
    assert cause in error_of(capsys, "score", log(content), "--top-k", 1)


def test_every_format_gives_the_textbook_result(tmp_path, log, capsys):
    mask = torch.arange(24) % 3 > 0
    padded = LOGITS.masked_fill(~mask[:, None], torch.nan)
    rows = [
        {"layer": layer, "mask": bool(real), "logits": values}
        for layer in range(2)
        for real, values in zip(mask, padded[layer].tolist(), strict=True)
    ]
    flat = [
        {"layer": r["layer"], "mask": r["mask"], **{f"e{e}": v for e, v in enumerate(r["logits"])}}
        for r in rows
    ]
    np.save(tmp_path / "a.npy", LOGITS[:, mask].softmax(-1).numpy())
    np.savez(
        tmp_path / "a.npz", logits=padded.view(2, 4, 6, 4).numpy(), attention_mask=mask.view(4, 6).numpy()
    )
    np.savez(
        tmp_path / "b.npz",
        x=padded.view(48, 4).numpy(),
        layer=np.arange(48) // 24,
        mask=mask.repeat(2).numpy(),
    )
    tensors = {"layers.2": padded[0].bfloat16(), "layers.10": padded[1].bfloat16(), "mask": mask}
    save_file(tensors, tmp_path / "a.safetensors")
    log(LOGITS[:, mask].tolist(), "a.json")
    log({"layers": padded.tolist(), "mask": mask.tolist()}, "b.json")
    log(rows, "c.json")
    log(flat, "d.json")
    log({key: [row[key] for row in flat] for key in flat[0]}, "e.json")
    log([{"layer": n, "probs": LOGITS[n, mask].softmax(-1).tolist()} for n in range(2)], "f.json")
    log("\n".join(map(json.dumps, rows)), "a.jsonl")
    log({key: {n: row[key] for n, row in enumerate(flat)} for key in flat[0]}, "g.json")
    log({"layers": [{"moe_layer": n, "logits": LOGITS[n, mask].tolist()} for n in range(2)]}, "h.json")
    log([{"id": 0, "router_logits": part.tolist()} for part in LOGITS[:, mask].split(5, 1)], "i.json")
    log({"columns": list(flat[0]), "data": [list(row.values()) for row in flat]}, "j.json")
    log(dict(enumerate(flat)), "k.json")
    log("\n".join(map(json.dumps, rows)).encode(), "l.JSON")
    log([row if row["mask"] else {"mask": 0, "logits": None} for row in rows], "m.json")
    log(json.dumps({"logits": padded.tolist(), "mask": mask.tolist()}).replace("NaN", "null"), "n.JSON")
    np.savez(tmp_path / "c.npz", router_logits=LOGITS[:, mask].numpy(), hidden_states=np.ones((2, 16, 7)))
    log("\n".join(",".join(map(str, cells)) for cells in [flat[0], *(row.values() for row in flat)]))
    for file in sorted(tmp_path.iterdir()):
        layers = json_of(capsys, "score", file, "--top-k", 2)["layers"]
        for layer, logits in zip(layers, LOGITS[:, mask], strict=True):
            assert layer["counts"] == logits.topk(2).indices.flatten().bincount().tolist(), file.name
            assert layer["score"] == pytest.approx(textbook_score(logits, 2).item()), file.name


@pytest.mark.parametrize("header", ["0,1,2,3", "1,2,3,4", "3,7,12,20"])
def test_a_header_of_numbers_is_not_a_token(header, log, capsys):
    body = "".join(",".join(map(str, row)) + "\n" for row in LOGITS[0].tolist())
    (layer,) = json_of(capsys, "score", log(f"{header}\n{body}" * 2), "--top-k", 1)["layers"]
    assert layer["counts"] == (2 * LOGITS[0].argmax(1).bincount()).tolist()


def test_batches_do_not_change_the_record(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    sequences = np.minimum(random.geometric(0.15, 400), 30)  # from 60 tokens to 1, interleaved
    logits, groups = random.normal(size=(400, 4)), np.where(sequences % 3, "a", "b")
    np.savez(tmp_path / "scores.npz", logits=logits, sequence=sequences, group=groups)
    chosen = np.argsort(-logits)[:, :2]
    np.savez(tmp_path / "ids.npz", topk_ids=chosen, sequence=sequences, group=groups)
    pairs = [(a, b) for a in range(400) for b in range(a) if sequences[a] == sequences[b]]
    matches = sum(len({*chosen[a]} & {*chosen[b]}) for a, b in pairs)
    parts = [torch.tensor(logits[sequences == one]) for one in set(sequences)]
    monkeypatch.setattr("turnout.audit.logs.layers._BATCH_NUMBERS", 64)
    for name in ("ids.npz", "scores.npz"):
        record = score_log(tmp_path / name, 2, num_experts=4).record
        (layer,) = record.layers
        assert (layer.detail.pairs, layer.detail.matches) == (len(pairs), matches)
        assert record.domains["b"].layers[0].counts == np.bincount(chosen[groups == "b"].ravel()).tolist()
    assert layer.score == pytest.approx(textbook_score(torch.tensor(logits), 2).item())
    within = sum(len(part) * textbook_score(part, 2).item() for part in parts)
    assert layer.detail.sequence_score_sum == pytest.approx(within)


def test_an_array_is_never_whole_in_float64(tmp_path):
    np.save(path := tmp_path / "a.npy", torch.randn(80_000, 64).half().numpy())
    tracemalloc.start()
    try:
        assert score_log(path, 1).record.layers[0].tokens == 80_000
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size


def test_what_the_numbers_are_can_be_said(tmp_path, capsys):
    np.save(tmp_path / "logits.npy", LOGITS.numpy())
    np.save(tmp_path / "scores.npy", LOGITS.sigmoid().numpy())
    expected = torch.nn.functional.normalize(LOGITS.sigmoid(), p=1, dim=-1).mean((0, 1)).tolist()
    for name, values in (("logits.npy", "sigmoid-logits"), ("scores.npy", "scores")):
        result = json_of(
            capsys, "score", tmp_path / name, "--top-k", 1, "--values", values, "--axes", "sequences,tokens"
        )
        (layer,) = result["layers"]
        assert layer["mean_probs"] == pytest.approx(expected)
        assert layer["detail"]["pairs"] == 2 * 24 * 23 // 2


def test_axes_in_any_order(tmp_path, log, capsys):
    expected = pytest.approx([textbook_score(logits, 1).item() for logits in LOGITS])
    np.save(tmp_path / "a.npy", LOGITS.view(2, 4, 6, 4).permute(2, 0, 1, 3).numpy())
    by_token = log([{"token": "a", "logits": rows} for rows in LOGITS.transpose(0, 1).tolist()], "a.json")
    by_layer = log([{"logits": rows} for rows in LOGITS.tolist()], "b.json")
    np.savez(tmp_path / "flat.npz", logits=LOGITS.numpy(), attention_mask=np.ones((4, 6), int))
    for file, axes, pairs in (
        (tmp_path / "a.npy", "tokens,layers,sequences", 4 * 15),
        (tmp_path / "flat.npz", "layers,tokens", 4 * 15),
        (by_token, "tokens,layers", 0),
        (by_layer, "layers,tokens", 0),
    ):
        layers = json_of(capsys, "score", file, "--top-k", 1, "--axes", axes)["layers"]
        assert [layer["score"] for layer in layers] == expected
        assert layers[0]["detail"]["pairs"] == pairs


def test_rounding_is_not_blamed_on_the_router_in_silence(tmp_path, capsys):
    logits = torch.randn(4000, 256).double()
    np.save(tmp_path / "rounded.npy", (0.3 * logits[:, :32]).softmax(-1).numpy().round(3))
    assert "the last choice is an exact tie" in output_of(
        capsys, "score", tmp_path / "rounded.npy", "--top-k", 4
    )
    np.save(tmp_path / "sigmoid.npy", (3 * logits).sigmoid().numpy())
    assert (
        json_of(capsys, "score", tmp_path / "sigmoid.npy", "--top-k", 8, "--values", "scores")["findings"]
        == []
    )


def test_broken_arrays_name_their_cause(tmp_path, log, capsys):
    np.save(tmp_path / "objects.npy", np.array([{}, {}]))
    np.savez(tmp_path / "mask.npz", probs=np.eye(3), mask=np.ones(2))
    causes = {
        tmp_path / "objects.npy": "objects",
        tmp_path / "mask.npz": "the mask has the shape [2]",
        log([{"topk_weights": [0.6, 0.4]}], "top.json"): "only each token's top k",
        log('{"p": [1, 0]}\n\n{"p": [1, 0]}\n{"p": [1,', "cut.jsonl"): "line 4 is not valid JSON",
        log('{"p": [0.5, 0.5]}\n\n{"p": [0.5]}\n', "short.jsonl"): "has the shape [1] in line 3",
        log('{"p": [0.5, 0.5]}\n\n{"p": [0.5, null]}\n', "null.jsonl"): "line 3 holds NaN or null",
        log([{"layer": n, "p": [0.5, 0.5]} for n in (0, None)], "layer.json"): "entry 2 names no layer",
        log([[0, 1, 2], [0.1, -1, 2], [0.3, 1, 2]], "header.json"): "token 0 numbers the experts",
        log([{"logits": [[1, 0], [0, 1]]}], "axes.json"): "--axes tokens,layers",
        log({"probs": [[1, 0], [0, 1]], "padding_mask": [0, 1]}, "pad.json"): "unclear what 'padding_mask'",
        tmp_path / "absent.npy": "No such file",
        log(b"PK\x03\x04", "cut.npz"): "damaged",
        log(b"\x10\0\0\0", "cut.safetensors"): "damaged",
        log([[0.5, 0.5], [1]], "ragged.json"): "rows of different lengths",
        log([["a", "b"]], "text.json"): "other than numbers",
        log([], "empty.json"): "no array of [tokens, experts]",
        log("[" * 10**5, "deep.jsonl"): "not valid JSON",
        log(CLEAN, "book.xlsx"): "save it as one of .csv",
    }
    for file, cause in causes.items():
        assert cause in error_of(capsys, "score", file, "--top-k", 1)
    assert "only 2 experts" in error_of(capsys, "score", log(CLEAN), "--top-k", 3)


def test_groups_are_scored_alone_and_pooled(log, capsys):
    file = log("group,A,B\n" + "x,0.9,0.1\n" * 4000 + "y,0.1,0.9\n" * 4000)
    result = json_of(capsys, "score", file, "--top-k", 1)
    assert [result["score"], *(part["score"] for part in result["domains"].values())] == pytest.approx(
        [1, 1.8, 1.8]
    )
    assert [finding["kind"] for finding in result["findings"]] == ["pooled_domains"]
    file = log("group,A,B\n" + "".join(f"x{n},0.9,0.1\ny{n},0.1,0.9\n" * 4 for n in range(1000)))
    result = json_of(capsys, "score", file, "--top-k", 1)
    assert (result["domains"], [finding["kind"] for finding in result["findings"]]) == (
        {},
        ["pooled_sequences"],
    )


def test_four_tokens_get_exact_numbers_and_no_verdict(log, capsys):
    output = output_of(capsys, "score", log("0.5001,0.4999\n" * 4), "--top-k", 1, "--fail-on", "info")
    assert all(part in output for part in ("0 4 2.00 0.5001", "S = 1.0002", "4 tokens are too few to judge"))


def test_findings_set_the_exit_status_after_all_is_saved(log, tmp_path):
    file, out = log(BODY * 1000), tmp_path / "out"
    statuses = [
        turnout("score", file, "--top-k", 1, "--out", out, "--fail-on", level)
        for level in ("critical", "warning", "info")
    ]
    assert statuses == [0, 3, 3]
    assert Record.load(out / "record.json").layers[0].counts == [3000, 1000]
    assert "hides uneven counts" in (out / "report.html").read_text(encoding="utf-8")


def test_names_stay_text_in_the_terminal(log, capsys):
    rows = "".join(f"\x1b[2J{n}[red],\x1b]0;{n},0.9,0.1\n" for n in range(2)) * 500
    output = output_of(capsys, "score", log("layer,group,A,B\n" + rows), "--top-k", 1)
    assert "\x1b" not in output
    assert r"Layer \x1b[2J0[red] has collapsed" in output
