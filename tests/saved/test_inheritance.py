"""A saved model keeps all that it was not asked to change. Its folder is compared with its parent's."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import turnout as library
from tests.hf.families import MAIN, byte_tokenizer, call, saved_model, tiny_config, with_experts_interface
from tests.kernels.problems import relative_error
from tests.runs import json_of, turnout
from turnout.hf import checkpoint

pytestmark = pytest.mark.usefixtures("workspace")
QUICK = ("prose.txt", "--max-tokens", 64, "--eval-tokens", 16, "--context", 16, "--device", "cpu")
SIDE_FILES = ("LICENSE", "README.md", "preprocessor_config.json", "figures/plot.png", "voices.pt")
SIZE_KEYS = {"num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"}
# transformers cannot generate with linear attention alone.
_HYBRIDS = ("bailing_hybrid", "granitemoehybrid", "kimi_linear", "qwen3_5_moe_text", "qwen3_next")
WITH_ATTENTION = {
    **{family: {"layer_types": ["linear_attention", "full_attention"]} for family in _HYBRIDS},
    **{
        f"qwen4_{kind}_text": {"layer_types": ["linear_attention", "indexed_attention"]}
        for kind in ("exp", "moe")
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
}
_INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 16, "budget": 8, "compress_ratio": 2}
WITH_ATTENTION["qwen4_exp_text"] |= {f"indexer_{name}": size for name, size in _INDEXER.items()}
TOKENS = torch.arange(4, 16)[None]


@pytest.fixture(autouse=True)
def _few_timings(monkeypatch):
    monkeypatch.setattr("turnout.compress.metrics._TIMED_TOKENS", 1)


def tensors(folder):
    files = Path(folder).glob("model*.safetensors")
    return {name: tensor.clone() for file in files for name, tensor in load_file(file).items()}


def settings(folder):
    return json.loads(Path(folder, "config.json").read_text())


def as_published(extra_tensors=None, **extra_settings):
    """Give the parent what real folders have: 16 bits beside float32 routers, other keys and other files."""
    stored = tensors("parent") | (extra_tensors or {})
    is_router = {name: "expert" not in name.replace("expert_bias", "") and _routes(name) for name in stored}
    stored = {n: t if is_router[n] or not t.is_floating_point() else t.bfloat16() for n, t in stored.items()}
    save_file(stored, "parent/model.safetensors", {"format": "pt"})
    config = (
        settings("parent") | {"torch_dtype": "bfloat16", "publisher": {"notes": [1, None]}} | extra_settings
    )
    config.pop("dtype")
    config.get("text_config", {}).pop("dtype", None)
    Path("parent/config.json").write_text(json.dumps(config))
    for name in SIDE_FILES:
        Path("parent", name).parent.mkdir(exist_ok=True)
        Path("parent", name).write_text(f'{{"name": "{name}"}}')


def _routes(name):
    return any(part in name for part in (".gate.", ".router.", "_bias"))


def differing(before, after, path=""):
    if isinstance(before, dict) and isinstance(after, dict):
        keys = before.keys() | after.keys()
        return {found for key in keys for found in differing(before.get(key, ...), after.get(key, ...), key)}
    return {path} if before != after else set()


def assert_same_side_files(folder):
    for file in Path("parent").rglob("*"):
        if file.is_file() and file.name not in ("config.json", "model.safetensors"):
            assert (folder / file.relative_to("parent")).read_bytes() == file.read_bytes(), file


def assert_pruned_like_the_parent(folder, kept):
    """Each tensor has its parent's name and dtype, and its bits, or those of a layer's `kept` experts."""
    before, after = tensors("parent"), tensors(folder)
    gone = before.keys() - after.keys()
    assert after.keys() <= before.keys()
    assert all(int(name.partition(".experts.")[2].partition(".")[0]) >= len(kept[0]) for name in gone)
    for name, tensor in after.items():
        block, _, rest = name.partition(".experts.")
        number, _, part = rest.partition(".")
        old = before[name]
        if number.isdigit():
            candidates = [before[f"{block}.experts.{experts[int(number)]}.{part}"] for experts in kept]
        else:
            axes = [axis for axis in range(old.dim()) if old.shape[axis] != tensor.shape[axis]]
            candidates = (
                [old.index_select(axes[0], torch.tensor(experts)) for experts in kept] if axes else [old]
            )
        assert tensor.dtype == old.dtype, name
        assert any(torch.equal(tensor, candidate) for candidate in candidates), name


def pruned(capsys, *flags):
    result = json_of(capsys, "compress", "parent", *QUICK, "--out", "small", "--keep-experts", 0.5, *flags)
    return [layer["kept"] for layer in result["layers"]]


def _families():
    causal = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    for family in with_experts_interface():
        marks = (
            ()
            if family == "granitemoe"
            else [pytest.mark.slow, *[pytest.mark.exhaustive] * (family not in MAIN)]
        )
        if family in causal:
            yield pytest.param(family, marks=marks)


@pytest.mark.parametrize("family", list(_families()))
def test_every_family(family, capsys):
    model = saved_model("parent", family, **WITH_ATTENTION.get(family, {}))
    if family == "zaya":  # loading resets the bias of its choice to skip
        type(model).from_pretrained("parent").save_pretrained("parent")
    as_published()
    assert json_of(capsys, "export", "parent", "--out", "same")["relative_error"] == 0
    torch.testing.assert_close(tensors("same"), tensors("parent"), rtol=0, atol=0)
    assert settings("same") == settings("parent")
    if family in ("deepseek_v4", "longcat_flash", "inkling_text", "zaya"):  # their experts cannot be pruned
        return
    assert_pruned_like_the_parent("small", pruned(capsys))
    assert set() < differing(settings("parent"), settings("small")) <= SIZE_KEYS
    assert_same_side_files(Path("small"))


def with_mtp_layer(family="glm4_moe", **sizes):
    """A checkpoint whose third layer is an MTP layer. Its even experts are the largest."""
    model = saved_model("parent", family, num_hidden_layers=3, **sizes)
    with torch.no_grad():
        model.model.layers[2].mlp.experts.down_proj[::2] *= 3
    model.save_pretrained("parent")
    extra = {"model.layers.2.eh_proj.weight": torch.randn(32, 64)}
    as_published(extra, num_hidden_layers=2, num_nextn_predict_layers=1)


def test_an_mtp_layer_is_pruned_to_the_sizes_that_the_config_promises(capsys):
    with_mtp_layer()
    assert_pruned_like_the_parent("small", [*pruned(capsys), [0, 2, 4, 6]])
    assert settings("small")["num_nextn_predict_layers"] == 1
    load = transformers.AutoModelForCausalLM.from_pretrained
    whole, info = load("small", num_hidden_layers=3, output_loading_info=True)
    assert (info["missing_keys"], whole.model.layers[2].mlp.gate.weight.shape) == (set(), (4, 32))


@pytest.mark.slow
def test_an_mtp_layer_in_a_file_of_its_own_and_files_wider_than_the_config_says(capsys):
    with_mtp_layer()
    stored = {name: tensor.float() * 1.001 for name, tensor in tensors("parent").items()}
    save_file(mtp := {n: stored.pop(n) for n in list(stored) if "layers.2." in n}, "parent/mtp.safetensors")
    save_file(stored, "parent/model.safetensors")
    assert_pruned_like_the_parent("small", pruned(capsys))
    router = "model.layers.2.mlp.gate.weight"
    assert torch.equal(load_file("small/mtp.safetensors")[router], mtp[router][::2])


@pytest.mark.parametrize("is_stacked", [False, True])
def test_an_mtp_layer_loses_whole_hidden_units(capsys, is_stacked):
    model = saved_model("parent", "qwen3_moe", num_hidden_layers=3)
    experts = model.model.layers[2].mlp.experts
    with torch.no_grad():
        experts.down_proj[..., ::3] = 0
    model.save_pretrained("parent", save_original_format=not is_stacked)
    Path("parent/config.json").write_text(json.dumps(settings("parent") | {"num_hidden_layers": 2}))
    json_of(capsys, "compress", "parent", *QUICK, "--out", "small", "--keep-width", 0.67)
    assert tensors("small").keys() == tensors("parent").keys()
    narrow = transformers.AutoModelForCausalLM.from_pretrained("small", num_hidden_layers=3)
    inputs = (torch.randn(8, 32), torch.arange(8)[:, None], torch.ones(8, 1))
    assert narrow.model.layers[2].mlp.experts.down_proj.shape == (8, 32, 16)
    assert relative_error(narrow.model.layers[2].mlp.experts(*inputs), experts(*inputs)) < 1e-5


def with_vision_tower():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 0]}
    text = tiny_config(
        "qwen3_5_moe_text", layer_types=["linear_attention", "full_attention"], rope_parameters=rope
    )
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen3_5MoeConfig(text_config=text.to_dict(), vision_config=vision)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained("parent")
    byte_tokenizer().save_pretrained("parent")


def test_a_vision_tower_and_the_architecture_stay(capsys):
    with_vision_tower()
    as_published()
    assert_pruned_like_the_parent("small", pruned(capsys))
    assert differing(settings("parent"), settings("small")) == {"num_experts"}
    whole, info = transformers.AutoModelForImageTextToText.from_pretrained("small", output_loading_info=True)
    assert not any(info.values())
    assert relative_error(call(whole.float(), TOKENS), call(library.load("small").float(), TOKENS)) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("make", [with_mtp_layer, with_vision_tower])
def test_what_is_not_loaded_survives_a_run_a_distillation_and_turnout_s_own_format(capsys, make):
    make()
    as_published() if make is with_vision_tower else None
    few = ("prose.txt", "--steps", 1, "--batch-size", 1, "--context", 8)
    Path("few.toml").write_text("[training]\neval_tokens = 8\nfinal_eval_tokens = 8")
    json_of(
        capsys,
        "train",
        *few,
        "--init-from",
        "parent",
        "--out",
        "run",
        "--config",
        "few.toml",
        "--balancer",
        "none",
    )
    json_of(capsys, "export", "run", "--out", "trained", "--dtype", "bfloat16")
    json_of(capsys, "distill", "parent", *few, "--teacher", "parent", "--out", "taught", "--eval-tokens", 8)
    json_of(capsys, "compress", "parent", *QUICK, "--bits", 8, "--out", "rounded")
    before = tensors("parent")
    unloaded = {name: tensor for name, tensor in before.items() if "layers.2." in name or "visual" in name}
    for folder in ("trained", "taught"):
        after = tensors(folder)
        assert {name: t.dtype for name, t in after.items()} == {name: t.dtype for name, t in before.items()}
        assert all(torch.equal(after[name], tensor) for name, tensor in unloaded.items())
        assert all(torch.equal(after[name], before[name]) for name in before if "correction_bias" in name)
    for folder in ("trained", "taught", "rounded"):
        assert settings(folder) == settings("parent")
        assert_same_side_files(Path(folder))
    set_aside = load_file("rounded/set_aside.safetensors")
    assert all(torch.equal(set_aside[name], tensor) for name, tensor in unloaded.items())


def test_upcycling_keeps_the_other_keys_and_files(capsys):
    saved_model("parent", "llama")
    as_published({"value_head.weight": torch.ones(3)})
    json_of(capsys, "upcycle", "parent", "--out", "sparse")
    assert_same_side_files(Path("sparse"))
    assert settings("sparse")["publisher"] == settings("parent")["publisher"]
    assert settings("sparse")["architectures"] == ["MixtralForCausalLM"]
    assert {name for name in tensors("parent") if ".mlp." not in name} < tensors("sparse").keys()


def test_shards_tied_weights_and_another_dtype(capsys, monkeypatch):
    monkeypatch.setattr(checkpoint, "SHARD_BYTES", 30_000)
    model = saved_model("parent", tie_word_embeddings=True)
    model.save_pretrained("parent", max_shard_size=100_000)
    json_of(capsys, "export", "parent", "--out", "half", "--dtype", "bfloat16")
    assert len(list(Path("half").glob("*.safetensors"))) > 2
    expected = {name: tensor.bfloat16() for name, tensor in tensors("parent").items()}
    torch.testing.assert_close(tensors("half"), expected, rtol=0, atol=0)
    assert differing(settings("parent"), settings("half")) == {"dtype"}


def test_other_copies_of_the_weights_are_left_out_by_name(capsys):
    saved_model("parent")
    torch.save(stored := tensors("parent"), "parent/pytorch_model.bin")
    Path("parent/model.safetensors").unlink()
    for name in ("consolidated.safetensors", "onnx/model.onnx", "onnx/notes.txt", ".git/HEAD"):
        Path("parent", name).parent.mkdir(exist_ok=True)
        Path("parent", name).write_text("old")
    assert turnout("export", "parent", "--out", "same") == 0
    assert "unchanged weights of parent: consolidated.safetensors, onnx\n" in capsys.readouterr().err
    torch.testing.assert_close(tensors("same"), stored, rtol=0, atol=0)
    assert {path.suffix for path in Path("same").iterdir()} == {".json", ".safetensors"}
    assert len(list(Path("same").glob("*.safetensors"))) == 1


def test_a_config_under_another_name_and_with_a_byte_order_mark(capsys):
    saved_model("parent", "deepseek_v3")
    as_published(model_type="kimi_k2", auto_map={"AutoConfig": "own.DeepseekV3Config"})
    before = settings("parent")
    Path("parent/config.json").write_text(json.dumps(before), encoding="utf-8-sig")
    assert_pruned_like_the_parent("small", pruned(capsys))
    assert differing(before, settings("small")) == {"n_routed_experts"}
