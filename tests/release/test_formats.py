"""Files that the first release wrote. Every later one must open them whole."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import turnout
from tests.kernels.problems import relative_error
from tests.release.samples import MODELS, logits
from tests.runs import error_of, json_of, metrics, output_of
from turnout._folder import Folder
from turnout.audit.audit import Audit
from turnout.plan import Plan
from turnout.saved.folders import Description

SAVED = Path(__file__).with_name("format_1")
EXPECTED = load_file(SAVED / "expected.safetensors")


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAVED, tmp_path / "saved"))


def assert_holds(actual, saved):
    """Later versions may add keys."""
    if isinstance(saved, dict):
        for key, value in saved.items():
            assert_holds(actual[key], value)
    elif isinstance(saved, list):
        for pair in zip(actual, saved, strict=True):
            assert_holds(*pair)
    else:
        assert actual == pytest.approx(saved)


def saved_json(name):
    return json.loads(Path(name).read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_its_logits(name):
    assert relative_error(logits(turnout.load(name)), EXPECTED[name]) < 1e-4


@pytest.mark.parametrize("name", ["run", "sharded_run"])
def test_a_run_resumes_with_its_optimiser(name, capsys):
    before = metrics(Path(name))
    json_of(capsys, "train", "prose.txt", "--out", name, "--resume", "--steps", 5)
    *kept, added = metrics(Path(name))
    assert (kept, added["step"]) == (before, 5)
    state = load_file(f"{name}/checkpoint.safetensors")
    assert {int(value) for key, value in state.items() if key.endswith(".step")} == {5}


def test_a_run_of_format_1_goes_on_reading_json_as_plain_text(capsys):
    Path("prose.txt").rename("prose.json")
    for steps in (5, 6):  # the second time from the migrated checkpoint
        assert (
            json_of(capsys, "train", "prose.json", "--out", "run", "--resume", "--steps", steps)["step"]
            == steps
        )
    assert "is not JSON" in error_of(capsys, "train", "prose.json", "--out", "new")


def test_a_run_of_format_2_gives_its_logits_and_resumes_on_its_field(capsys, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAVED.with_name("format_2"), "format_2"))
    expected = load_file("expected_of_field_run.safetensors")["field_run"]
    assert relative_error(logits(turnout.load("field_run")), expected) < 1e-4
    assert (
        json_of(capsys, "report", "field_run")["final_val_loss"]
        == metrics(Path("field_run"))[-1]["final_val_loss"]
    )
    assert json_of(capsys, "train", "rows.json", "--out", "field_run", "--resume", "--steps", 5)["step"] == 5


def test_a_fine_tuning_run_gives_its_logits_and_its_report_and_resumes(capsys, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAVED.with_name("finetuning_format_1"), "finetuning"))
    assert relative_error(logits(turnout.load("tuned")), load_file("expected.safetensors")["tuned"]) < 1e-4
    assert_holds(json_of(capsys, "report", "tuned"), saved_json("tuned/finetune.json"))
    before = metrics(Path("tuned"))
    json_of(capsys, "finetune", "base", "prose.txt", "--out", "tuned", "--resume", "--steps", 3)
    *kept, added = metrics(Path("tuned"))
    assert (kept, added["step"]) == (before, 3)
    state = load_file("tuned/finetune.safetensors")
    assert {int(value) for key, value in state.items() if key.endswith(".step")} == {3}
    Path("tuned/finetune.json").write_text(from_the_future(Path("tuned/finetune.json").read_text("utf-8")))
    assert "upgrade Turnout" in error_of(capsys, "report", "tuned")


def test_a_muon_run_and_its_compressed_model_give_their_logits_and_it_resumes(capsys, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAVED.with_name("muon_format_2"), "muon"))
    for name, expected in load_file("expected.safetensors").items():
        assert relative_error(logits(turnout.load(name)), expected) < 1e-4
    assert saved_json("compressed/turnout.json")["format"] == 2
    resume = ("train", "prose.txt", "--validation", "held.txt", "--out", "run", "--resume", "--tokens", 160)
    assert json_of(capsys, *resume)["step"] == 5


def test_a_plain_decoder_is_still_described_in_format_1():
    saved = saved_json("compressed/turnout.json")
    again = json.loads(Description.model_validate_json(json.dumps(saved)).model_dump_json())
    assert (again["format"], again["decoder"]) == (1, saved["decoder"])


def test_routes_replay_to_their_record():
    record, model = turnout.Record.load("record.json"), turnout.load("run")
    assert_holds(record.model_dump(mode="json"), saved_json("record.json"))
    for block in model.blocks:
        block.ffn.router.selection_bias[0] = 100  # without the routes, every token would now go there
    with turnout.replay(model, turnout.Routes.load("routes.safetensors")), turnout.watch(model) as seen:
        assert relative_error(logits(model), EXPECTED["run"]) < 1e-4
    assert [(one.counts, one.kept) for one in seen.record().layers] == [
        (one.counts, one.kept) for one in record.layers
    ]


def test_a_record_of_format_1_does_not_know_its_unrouted_tokens():
    old = turnout.Record.load("record.json")
    with turnout.watch(model := turnout.load("run")) as seen:
        logits(model)
    (old + seen.record()).save("pooled.json")
    pooled = saved_json("pooled.json")
    assert (old.format, pooled["format"]) == (1, 2)
    assert [(one["unrouted_tokens"], one["experts_per_token"]) for one in pooled["layers"]] == [(None, 2)] * 2


@pytest.mark.parametrize("name", ["unrouted.json", "counts.json", "expert_ids.json"])
def test_a_record_of_format_2_opens_whole(name):
    path = SAVED.with_name("format_2") / name
    record = turnout.Record.load(path)
    assert_holds(json.loads(record.model_dump_json()), saved_json(path))
    assert ("unrouted" in {one.kind for one in record.judge().findings}) == (name == "unrouted.json")


@pytest.mark.parametrize("name", ["plan/plan.json", "compressed/compression.json"])
def test_results_are_reported_again(name, capsys):
    assert_holds(json_of(capsys, "report", Path(name).parent), saved_json(name))


def test_a_plan_of_format_1_gets_a_verdict_from_its_own_figures(capsys):
    old = json_of(capsys, "report", "plan")
    assert old["verdict"].startswith("Fits: needs 151.2 KiB of 74.51 GiB per device.")
    assert old["memory"]["device"] == {"total": saved_json("plan/plan.json")["step"]["device_bytes"]}
    Plan.load("plan/plan.json").save("again.json")
    assert saved_json("again.json") | {"report": old["report"]} == old | {"format": 2}


def test_a_plan_of_format_2_opens_whole(capsys):
    shutil.copytree(SAVED.with_name("plan_format_2"), "new")
    saved = saved_json("new/plan.json")
    assert saved.pop("verdict")  # its words may change
    assert_holds(new := json_of(capsys, "report", "new"), saved)
    assert (new["format"], new["memory"]["fits"], len(new["advice"])) == (2, False, 1)


def test_a_compression_has_domains_and_gguf_types_since_format_2(capsys):
    old = json_of(capsys, "report", "compressed")
    assert (old["format"], old["after"]["domains"], old["layers"][0]["formats"]) == (1, {}, {})
    assert "Each domain" not in Path("compressed/report.html").read_text(encoding="utf-8")
    shutil.copytree(SAVED.with_name("format_2") / "compression", "new")
    assert_holds(new := json_of(capsys, "report", "new"), saved_json("new/compression.json"))
    assert (new["format"], new["layers"][0]["format"]) == (2, "Q4_0")
    assert list(new["after"]["domains"]) == ["prose.txt", "digits.txt"]


def test_an_audit_says_what_could_go_since_format_2(capsys):
    assert output_of(capsys, "report", "audit").startswith("The routing needs attention: in 2 of 2 layers")
    assert Audit.load(Folder(Path("audit"))).source.pruning is None
    shutil.copytree(SAVED.with_name("audit_format_2"), "new")
    saved = saved_json("new/audit/audit.json")
    assert (saved["format"], len(saved["pruning"]["cuts"])) == (2, 3)
    assert_holds(Audit.load(Folder(Path("new/audit"))).source.pruning.model_dump(), saved["pruning"])
    assert saved["pruning"]["command"] in output_of(capsys, "report", "new/audit")
    step = saved_json("new/diverged/diverged.json")["step"]
    assert output_of(capsys, "report", "new/diverged").startswith(f"Diverged at step {step}: ")


def test_an_audit_keeps_its_sample(capsys):
    json_of(capsys, "audit", "run", "prose.txt", "--max-tokens", 64, "--out", "again")
    assert json_of(capsys, "compare", "audit", "again")["changed_routes"] == 0


def from_the_future(text):
    """It may have other keys too."""
    return json.dumps({"novelty": 1} | json.loads(text) | {"format": 9})


def report(folder):
    from turnout.cli.report import report

    report(Path(folder))


@pytest.mark.parametrize(
    ("name", "key", "open_it"),
    [
        ("record.json", None, turnout.Record.load),
        ("plan/plan.json", None, Plan.load),
        ("routes.safetensors", "turnout.routes", turnout.Routes.load),
        ("run/checkpoint.safetensors", "turnout", turnout.load),
        ("run/checkpoint.safetensors", "turnout.storage", turnout.load),
        ("compressed/turnout.json", None, turnout.load),
        ("compressed_transformers/turnout.json", None, turnout.load),
        ("compressed/compression.json", None, report),
        ("audit/audit.json", None, report),
        ("audit/sample.safetensors", "turnout", report),
    ],
)
def test_a_later_format_asks_for_an_upgrade(name, key, open_it):
    path = Path(name)
    if key:
        with safe_open(path, "pt") as file:
            metadata, tensors = (
                file.metadata(),
                {one: torch.clone(file.get_tensor(one)) for one in file.offset_keys()},
            )
        save_file(tensors, path, metadata | {key: from_the_future(metadata[key])})
    else:
        path.write_text(from_the_future(path.read_text(encoding="utf-8")), encoding="utf-8")
    with pytest.raises(
        ValueError, match=f"{path.name}: .*reads (format 1|formats 1 to .), not 9; upgrade Turnout"
    ):
        open_it(path.parent if open_it in (turnout.load, report) else path)


@pytest.mark.parametrize("command", ["plan", "audit"])
def test_a_later_format_is_not_replaced(command, capsys):
    path = Path(command, f"{command}.json")
    path.write_text(from_the_future(path.read_text(encoding="utf-8")), encoding="utf-8")
    assert "upgrade Turnout" in error_of(capsys, command, "run", "--out", command)


def test_routes_are_not_taken_for_a_log(capsys):
    assert "Turnout's routes" in error_of(capsys, "score", "routes.safetensors", "--top-k", 1)
