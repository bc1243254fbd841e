"""`turnout plan`."""

import json
import re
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


def test_the_verdict_comes_first(workspace, capsys):
    verdict = (
        "Does not fit: needs 164 of 80 GiB per device. Fits from 256 devices. All-to-all bounds the step."
    )
    assert json_of(capsys, "plan", "deepseek-v3", "--devices", 64, "--out", "plan")["verdict"] == verdict
    assert f'<p class="verdict">{verdict}</p>' in (workspace / "plan/report.html").read_text("utf-8")
    assert turnout("plan", "deepseek-v3", "--devices", 64) == 0
    lines = capsys.readouterr().out.splitlines()
    assert (lines[0], len(lines) < 45) == (verdict, True)
    fits = [
        json_of(capsys, "plan", "deepseek-v3", "--devices", count)["step"]["fits"] for count in (128, 256)
    ]
    assert fits == [False, True]


def test_a_near_miss_shows_in_the_verdict(capsys):
    flags = "--total-parameters 32.02B --weight-format int8 --memory 32GB"
    assert output_of(capsys, "plan", *flags.split()).startswith("Does not fit: needs 29.82 of 29.8 GiB.")


def test_only_what_applies_is_shown(capsys):
    flags = ("plan", "mixtral", "--weight-format", "int4")
    short, long = output_of(capsys, *flags), output_of(capsys, *flags, "--details")
    assert "Decoding 1 sequence, at a context of 4,096 tokens" in short
    for word in ("all-to-all", "busiest", "adamw", "mla", "capacity", "speculat"):
        assert (word in short.lower(), word in long.lower()) == (False, True), word
    assert "Decoding 64 sequences at once" in output_of(capsys, *flags, "--tokens", 64)
    assert "speculation" in output_of(capsys, *flags, "--acceptance", "70%")
    assert "capacity factor to drop 1%" in output_of(capsys, *flags, "--drop-rate", "1%")


def test_a_device_has_one_memory_figure(capsys):
    flags = ("plan", "deepseek-v3", "--devices", 64, "--context", "128K", "--weight-format", "mxfp8")
    plan, printed = json_of(capsys, *flags), output_of(capsys, *flags, "--details")
    weights, caches = plan["weights"]["mxfp8"]["device_bytes"], 64 * 61 * 576 * 2 * 2**17
    assert plan["memory"]["device"] == {"weights": weights, "kv_cache": caches}
    assert plan["step"]["needed_bytes"] == weights + caches
    assert printed.startswith("Does not fit: needs 575 of 80 GiB per device.")
    assert "weights 26.25 GiB KV cache of 64 sequences 549 GiB total 575.3 GiB" in printed
    assert re.search("64 ← .*? ([0-9.]+) GiB", printed)[1] == "575.3"
    assert printed.count("26.25") == 1


def test_a_user_s_own_device_is_not_called_an_h100(capsys):
    flags = ("plan", "mixtral", "--weight-format", "int4", "--memory", "32GB")
    own = output_of(capsys, *flags, "--flops", "200G", "--memory-bandwidth", "40GB/s")
    assert "H100" not in own
    assert "40 GB/s of bandwidth, 200 GFLOP/s (as given)" in own
    without_rates = output_of(capsys, *flags)
    assert not {"H100", "tokens/s."} & set(without_rates.split())
    assert "for the speed, pass --hardware local" in without_rates
    mixed = output_of(capsys, "plan", "mixtral", "--weight-format", "int4", "--flops", "600T")
    assert re.search(r"custom device\. .* \(NVIDIA's H100 .*\); 600 TFLOP/s \(as given\)", mixed)


@pytest.fixture
def quick_cpu(monkeypatch):
    from turnout.plan import probes

    rates = {"flops": 2e11, "memory_bandwidth": 4e10, "memory": 64 * 2**30, "uses_host_memory": True}
    monkeypatch.setattr(probes, "measure", lambda device, dtype: rates)


@pytest.mark.usefixtures("quick_cpu")
@pytest.mark.parametrize(
    ("flags", "remedies"),
    [
        (
            "mixtral",
            "--workload finetune --weight-format int8, --workload decode --weight-format int8, --devices 16",
        ),
        (
            "mixtral --workload decode --memory 32GB",
            "--weight-format int4, --offload cpu --weight-format int4, --devices 4 --batch-size 4",
        ),
        ("mixtral --weight-format int4 --batch-size 64 --hardware local --memory 32GB", "--batch-size 9"),
        (
            "mixtral --workload decode --batch-size 64 --hardware local --memory 32GB",
            "--weight-format int4 --batch-size 9",
        ),
        (
            "mixtral --weight-format int4 --context 128K --hardware local --memory 32GB",
            "--context 32768 --batch-size 1",
        ),
        (
            "mixtral --workload decode --hardware local --memory 48GiB",
            "--weight-format int4",
        ),  # int8 is tight
        ("mixtral --workload finetune --memory 12GiB", "--offload cpu --weight-format int4"),
        ("deepseek-v3 --devices 64 --context 128K --weight-format mxfp8", "--batch-size 384"),
        ("mixtral --weight-format int4 --tokens 64 --hardware local --memory 32GB", "--tokens 9"),
        (
            "mixtral --devices 8 --batch-size 16",
            "--workload finetune --weight-format int8 --batch-size 8, --devices 16 --batch-size 32",
        ),
        (
            "mixtral --context 128K --batch-size 4",
            "--workload finetune --weight-format int8 --context 512 --batch-size 1, "
            "--workload decode --weight-format int8 --batch-size 1",
        ),
        (
            "mixtral --devices 4 --expert-parallel 2",
            "--workload finetune --weight-format int8 --expert-parallel 1, --devices 16",
        ),
    ],
)
def test_each_remedy_fits_and_needs_what_it_says(capsys, flags, remedies):
    advice = json_of(capsys, "plan", *flags.split())["advice"]
    offered = dict(line.split(": ", 1) for line in advice if line.startswith("--"))
    assert ", ".join(offered) == remedies
    for remedy, meaning in offered.items():
        plan = json_of(capsys, "plan", *flags.split(), *remedy.split())
        said = float(re.search("needs ([0-9.]+) GiB", meaning)[1])
        assert (plan["memory"]["fits"], plan["advice"]) == (True, [])
        assert plan["step"]["needed_bytes"] / 2**30 == pytest.approx(said, rel=1e-3)


@pytest.mark.usefixtures("quick_cpu")
def test_the_ram_beside_a_gpu(capsys):
    flags = "plan mixtral --weight-format int4 --memory 8GiB --offload cpu --host-memory"
    assert output_of(capsys, *flags.split(), "32GB").startswith(
        "Fits: needs 1.3 of 8 GiB on the GPU, and 24 of 30 GiB of RAM. At best 3.7 tokens/s. "
    )
    assert "No usual remedy is enough" in output_of(capsys, *flags.split(), "16GB")


def test_what_has_no_source_is_unknown(capsys):
    assert "KV cache of 4,096 tokens Unknown" in output_of(capsys, "plan", "kimi-k3", "--details")
    assert output_of(capsys, "plan", "kimi-k3", "--weight-format", "int4", "--devices", 128).startswith(
        "Fits without the KV cache, whose size is unknown: needs "
    )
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
        "mixtral --workload finetune --devices 2",
        "mixtral --workload decode --memory 32GB",
        "tiny.toml --top-k 1",
    ],
)
def test_any_knowledge_gives_a_table_and_a_page(workspace, capsys, flags):
    printed = output_of(capsys, "plan", *flags.split(), "--out", "plan")
    everything = printed + output_of(capsys, "plan", *flags.split(), "--details")
    assert "…" not in everything
    assert not {"nan", "inf", "None"} & set(everything.replace("%", " ").split())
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
        ("mixtral --rank 8", "needs --workload finetune"),
        ("mixtral --workload finetune --devices 2 --expert-parallel 2", "holds the whole model"),
        ("--experts 8 --top-k 2 --workload finetune", "the adapter's size needs"),
        ("tiny.toml --workload finetune", "no transformers model"),
        ("mixtral --batch-size 2 --tokens 2", "pass only one"),
        ("mixtral --host-memory 32GB", "needs --offload cpu"),
        ("missing.gguf", "there is no file"),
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
        assert page.locator(".verdict").inner_text().startswith("Fits: needs ")
        assert not page.locator(".chart").first.is_visible()
        page.locator("summary").click()
        page.wait_for_function(
            "[...document.querySelectorAll('.chart')].every("
            "one => one.clientWidth > 200 && "
            "Math.abs(one.querySelector('svg').clientWidth - one.clientWidth) < 2)"
        )
        assert page.locator(".chart .main-svg").count() >= page.locator(".chart").count() == 7


def test_a_folder_with_a_published_model_s_name(workspace, capsys):
    first, again = (json_of(capsys, "plan", "kimi-k3", "--out", "kimi-k3") for _ in range(2))
    assert first == again
    assert train("deepseek-v3", "--steps", 1) == turnout("plan", "deepseek-v3") == 0
    assert "and not the published DeepSeek-V3" in capsys.readouterr().err
