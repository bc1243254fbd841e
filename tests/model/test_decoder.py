import pytest
import torch
import torch.nn.functional as F

import turnout
from tests.model.parts import VOCABULARY, assert_agree, error, rms, small_config, small_decoder
from tests.routers import assert_same_gradients, gradients
from turnout.model import Decoder, DecoderConfig, mtp_targets
from turnout.model.config import MIXERS
from turnout.train.presets import PRESETS

EVERYTHING = {
    "mixers": list(MIXERS),
    "window": 4,
    "global_every": 2,
    "streams": 3,
    "stream_mixing": "orthogonal",
    "mtp_modules": 2,
    "convolution": 2,
    "qk_norm": True,
}
every_model = pytest.mark.parametrize(
    "settings", [*({"preset": name} for name in PRESETS), EVERYTHING], ids=[*PRESETS, "everything"]
)


def test_it_equals_transformers_mixtral():
    transformers = pytest.importorskip("transformers")
    ours = Decoder(small_config(depth=2, d_hidden=12, num_experts=4), 50)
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


@every_model
@pytest.mark.parametrize(("dtype", "limit"), [(torch.float64, 1e-10), (torch.float32, 1e-4)])
@torch.no_grad()
def test_cached_decoding_equals_the_full_pass_also_in_a_padded_batch(settings, dtype, limit):
    model, tokens = small_decoder(dtype=dtype, **settings), torch.randint(VOCABULARY, (3, 24))
    model.drop_nothing()
    lengths, cache = [9, 1, 1, 7, 1, 5], model.new_cache()
    steps = [model(part, cache=cache) for part in tokens.split(lengths, 1)]
    assert error(torch.cat(steps, 1), model(tokens)) < limit
    assert cache.nbytes == 3 * model.config.cache_bytes(24, dtype)

    real, cache = torch.ones_like(tokens, dtype=torch.bool), model.new_cache()
    real[1, :6] = real[2, 2:9] = False  # one prompt is padded on the left, and one on the right
    padded = tokens.masked_fill(~real, -1)
    steps = [model(padded[:, :9], real[:, :9], cache)]
    steps += [model(part, cache=cache) for part in padded[:, 9:].split(lengths[1:], 1)]
    for logits in (torch.cat(steps, 1), model(padded, real)):
        for row, own in enumerate(real):
            assert error(logits[row, own], model(tokens[row, own][None])[0]) < limit


@every_model
@torch.no_grad()
def test_a_changed_suffix_leaves_the_prefix_alone(settings):
    """Under a capacity that holds for one sequence: in a batch, a row takes seats from those below it."""
    model = small_decoder(dtype=torch.float32, **settings)
    tokens = torch.randint(VOCABULARY, (1 if model.config.capacity_factor else 3, 24))
    changed = torch.cat([tokens[:, :11], VOCABULARY - 1 - tokens[:, 11:]], 1)
    for before, after in zip(model(tokens, with_mtp=True), model(changed, with_mtp=True), strict=True):
        assert torch.equal(before[:, :11], after[:, :11])
        assert (before[:, 11:] != after[:, 11:]).any(-1).all()


@every_model
@pytest.mark.parametrize("depth", [5, 7])
def test_the_config_counts_the_parameters(settings, depth):
    config = small_config(depth=depth, **settings)
    model = Decoder(config, 257)
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
    assert config.parameters(257) == sum(sizes.values())
    used = (
        size * config.top_k // config.num_experts if ".experts." in name else size
        for name, size in sizes.items()
        if not name.startswith("mtp.")
    )
    assert config.parameters(257, active=True) == sum(used)
    assert config.moe_layers == sum(isinstance(module, turnout.MoE) for module in model.modules())


def test_the_patterns_reach_the_layers():
    model = Decoder(small_config(depth=6, mixers=["latent", "differential"], window=3, global_every=4), 9)
    assert [block.mixer.window for block in model.blocks] == [None, 3, 3, 3, None, 3]
    kinds = [type(block.mixer).__name__ for block in model.blocks]
    assert kinds == ["LatentAttention", "DifferentialAttention"] * 3
    assert model.blocks[3].mixer.initial_lambda == pytest.approx(0.556, abs=1e-3)


def test_mtp_modules_follow_the_paper():
    """There, position i of module j joins state i with token i + j, and the sequence gets shorter."""
    model, tokens = small_decoder(**EVERYTHING), torch.randint(VOCABULARY, (2, 12))
    hidden, expected = model.hidden_states(tokens), []
    for j, module in enumerate(model.mtp, start=1):
        embedded = model.embedding.weight[tokens[:, j:]]
        pair = [rms(hidden[:, :-1], module.hidden_norm.weight), rms(embedded, module.embedding_norm.weight)]
        streams = module.block((torch.cat(pair, -1) @ module.join.weight.T).repeat(1, 1, 3))
        hidden = sum(streams.chunk(3, -1)) / 3
        expected.append(rms(hidden, module.norm.weight) @ model.head.weight.T)
    own, first, second = model(tokens, with_mtp=True)
    assert torch.equal(own, model(tokens))
    shared = [model.embedding.weight, model.head.weight, model.mtp[0].join.weight]
    assert_agree(torch.cat([first[:, 1:], second[:, 2:]], 1), torch.cat(expected, 1), shared, 1e-10)


def test_mtp_modules_and_their_targets_skip_padding():
    model, text = small_decoder(**EVERYTHING), torch.randint(VOCABULARY, (1, 15))
    tokens, targets, real = text[:, :-1], text[:, 1:], torch.arange(14) % 5 > 1
    padded, alone = model(tokens, real[None], with_mtp=True), model(tokens[:, real], with_mtp=True)
    assert error(torch.stack(padded)[:, :, real][:, :, 2:], torch.stack(alone)[:, :, 2:]) < 1e-10
    ahead = mtp_targets(tokens, targets, 2, mask=real[None])
    assert torch.equal(ahead[:, :, real], mtp_targets(tokens[:, real], targets[:, real], 2))


def test_padding_that_holds_nan_reaches_no_gradient():
    model, real = small_decoder(**EVERYTHING), torch.arange(9) % 4 > 0
    x = torch.randn(1, 9, 96).double()
    model.mtp[0].norm.requires_grad_(False)  # it is the head's
    for part, split in ((model.blocks[0], lambda x: [x]), (model.mtp[0], lambda x: x.chunk(3, -1)[:2])):
        padded = part(*split(x.masked_fill(~real[:, None], torch.nan)), real[None])
        weights = [one for one in part.parameters() if one.requires_grad]
        assert_agree(padded[:, real], part(*split(x[:, real])), weights, 1e-8)


def test_mtp_targets_stop_at_the_end_of_a_document_and_at_padding():
    text = torch.tensor([[7, 1, 2, 3, 0, 4, 5, 6, 8]])
    mask, _ = torch.arange(8)[None] > 0, -100
    assert mtp_targets(text[:, :-1], text[:, 1:], 2, mask=mask, end_of_document=0)[:, 0].tolist() == [
        [_, _, 3, 0, _, 5, 6, 8],
        [_, _, _, 0, _, _, 6, 8],
    ]


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("how", ["checkpointed", pytest.param("compiled", marks=pytest.mark.slow)])
def test_checkpointing_and_compiling_change_nothing(how):
    settings = EVERYTHING | {"stream_mixing": "doubly_stochastic", "mtp_modules": 1}
    model, tokens = small_decoder(**settings), torch.randint(VOCABULARY, (2, 12))
    expected = torch.stack(model(tokens, with_mtp=True))
    model.activation_checkpointing = how == "checkpointed"
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if how == "compiled" else model
    assert_agree(torch.stack(run(tokens, with_mtp=True)), expected, list(model.parameters()), 1e-9)


def test_a_dense_layer_takes_polynorm():
    ffn, x = small_decoder("motif-3").blocks[0].ffn, torch.randn(2, 3, 32).double()
    a, up = F.linear(x, ffn.up.weight).chunk(2, -1)
    terms = (
        c * rms(a**power, epsilon=1e-6) for power, c in enumerate(ffn.polynorm.weight[0].sigmoid(), start=1)
    )
    assert error(ffn(x), F.linear((sum(terms) + ffn.polynorm.bias) * up / 2, ffn.down.weight)) < 1e-10


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mixers": ["mamba"]}, "unknown mixer 'mamba': choose from attention, latent"),
        ({"depth": 1, "mixers": ["mamba2", "attention"]}, "mixers names 2 layers, but the depth is only 1"),
        ({"global_every": 4}, "global_every needs a window"),
        ({"mtp_modules": 64}, "must be below the context"),
        ({"mixers": ["differential"], "noise_heads": 3}, r"heads \(4\) must be a multiple of noise_heads"),
        ({"stream_mixing": "free"}, "unknown mixing 'free'"),
        ({"streams": 10**12}, "too large for any machine"),
    ],
)
def test_a_bad_config_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        DecoderConfig(**settings)
