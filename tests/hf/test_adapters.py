"""Whatever LoRA adapter PEFT saves opens, and exports with the logits that PEFT gives."""

from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

import turnout as library
from tests.hf.families import byte_tokenizer, call, saved_model
from tests.kernels.problems import relative_error
from tests.runs import error_of, json_of, turnout
from tests.saved.test_inheritance import QUICK, tensors, with_vision_tower

pytestmark = [pytest.mark.usefixtures("workspace"), pytest.mark.filterwarnings("ignore:::peft")]
TOKENS = torch.arange(240, 252)[None]
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


@torch.no_grad()
def saved_adapter(model, *, safe_serialization=True, **options):
    adapted = get_peft_model(model, LoraConfig(**{"r": 2, "target_modules": ["v_proj"]} | options))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained("adapter", safe_serialization=safe_serialization)
    return adapted.eval()


def assert_opens_and_exports(capsys, adapted, loader=transformers.AutoModelForCausalLM):
    expected = call(adapted, TOKENS)
    assert relative_error(call(library.load("adapter"), TOKENS), expected) < 1e-5
    assert json_of(capsys, "export", "adapter", "--out", "merged")["relative_error"] < 1e-5
    merged, info = loader.from_pretrained("merged", output_loading_info=True)
    assert not any(info.values())
    assert relative_error(call(merged, TOKENS), expected) < 1e-5


def parent(loader=transformers.AutoModelForCausalLM, **settings):
    saved_model("parent", "qwen3_moe", **settings)
    return loader.from_pretrained("parent")


def _slow(options):
    return pytest.param(options, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "options",
    [
        {"target_parameters": EXPERTS, "task_type": "CAUSAL_LM"},
        {"target_modules": ["lm_head"]},
        _slow({"target_modules": ["embed_tokens"]}),
        _slow({"target_modules": "all-linear", "use_rslora": True, "rank_pattern": {"q_proj": 4}}),
        _slow({"target_modules": ["gate_proj", "up_proj", "down_proj"]}),
        _slow({"use_dora": True, "safe_serialization": False}),
        _slow({"init_lora_weights": "olora"}),
        _slow({"modules_to_save": ["lm_head", "mlp.gate"]}),
        _slow({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        _slow({"trainable_token_indices": [241, 242]}),
    ],
    ids=str,
)
def test_options_on_a_model_with_tied_embeddings(capsys, options):
    assert_opens_and_exports(capsys, saved_adapter(parent(tie_word_embeddings=True), **options))


@pytest.mark.parametrize(("size", "is_tied"), [(272, True), pytest.param(256, False, marks=pytest.mark.slow)])
def test_a_resized_vocabulary_and_the_adapter_s_tokenizer(capsys, size, is_tied):
    model, tokenizer = parent(tie_word_embeddings=is_tied), byte_tokenizer()
    model.resize_token_embeddings(size, mean_resizing=False)
    adapted = saved_adapter(model)
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.eos_token = "<pad>"
    tokenizer.save_pretrained("adapter")
    transformers.GenerationConfig(eos_token_id=0).save_pretrained("adapter")
    Path("parent/special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    assert_opens_and_exports(capsys, adapted)
    merged = transformers.AutoTokenizer.from_pretrained("merged")
    assert (merged.chat_template, merged.eos_token) == (tokenizer.chat_template, "<pad>")
    assert transformers.GenerationConfig.from_pretrained("merged").eos_token_id == 0


@pytest.mark.parametrize(
    "loader", ["AutoModelForCausalLM", pytest.param("AutoModelForImageTextToText", marks=pytest.mark.slow)]
)
def test_either_class_of_a_multimodal_family(capsys, loader):
    with_vision_tower()
    adapted = saved_adapter(getattr(transformers, loader).from_pretrained("parent"), task_type="CAUSAL_LM")
    assert_opens_and_exports(capsys, adapted, transformers.AutoModelForImageTextToText)
    assert tensors("merged").keys() == tensors("parent").keys()
    if loader != "AutoModelForCausalLM":
        json_of(capsys, "compress", "adapter", *QUICK, "--bits", 8, "--out", "small")
        assert relative_error(call(library.load("small"), TOKENS), call(adapted, TOKENS)) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loader", "task"),
    [("AutoModelForSequenceClassification", "SEQ_CLS"), ("AutoModel", "FEATURE_EXTRACTION")],
)
def test_an_adapter_for_another_task_is_audited(capsys, loader, task):
    adapted = saved_adapter(parent(getattr(transformers, loader)), task_type=task)
    Path("short.txt").write_text("Train 5 leaves")
    with library.watch(adapted) as seen:
        adapted(input_ids=torch.tensor([byte_tokenizer().encode("Train 5 leaves")]))
    audit = json_of(capsys, "audit", "adapter", "short.txt")
    assert [layer["score"] for layer in audit["layers"]] == pytest.approx(
        [x.score for x in seen.record().layers]
    )


@pytest.mark.slow
def test_repeated_layers_run_and_are_not_merged(capsys):
    adapted = saved_adapter(parent(), layer_replication=[[0, 2], [1, 2]])
    assert relative_error(call(library.load("adapter"), TOKENS), call(adapted, TOKENS)) < 1e-5
    assert "repeats layers" in error_of(capsys, "export", "adapter", "--out", "merged")


def test_weights_that_are_ignored_or_absent_are_named(capsys):
    saved_adapter(parent())
    stored = {name: tensor.clone() for name, tensor in load_file("adapter/adapter_model.safetensors").items()}
    ignored = "base_model.model.model.layers.0.mlp.experts.lora_A.weight"
    save_file(stored | {ignored: torch.ones(16, 32)}, "adapter/adapter_model.safetensors")
    assert "merging it would lose them" in error_of(capsys, "export", "adapter", "--out", "merged")
    assert turnout("generate", "adapter", "a", "--max-tokens", 1) == 0
    assert "warning: PEFT ignores some weights of the adapter adapter" in capsys.readouterr().err
    save_file(dict(list(stored.items())[1:]), "adapter/adapter_model.safetensors")
    assert "missing adapter keys" in error_of(capsys, "generate", "adapter", "a")
    assert "lies in parent" in error_of(capsys, "export", "adapter", "--out", "parent/merged")
    assert not Path("merged").exists()
