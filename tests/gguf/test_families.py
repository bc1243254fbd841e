"""Both directions for every family, against llama.cpp's converter, quantiser and logits."""

from types import SimpleNamespace

import pytest
import torch
from gguf import GGUFReader
from transformers import AutoModelForCausalLM

import turnout
from tests import runs
from tests.gguf import llama_cpp, models
from tests.gguf.models import TOKENS, logits, token_errors

pytestmark = pytest.mark.slow

WITH_MTP = ("glm4_moe", "qwen3_5_moe_text")


@pytest.fixture(scope="module", params=models.SETTINGS)
def case(request, tmp_path_factory):
    root = tmp_path_factory.mktemp(family := request.param)
    expected = logits(models.saved(folder := root / "model", family))
    if family in WITH_MTP:
        models.add_mtp_layer(folder)
    theirs = llama_cpp.convert(folder, root / "theirs.gguf", "--outtype", "f32")
    quantized = llama_cpp.quantize(theirs, root / "quantized.gguf", "Q4_K_M")
    return SimpleNamespace(
        family=family, folder=folder, expected=expected, theirs=theirs, quantized=quantized
    )


def contents(path):
    """Read the metadata and tensors with the `gguf` package."""
    reader = GGUFReader(path)
    metadata = {key: (field.types, field.contents()) for key, field in reader.fields.items()}
    return metadata, {
        t.name: (t.tensor_type.name, t.shape.tolist(), t.data.tobytes()) for t in reader.tensors
    }


def test_an_export_is_what_the_converter_writes_and_llama_cpp_runs_it(case, tmp_path):
    ours = tmp_path / "ours.gguf"
    assert runs.turnout("export", case.folder, "--out", ours) == 0
    (metadata, tensors), (their_metadata, their_tensors) = contents(ours), contents(case.theirs)
    assert tensors.keys() == their_tensors.keys()
    assert [name for name in tensors if tensors[name] != their_tensors[name]] == []
    architecture = their_metadata["general.architecture"][1]
    wanted = {key: value for key, value in their_metadata.items() if key.startswith(f"{architecture}.")}
    if case.family == "qwen3_5_moe_text":
        del wanted["qwen35moe.feed_forward_length"]  # from a setting that the model does not have
    assert {key: metadata.get(key) for key in wanted} == wanted
    assert token_errors(llama_cpp.logits(ours, TOKENS), case.expected).max() < 1e-3


def test_the_converters_file_gives_the_models_logits(case):
    model = turnout.load(case.theirs)
    assert token_errors(logits(model), case.expected).max() < 1e-4
    with torch.no_grad():
        cache = model(TOKENS[:, :-1], use_cache=True).past_key_values
        assert token_errors(model(TOKENS[:, -1:], past_key_values=cache).logits[0], case.expected[-1:]) < 1e-4


def test_a_quantized_file_gives_llama_cpps_logits(case, variant):
    expected = llama_cpp.logits(case.quantized, TOKENS)
    damage = token_errors(expected, case.expected).median()
    exact, int8 = (
        token_errors(logits(turnout.load(case.quantized, activations=activations)), expected).median()
        for activations in ("exact", "int8")
    )
    assert exact < min(0.02, damage / 3)
    assert int8 < damage / 3
    if int8 >= 0.04 and case.family == "mixtral" and variant in ("avx2", "avx512"):
        pytest.xfail("its keys and values are Q8_0, whose inputs x86 without VNNI rounds more coarsely")
    assert int8 < 0.04


def test_exporting_a_gguf_file_changes_nothing(case, tmp_path):
    assert runs.turnout("export", case.quantized, "--out", tmp_path / "copy.gguf") == 0
    assert (tmp_path / "copy.gguf").read_bytes() == case.quantized.read_bytes()


def test_a_quantized_file_is_unpacked_for_stock_transformers(case, tmp_path):
    assert runs.turnout("export", case.quantized, "--out", tmp_path / "stock", "--dtype", "float32") == 0
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "stock")
    expected = logits(turnout.load(case.quantized, activations="exact"))
    assert token_errors(logits(stock), expected).max() < 1e-4
