"""Plans beside the models and layers that they describe."""

from contextlib import suppress
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from transformers import Cache

import turnout
from tests.hf.families import MAIN, call, tiny_model
from tests.hf.test_families import INSTALLED, TOKENS
from turnout.model import Decoder
from turnout.model.sizes import weight_bytes
from turnout.plan import estimate
from turnout.train.config import new_config
from turnout.train.presets import PRESETS, with_presets


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def held_bytes(holder):
    """Of every tensor that can be reached from `holder`."""
    if isinstance(holder, torch.Tensor):
        return holder.nbytes if holder.dim() else 0
    if isinstance(holder, dict | list | tuple):
        return sum(map(held_bytes, holder.values() if isinstance(holder, dict) else holder))
    return held_bytes(vars(holder)) if hasattr(holder, "__dict__") and not callable(holder) else 0


@torch.no_grad()
def real_cache_bytes(model, tokens):
    output = model(input_ids=torch.ones(1, tokens, dtype=torch.int64), use_cache=True)
    return held_bytes([one for one in output.values() if isinstance(one, Cache)])


@pytest.mark.filterwarnings("ignore:the size of the KV cache is unknown")
@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name in MAIN else pytest.mark.slow) for name in INSTALLED]
)
def test_a_family_has_the_planned_parameters_and_cache(family, tmp_path):
    model = tiny_model(family)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(tmp_path)
    plan = estimate(tmp_path / "config.json", weight_format="float32", context=384)
    assert plan.total_parameters == count(model)
    with turnout.watch(model) as seen:
        call(model, TOKENS)
    layers = seen.record().layers
    banks = [count(model.get_submodule(f"{layer.name}.experts")) for layer in layers]
    idle = sum(
        bank * (1 - layer.top_k / layer.num_experts) for bank, layer in zip(banks, layers, strict=True)
    )
    assert plan.active_parameters == pytest.approx(count(model) - idle, abs=len(layers))
    if plan.caches:
        assert plan.caches["own"].bytes == real_cache_bytes(model, 384)
    elif not model.config.is_encoder_decoder:
        with suppress(ValueError, StopIteration):  # transformers cannot cache a hybrid that has no attention
            assert real_cache_bytes(model, 384) == 0


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt_oss", {"sliding_window": 8}),
        ("gpt_oss", {"sliding_window": 200}),
        ("mixtral", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
        ("minimax", {}),
        ("qwen3_next", {"num_hidden_layers": 4}),
        ("deepseek_v4", {"layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"]}),
    ],
)
def test_windows_states_and_compressed_entries(family, settings):
    model = tiny_model(family, **settings).bfloat16()
    shape = estimate(model).model
    for tokens in (128, 640):
        assert shape.cache_bytes(tokens) == real_cache_bytes(model, tokens)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_has_the_planned_parameters_and_cache(preset):
    config = new_config(with_presets({"model": {"depth": 5}}, preset=preset)).model
    model, plan = Decoder(config, 257).bfloat16(), estimate(preset=preset, depth=5, context=48)
    assert (plan.total_parameters, plan.active_parameters) == (
        count(model),
        config.parameters(257, active=True),
    )
    with torch.no_grad():
        model(torch.ones(1, 48, dtype=torch.int64), cache=(cache := model.new_cache(48)))
    assert plan.caches["own"].bytes == cache.nbytes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "config"), [("Mixtral 8x7B", "MixtralConfig"), ("DeepSeek-V3", "DeepseekV3Config")]
)
def test_published_shapes_agree_with_transformers(name, config, tmp_path):
    """Its default configs are these two models. The second is published with quantised weights."""
    getattr(transformers, config)(quantization_config={"quant_method": "fp8"}).save_pretrained(tmp_path)
    named, built = estimate(name), estimate(tmp_path)
    assert named.model.model_dump(exclude={"name", "notes"}) == built.model.model_dump(
        exclude={"name", "notes"}
    )


@pytest.mark.parametrize(
    "form",
    [{}, {"shared_experts": 2, "bias": True}, {"d_latent": 16, "shared_experts": 1, "activation": "relu2"}],
)
def test_bare_numbers_count_a_real_layer(form):
    moe = turnout.MoE(32, 24, 8, 2, **form)
    bare, built = estimate(num_experts=8, top_k=2, d_model=32, d_hidden=24, **form), estimate(moe)
    assert bare.total_parameters == built.total_parameters == count(moe)
    assert (bare.active_parameters, bare.model.layers) == (built.active_parameters, built.model.layers)


def test_changing_the_experts_gives_the_model_that_has_them():
    changed = estimate(tiny_model("qwen2_moe"), num_experts=24, top_k=3)
    built = estimate(tiny_model("qwen2_moe", num_experts=24, num_experts_per_tok=3))
    assert changed.model.model_dump(exclude={"name"}) == built.model.model_dump(exclude={"name"})


@pytest.mark.parametrize("format", ["int8", "int4", "mxfp8"])
def test_quantised_weights_take_the_planned_bytes(format):
    moe = turnout.MoE(1024, 512, 4, 2).bfloat16()
    planned = estimate(moe).weights[format]
    saved = weight_bytes(turnout.quantize(moe, experts=format))
    assert planned.experts_alone_bytes == pytest.approx(saved, rel=0.006)
    assert estimate(moe).weights["saved"].bytes == saved


def routed(moe, tokens, batches, skew=0.0):
    """With a router of equal, orthogonal rows, Gaussian tokens choose without bias."""
    torch.nn.init.orthogonal_(moe.router.weight)
    with torch.no_grad():
        offset = skew * torch.randn(moe.d_model)
        for _ in range(batches):
            with turnout.watch(moe) as seen:
                moe(torch.randn(tokens, moe.d_model) + offset)
            yield seen.record()


@pytest.mark.parametrize("factor", [1.0, 1.1, 1.25])
def test_a_layer_drops_what_was_planned(factor):
    records = list(routed(turnout.MoE(32, 4, 32, 4, capacity_factor=factor), 256, 300))
    plan = estimate(num_experts=32, top_k=4, tokens=256)
    planned = next(one for one in plan.loads["formula"].capacities if one.factor == factor)
    assert sum(records[1:], records[0]).dropped_share == pytest.approx(planned.dropped, rel=0.08)
    assert sum(one.layers[0].max_load for one in records) / 300 == pytest.approx(
        plan.straggler_expert, abs=0.02
    )


def test_a_record_gives_its_own_load_and_that_of_smaller_batches():
    records = list(routed(turnout.MoE(32, 4, 16, 2, capacity_factor=1.25), 128, 300, skew=0.3))
    (layer,) = (record := sum(records[1:], records[0])).layers
    whole, small = (estimate(record=record, devices=4, tokens=tokens) for tokens in (None, 128))
    by_device = torch.tensor(layer.counts).view(4, 4).sum(1).double()
    assert whole.straggler_expert == pytest.approx(layer.max_load)
    assert whole.straggler_device == pytest.approx(float(by_device.max() / by_device.mean()))
    assert 1 <= whole.loads["placed"].straggler_device < 1.02 < whole.straggler_device
    assert small.loads["measured"].capacities[3].dropped == pytest.approx(record.dropped_share, rel=0.05)
    assert small.straggler_expert == pytest.approx(
        sum(one.layers[0].max_load for one in records) / 300, rel=0.03
    )
    assert small.decoding[1].experts_touched < estimate(num_experts=16, top_k=2).decoding[1].experts_touched


def test_a_small_record_does_not_pass_its_noise_on_to_a_large_batch():
    (record,) = routed(turnout.MoE(256, 4, 256, 8), 512, 1)
    assert estimate(record=record).straggler_expert > 1.5
    assert estimate(record=record, tokens=2**19).straggler_expert < 1.2
    assert estimate("deepseek-v3", record=record).step.tokens == 8192


def test_a_record_of_spread_experts_keeps_its_ranks():
    (record,) = routed(turnout.MoE(32, 4, 8, 2), 512, 1, skew=0.5)
    layer = record.layers[0].model_copy(update={"expert_ranks": [0, 1, 1, 0, 1, 0, 0, 1]})
    plan = estimate(record=turnout.Record(layers=[layer]))
    assert (plan.scenario.devices, plan.straggler_device) == (2, pytest.approx(layer.straggler_factor))


def sent_bytes(exchange_format, d_latent):
    """To other ranks in one forward pass, with the gates and the experts' numbers."""
    moe = turnout.MoE(1024, 8, 16, 3, d_latent=d_latent)
    torch.nn.init.orthogonal_(moe.router.weight)
    turnout.parallel.shard(moe.bfloat16(), init_device_mesh("cpu", (4,)), exchange_format=exchange_format)
    x = torch.randn(2048, 1024, generator=torch.Generator().manual_seed(dist.get_rank())).bfloat16()
    with torch.no_grad(), patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
        moe(x)
    uneven = (call.args for call in exchange.call_args_list if len(call.args) > 3)
    return sum((len(rows) - sent[dist.get_rank()]) * rows[0].nbytes for _, rows, _, sent, _ in uneven)


@pytest.mark.parametrize(("exchange_format", "d_latent"), [(None, None), ("mxfp8", None), (None, 512)])
def test_ranks_send_the_planned_bytes(on_ranks, exchange_format, d_latent):
    plan = estimate(num_experts=16, top_k=3, d_model=1024, d_latent=d_latent, tokens=4 * 2048, devices=4)
    planned = plan.all_to_all[exchange_format or "bfloat16"]
    assert sum(on_ranks(4, sent_bytes, exchange_format, d_latent)) == pytest.approx(planned.bytes, rel=0.02)
