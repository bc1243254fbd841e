from itertools import islice

import pytest
import torch

from tests.routers import assert_same_gradients, gradients
from turnout.model.config import DecoderConfig
from turnout.model.decoder import Decoder
from turnout.model.sampling import next_token_probs, sample

SMALL = {"depth": 2, "d_model": 32, "d_head": 8, "d_hidden": 12, "num_experts": 4, "context": 16}


def small_decoder(**changes):
    return Decoder(DecoderConfig(**SMALL | changes), vocabulary=50)


def test_it_equals_transformers_mixtral():
    transformers = pytest.importorskip("transformers")
    ours = small_decoder()
    config = transformers.MixtralConfig(
        vocab_size=50,
        hidden_size=32,
        intermediate_size=12,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=4,
        rope_parameters={"rope_type": "default", "rope_theta": 10_000.0},
    )
    theirs = transformers.MixtralForCausalLM(config)
    for parameter in ours.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    weights = {
        "model.embed_tokens.weight": ours.embedding.weight,
        "model.norm.weight": ours.norm.weight,
        "lm_head.weight": ours.head.weight,
    }
    for number, block in enumerate(ours.blocks):
        queries, keys, values = block.mixer.qkv.weight.split([32, 16, 16])
        layer = {
            "input_layernorm.weight": block.mixer_norm.weight,
            "post_attention_layernorm.weight": block.ffn_norm.weight,
            "self_attn.q_proj.weight": queries,
            "self_attn.k_proj.weight": keys,
            "self_attn.v_proj.weight": values,
            "self_attn.o_proj.weight": block.mixer.out.weight,
            "mlp.gate.weight": block.ffn.router.weight,
            "mlp.experts.gate_up_proj": block.ffn.experts.w_in,
            "mlp.experts.down_proj": block.ffn.experts.w_out,
        }
        weights |= {f"model.layers.{number}.{name}": weight for name, weight in layer.items()}
    tokens = torch.randint(50, (3, 16))
    expected = torch.func.functional_call(theirs, weights, (tokens,), strict=False).logits
    logits = ours(tokens)
    torch.testing.assert_close(logits, expected, rtol=1e-5, atol=1e-5)
    expected.square().sum().backward()
    expected_gradients = gradients(ours)
    ours.zero_grad()
    logits.square().sum().backward()
    assert_same_gradients(gradients(ours), expected_gradients)


@pytest.mark.parametrize("dense_layers", [0, 1, 2])
def test_it_is_causal_and_stepwise_decoding_equals_the_full_pass(dense_layers):
    model, tokens = small_decoder(dense_layers=dense_layers), torch.randint(50, (2, 16))
    with torch.no_grad():
        full = model(tokens)
        assert torch.equal(model(torch.cat([tokens[:, :8], 49 - tokens[:, 8:]], 1))[:, :8], full[:, :8])
        caches = model.new_caches()
        steps = [model(part, caches=caches) for part in tokens.split([5, 1, 1, 4, 5], 1)]
    torch.testing.assert_close(torch.cat(steps, 1), full)


@pytest.mark.parametrize(
    "settings", [{"depth": 1}, {"depth": 3, "dense_layers": 1, "activation": "gelu"}, {}]
)
def test_the_config_counts_the_parameters(settings):
    config = DecoderConfig(**settings)
    assert config.parameters(257) == sum(parameter.numel() for parameter in Decoder(config, 257).parameters())


def test_greedy_sampling_follows_the_model_and_outlasts_the_context():
    model = small_decoder()
    drawn = list(islice(sample(model, [1, 2, 3], temperature=0, top_p=1, seed=0), 40))
    assert len(drawn) == 40
    assert model(torch.tensor([[1, 2, 3, *drawn[:13]]]))[0, 2:].argmax(-1).tolist() == drawn[:14]


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [
        (1, 1, [0.2, 0.5, 0.3]),
        (1, 0.7, [0, 5 / 8, 3 / 8]),
        (0.5, 1, [4 / 38, 25 / 38, 9 / 38]),
        (1e-300, 1, [0, 1, 0]),
    ],
)
def test_temperature_and_top_p(temperature, top_p, expected):
    probs = next_token_probs(torch.tensor([0.2, 0.5, 0.3]).log(), temperature, top_p)
    assert probs.tolist() == pytest.approx(expected)
