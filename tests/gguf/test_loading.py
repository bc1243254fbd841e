"""A GGUF file as a MODEL: what stays mapped, every command, and the files that are refused."""

import shutil
from pathlib import Path

import pytest
import torch
from gguf import GGMLQuantizationType, quants
from transformers import AutoModelForCausalLM

import turnout
from tests import runs
from tests.gguf import models
from tests.gguf.models import logits, token_errors
from turnout.formats.quantized import PackedWeights
from turnout.gguf import container
from turnout.gguf.container import GGUFFile, Planned
from turnout.loading import open_model
from turnout.model.running import use_kernels
from turnout.saved.models import Loading


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    root = tmp_path_factory.mktemp("granite")
    models.saved(root / "model", "granitemoe", dtype=torch.bfloat16)
    assert runs.turnout("export", root / "model", "--out", root / "model.gguf") == 0
    return root / "model.gguf"


def edited(path, out, metadata=None, tensors=None):
    """Copy a file with other values, and other tensors as (type, shape, bytes). None removes one."""
    file = GGUFFile.open(path)
    values = {key: value for key, value in (file.values() | (metadata or {})).items() if value is not None}
    stored = {name: tensor for name, tensor in (file.tensors | (tensors or {})).items() if tensor is not None}
    planned = [Planned(name, kind, shape, [data].copy) for name, (kind, shape, data) in stored.items()]
    container.write(out, values, planned)
    return out


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_every_matrix_of_a_16_bit_file_stays_in_its_map(granite, dtype):
    # By default, a processor with bfloat16 instructions rounds float32 inputs.
    saved = open_model(str(granite), Loading("cpu", dtype or "auto", activations=None if dtype else "exact"))
    starts = {tensor.data.data_ptr() for tensor in saved.gguf.file.tensors.values()}
    model = saved.load()
    for name, weights in model.named_parameters():
        parts = weights.stored() if isinstance(weights, PackedWeights) else [weights]
        assert weights.dim() == 1 or "router" in name or {part.data_ptr() for part in parts} <= starts, name
    parent = AutoModelForCausalLM.from_pretrained(granite.with_suffix(""), dtype=dtype or torch.float32)
    assert token_errors(logits(model), logits(use_kernels(parent))).median() < (1e-3 if dtype else 1e-5)


def test_a_type_without_a_kernel_runs_with_one_note(granite, tmp_path):
    packed, plain = {}, {}
    for name, stored in GGUFFile.open(granite).tensors.items():
        if "gate_exps" in name or "attn_q" in name or "embd" in name:
            blocks = quants.quantize(
                stored.data.view(torch.bfloat16).float().numpy(), GGMLQuantizationType.TQ1_0
            )
            packed[name] = ("TQ1_0", stored.shape, torch.from_numpy(blocks))
            values = quants.dequantize(blocks, GGMLQuantizationType.TQ1_0)
            plain[name] = ("F32", stored.shape, torch.from_numpy(values))
    with pytest.warns(UserWarning, match="no kernel for TQ1_0") as notes:
        model = turnout.load(edited(granite, tmp_path / "packed.gguf", tensors=packed), activations="exact")
    plain_file = edited(granite, tmp_path / "plain.gguf", tensors=plain)
    expected = logits(turnout.load(plain_file, activations="exact"))  # or its KV cache would be float16
    assert len(notes) == 1
    assert token_errors(logits(model), expected).max() < 1e-4


def test_gradients_pass_through_the_packed_weights(granite):
    def gradient(model):
        inputs = torch.randn(1, 6, 256, generator=torch.Generator().manual_seed(0), requires_grad=True)
        return torch.autograd.grad(model(inputs_embeds=inputs).logits.square().sum(), inputs)[0]

    expected = gradient(AutoModelForCausalLM.from_pretrained(granite.with_suffix(""), dtype=torch.float32))
    assert (gradient(turnout.load(granite, activations="exact")) - expected).norm() < 1e-4 * expected.norm()
    rounding = torch.finfo(torch.bfloat16).eps  # of the inputs, on processors with bfloat16 instructions
    assert (gradient(turnout.load(granite)) - expected).norm() < rounding * expected.norm()


def zeros(*shape):
    return "F32", shape, torch.zeros(shape)


REFUSED = {
    "is a dense granitemoe model": ({"granitemoe.expert_count": None}, {}),
    "is a dbrx model, and Turnout reads": ({"general.architecture": "dbrx", "dbrx.expert_count": 4}, {}),
    "is a LoRA adapter": ({"general.type": "adapter"}, {}),
    "is an imatrix": ({"general.type": "imatrix", "general.architecture": None}, {}),
    "(mmproj)": ({"general.architecture": "clip"}, {}),
    "names no general.architecture": ({"general.architecture": None}, {}),
    "lacks granitemoe.embedding_length": ({"granitemoe.embedding_length": None}, {}),
    "block_count = 4000000000 cannot be right": ({"granitemoe.block_count": 4 * 10**9}, {}),
    "key_length = 2147483648 cannot be right": ({"granitemoe.attention.key_length": 2**31}, {}),
    "head_count = 0 cannot be right": ({"granitemoe.attention.head_count": 0}, {}),
    "expert_used_count = 9 cannot be right": ({"granitemoe.expert_used_count": 9}, {}),
    "expert_count = '8' cannot be right": ({"granitemoe.expert_count": "8"}, {}),
    "freq_base = nan cannot be right": ({"granitemoe.rope.freq_base": float("nan")}, {}),
    "its metadata says [1000000, 256]": ({"granitemoe.expert_count": 10**6}, {}),
    "= [2, 1], which Turnout does not implement": ({"granitemoe.expert_used_count": [2, 1]}, {}),
    "'longrope', which Turnout does not": ({"granitemoe.rope.scaling.type": "longrope"}, {}),
    "dimension_count = 32, which Turnout does not": ({"granitemoe.rope.dimension_count": 32}, {}),
    "softcapping = 30.0, which Turnout does not": ({"granitemoe.final_logit_softcapping": 30.0}, {}),
    "causal = False, which Turnout does not": ({"granitemoe.attention.causal": False}, {}),
    "holds rope_freqs.weight, which": ({}, {"rope_freqs.weight": zeros(32)}),
    "lacks the tensor blk.1.ffn_up_exps.weight": ({}, {"blk.1.ffn_up_exps.weight": None}),
    "lacks the matrix token_embd.weight": ({}, {"token_embd.weight": None}),
    "blk.0.attn_k.weight is [256, 128]": ({}, {"blk.0.attn_k.weight": zeros(256, 128)}),
    "as I32, which is no type for weights": ({}, {"output_norm.weight": ("I32", *zeros(256)[1:])}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_file_that_is_no_usable_model_gets_one_line(granite, tmp_path, capsys, message):
    path = edited(granite, tmp_path / "bad.gguf", *REFUSED[message])
    assert message in runs.error_of(capsys, "generate", path, "a")


@pytest.mark.slow
def test_commands_give_what_they_give_for_the_folder(granite, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text("The theatre where they hear the other weather. " * 40)
    folder, text = granite.with_suffix(""), ("text.txt", "--context", 32, "--dtype", "float32")
    # Some processors would round the inputs of BF16 weights.
    runs.json_of(capsys, "export", folder, "--dtype", "float32", "--out", "UPPER.GGUF")

    def both(command, *arguments):
        return [runs.json_of(capsys, command, model, *arguments) for model in ("UPPER.GGUF", folder)]

    ours, theirs = both("eval", *text)
    assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-5)
    ours, theirs = both(
        "generate", "The", "--max-tokens", 6, "--temperature", 0, "--dtype", "float32", "--offload", "disk"
    )
    assert ours["text"] == theirs["text"]
    for number, model in enumerate(("UPPER.GGUF", folder)):
        assert runs.turnout("audit", model, *text, "--out", f"audit{number}") == 0
    ours, theirs = (turnout.Record.load(f"audit{number}") for number in range(2))
    assert [layer.counts for layer in ours.layers] == [layer.counts for layer in theirs.layers]
    ours, theirs = both("plan")
    assert ours["model"]["active_parameters"] == theirs["model"]["active_parameters"]


@pytest.mark.slow
def test_a_16_bit_file_becomes_the_folder_that_it_came_from(granite, tmp_path):
    assert runs.turnout("export", granite, "--out", tmp_path / "stock") == 0
    ours, theirs = (
        AutoModelForCausalLM.from_pretrained(f) for f in (tmp_path / "stock", granite.with_suffix(""))
    )
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert torch.equal(logits(ours), logits(theirs))
    assert turnout.load_tokenizer(tmp_path / "stock").encode("the é") == models.tokenizer().encode("the é")


@pytest.mark.slow
@pytest.mark.usefixtures("workspace")
@pytest.mark.parametrize(
    "command",
    [
        ("train", "prose.txt", "--init-from", "model.gguf"),
        ("distill", "model.gguf", "prose.txt", "--teacher", "model.gguf", "--steps", 1),
        ("compress", "model.gguf", "prose.txt", "--keep-experts", 0.5),
    ],
    ids=lambda command: command[0],
)
def test_commands_that_cannot_take_packed_weights_name_the_way_out(granite, capsys, command):
    shutil.copy(granite, "model.gguf")
    assert "turnout export --out DIR --dtype bfloat16" in runs.error_of(capsys, *command, "--out", "new")


def test_commands_that_write_folders_refuse_a_gguf_name(tmp_path, capsys):
    assert runs.turnout("upcycle", "model", "--out", tmp_path / "model.gguf") == 2
    assert "this command writes a folder" in capsys.readouterr().err


@pytest.mark.slow
def test_deepseek_from_before_llama_cpp_cached_the_latent(tmp_path):
    model = models.saved(tmp_path / "model", "deepseek_v2")
    assert runs.turnout("export", tmp_path / "model", "--out", tmp_path / "new.gguf") == 0
    keys = {
        "key_length": 48,
        "value_length": 64,
        "head_count_kv": 4,
        "key_length_mla": None,
        "value_length_mla": None,
    }
    tensors = {}
    for n, layer in enumerate(model.model.layers):
        whole = layer.self_attn.kv_b_proj.weight
        tensors |= {f"blk.{n}.attn_{part}_b.weight": None for part in "kv"}
        tensors[f"blk.{n}.attn_kv_b.weight"] = ("F32", tuple(whole.shape), whole)
    metadata = {f"deepseek2.attention.{key}": value for key, value in keys.items()}
    old = edited(tmp_path / "new.gguf", tmp_path / "old.gguf", metadata, tensors)
    assert token_errors(logits(turnout.load(old)), logits(model)).max() < 1e-4
    assert runs.turnout("export", old, "--out", tmp_path / "copy.gguf") == 0
    assert (tmp_path / "copy.gguf").read_bytes() == old.read_bytes()
