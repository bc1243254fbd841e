"""Opening a model's folder, whatever editor or publisher wrote its config."""

import json
import sys

import pytest
import torch

from tests.hf.families import call, saved_model, tiny_config
from turnout.hf.config_json import any_encoding
from turnout.hf.opening import loader_for, open_config, open_tokenizer

TOKENS = torch.arange(8)[None]


def reopened(folder):
    config = open_config(str(folder), False)
    loader = loader_for(config, config.architectures)
    with any_encoding():
        return loader.from_pretrained(folder, config=config, trust_remote_code=False)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_that_windows_saved(tmp_path, encoding):
    model = saved_model(tmp_path)
    for file in tmp_path / "config.json", tmp_path / "generation_config.json":
        settings = json.loads(file.read_text()) | {"eos_token_id": 7, "note": "café"}
        file.write_text(json.dumps(settings, indent=2, ensure_ascii=False), encoding, newline="\r\n")
    assert open_config(str(tmp_path / "config.json"), False).note == "café"
    assert open_tokenizer(str(tmp_path), False).eos_token == "</s>"
    assert torch.equal(call(loaded := reopened(tmp_path), TOKENS), call(model, TOKENS))
    assert loaded.generation_config.eos_token_id == 7


def test_a_family_under_another_name_loads_without_its_code(tmp_path):
    model = saved_model(tmp_path, "deepseek_v3")
    (tmp_path / "own.py").write_text("raise SystemExit('it ran')")
    own = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.DeepseekV3ForCausalLM"}
    changes = {"model_type": "kimi_k2", "auto_map": own, "attn_implementation": "flash_attention_2"}
    file = tmp_path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    assert torch.equal(call(reopened(tmp_path), TOKENS), call(model, TOKENS))


def test_own_code_chooses_the_class_only_if_it_may_run():
    config = tiny_config("mixtral", auto_map={"AutoModel": "own.Encoder"})
    loaders = [loader_for(config, ["Encoder"], trust_remote_code=trusted) for trusted in (False, True)]
    assert [loader.__name__ for loader in loaders] == ["AutoModelForCausalLM", "AutoModel"]


def test_a_file_s_own_code_is_found_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "own.py").write_text("from transformers import BertConfig\nclass Own(BertConfig): pass")
    for name in "config.json", "copy.json":
        (tmp_path / name).write_text('{"auto_map": {"AutoConfig": "own.Own"}}', "utf-8-sig")
    assert type(open_config(str(tmp_path / "config.json"), True)).__name__ == "Own"
    with pytest.raises(ValueError, match="give that folder"):
        open_config(str(tmp_path / "copy.json"), True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"model_type": "mixtral",\n}', "not valid JSON: .* line [23]"),
        ("", "not valid JSON"),
        ('[{"model_type": "mixtral"}]', "must hold one JSON object"),
        ('{"dim": 4096}', "has no model_type"),
        ('{"model_type": "own", "architectures": ["pipeline"], "auto_map": null}', "does not know"),
    ],
)
def test_a_config_that_cannot_be_opened_says_why(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        open_config(str(tmp_path), False)
