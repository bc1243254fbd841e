"""`turnout plan`."""

import json
import subprocess
import sys

import pytest

from tests.hf.families import saved_model, tiny_config
from tests.report.browser import opened
from tests.runs import error_of, json_of, output_of, tensors, train, turnout

pytestmark = pytest.mark.usefixtures("workspace")


def test_sizes_as_people_type_them(capsys):
    flags = "--experts 8 --top-k 2 --total-parameters 47B --active-parameters 13B"
    flags += " --tokens 8K --context 256K --devices 4 --memory 80GiB"
    plan = json_of(capsys, "plan", *flags.split(), "--network-bandwidth", "400Gb/s", "--drop-rate", "1%")
    scenario, hardware = plan["scenario"], plan["scenario"]["hardware"]
    assert (plan["total_parameters"], plan["active_parameters"]) == (47 * 10**9, 13 * 10**9)
    assert (scenario["tokens"], scenario["context"], scenario["drop_rate"]) == (8192, 262_144, 0.01)
    assert (hardware["memory"], hardware["network_bandwidth"]) == (80 * 2**30, 50e9)
    assert 1 < plan["straggler_device"] < plan["straggler_expert"] < 1.05


def test_what_has_no_source_is_unknown(capsys):
    assert "KV cache of 4,096 tokens Unknown" in output_of(capsys, "plan", "kimi-k3")
    assert json_of(capsys, "plan", "--experts", 8, "--top-k", 2)["total_parameters"] is None


@pytest.mark.parametrize(
    "flags",
    [
        "deepseek-v3 --devices 4096 --workload decode --weight-format int4 --exchange-format mxfp8",
        "motif-3 --latency 5us --d-head 128 --workload prefill",
        "--experts 1 --top-k 1 --tokens 1",
        "--experts 8 --top-k 8 --total-parameters 1B --active-parameters 1B --devices 8",
        "--total-parameters 70B --depth 80 --heads 64 --kv-heads 8 --d-model 8192",
        "--depth 62 --heads 64 --d-head 128",
        "--preset dense",
        "tiny.toml --top-k 1",
    ],
)
def test_any_knowledge_gives_a_table_and_a_page(workspace, capsys, flags):
    printed = output_of(capsys, "plan", *flags.split(), "--out", "plan")
    assert "…" not in printed
    assert not {"nan", "inf", "None"} & set(printed.replace("%", " ").split())
    page = (workspace / "plan/report.html").read_bytes()
    (workspace / "plan/report.html").unlink()
    assert output_of(capsys, "report", "plan") == printed
    assert (workspace / "plan/report.html").read_bytes() == page


def test_a_run_and_its_record(workspace, capsys):
    assert train("run") == 0
    plan = json_of(capsys, "plan", "run", "--record", "run", "--devices", 2)
    weights = sum(
        one.numel() for name, one in tensors(workspace / "run").items() if name.startswith("model.")
    )
    layers = json.loads((workspace / "run/record.json").read_text())["layers"]
    assert plan["total_parameters"] == json_of(capsys, "plan", "tiny.toml")["total_parameters"] == weights
    assert plan["straggler_expert"] == pytest.approx(sum(one["max_load"] for one in layers) / 2)
    assert "measured placed" in output_of(capsys, "plan", "--record", "run/record.json", "--devices", 2)
    assert "routes to 2 of 4 experts, but the model to 2 of 8" in error_of(
        capsys, "plan", "mixtral", "--record", "run"
    )
    assert "is not a plan" in error_of(capsys, "plan", "run", "--out", "run")


def test_a_compressed_model_is_planned_as_it_is(workspace, capsys):
    saved_model(workspace / "model")
    small = ("--max-tokens", 256, "--eval-tokens", 64, "--context", 32, "--cache-context", 100)
    made = json_of(capsys, "compress", "model", "prose.txt", "--budget", "30%", "--out", "small", *small)[
        "after"
    ]
    plan = json_of(capsys, "plan", "small", "--weight-format", "float32", "--context", 100)
    assert (plan["total_parameters"], plan["active_parameters"]) == (
        made["total_parameters"],
        made["active_parameters"],
    )
    assert (plan["weights"]["saved"]["bytes"], plan["caches"]["own"]["bytes"]) == (
        made["bytes"],
        made["cache_bytes"],
    )


def test_this_machine_is_measured(capsys):
    plan = json_of(capsys, "plan", "mixtral", "--hardware", "local", "--device", "cpu")
    hardware = plan["scenario"]["hardware"]
    assert (hardware["source"], hardware["link_bandwidth"]) == ("measured just now", None)
    assert [step["devices"] for step in plan["scaling"]] == [1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "nothing to plan"),
        ("--experts 8", "--experts needs --top-k"),
        ("--experts 8 --top-k 9", "cannot take 9 of 8 experts"),
        ("--experts 0 --top-k 1", "--experts must be a whole number above 0"),
        ("--experts 1M --top-k 2", "too many to simulate"),
        ("--experts 8 --top-k 2 --tokens -5", "--tokens must be like 4096 or 256K"),
        ("--experts 8 --top-k 2 --tokens 1e30", "tokens: Input should be less than"),
        (
            "--experts 8 --top-k 2 --total-parameters 13B --active-parameters 47B",
            "cannot be more than the total",
        ),
        ("--experts 8 --top-k 2 --total-parameters 47B --active-parameters 1B", "must be at least 11.75B"),
        ("--experts 8 --top-k 8 --total-parameters 47B --active-parameters 13B", "active must equal total"),
        (
            "--experts 8 --top-k 2 --total-parameters 1B --depth 32 --d-model 4K --d-hidden 14K",
            "routed experts alone have 45.1B",
        ),
        ("--experts 8 --top-k 2 --depth 4 --dense-layers 4", "leave none"),
        ("--depth 4 --heads 6 --kv-heads 4 --d-head 8", "must be a multiple of kv_heads"),
        ("--preset hybrid --depth 1M", "less than or equal to 1024"),
        ("--preset hybrid --total-parameters 1B", "no setting of Turnout's decoder"),
        ("mixtral --preset hybrid", "not both"),
        ("mixtral --d-model 8", "--d-model does not apply"),
        ("mixtral --activation gelu", "--activation does not apply"),
        ("mixtral --memory 80", "may lack its unit"),
        ("--preset dense --experts 8 --top-k 2", "is dense"),
        ("mixtral --top-k 9", "cannot take 9 of 8"),
        ("mixtral --devices 8 --expert-parallel 3", "whole groups of 3"),
        ("mixtral --devices 16 --expert-parallel 16", "cannot share out the 8 experts"),
        ("mixtral --devices 64 --tokens 4", "each needs a token"),
        ("mixtral --workload train --weight-format int4", "cannot be trained"),
        ("mixtral --acceptance 85", "must be a share from 0 to 1"),
        ("mixtral --drop-rate nan", "must be a share from 0 to 1"),
        ("mixtral --latency nan", "finite number"),
        ("mixtral --hardware h1000", "choose from a100"),
        ("mixtral --device cpu", "needs --hardware local"),
        ("mixtrl", "or one of mixtral-8x7b"),
        ("prose.txt", "cannot read prose.txt"),
    ],
)
def test_contradictory_or_absurd_input_is_refused(capsys, flags, message):
    assert message in error_of(capsys, "plan", *flags.split())


@pytest.mark.parametrize("key", ["num_hidden_layers", "num_local_experts"])
def test_an_absurd_config_is_refused_before_it_is_built(workspace, capsys, key):
    (workspace / "huge.json").write_text(json.dumps(tiny_config("mixtral").to_dict() | {key: 10**12}))
    assert f"has {key} = 1,000,000,000,000" in error_of(capsys, "plan", "huge.json")


def test_a_misspelt_name_in_a_config_is_called_unknown(workspace, capsys):
    (workspace / "typo.json").write_text(
        json.dumps(tiny_config("mixtral").to_dict() | {"hidden_act": "SILU"})
    )
    assert "cannot build typo.json: 'SILU' is unknown" in error_of(capsys, "plan", "typo.json")


def test_bare_numbers_do_not_wait_for_torch():
    code = "import sys, turnout.cli as c; assert c.main(['plan', 'kimi-k3', '--out', 'p']) == 0; "
    subprocess.run([sys.executable, "-c", code + "assert 'torch' not in sys.modules"], check=True)


@pytest.mark.slow
def test_the_page_draws_its_curves_and_a_name_stays_text(workspace):
    name = "<img src=x onerror=alert(1)>.json"
    tiny_config("mixtral").to_json_file(workspace / name)
    assert turnout("plan", name, "--out", "plan") == 0
    with opened(workspace / "plan/report.html") as page:
        assert page.locator("h1").inner_text() == name
        assert page.locator(".chart .main-svg").count() >= page.locator(".chart").count() == 7


def test_a_folder_with_a_published_model_s_name(workspace, capsys):
    first, again = (json_of(capsys, "plan", "kimi-k3", "--out", "kimi-k3") for _ in range(2))
    assert first == again
    assert train("deepseek-v3", "--steps", 1) == turnout("plan", "deepseek-v3") == 0
    assert "and not the published DeepSeek-V3" in capsys.readouterr().err
