"""Figures that are known from elsewhere."""

import itertools
import math
import tracemalloc

import numpy as np
import pytest
from scipy.stats import binom, chisquare

from turnout.plan import Hardware, estimate
from turnout.plan.shape import ExpertLayers
from turnout.plan.simulation import Unbiased

ROUND = Hardware(flops=300e12, memory_bandwidth=1e12, link_bandwidth=400e9, network_bandwidth=50e9)
GIB = 2**30


@pytest.mark.parametrize(
    ("top_k", "experts", "per_expert", "cv", "straggler", "quick", "compute_bound"),
    [
        (2, 8, 2048, 0.019, 1.03, 1.039, 1200),
        (8, 64, 1024, 0.029, 1.07, 1.084, 2400),
        (8, 256, 256, 0.062, 1.18, 1.205, 9600),
        (16, 896, 146.3, 0.082, 1.27, 1.302, 16_800),
    ],
)
def test_unbiased_load(top_k, experts, per_expert, cv, straggler, quick, compute_bound):
    plan = estimate(num_experts=experts, top_k=top_k, tokens=8192, hardware=ROUND)
    formula, simulated = plan.loads["formula"], plan.loads["simulated"]
    assert round(plan.intensity.tokens_per_expert, 1) == round(plan.intensity.flops_per_byte, 1) == per_expert
    assert (round(formula.cv, 3), round(formula.straggler_expert, 3)) == (cv, quick)
    assert simulated.cv == pytest.approx(formula.cv, rel=0.05)
    assert plan.straggler_expert == pytest.approx(straggler, abs=0.02)
    assert (plan.straggler_device, simulated.idle_share) == (1, 0)
    assert plan.intensity.compute_bound_tokens == pytest.approx(compute_bound)
    for exact, drawn in zip(formula.capacities, simulated.capacities, strict=True):
        assert drawn.dropped == pytest.approx(exact.dropped, rel=0.05, abs=2e-5)


@pytest.mark.parametrize(("devices", "straggler"), [(64, 1.05), (8, 1.01)])
def test_a_device_straggles_less_than_an_expert(devices, straggler):
    plan = estimate(num_experts=896, top_k=16, tokens=8192, devices=devices)
    load = plan.loads["simulated"]
    assert plan.straggler_device == pytest.approx(straggler, abs=0.006)
    assert plan.straggler_device < plan.loads["formula"].straggler_device < plan.straggler_device + 0.02
    assert load.idle_share == pytest.approx(1 - 1 / straggler, abs=0.006)
    assert (load.straggler_by_tokens[1024], load.straggler_by_tokens[65_536]) == pytest.approx(
        (1.82, 1.09), abs=0.02
    )


def test_larger_batches_are_more_even():
    random = np.random.default_rng(1)
    choices = (random.random((1024, 896), np.float32).argpartition(16)[:, :16] for _ in range(60))
    token_by_token = np.mean([np.bincount(one.ravel()).max() for one in choices]) / (1024 * 16 / 896)
    small, large = (estimate(num_experts=896, top_k=16, tokens=tokens) for tokens in (1024, 65_536))
    assert small.straggler_expert == pytest.approx(token_by_token, abs=0.03)
    assert round(small.loads["formula"].straggler_expert, 1) == 1.9
    assert large.straggler_expert == pytest.approx(1.09, abs=0.02)


def test_experts_touched():
    row = next(one for one in estimate(num_experts=384, top_k=8).decoding if one.sequences == 64)
    assert round(row.experts_touched) == 284


@pytest.mark.parametrize(
    ("top_k", "experts", "active", "total", "of_total", "of_active"),
    [
        (2, 8, 13e9, 47e9, 3.546, 12.8),
        (16, 896, 104e9, 2.8e12, 1.964, 52.9),
        (8, 384, 13.2e9, 314e9, 2.166, 51.5),
    ],
)
def test_the_always_on_floor(top_k, experts, active, total, of_total, of_active):
    plan = estimate(num_experts=experts, top_k=top_k, total_parameters=total, active_parameters=active)
    floor = 100 * plan.always_on_parameters
    assert (round(floor / total, 3), round(floor / active, 1)) == (of_total, of_active)
    if name := {896: "Kimi K3", 384: "motif-3"}.get(experts):
        assert estimate(name).always_on_parameters == plan.always_on_parameters


def test_two_layer_experts_with_biases():
    plan = estimate(num_experts=8, top_k=2, d_model=32, d_hidden=64, activation="gelu", bias=True)
    assert (plan.total_parameters, plan.active_parameters) == (33_792, 8640)


def test_caches():
    sizes = {"depth": 62, "heads": 64, "d_head": 128, "context": 262_144}
    own, mha, gqa, mla, window = (one.bytes / GIB for one in estimate(**sizes).caches.values())
    assert (own, mha, gqa, round(mla, 2), window) == (496, 496, 62, 17.44, 62 / 256)
    for more, expected in (({"kv_heads": 8}, gqa), ({"d_kv_latent": 512, "d_rotary": 64}, mla)):
        assert estimate(**sizes, **more).caches["own"].bytes / GIB == expected
    assert estimate("motif-3", context=262_144).caches["own"].bytes / GIB == pytest.approx(4.0, abs=0.06)
    assert estimate("kimi-k3").caches == {}


def test_all_to_all():
    wide, _, narrow = estimate(
        num_experts=256, top_k=8, d_model=7168, tokens=8192, hardware=ROUND
    ).all_to_all.values()
    assert [round(one.max_bytes / 1e9, 3) for one in (wide, narrow)] == [1.879, 0.969]
    assert [round(one.max_seconds * 1e3, 2) for one in (wide, narrow)] == [4.70, 2.42]
    assert wide.bytes == 0
    spread = estimate(num_experts=256, top_k=8, d_model=7168, tokens=8192, devices=8).all_to_all["bfloat16"]
    assert spread.bytes == round(8192 * 2 * 2 * 7168 * 7 * (1 - math.comb(224, 8) / math.comb(256, 8)))
    assert estimate("kimi-k3", tokens=1).all_to_all["bfloat16"].max_bytes == 2 * 16 * 3584 * 2


def test_speculation():
    plan = estimate("mixtral-8x7b", acceptance=0.85, context=1)
    assert list(plan.tokens_per_pass.values()) == pytest.approx([1.850, 2.573, 3.187], abs=5.1e-4)
    # One token reads 2 of 8 experts, and two tokens 3.5. The products take under 1% of that time.
    expert = (plan.active_parameters - plan.always_on_parameters) / 2
    slower = (plan.always_on_parameters + 3.5 * expert) / plan.active_parameters
    assert plan.decoding[0].speed_ups[1] == pytest.approx(1.85 / slower, rel=0.01)


def test_the_simulation_has_the_distribution_of_real_choices():
    """Three tokens take 2 of 4, and every outcome is counted."""
    choices = [np.bincount(pair, minlength=4) for pair in itertools.combinations(range(4), 2)]
    outcomes = [tuple(sum(three)) for three in itertools.product(choices, repeat=3)]
    (batches,) = Unbiased().batches(ExpertLayers(num_experts=4, top_k=2), [3])
    drawn, kinds = list(map(tuple, batches)), sorted(set(outcomes))
    expected = [outcomes.count(kind) * len(drawn) / len(outcomes) for kind in kinds]
    assert chisquare([drawn.count(kind) for kind in kinds], expected).pvalue > 0.01


def test_drops_and_the_factor_that_they_need():
    def dropped(factor):
        counts = np.arange(1001)
        return binom.pmf(counts, 1000, 1 / 20) @ (counts - math.ceil(round(factor * 50, 9))).clip(0) / 50

    load = estimate(num_experts=40, top_k=2, tokens=1000, drop_rate=1e-5).loads["formula"]
    for one in load.capacities[:5]:
        assert one.dropped == pytest.approx(dropped(one.factor), rel=1e-6)
    assert load.capacities[2].padding == pytest.approx(1 - 50 * (1 - dropped(1.1)) / 55)
    assert dropped(load.capacity_factor) <= 1e-5 < dropped(load.capacity_factor - 1 / 50)


@pytest.mark.parametrize("tokens", [10**6, 10**12])
def test_memory_does_not_grow_with_the_tokens(tokens):
    tracemalloc.start()
    try:
        plan = estimate("kimi-k3", tokens=tokens, devices=64)
        assert tracemalloc.get_traced_memory()[1] < 32 * 2**20
    finally:
        tracemalloc.stop()
    # The highest of 896 normal values is about 3.2 standard deviations above their mean.
    assert plan.straggler_expert - 1 == pytest.approx(3.2 * plan.loads["formula"].cv, rel=0.03)


def test_a_step_worked_by_hand():
    """Every token takes both experts, one on each device, so nothing is left to chance."""
    sizes = {"num_experts": 2, "top_k": 2, "depth": 3, "d_model": 100, "d_hidden": 50, "heads": 2}
    rates = {"flops": 1e6, "memory_bandwidth": 1e5, "link_bandwidth": 1e4, "latency": 0.5, "memory": 10**6}
    given = sizes | {"total_parameters": 100_000, "devices": 2, "tokens": 20, "context": 10}
    held, cache = 45_000 + 10_000, 3 * 2 * 100 * 10 * 2
    exchange = 3 * (2 * 10 * 100 * 2 / 1e4 + 2 * 0.5)

    step = estimate(**given, hardware=Hardware(**rates), workload="decode").step
    flops = 2 * 45_000 * 20 + 10 * (2 * 10_000 + 4 * 3 * 100 * 10)
    parts = {"compute": flops / 1e6, "memory": (2 * held + 10 * cache) / 1e5, "all_to_all": exchange}
    assert step.parts == pytest.approx(parts | {"stragglers": 0, "sharding": 0})
    assert (step.bottleneck, step.device_bytes, step.fits) == ("all_to_all", 2 * held + 10 * cache, True)

    plan = estimate(**given, hardware=Hardware(**rates))
    flops = 3 * (2 * 45_000 * 20 + 10 * (2 * 10_000 + 4 * 3 * 100 * 5))
    parts = {"compute": flops / 1e6, "memory": (6 * held + 28 * 50_000) / 1e5, "all_to_all": 2 * exchange}
    assert plan.step.parts == pytest.approx(parts | {"stragglers": 0, "sharding": 3 * 10_000 / 1e4})
    assert [one.devices for one in plan.scaling] == [1, 2, 4, 8]  # the network's rate is unknown
    assert plan.weights["bfloat16"].sequences == 2 * ((10**6 - 2 * held) // cache)


def test_the_bottleneck_moves_with_the_scale():
    scaling = {one.devices: one for one in estimate("deepseek-v3", tokens=32_768).scaling}
    assert list(scaling) == [2**power for power in range(13)]
    assert [scaling[devices].bottleneck for devices in (8, 4096)] == ["compute", "all_to_all"]
    assert (scaling[8].fits, scaling[4096].fits, scaling[4096].expert_parallel) == (False, True, 256)
    assert estimate("deepseek-v3", workload="decode", devices=32).step.bottleneck == "memory"


def test_devices_that_cannot_hold_equally_many_experts():
    assert estimate(num_experts=8, top_k=2, devices=3, tokens=2**20).straggler_device == pytest.approx(
        9 / 8, 1e-3
    )
    assert estimate(num_experts=8, top_k=2, devices=12).scenario.expert_parallel == 6


def test_an_unknown_cache_decides_no_fit():
    steps = {one.devices: one for one in estimate("kimi-k3", weight_format="int4").scaling}
    assert (steps[8].fits, steps[256].fits) == (False, None)


def test_one_token():
    formula = estimate("mixtral", workload="decode", tokens=1, devices=8).loads["formula"]
    assert (formula.straggler_expert, formula.straggler_device, formula.capacity_factor) == (4, 4, 4)


def test_decoding_attends_to_the_latent():
    short, long = (estimate("deepseek-v3", workload="decode", tokens=1, context=n).step for n in (1, 1001))
    added = long.parts["compute"] - short.parts["compute"]
    assert added == pytest.approx(61 * 128 * 1000 * 4 * 576 / 989.5e12)


def test_a_vocabulary_changes_no_other_number():
    sizes = {"num_experts": 8, "top_k": 2, "depth": 32, "d_model": 4096, "d_hidden": 14_336, "heads": 32}
    assert estimate(**sizes, vocabulary=32_000).model.cache == estimate(**sizes).model.cache
    assert estimate(**sizes, kv_heads=8, vocabulary=32_000).total_parameters == 46_702_792_704
