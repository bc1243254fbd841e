import json

import pytest
import torch

from tests.routers import Stack, steered, two_way
from turnout import Balancer, Record, __version__, watch
from turnout.record.record import by_domain


def record_of(model, x):
    with watch(model) as seen:
        model(x)
    return seen.record()


def test_pooling_adds_sums_and_does_not_average_scores():
    layer = steered()
    a, b = record_of(layer, two_way(*[0.9] * 4)), record_of(layer, two_way(*[0.1] * 4))
    assert (a.score, b.score, (a + b).score) == pytest.approx((1.8, 1.8, 1))
    unequal = record_of(layer, two_way(0.9, 0.9, 0.9)) + record_of(layer, two_way(0.1))
    assert unequal.score == pytest.approx(1.2)


def test_parts_pool_to_the_whole():
    model, x = Stack(), torch.randn(100, 8)
    pooled = sum(record_of(model, part) for part in x.split([1, 0, 60, 39]))
    for actual, expected in zip(pooled.layers, record_of(model, x).layers, strict=True):
        assert (actual.tokens, actual.counts) == (100, expected.counts)
        assert (*actual.mean_probs, actual.z_loss) == pytest.approx((*expected.mean_probs, expected.z_loss))


def test_unlike_records_do_not_pool():
    x = torch.randn(4, 4)
    with pytest.raises(ValueError, match="top_k differs: 2 and 3"):
        record_of(steered(4, 2), x) + record_of(steered(4, 3), x)
    with pytest.raises(ValueError, match="different layers"):
        record_of(steered(4, 2), x) + record_of(Stack(), torch.randn(4, 8))


def test_a_reader_can_recompute_the_file(tmp_path):
    model = Stack()
    balancer = Balancer(model, coefficient=0.02, z_coefficient=0.001, scope="global")
    with watch(model) as seen:
        model(torch.randn(50, 8) + 1)
    loss = balancer.loss(seen)
    record = balancer.step(update=False)
    record.save(tmp_path / "record.json")
    assert Record.load(tmp_path / "record.json") == record

    saved = json.loads((tmp_path / "record.json").read_text())
    assert (saved["format"], saved["version"], saved["scope"]) == (2, __version__, "global")
    for layer in saved["layers"]:
        shares = torch.tensor(layer["counts"]) / (layer["tokens"] * layer["top_k"])
        overlap = shares @ torch.tensor(layer["mean_probs"])
        assert layer["score"] == pytest.approx(layer["num_experts"] * float(overlap))
    mean_score = sum(layer["score"] for layer in saved["layers"]) / 2
    assert saved["weighted_loss"] == pytest.approx(saved["coefficient"] * mean_score)
    assert saved["weighted_loss"] + saved["weighted_z_loss"] == pytest.approx(loss.item())


def test_domains_survive_saving_and_pooling(tmp_path):
    layer = steered()
    record = by_domain({"a": record_of(layer, two_way(0.9)), "b": record_of(layer, two_way(0.1, 0.2))})
    (record + record).save(tmp_path / "record.json")
    loaded = Record.load(tmp_path / "record.json")
    assert {name: part.layers[0].counts for name, part in loaded.domains.items()} == {
        "a": [2, 0],
        "b": [0, 4],
    }
    assert (record + record_of(layer, two_way(0.9))).domains == {}


LAYER = {
    "name": "a",
    "num_experts": 2,
    "top_k": 1,
    "tokens": 4,
    "counts": [4, 0],
    "kept": [4, 0],
    "mean_probs": [0.9, 0.1],
}


def test_a_file_with_only_the_documented_keys_opens(tmp_path):
    (tmp_path / "record.json").write_text(json.dumps({"format": 1, "layers": [LAYER]}), "utf-8-sig")
    assert Record.load(tmp_path / "record.json").score == pytest.approx(1.8)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("", "Invalid JSON"),
        ({"format": 3, "layers": []}, "reads formats 1 to 2, not 3"),
        ({"format": 1}, "layers: Field required"),
        ({"layers": [LAYER | {"counts": [4]}]}, "counts has 1 entries for 2 experts"),
        ({"layers": [LAYER | {"counts": [4, 1]}]}, "4 tokens cannot make 5 choices"),
        ({"layers": [LAYER | {"unrouted_tokens": 5}]}, "5 of 4 tokens"),
        ({"layers": [LAYER | {"kept": [3, 1]}]}, "kept more choices"),
        ({"layers": [LAYER | {"mean_probs": [-1, 2]}]}, "negative"),
        ({"layers": [LAYER | {"mean_probs": [7, 9]}]}, "above 1"),
        ({"layers": [LAYER | {"top_k": 2, "counts": [8, 0]}]}, "cannot choose one expert 8 times"),
        ({"layers": [], "coefficient": -1}, "coefficient"),
        ({"layers": [LAYER]}, "no format number"),
    ],
)
def test_a_bad_file_is_named(tmp_path, contents, message):
    (tmp_path / "bad.json").write_text(contents and json.dumps(contents))
    with pytest.raises(ValueError, match=f"bad.json: .*{message}"):
        Record.load(tmp_path / "bad.json")
