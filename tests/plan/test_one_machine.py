"""Plans for one machine: saved models at their real size, LoRA, and experts in RAM."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from gguf import GGUFReader
from safetensors.torch import load_file

import turnout
from tests.gguf.models import saved
from tests.hf.families import saved_model
from tests.runs import json_of
from tests.saved.test_packed import SIZES, as_fp8, as_mxfp4
from turnout._lora_defaults import PROGRAM_BYTES, USABLE_SHARE
from turnout.finetune.model import adapter_size, with_new_adapter
from turnout.finetune.needs import probe
from turnout.finetune.recipe import Recipe
from turnout.loading import open_model
from turnout.model.sizes import weight_bytes
from turnout.plan import Hardware, estimate
from turnout.plan.advice import advice
from turnout.saved.models import Loading

pytestmark = pytest.mark.usefixtures("workspace")

GIB = 2**30
QWEN3_30B = {"total_parameters": 30_532_122_624, "num_experts": 128, "top_k": 8, "depth": 48}
QWEN3_30B |= {"d_model": 2048, "d_hidden": 768, "heads": 32, "kv_heads": 4, "d_head": 128}
QWEN3_EXPERTS, QWEN3_TOKEN_CACHE = 48 * 128 * 3 * 2048 * 768, 48 * 2 * 4 * 128 * 2
CPU = Hardware(flops=2e11, memory_bandwidth=4e10, memory=32 * 10**9, uses_host_memory=True)
SMALL = ("--max-tokens", 64, "--eval-tokens", 32, "--context", 16)


@pytest.mark.parametrize(
    ("name", "mib"),
    [("a100", 81_920), ("h100", 81_559), ("h200", 143_771), ("b200", 183_359), ("mi300x", 196_592)],
)
def test_a_gpu_has_the_memory_that_its_driver_reports(name, mib):
    def fits(parameters):
        sizes = {"total_parameters": parameters, "depth": 1, "heads": 1, "d_head": 1, "context": 1}
        return estimate(**sizes, hardware=name, weight_format="int8").memory.fits

    assert fits(mib * 2**20 - 4)  # the KV cache has one key and one value
    assert not fits(mib * 2**20 - 3)


def test_other_rates_make_another_device():
    h100 = Hardware.named("h100")
    assert h100.replace(flops=6e14).name == h100.replace(memory=GIB).name == "custom device"
    assert h100.replace(network_bandwidth=1e10).name == "H100 SXM"
    assert h100.replace(flops=6e14).replace(latency=0).given == ("flops", "latency")


def test_an_int4_30b_fits_in_32_gb():
    plan = estimate(**QWEN3_30B, weight_format="int4", hardware=CPU)
    weights, cache = 30_532_122_624 * 9 // 16, 4096 * QWEN3_TOKEN_CACHE
    assert plan.memory.device == {"weights": weights, "kv_cache": cache, "software": 600_000_000}
    assert plan.verdict.startswith("Fits: needs 17 of 30 GiB. About ")
    most = plan.caches["own"].sequences
    fits = [
        estimate(**QWEN3_30B, weight_format="int4", hardware=CPU, batch_size=count).memory.fits
        for count in (most, most + 1)
    ]
    assert (most, fits) == (35, [True, False])


def test_a_batch_counts_sequences():
    assert estimate("mixtral", workload="decode", devices=2).scenario.tokens == 128
    assert estimate("mixtral", workload="decode", batch_size=3).scenario.tokens == 3
    assert estimate("mixtral", batch_size=3, context=100).scenario.tokens == 300


def test_a_compressed_folder_has_its_real_bytes(capsys):
    saved_model(Path("parent"), **SIZES)
    request = ("--bits", 4, "--dense-bits", 8, "--keep-experts", 0.5, "--cache-context", 100)
    made = json_of(capsys, "compress", "parent", "prose.txt", *request, "--out", "small", *SMALL)["after"]
    stored = load_file("small/turnout.safetensors")
    plan = estimate("small", context=100)
    assert (plan.scenario.workload, plan.scenario.weight_format) == ("decode", "saved")
    assert plan.memory.device == {
        "weights": sum(one.nbytes for one in stored.values()),
        "kv_cache": made["cache_bytes"],
    }
    experts = sum(one.nbytes for name, one in stored.items() if ".experts." in name)
    assert estimate("small", offload="cpu", host=CPU).memory.host["weights"] == experts
    assert estimate("small", top_k=1).memory.device["weights"] == plan.memory.device["weights"]
    for asked in ({"weight_format": "bfloat16", "workload": "decode"}, {"workload": "train"}):
        assert estimate("small", **asked).scenario.weight_format == "bfloat16"


def test_a_float32_checkpoint_runs_in_float32():
    model = saved_model(Path("parent"))
    assert estimate("parent", workload="decode").memory.device["weights"] == weight_bytes(model)
    assert estimate("parent").scenario.weight_format == "bfloat16"


@pytest.fixture
def gguf(capsys):
    saved(Path("parent"), "qwen3_moe")
    request = ("--bits", 4, "--dense-bits", 8, "--out", "model.gguf")
    json_of(capsys, "compress", "parent", "prose.txt", *request, *SMALL)
    return Path("model.gguf")


def test_a_gguf_file_is_planned_from_its_header_at_its_tensor_types(gguf):
    reader = GGUFReader(gguf)
    whole = sum(one.n_bytes for one in reader.tensors)
    experts = sum(one.n_bytes for one in reader.tensors if "_exps" in one.name)
    types = {one.tensor_type.name for one in reader.tensors} - {"F32"}
    header = gguf.read_bytes()[: reader.data_offset]
    Path("hollow.gguf").write_bytes(header.ljust(gguf.stat().st_size, b"\xff"))

    plan = estimate("hollow.gguf", hardware=CPU, context=10)
    cache = 10 * 2 * 2 * 2 * 32 * 2
    assert plan.memory.device == {"weights": whole, "kv_cache": cache, "software": 600_000_000}
    assert set(plan.model.saved_formats) == types
    assert len(types) > 1
    read = whole - experts + experts * 2 / 8 + cache
    assert plan.step.parts["memory"] == pytest.approx(read / CPU.memory_bandwidth)
    offloaded = estimate("hollow.gguf", offload="cpu", host=CPU, context=10).memory
    assert offloaded.device == {"weights": whole - experts, "kv_cache": cache}


@pytest.mark.parametrize("format", ["MXFP4", "fp8"])
def test_a_published_checkpoint_has_its_packed_bytes_even_from_its_config(format, workspace, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", workspace / "assets")
    if format == "fp8":
        saved_model("parent", "qwen3_moe", **SIZES)
        as_fp8()
    else:
        as_mxfp4()
    stored = sum(one.nbytes for one in load_file("parent/model.safetensors").values())
    loaded = weight_bytes(turnout.load("parent"))
    assert estimate("parent").memory.device["weights"] == loaded == pytest.approx(stored, rel=0.005)
    alone = estimate(shutil.copy("parent/config.json", "alone.json"), workload="decode")
    assert alone.model.saved_formats == [format]
    # The estimate takes the experts' biases for packed, which matters only at such small widths.
    biases = sum(
        one.nbytes for name, one in load_file("parent/model.safetensors").items() if "proj_bias" in name
    )
    assert alone.memory.device["weights"] == pytest.approx(stored - biases, rel=0.02)


def test_lora_is_planned_as_finetune_runs_it(gguf, capsys):
    made = json_of(capsys, "finetune", gguf, "prose.txt", "--out", "tuned", "--steps", 1, *SMALL[2:])
    plan = estimate(gguf, workload="finetune", hardware=CPU, context=256, batch_size=2)
    assert plan.scenario.rank == made["settings"]["rank"]
    assert plan.memory.device["adapter"] == 16 * made["trained_parameters"]
    assert plan.memory.device["weights"] == estimate("tuned").memory.device["weights"]

    model = open_model(str(gguf), Loading("cpu", "bfloat16"))
    activations = probe(with_new_adapter(model, Recipe(rank=8))).activation_bytes(2, 256, torch.device("cpu"))
    assert plan.memory.device["activations"] == pytest.approx(activations, rel=0.25)
    assert plan.memory.device["software"] == PROGRAM_BYTES


def test_a_large_model_gets_finetune_s_rank_and_checkpointing():
    saved_model(Path("large"), "qwen3_moe")
    config = json.loads(Path("large/config.json").read_text())
    config |= {"hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": 4, "dtype": "bfloat16"}
    Path("large/config.json").write_text(
        json.dumps(config | {"num_experts": 1536, "num_local_experts": 1536})
    )
    rank, parameters = adapter_size(open_model("large", Loading("cpu")), Recipe())
    roomy = estimate("large", workload="finetune", weight_format="int4")
    assert (roomy.scenario.rank, roomy.memory.device["adapter"]) == (rank, 16 * parameters)
    assert rank == 4

    def on(share):
        memory = round(roomy.step.needed_bytes / share)
        hardware = Hardware.named("h100").replace(memory=memory)
        return estimate("large", workload="finetune", weight_format="int4", hardware=hardware)

    easy, tight = (on(USABLE_SHARE + margin) for margin in (-0.001, 0.001))
    assert (easy.memory.activation_checkpointing, tight.memory.activation_checkpointing) == (False, True)
    kept = 512 * 4 * 2048 * 2 + easy.memory.device["activations"] / 4
    assert tight.memory.device["activations"] == pytest.approx(kept)
    assert tight.step.seconds - easy.step.seconds == pytest.approx(easy.step.parts["compute"] / 2)


def test_a_lora_step_worked_by_hand():
    """Every token takes both experts, and each of the two devices holds the whole model."""
    sizes = {"num_experts": 2, "top_k": 2, "depth": 3, "d_model": 100, "d_hidden": 50, "heads": 2}
    hardware = Hardware(flops=1e6, memory_bandwidth=1e5, link_bandwidth=1e4)
    asked = {"workload": "finetune", "rank": 2, "context": 10, "devices": 2, "weight_format": "int8"}
    plan = estimate(**sizes, total_parameters=100_000, hardware=hardware, **asked)
    adapter = 2 * 3 * (2 * ((100 + 100) + (50 + 100)) + 4 * (100 + 100))
    flops = 10 * (2 * 2 * 100_000 + 3 * 2 * adapter + 3 * 4 * 3 * 100 * 5)
    parts = {
        "compute": flops / 1e6,
        "memory": (2 * 100_000 + 28 * adapter) / 1e5,
        "sharding": 4 * adapter / 1e4,
    }
    assert plan.step.parts == pytest.approx(parts | {"stragglers": 0, "all_to_all": 0})
    assert plan.step.device_bytes == 100_000 + 16 * adapter


def test_experts_in_ram_beside_a_small_gpu():
    gpu = Hardware(flops=2e13, memory_bandwidth=3e11, memory=8 * GIB, latency=1e-5)
    plan = estimate(**QWEN3_30B, weight_format="int4", hardware=gpu, offload="cpu", host=CPU)
    rest, cache = (30_532_122_624 - QWEN3_EXPERTS) * 9 // 16, 4096 * QWEN3_TOKEN_CACHE
    assert plan.memory.device == {"weights": rest, "kv_cache": cache}
    assert plan.memory.host == {"weights": QWEN3_EXPERTS * 9 // 16, "software": 600_000_000}
    used = QWEN3_EXPERTS * 8 / 128
    on_cpu = 2 * used / 2e11 + used * 9 / 16 / 4e10 + 48 * 2 * 1e-5
    assert plan.step.parts["offloaded_experts"] == pytest.approx(on_cpu)
    assert plan.step.parts["memory"] == pytest.approx((rest + cache) / 3e11)
    assert plan.verdict.startswith("Fits: needs 1.2 of 8 GiB on the GPU, and 16 of 30 GiB of RAM.")

    short = estimate(**QWEN3_30B, hardware=gpu, offload="cpu", host=CPU)
    assert short.verdict == "Does not fit: needs 3.2 of 8 GiB on the GPU, and 55 of 30 GiB of RAM."
    assert short.advice[0].startswith("--weight-format int4:")


def test_a_file_that_is_too_large_gets_a_budget():
    plan = estimate(**QWEN3_30B, weight_format="int8", hardware=CPU.replace(memory=20 * 10**9))
    shape = plan.model.model_copy(update={"saved_bytes": 32 * 10**9, "saved_expert_bytes": 30 * 10**9})
    scenario = plan.scenario.model_copy(update={"weight_format": "saved"})
    # 85% of the memory, less 0.403 GB of KV cache and 0.6 GB of software.
    compress, from_disk = (line.partition(":")[0] for line in advice(shape, scenario, []))
    assert compress == "turnout compress MODEL TEXT --budget 15.9GB --out small.gguf"
    assert from_disk == "turnout generate MODEL PROMPT --offload disk"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"host": CPU}, "needs offload='cpu'"),
        ({"offload": "disk"}, "only offloading to 'cpu'"),
        ({"offload": "cpu", "host": CPU, "hardware": CPU}, "needs a GPU with its own memory"),
        ({"offload": "cpu", "host": CPU, "devices": 2}, "on one device"),
        ({"offload": "cpu", "host": CPU, "workload": "train"}, "on one device, with --workload decode"),
        ({"batch_size": 0}, "batch_size must be a whole number"),
        ({"weight_format": "saved"}, "when weight_format is left out"),
    ],
)
def test_options_that_make_no_plan(options, message):
    with pytest.raises(ValueError, match=message):
        estimate("mixtral", **options)
