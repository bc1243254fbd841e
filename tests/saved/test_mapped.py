"""`load_mapped` gives what transformers loads, from files and not from anonymous memory."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.hf.families import MAIN, call, saved_model, with_experts_interface
from tests.memory import anonymous_growth, on_linux
from tests.saved.test_inheritance import TOKENS, WITH_ATTENTION, as_published, with_vision_tower
from turnout.formats.quantized import quantize
from turnout.loading import open_model
from turnout.saved.models import Loading
from turnout.saved.spill import spilled

pytestmark = pytest.mark.usefixtures("workspace")
HERE = Path()


def file_behind(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return " ".join(line.split()[5:])
    raise AssertionError("it is in no mapping")


def assert_loads_like_transformers(dtype="auto"):
    saved = open_model("parent", Loading("cpu", dtype))
    mapped, expected = saved.load_mapped(HERE), saved.load_for_changing()
    torch.testing.assert_close(mapped.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert len(list(mapped.parameters())) == len(list(expected.parameters()))  # the same ones are tied
    assert torch.equal(call(mapped, TOKENS), call(expected, TOKENS))


def _families():
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as causal

    for family in [*filter(causal.__contains__, with_experts_interface()), "switch_transformers"]:
        marks = [pytest.mark.slow, *[pytest.mark.exhaustive] * (family not in MAIN)]
        yield pytest.param(family, marks=() if family == "qwen3_moe" else marks)


@pytest.mark.parametrize("family", list(_families()))
def test_every_family(family):
    model = saved_model("parent", family, **WITH_ATTENTION.get(family, {}))
    if family == "zaya":  # transformers resets the bias of its choice to skip
        type(model).from_pretrained("parent").save_pretrained("parent")
    as_published()
    assert_loads_like_transformers()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_another_dtype(dtype):
    saved_model("parent", "gpt_oss", intermediate_size=512)  # its norms do not go to float16
    as_published()
    assert_loads_like_transformers(dtype)


@pytest.mark.slow
def test_a_vision_tower_and_tied_weights_that_the_file_holds_apart():
    with_vision_tower()
    assert_loads_like_transformers()
    shutil.rmtree("parent")
    saved_model("parent", "mixtral", tie_word_embeddings=True)
    assert_loads_like_transformers()
    as_published({"lm_head.weight": torch.randn(260, 32)})
    assert_loads_like_transformers()


def test_damage_is_named_before_anything_is_written(monkeypatch):
    saved_model("parent", "qwen3_moe")
    tensors = {name: tensor.clone() for name, tensor in load_file("parent/model.safetensors").items()}
    name = "model.layers.1.mlp.experts.3.up_proj.weight"
    monkeypatch.setattr("turnout.saved.mapped.concatenated_on_disk", None)
    for damaged in (
        {key: tensors[key] for key in tensors if key != name},
        tensors | {name: torch.ones(8, 32)},
    ):
        save_file(damaged, "parent/model.safetensors")
        with pytest.raises(ValueError, match=r"does not match its config.json.*1.mlp.experts.gate_up_proj"):
            open_model("parent", Loading("cpu")).load_mapped(HERE)
    Path("parent/model.safetensors").unlink()
    with pytest.raises(ValueError, match=r"cannot load parent: it holds no model\.safetensors"):
        open_model("parent", Loading("cpu")).load_mapped(HERE)


@on_linux
@pytest.mark.slow
def test_large_tensors_are_in_files_that_scratch_bytes_counts(workspace):
    sizes = {"hidden_size": 512, "moe_intermediate_size": 512, "num_experts": 16}
    saved_model("parent", "qwen3_moe", **sizes).bfloat16().save_pretrained("parent")
    saved, experts = open_model("parent", Loading("cpu")), 2 * 16 * 3 * 512 * 512 * 2
    assert saved.scratch_bytes() == experts
    before = set(HERE.iterdir()), len([*Path("/proc/self/fd").iterdir()])
    with anonymous_growth() as growth:
        model = saved.load_mapped(HERE)
    assert growth[0] < experts / 10
    assert (set(HERE.iterdir()), len([*Path("/proc/self/fd").iterdir()])) == before
    for name, tensor in model.state_dict().items():
        assert file_behind(tensor).endswith("(deleted)" if ".experts." in name else "model.safetensors")
        assert file_behind(tensor).startswith(str(workspace))


def test_spilled_tensors_keep_their_values_and_layout():
    x = torch.randn(2, 4, 64)
    for tensor in (x.bfloat16().mT, x[0, 0, 0], x[:1, 0, 1], x > 0, x[:0], x[:, ::2], quantize(x, "int4").mT):
        result = spilled(tensor, HERE)
        assert (type(result), result.dtype) == (type(tensor), tensor.dtype)
        assert torch.equal(result, tensor)
    assert spilled(x.mT, HERE).stride() == x.mT.stride()
