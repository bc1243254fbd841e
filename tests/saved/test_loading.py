"""`turnout.load`: compressed folders, damage, memory, and offloading."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

import turnout
from tests.hf.families import call, saved_model
from tests.kernels.problems import relative_error
from tests.runs import error_of, json_of, train
from turnout import load_tokenizer, parallel, quantize
from turnout.loading import open_model
from turnout.saved.folders import save_checked
from turnout.saved.models import Loading

TOKENS = torch.randint(4, 250, (2, 12), generator=torch.Generator().manual_seed(0))


def quantized_folder(family="mixtral", **settings):
    model = turnout.quantize(saved_model("parent", family, **settings), dense="int8")
    Path("small").mkdir()
    save_checked(Path("small"), open_model("parent", Loading("cpu")), model, TOKENS)
    return model


def test_loading_and_running_never_hold_wide_experts(workspace):
    class Largest(TorchDispatchMode):
        values = 0

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **(kwargs or {}))
            if type(result) is torch.Tensor and result.is_floating_point() and not result.is_meta:
                self.values = max(self.values, result.numel())
            return result

    model = quantized_folder(intermediate_size=256)
    with Largest() as largest:
        loaded = turnout.load("small")
        logits = call(loaded, TOKENS[:1, :2])
    assert largest.values < 256 * 32
    assert relative_error(logits, call(model, TOKENS[:1, :2])) < 1e-5
    narrow = turnout.load("small", dtype=torch.bfloat16)
    assert narrow.lm_head.weight.format == "int8"
    assert relative_error(call(narrow, TOKENS[:1, :2]), logits) < 0.05


@pytest.mark.parametrize("offload", [None, "disk"])
def test_int8_activations_are_chosen_when_loading_or_quantising(workspace, offload):
    exact = call(quantized_folder(num_local_experts=2, num_experts_per_tok=2), TOKENS)  # no route can change
    rounded = call(turnout.load("small", activations="int8", offload=offload), TOKENS)
    assert 1e-4 < relative_error(rounded, exact) < 0.05
    in_memory = turnout.quantize(turnout.load("parent"), dense="int8", activations="int8")
    assert relative_error(call(in_memory, TOKENS), rounded) < 1e-5
    assert relative_error(call(turnout.load("small", activations="exact"), TOKENS), exact) < 1e-5


def test_int8_activations_need_integer_weights(workspace):
    model = saved_model("parent", "mixtral")
    with pytest.raises(ValueError, match=r"need integer weights.* these are unquantised"):
        turnout.load("parent", activations="int8")
    with pytest.raises(ValueError, match=r"need integer weights.* these are mxfp8"):
        turnout.quantize(model, experts="mxfp8", activations="int8")
    with pytest.raises(ValueError, match="unknown activations 'int4'"):
        turnout.quantize(model, activations="int4")


def test_an_adapter_over_a_quantised_model_is_saved_and_run(workspace, capsys):
    from peft import LoraConfig, get_peft_model

    quantized_folder()
    adapted = get_peft_model(
        turnout.load("small"), LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    )
    adapted.save_pretrained("adapter")
    assert relative_error(call(turnout.load("adapter"), TOKENS), call(adapted, TOKENS)) < 1e-5
    assert json_of(capsys, "generate", "adapter", "a", "--max-tokens", 3, "--temperature", 0)["tokens"] == 3


def test_damage_is_named(workspace):
    quantized_folder()
    description, weights = Path("small/turnout.json"), Path("small/turnout.safetensors")
    text, data, tensors = (
        description.read_text(),
        weights.read_bytes(),
        {k: v.clone() for k, v in load_file(weights).items()},
    )
    layer = {"model.layers.9.mlp": {"num_experts": 2, "d_hidden": 2, "top_k": 1}}
    for damage, message in [
        (lambda: weights.write_bytes(data[:-9]), "is damaged"),
        (weights.unlink, "but not the weights"),
        (description.unlink, "but not the turnout.json"),
        (lambda: description.write_text(text[:50]), "Invalid JSON"),
        (lambda: description.write_text(text.replace('"format": 1', '"format": 3')), "upgrade Turnout"),
        (lambda: description.write_text(text.replace("int4", "int8")), "does not fit its model"),
        (
            lambda: description.write_text(json.dumps(json.loads(text) | {"changes": {"experts": layer}})),
            "names model.layers.9.mlp",
        ),
        (lambda: save_file(tensors | {"extra": torch.ones(1)}, weights), "extra is absent in the model"),
        (
            lambda: save_file({name: one.float() for name, one in tensors.items()}, weights),
            "got torch.float32",
        ),
    ]:
        damage()
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            turnout.load("small")
        description.write_text(text)
        weights.unlink(missing_ok=True)
        weights.write_bytes(data)


def resident_bytes(tensor):
    """Of the mapping that holds it."""
    for entry in re.split(r"\n(?=[0-9a-f]+-[0-9a-f]+ )", Path("/proc/self/smaps").read_text()):
        start, end = (int(one, 16) for one in entry.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            assert "safetensors" in entry.splitlines()[0]
            return 1024 * int(re.search(r"Rss: +(\d+)", entry)[1])
    raise AssertionError("it is not mapped")


@pytest.mark.parametrize("kind", ["mixtral", "granitemoe", "gpt_oss", "quantised"])
def test_offloaded_experts_give_the_same_logits_and_do_not_stay_in_memory(kind, workspace):
    make = quantized_folder if kind == "quantised" else lambda **sizes: saved_model("small", kind, **sizes)
    make(intermediate_size=4096)
    expected = call(turnout.load("small"), TOKENS)
    assert torch.equal(call(turnout.load("small", offload="cpu"), TOKENS), expected)
    model = turnout.load("small", offload="disk")
    with turnout.watch(model) as seen:
        logits = call(model, TOKENS)
    assert torch.equal(logits, expected)
    assert seen.record().layers[0].tokens == 24
    logits.sum().backward()
    call(model, TOKENS)
    weights = next(one for name, one in model.named_parameters() if name.endswith("gate_up_proj"))
    stored = getattr(weights, "packed", weights)
    assert resident_bytes(stored) < stored.nbytes / 2
    assert model.model.layers[0].input_layernorm.weight.grad.any()


def test_an_offloaded_run_in_another_dtype(workspace):
    train("run")
    expected = turnout.load("run")(TOKENS)
    assert torch.equal(turnout.load("run", offload="disk")(TOKENS), expected)
    assert relative_error(turnout.load("run", offload="disk", dtype=torch.bfloat16)(TOKENS), expected) < 0.05
    with pytest.raises(ValueError, match="unknown offload 'gpu'"):
        turnout.load("run", offload="gpu")


def test_experts_stay_on_the_cpu_while_the_rest_runs_on_another_device(workspace):
    """torch's lazy device stands in for a GPU: it refuses to mix with the CPU, too."""
    import torch._lazy.ts_backend

    device = "cuda" if torch.cuda.is_available() else torch._lazy.ts_backend.init() or "lazy"
    train("run")
    layer = turnout.load("run", device=device, offload="cpu").blocks[0].ffn
    assert (layer.router.weight.device.type, layer.experts.w_in.device.type) == (device, "cpu")
    inputs = (torch.randn(5, 32), torch.randint(4, (5, 2)), torch.rand(5, 2))
    y = layer.experts(*(one.to(device) for one in inputs))
    assert y.device.type == device
    assert torch.equal(y.cpu(), turnout.load("run").blocks[0].ffn.experts(*inputs))


def test_the_tokenizer_gives_lists_and_takes_any_integers(workspace):
    assert train("run", "--steps", 1) == 0
    tokenizer = load_tokenizer("run")
    tokens = [*tokenizer.encode("hé"), tokenizer.end_of_document]
    assert tokenizer.opening + tokenizer.encode("hé") == [104, 195, 169]
    for given in (tokens, torch.tensor(tokens), torch.tensor(tokens).numpy()):
        assert tokenizer.decode(given) == "hé<|end_of_document|>"


def test_a_quantised_model_says_how_it_can_be_saved(workspace):
    model = quantize(saved_model(workspace / "model"))
    with pytest.raises(ValueError, match="`turnout compress` writes"):
        model.save_pretrained("half")
    with pytest.raises(TypeError, match="`turnout compress` writes"):
        parallel.save("half", model)
    assert not (workspace / "half").exists()


def test_an_adapter_names_the_base_that_it_cannot_find(workspace, capsys):
    (workspace / "adapter").mkdir()
    (workspace / "adapter/adapter_config.json").write_text('{"base_model_name_or_path": "moved"}')
    assert "adapter adapts moved, its base_model_name_or_path" in error_of(capsys, "generate", "adapter", "a")
