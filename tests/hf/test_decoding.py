"""The plain decoding loop and its kept KV cache, against transformers' own `generate`."""

import peft
import pytest
import torch

from tests.hf.families import MAIN, tiny_model, with_experts_interface
from turnout.hf.decoding import Decoding
from turnout.model.generate import TokenChooser

TOKENS = torch.arange(4, 24)[None] * 7
QUICK = ["granitemoe", "nemotron_h"]
OTHERS = sorted(
    {*MAIN, *with_experts_interface(), "jetmoe", "mamba", "gpt2"} - {*QUICK, "switch_transformers"}
)
# Their first two layers are recurrent, and transformers needs one with attention for a KV cache.
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 16, "budget": 32, "compress_ratio": 2}
SETTINGS = {
    **dict.fromkeys(["bailing_hybrid", "granitemoehybrid", "kimi_linear", "qwen3_5_moe_text"], _HYBRID),
    **dict.fromkeys(["qwen3_next", "qwen4_moe_text"], _HYBRID),
    "qwen4_exp_text": _HYBRID | {f"indexer_{name}": size for name, size in _INDEXER.items()},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
}


class Noting(TokenChooser):
    def __init__(self):
        super().__init__(torch.Generator(), temperature=0)
        self.logits = []

    def __call__(self, logits):
        self.logits.append(logits)
        return super().__call__(logits)


def check(decoding, model, prompts, count=3):
    """Compare each step's logits, and return the whole texts."""
    decoding.generate(prompts, count, chooser := Noting())
    options = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    mask = torch.ones_like(prompts)
    theirs = model.generate(input_ids=prompts, attention_mask=mask, max_new_tokens=count, **options)
    actual, expected = torch.stack(chooser.logits), torch.stack(theirs.logits)
    assert (actual - expected).norm() < 1e-4 * expected.norm()
    return torch.cat([prompts, *chooser.columns], 1)


def three_turns(model):
    """Return how many tokens were reused by a longer text, and then by one that differs early."""
    decoding = Decoding(model)
    text = check(decoding, model, TOKENS[:, :6])
    text = check(decoding, model, torch.cat([text, TOKENS[:, 6:11]], 1))
    extended = decoding.reused
    check(decoding, model, torch.cat([text[:, :4], TOKENS[:, 11:]], 1))
    return extended, decoding.reused


@pytest.mark.parametrize("family", [*QUICK, *(pytest.param(one, marks=pytest.mark.slow) for one in OTHERS)])
def test_a_kept_cache_changes_no_logits(family):
    if not (model := tiny_model(family, **SETTINGS.get(family, {}))).can_generate():
        pytest.skip("it has no head")
    reused = three_turns(model)
    assert reused == {"granitemoe": (8, 4), "nemotron_h": (8, 0)}.get(family, reused)


@pytest.mark.parametrize(("window", "reused"), [(4, (8, 0)), (16, (8, 0)), (17, (8, 4))])
def test_a_sliding_window_is_cropped_until_it_is_full(window, reused):
    assert three_turns(tiny_model("gpt_oss", sliding_window=window)) == reused


def test_a_family_that_prepares_its_own_steps_goes_through_generate():
    assert three_turns(tiny_model("phimoe")) == (0, 0)


@pytest.mark.parametrize(
    ("config", "reused"),
    [
        (peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"], init_lora_weights=False), (8, 4)),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), (0, 0)),
    ],
    ids=["lora", "prompt"],
)
@pytest.mark.filterwarnings("ignore:Position ids are not supported")
def test_adapters_take_part(config, reused):
    assert three_turns(peft.get_peft_model(tiny_model("mixtral"), config).eval()) == reused


def test_the_same_prompts_again_and_another_batch():
    decoding, rows = Decoding(model := tiny_model("mixtral")), []
    model.lm_head.register_forward_hook(lambda _, x, y: rows.append(y.shape[1]))
    for prompts, reused in [(TOKENS, 0), (TOKENS, 19), (TOKENS.view(2, 10), 0), (TOKENS.view(2, 10), 9)]:
        check(decoding, model, prompts)
        assert decoding.reused == reused
    assert set(rows) == {1}


def test_an_interrupt_within_a_pass_drops_the_cache():
    def interrupt(*_):
        raise KeyboardInterrupt

    decoding = Decoding(model := tiny_model("mixtral"))
    check(decoding, model, TOKENS[:, :6])
    with model.model.layers[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        decoding.generate(TOKENS[:, :12], 3, Noting())
    check(decoding, model, TOKENS[:, :12])
    assert decoding.reused == 0
