import gc
import json
import subprocess
import sys
import tracemalloc
from unittest.mock import patch

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    CLIPVisionConfig,
    LlavaConfig,
    LlavaForConditionalGeneration,
)

from tests.hf.families import MAIN, TOP_K, byte_tokenizer, saved_model, switch_drops, with_experts_interface
from tests.runs import PROSE, error_of, json_of, output_of, train, turnout
from turnout import Record, load, watch
from turnout._folder import Folder
from turnout._sizes import shares
from turnout.audit.audit import Audit

DOCUMENTS = ["Café 東京 🚂", "x", "The 7:15 is late. " * 4]


@pytest.fixture
def model(workspace):
    (workspace / "docs.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in DOCUMENTS))
    return saved_model(workspace / "model")


def edit_config(folder, name="config.json", **changes):
    path = folder / name
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def routes_of(model, texts):
    """[layers, tokens, top_k] from the logits that stock transformers returns for each text alone."""
    rows = (torch.tensor([byte_tokenizer()(text)["input_ids"]]) for text in texts)
    logits = [torch.stack(model(row, output_router_logits=True).router_logits) for row in rows]
    return torch.cat(logits, 1).topk(TOP_K).indices


def test_an_audit_counts_what_transformers_chooses(model, workspace, capsys):
    result = json_of(capsys, "audit", "model", "docs.jsonl", "--out", "out")
    routes = routes_of(model, DOCUMENTS)
    assert [layer["counts"] for layer in result["layers"]] == [
        r.flatten().bincount().tolist() for r in routes
    ]
    assert (result["stage"], result["source"]["cut_domains"]) == ("evaluation", [])
    audit = Audit.load(Folder(workspace / "out"))
    assert audit.sample.experts.tolist() == routes.tolist()
    assert "".join(audit.sample.text.pieces) == "".join(DOCUMENTS)
    assert audit.record == Record.model_validate(result)


def test_the_models_own_loss_stands_beside_the_scores(model, workspace, capsys):
    (workspace / "short.txt").write_text(PROSE[:90], encoding="utf-8")
    tokens = torch.tensor([byte_tokenizer()(PROSE[:90])["input_ids"]])
    own = model(tokens, output_router_logits=True).aux_loss.item()
    assert f"own load-balancing loss is {own:.2f}, where even load gives 2." in output_of(
        capsys, "audit", "model", "short.txt"
    )


@pytest.mark.parametrize(
    "family",
    [
        *MAIN,
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in with_experts_interface()
            if name not in MAIN
        ),
    ],
)
def test_every_family_can_be_audited(family, workspace, capsys):
    model = saved_model(workspace / "model", family)
    if not model.can_generate():
        pytest.skip("it is a part of a larger model")
    result = json_of(capsys, "audit", "model", "prose.txt", "--max-tokens", 40, "--context", 24)
    assert {layer["tokens"] for layer in result["layers"]} == {40}
    assert any(finding["kind"] == "dropped" for finding in result["findings"]) == (
        family == "switch_transformers" and switch_drops()
    )
    tokens = torch.arange(8)[None]
    decoder = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    stock = model(tokens, output_router_logits=True, use_cache=False, **decoder).get("aux_loss")
    own = result["source"]["own_loss"]
    assert (own is not None) == torch.is_tensor(stock)
    assert own is None or 0.7 < own["value"] / own["even"] < 1.9


@pytest.mark.skipif(not switch_drops(), reason="in this version of transformers it raises")
def test_switchs_own_loss_gets_no_padding(model, workspace, capsys):
    switch = saved_model(workspace / "switch", "switch_transformers", num_layers=4, num_decoder_layers=4)
    rows = [torch.tensor([byte_tokenizer()(text)["input_ids"]]) for text in DOCUMENTS]
    outputs = [switch(row, decoder_input_ids=row, output_router_logits=True) for row in rows]
    total = sum(
        r.numel() * (o.encoder_aux_loss + o.decoder_aux_loss) / 2 for r, o in zip(rows, outputs, strict=True)
    )
    own = json_of(capsys, "audit", "switch", "docs.jsonl")["source"]["own_loss"]
    assert own == {"value": pytest.approx(total.item() / sum(row.numel() for row in rows)), "even": 1}


def test_the_text_part_of_a_vision_model(model, workspace, capsys):
    vision = CLIPVisionConfig(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    LlavaForConditionalGeneration(
        LlavaConfig(vision_config=vision, text_config=model.config)
    ).save_pretrained("llava")
    byte_tokenizer().save_pretrained("llava")
    assert json_of(capsys, "audit", "llava", "prose.txt", "--max-tokens", 9)["layers"][1]["tokens"] == 9


def test_an_adapter_is_applied_or_refused(model, workspace, capsys):
    lora = LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    get_peft_model(AutoModel.from_pretrained("model"), lora).save_pretrained("adapter")
    assert json_of(capsys, "compare", "model", "adapter", "docs.jsonl")["changed_routes"] > 0
    edit_config(workspace / "adapter", "adapter_config.json", auto_mapping=None)
    assert json_of(capsys, "compare", "model", "adapter", "docs.jsonl")["changed_routes"] > 0
    edit_config(workspace / "adapter", "adapter_config.json", target_modules=["q_proj"])
    assert "missing adapter keys" in error_of(capsys, "audit", "adapter", "docs.jsonl")
    edit_config(workspace / "adapter", "adapter_config.json", num_virtual_tokens=4, peft_type="PROMPT_TUNING")
    assert "PROMPT_TUNING adapter" in error_of(capsys, "audit", "adapter", "docs.jsonl")


def test_printed_audits_keep_their_coefficient_and_dtype(model, workspace, capsys):
    for name, coefficient, dtype in (("a.json", 0.01, "float32"), ("b.json", 0.001, "bfloat16")):
        edit_config(workspace / "model", router_aux_loss_coef=coefficient)
        (workspace / name).write_text(
            json.dumps(json_of(capsys, "audit", "model", "docs.jsonl", "--dtype", dtype))
        )
    result = json_of(capsys, "compare", "a.json", "b.json")
    own = [
        json.loads((workspace / name).read_text())["source"]["own_loss"]["value"]
        for name in ("a.json", "b.json")
    ]
    assert result["weighted_loss"]["a"] == pytest.approx(
        0.01 * own[0], rel=0.02
    )  # that is a mean over batches
    assert result["weighted_loss"]["coefficient"] == pytest.approx(-0.009 * sum(own) / 2, rel=0.02)
    assert "dtypes differ" in result["warnings"][0]


def test_domains_share_the_tokens(model, capsys):
    result = json_of(capsys, "audit", "model", "prose.txt", "docs.jsonl", "--max-tokens", 1000)
    short = len("".join(DOCUMENTS).encode())
    assert [part["layers"][0]["tokens"] for part in result["domains"].values()] == [1000 - short, short]
    assert result["source"]["cut_domains"] == ["prose.txt"]
    assert list(json_of(capsys, "audit", "model", "--max-tokens", 2)["domains"]) == [
        "python-docs",
        "python-code",
    ]
    assert shares([100, 1, 100, 8], 31) == [11, 1, 11, 8]


@pytest.mark.usefixtures("usual_garbage_collection")
def test_memory_does_not_grow_with_the_text(model, workspace, capsys):
    def peak(lines):
        (workspace / "long.jsonl").write_text((json.dumps({"text": PROSE[:1000]}) + "\n") * lines)
        gc.collect()  # so that each size meets the same collections
        tracemalloc.start()
        result = json_of(capsys, "audit", "model", "long.jsonl", "--max-tokens", 10**9)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert result["layers"][0]["tokens"] == lines * len(PROSE[:1000].encode())
        return size

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("turnout.audit.measure._MOST_SAMPLED_TOKENS", 100)
        _, small, large = peak(1), peak(8), peak(80)
    assert large < 1.5 * small


def test_a_run_of_our_own(workspace, capsys):
    assert train("run") == 0
    before = (workspace / "run/record.json").read_bytes()
    result = json_of(capsys, "audit", "run", "prose.txt", "--out", "out")
    assert (result["step"], result["layers"][0]["tokens"]) == (12, len(PROSE.encode()))
    assert "whose record would be lost" in error_of(capsys, "audit", "run", "--out", "run")
    assert (workspace / "run/record.json").read_bytes() == before
    assert "takes at most 16" in error_of(capsys, "audit", "run", "--context", 17)
    assert json_of(capsys, "report", "out")["findings"] == result["findings"]


def test_only_an_audit_is_replaced(model, workspace, capsys):
    (workspace / "texts").mkdir()
    (workspace / "texts/a.txt").write_text("All aboard")
    first = json_of(capsys, "audit", "model", "texts", "--out", "texts/audit")
    assert json_of(capsys, "audit", "model", "texts", "--out", "texts/audit") == first
    for name in ("audit.json", "report.html"):
        (workspace / name).write_text("mine")
        assert f"holds {name}" in error_of(capsys, "audit", "model", "--out", ".")
        (workspace / name).unlink()


def test_an_adapter_and_a_device_map(model, workspace, capsys):
    lora = LoraConfig(
        target_modules=[], target_parameters=["experts.down_proj", "gate.weight"], init_lora_weights=False
    )
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained("model"), lora)
    adapted.save_pretrained("adapter")
    with watch(adapted) as seen:
        routes_of(adapted, DOCUMENTS)
    result = json_of(capsys, "audit", "adapter", "docs.jsonl", "--device-map", "auto")
    assert [layer["counts"] for layer in result["layers"]] == [layer.counts for layer in seen.record().layers]
    assert json_of(capsys, "compare", "model", "adapter", "docs.jsonl")["changed_routes"] > 0
    tokens = torch.tensor([[5, 6, 7]])
    loaded, expected = load("adapter"), adapted(tokens).logits
    with patch.object(torch.nn.utils.parametrize, "register_parametrization", side_effect=AssertionError):
        torch.testing.assert_close(loaded(tokens).logits, expected)  # it builds no expert in a pass


def test_two_models_on_the_same_text(model, workspace, capsys):
    before = routes_of(model, DOCUMENTS).sort().values
    model.model.layers[1].mlp.gate.weight.data[0] *= -1
    model.save_pretrained("other")
    byte_tokenizer().save_pretrained("other")
    expected = (routes_of(model, DOCUMENTS).sort().values != before).any(-1).double().mean(1).tolist()
    direct = json_of(capsys, "compare", "model", "other", "docs.jsonl")
    assert [layer["changed_routes"] for layer in direct["layers"]] == pytest.approx(expected)
    assert direct["changed_in_any_layer"] == pytest.approx(expected[1]) != expected[0] == 0
    for name, text in (("model", "docs.jsonl"), ("other", "docs.jsonl"), ("other", "prose.txt")):
        assert turnout("audit", name, text, "--out", f"{name}-{text[:4]}", "--max-tokens", 200) == 0
    assert json_of(capsys, "compare", "model-docs", "other-docs/record.json") == direct
    assert "changed experts in the mean layer" in output_of(capsys, "compare", "model-docs", "other-docs")
    assert "No change in routing" in output_of(capsys, "compare", "model-docs", "model-docs")
    assert "routes cannot be compared" in output_of(capsys, "compare", "model-docs", "other-pros")
    assert "no record at model" in error_of(capsys, "compare", "model-docs", "model")


def test_what_cannot_be_audited_gets_one_line(model, workspace, capsys):
    saved_model(workspace / "dense", "llama")
    assert "dense llama model" in error_of(capsys, "audit", "dense")
    assert "no folder nobody/nothing, and no model" in error_of(capsys, "audit", "nobody/nothing")
    assert "no config.json" in error_of(capsys, "audit", ".")
    assert "is a file" in error_of(capsys, "audit", "prose.txt")
    weights = load_file("model/model.safetensors")
    save_file(
        {name: w for name, w in weights.items() if "1.block_sparse_moe.gate" not in name},
        "model/model.safetensors",
    )
    assert "missing or of another shape" in error_of(capsys, "audit", "model")
    (workspace / "model/model.safetensors").write_bytes(b"cut")
    assert "cannot load model" in error_of(capsys, "audit", "model")
    for file in (workspace / "model").glob("tokenizer*"):
        file.unlink()
    assert "tokenizer" in error_of(capsys, "audit", "model")
    edit_config(workspace / "model", quantization_config={"quant_method": "awq"})
    assert "quantised with awq" in error_of(capsys, "audit", "model")
    edit_config(workspace / "model", model_type="future_moe")
    assert "'future_moe', which transformers" in error_of(capsys, "audit", "model")


def test_remote_code_runs_only_on_request(model, workspace, capsys, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(workspace / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    (workspace / "model/settings.py").write_text(
        "from transformers import MixtralConfig\n"
        "open('ran', 'w').close()\n"
        "class Config(MixtralConfig):\n    model_type = 'own'\n"
    )
    (workspace / "model/own.py").write_text(
        "from transformers import MixtralForCausalLM\n"
        "from .settings import Config\n"
        "class Model(MixtralForCausalLM):\n    config_class = Config\n"
    )
    model.save_pretrained("model", save_original_format=False)
    classes = {"AutoConfig": "settings.Config", "AutoModelForCausalLM": "own.Model"}
    edit_config(workspace / "model", model_type="own", auto_map=classes)
    assert "--trust-remote-code" in error_of(capsys, "audit", "model", "docs.jsonl")
    assert "--trust-remote-code" in error_of(
        capsys, "train", "prose.txt", "--init-from", "model", "--out", "run"
    )
    with pytest.raises(ValueError, match="trust_remote_code=True"):
        load("model")
    assert not (workspace / "ran").exists()
    assert len(json_of(capsys, "audit", "model", "docs.jsonl", "--trust-remote-code")["layers"]) == 2
    assert (workspace / "ran").exists()
    assert type(load("model", trust_remote_code=True)).__name__ == "Model"
    training = ["train", "prose.txt", "--out", "run", "--context", "16", "--trust-remote-code"]
    assert json_of(capsys, *training, "--init-from", "model", "--steps", "1")["step"] == 1
    assert "--trust-remote-code" in error_of(capsys, "train", "--out", "run", "--resume", "--steps", "2")
    assert json_of(capsys, *training, "--resume", "--steps", "2")["step"] == 2
    assert {"own.py", "settings.py"} <= {file.name for file in (workspace / "run/transformers").iterdir()}


def test_without_transformers_a_mistyped_folder_is_named(workspace, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "turnout.hf", None)
    (workspace / "runs").mkdir()
    assert "there is no folder runs/dmeo" in error_of(capsys, "generate", "runs/dmeo", "a")
    assert "runs is not a model" in error_of(capsys, "generate", "runs", "a")


def test_without_transformers_it_names_the_extra():
    code = "import sys; sys.modules['transformers'] = None; import turnout.__main__"
    result = subprocess.run([sys.executable, "-c", code, "audit", "a/b"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (
        1,
        "error: this needs transformers: install Turnout with its 'hf' extra\n",
    )
