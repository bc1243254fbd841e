"""`score` on what serving engines dump: chosen experts, and counts."""

import json
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.runs import error_of, json_of, output_of, turnout

RANDOM = np.random.default_rng(0)
IDS = RANDOM.random((200, 3, 6)).argsort()[..., :2].copy()  # [tokens, layers, k]
GATES = RANDOM.dirichlet([1, 1], (200, 3))
STEPS = np.array(
    [[np.bincount(one.ravel(), minlength=6) for one in step.swapaxes(0, 1)] for step in np.split(IDS, 5)]
)
COUNTS = [[Counter(IDS[:, layer].flat)[expert] for expert in range(6)] for layer in range(3)]
BY_LAYER = IDS.swapaxes(0, 1).copy()
TOKENS = [(t, n, IDS[t, n].tolist(), GATES[t, n].tolist()) for t in range(200) for n in range(3)]
LOADS = [(step, n, STEPS[step, n].tolist()) for step in range(5) for n in range(3)]


def table(header, rows):
    return "".join(",".join(map(str, row)) + "\n" for row in [[header], *rows])


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """Write the file that a command line starts with, and return that line."""
    monkeypatch.chdir(tmp_path)

    def save(line, content):
        path = Path(line.split()[0])
        match path.suffix:
            case ".npy":
                np.save(path, content)
            case ".npz":
                np.savez(path, **content)
            case ".safetensors":
                save_file(content, path)
            case ".json":
                path.write_text(json.dumps(content, default=np.ndarray.tolist))
            case ".jsonl":
                path.write_text("".join(json.dumps(row, default=np.ndarray.tolist) + "\n" for row in content))
            case _:
                path.write_text(content)
        return "score", "--top-k", 2, *line.split()

    return save


CHOSEN = {
    "a.npy": IDS.astype(np.uint8),
    "b.npy": BY_LAYER.astype(np.float32),
    "c.npy --axes sequences,tokens,layers": IDS.reshape(4, 50, 3, 2),
    "vllm.npz": {"routed_experts": np.concatenate([IDS, -np.ones_like(IDS), 0 * IDS]).reshape(6, 100, 3, 2)},
    "sglang.npz": {"topk_ids_of_layer": np.concatenate([BY_LAYER, -np.ones_like(BY_LAYER)], -1)},
    "gates.npz": {"selected_experts": IDS, "probs": GATES, "hidden_states": np.ones((200, 3, 7))},
    "a.safetensors": {f"layers.{n}.topk_ids": BY_LAYER[n] for n in range(3)},
    "a.json": {"topk_ids": IDS, "topk_weights": GATES},
    "requests.jsonl": [{"id": "a", "routed_experts": part} for part in np.split(IDS, [3, 50])],
    "tokens.jsonl": [{"layer": n, "experts": ids, "weights": gates} for _, n, ids, gates in TOKENS],
    "ids.csv": table("token,layer,expert_0,expert_1", ([t, n, *ids] for t, n, ids, _ in TOKENS)),
    "joined.csv": "".join(table("token,layer,e0,e1", [["a", n, *ids]]) for _, n, ids, _ in TOKENS),
    "gates.csv": table("layer,e0,w0,e1,w1", ([n, e[0], w[0], e[1], w[1]] for _, n, e, w in TOKENS)),
}
COUNTED = {
    "a.npy": STEPS,
    "expert_load.npy": STEPS.sum(0),
    "b.npy --values counts --axes layers,steps": STEPS.swapaxes(0, 1),
    "megatron.npz": {"tokens_per_expert": STEPS.astype(np.float32)},
    "map.npz": {"routing_map": np.eye(6, dtype=bool)[BY_LAYER].any(-2)},
    "a.safetensors": {f"blk.{n}.ffn_down_exps.weight.counts": STEPS.sum(0)[n] for n in range(3)},
    "sglang.json": {"rank": 0, "logical_count": STEPS, "average_utilization_rate_over_window": None},
    "layers.json": {f"layer_{n}": dict(reversed(list(enumerate(COUNTS[n])))) for n in range(3)},
    "keys.json --axes layers": dict(enumerate(COUNTS)),
    "layers.jsonl": [{"layer": n, "tokens_per_expert": counts} for _, n, counts in LOADS],
    "means.jsonl": [{"layer": n, "probs": [1 / 6] * 6, "counts": counts} for _, n, counts in LOADS],
    "means.csv": table(
        "layer," + ",".join(f"{stem}_{e}" for stem in ("prob", "count") for e in range(6)),
        ([n, *[1 / 6] * 6, *counts] for _, n, counts in LOADS),
    ),
    "steps.jsonl": [{"step": step, "expert_load": counts} for step, counts in enumerate(STEPS)],
    "wide.csv": table("step,layer,0,1,2,3,4,5", ([step, n, *counts] for step, n, counts in LOADS)),
    "pandas.csv --axes layers": table(",0,1,2,3,4,5", ([n, *counts] for n, counts in enumerate(COUNTS))),
    "long.csv": table(
        "layer_id,expert_id,count", ([n, e, c[e]] for _, n, c in LOADS for e in range(5, -1, -1))
    ),
}


@pytest.mark.parametrize(
    ("kind", "line"), [*(("expert-ids", line) for line in CHOSEN), *(("counts", line) for line in COUNTED)]
)
def test_every_dump_gives_the_counts_and_no_loss(kind, line, saved, capsys):
    result = json_of(capsys, *saved(line, (COUNTED if kind == "counts" else CHOSEN)[line]))
    assert [(layer["tokens"], layer["counts"]) for layer in result["layers"]] == [
        (200, one) for one in COUNTS
    ]
    assert (result["source"]["values"], result["findings"], result["conventions"]) == (kind, [], [])
    assert {result[key] for key in ("score", "weighted_loss", "z_loss", "weighted_z_loss")} == {None}
    for layer in result["layers"]:
        assert {layer[key] for key in ("score", "z_loss", "z_sum", "prob_sums", "mean_probs")} == {None}
        per_token = (layer["experts_per_token"], layer["unrouted_tokens"])
        assert per_token == ((None, None) if kind == "counts" else (2, 0))


@pytest.mark.parametrize(
    ("line", "content", "cause"),
    [
        ("a.npy", IDS[:9], "--axes tokens,layers"),
        ("a.npy", [[3, 1, 7], [2, 2, 5]], "--values counts, --values expert-ids or --values logits"),
        ("a.npy", GATES[:, 0], "only each token's top k"),
        ("a.npy", [[0, 1], [1, 0]], "with --experts"),
        ("a.npy --experts 4", [[0, 1], [4, 0]], "token 1 names an expert outside 0 to 3"),
        ("a.npy", [[0, 1], [3, 3]], "token 1 names an expert twice"),
        ("topk_ids.npy", [[0, 1, 2]], "more experts than --top-k 2"),
        ("a.json", {"counts": [9, 1, 2]}, "check --top-k"),
        ("a.json", {"counts": [[1, 1, -1]]}, "holds -1, which is not a count"),
        ("a.json", {"counts": [[1, 1, None]]}, "holds nan, which is not a count"),
        ("a.json", {"expert_load": [[0.2, 0.3, 0.5]]}, "Shares and means"),
        ("a.json", {"counts": [0, 0, 0]}, "no token"),
        ("a.json", {"layer_0": {"0": 4, "2": 4, "3": 4}}, "skips some experts"),
        ("counts.json", dict(enumerate(COUNTS)), "--axes layers"),
        ("a.jsonl", [{"counts": counts} for counts in COUNTS], "--axes layers or --axes steps"),
        ("a.csv", table("a,b,c,d,e,f", COUNTS), "--axes layers or --axes steps"),
        ("counts.csv", table("", ([n, *one] for n, one in enumerate(COUNTS))), "column 1 holds row numbers"),
        ("counts.csv", table("a,b,c,d,e,f,all", ([*one, sum(one)] for one in COUNTS)), "'all' holds row"),
        ("a.csv", 'layer,a,b,c\n0,824,"1,581","2,000"\n', "thousands separators"),
        (
            "counts.csv",
            table("step,a,b,c,d,e,f", ([4, *one] for one in [*COUNTS, STEPS.sum((0, 1))])),
            "summary",
        ),
        ("a.csv", "token,e0,e1\na,3,2\nb,NA,NA\nc,1,2\n", "line 3, column 'e0' holds 'NA'"),
        ("a.npz", {"logical_count": STEPS, "physical_count": STEPS}, "unclear which of"),
        ("a.csv", "token,expert\n0,3\n0,1\n", "give each token's experts one row"),
        ("a.csv", "e0,e1\n3,2\n1,\n", "line 3, column 'e1' is empty"),
    ],
    ids=lambda value: value[-24:] if isinstance(value, str) else "",
)
def test_an_unclear_dump_names_the_way_out(line, content, cause, saved, capsys):
    assert cause in error_of(capsys, *saved(line, content))


@pytest.mark.parametrize(
    ("line", "content", "doubt"),
    [
        ("a.npy", IDS, "6 experts are assumed"),
        ("a.npy", [[1, 2], [-1, -1]], "left out as padding"),
        ("counts.npy", COUNTS, "--axes steps"),
        ("counts.npy", [3, 2, 2], "no multiple of --top-k 2"),
        ("counts.npy --axes steps", STEPS.reshape(15, 6).cumsum(0), "running totals"),
        ("a.npy", [[30, 30, 40]], "--values counts"),
        ("a.npy", (np.eye(6)[IDS[:, 0]] * GATES[:, 0, :, None]).sum(1), "S is not the router's"),
        ("a.npy", [[0.5, -1, 2], [-1, -1, -1]], "if they are padding, mask them"),
        ("a.csv", "0,1\n3,2\n", "line 1 is read as a header"),
    ],
    ids=lambda value: value[-24:] if isinstance(value, str) else "",
)
def test_an_assumption_is_said(line, content, doubt, saved, capsys):
    assert turnout(*saved(line, content)) == 0
    assert doubt in capsys.readouterr().err


def test_one_choice_in_a_row(saved, capsys):
    ids = IDS[:, 0, 0]
    for line, content in {
        "a.csv": table("expert", ids[:, None]),
        "b.csv": table("token,expert", (("a", one) for one in ids)),
        "c.csv --values expert-ids": table("expert,gate", ((one, 0.5) for one in ids)),
        "a.json": {"topk_ids": ids},
        "a.npy": ids[:, None],
    }.items():
        (layer,) = json_of(capsys, *saved(line, content), "--top-k", 1)["layers"]
        assert layer["counts"] == np.bincount(ids).tolist(), line


def test_a_real_token_may_have_no_expert(saved, capsys):
    dump = {"topk_ids": [[0, 2], [-1, 2], [-1, -1], [-1, -1]], "mask": [1, 1, 1, 0], "num_experts": 5}
    result = json_of(capsys, *saved("a.json", dump))
    (layer,) = result["layers"]
    assert (layer["counts"], layer["tokens"], layer["unrouted_tokens"]) == ([1, 0, 2, 0, 0], 3, 1)
    assert [finding["kind"] for finding in result["findings"]] == ["unrouted"]


def test_what_is_unknown_is_shown_nowhere(saved, capsys):
    ids = np.concatenate([IDS % 3, IDS % 3 + 3])[..., :1].repeat(10, 0)  # each half uses half of the experts
    ids[:, 2] = 0
    dump = {"routed_experts": ids, "group": np.repeat(["a", "b"], 2000)}
    output = output_of(capsys, *saved("a.npz --experts 7 --out out", dump), "--top-k", 1)
    assert all(
        part in output for part in ("has collapsed", "unused experts", "pooling the domains", "is unknown")
    )
    page = re.sub(r"<(script|style).*?</\1>", "", Path("out/report.html").read_text("utf-8"), flags=re.S)
    for text in (output, page):
        assert not re.search(r"\b(nan|NaN|None)\b|\bS( =| is)? \d|mean probability", text)
    assert output_of(capsys, "report", "out") == output
    assert "nan" not in output_of(capsys, "compare", "out", "out")
    compared = json_of(capsys, "compare", "out", "out")
    assert (compared["score"]["a"], compared["layers"][2]["max_load"]) == (None, [7, 7])


@pytest.mark.parametrize("tokens", [[100] * 32, range(10_000, 10_032)])
def test_averaged_counts_are_not_taken_for_logits(tmp_path, capsys, tokens):
    np.save(tmp_path / "a.npy", np.random.default_rng(0).multinomial(list(tokens), [1 / 8] * 8) / 3)
    assert "look like averaged counts" in error_of(capsys, "score", tmp_path / "a.npy", "--top-k", 2)
