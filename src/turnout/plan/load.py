"""How unevenly the experts and devices are loaded, and what a capacity limit would drop."""

import math
from bisect import bisect_left
from collections.abc import Callable
from fractions import Fraction
from functools import partial

import numpy as np
from pydantic import BaseModel
from scipy.special import betainc

from turnout.plan.scenario import Scenario
from turnout.plan.shape import ExpertLayers
from turnout.plan.simulation import Batches, Measured, Routings, by_device, straggler_factors
from turnout.record.noise import variation
from turnout.record.placement import SEARCH_STEPS, layer_placement

CAPACITY_FACTORS = (1.0, 1.05, 1.1, 1.25, 1.5, 2.0, 4.0)
_CURVE_TOKENS = [4**power for power in range(3, 11)]


class Capacity(BaseModel):
    """The effect of a capacity factor: the share of choices `dropped`, and of capacity slots left empty."""

    factor: float
    dropped: float
    padding: float


class Load(BaseModel):
    """How unevenly one batch loads the experts and the devices.

    Attributes:
        tokens: the tokens that are routed together.
        cv: the standard deviation of the experts' counts, over their mean.
        straggler_expert, straggler_device: the highest count over the mean.
        idle_share: the share of the experts' time that the devices spend waiting for the busiest.
        capacity_factor: the smallest that keeps to the scenario's drop rate.
        straggler_by_tokens: `straggler_expert` in batches of other sizes.
    """

    tokens: int
    cv: float
    straggler_expert: float
    straggler_device: float
    idle_share: float
    capacities: list[Capacity]
    capacity_factor: float
    straggler_by_tokens: dict[int, float] = {}


def formula_load(layers: ExpertLayers, scenario: Scenario) -> Load:
    """Compute the load imbalance of random routing in closed form.

    Drop rates are exact. The straggler factors, 1 + CV·√(2 ln n), are mostly overestimates.
    """
    tokens, devices, experts = scenario.group_tokens, scenario.expert_parallel, layers.num_experts
    cv, held = variation(tokens, layers.ratio), math.ceil(experts / devices)
    device_cv = cv * math.sqrt((experts - held) / max(experts - 1, 1) / held)  # a hypergeometric's
    of_device = held * devices / experts * (1 + device_cv * math.sqrt(2 * math.log(devices)))
    expert_factor = min(1 + cv * math.sqrt(2 * math.log(experts)), 1 / layers.ratio)
    device_factor = min(of_device, devices * min(held / layers.top_k, 1))
    dropped_with = partial(_dropped_at_random, tokens, layers.ratio)
    return _load(layers, scenario, dropped_with, cv, expert_factor, device_factor)


def simulated_load(routings: Routings, layers: ExpertLayers, scenario: Scenario) -> Load:
    """Simulate the load. Figures are means over the batches, and for a record over its layers."""
    (batches,) = routings.batches(layers, [scenario.group_tokens])

    def dropped_with(slots: int) -> float:
        return float((batches - slots).clip(min=0).sum() / max(batches.sum(), 1))

    cv = float((batches.std(1) / batches.mean(1).clip(min=1e-30)).mean())
    device_factor = _straggler(by_device(batches, scenario.expert_parallel))
    load = _load(layers, scenario, dropped_with, cv, _straggler(batches), device_factor)
    curve = map(_straggler, routings.batches(layers, _CURVE_TOKENS))
    return load.model_copy(update={"straggler_by_tokens": dict(zip(_CURVE_TOKENS, curve, strict=True))})


def placed_load(load: Load, measured: Measured, layers: ExpertLayers, scenario: Scenario) -> Load | None:
    """Recompute device imbalance after `plan_placement`. None for one device or an uneven expert split."""
    devices = scenario.expert_parallel
    if devices == 1 or layers.num_experts % devices:
        return None
    undropped = [layer.model_copy(update={"kept": layer.counts}) for layer in measured.like(layers)]
    steps = SEARCH_STEPS // len(undropped)
    placement = {layer.name: layer_placement(layer, devices, steps) for layer in undropped}
    (batches,) = Measured(undropped, placement).batches(layers, [scenario.group_tokens])
    straggler = _straggler(by_device(batches, devices))
    return load.model_copy(update={"straggler_device": straggler, "idle_share": 1 - 1 / straggler})


def _straggler(batches: Batches) -> float:
    return float(straggler_factors(batches).mean())


def _load(
    layers: ExpertLayers,
    scenario: Scenario,
    dropped_with: Callable[[int], float],
    cv: float,
    straggler_expert: float,
    straggler_device: float,
) -> Load:
    even = Fraction(scenario.group_tokens * layers.top_k, layers.num_experts)

    def capacity(factor: Fraction) -> Capacity:
        dropped = dropped_with(slots := math.ceil(factor * even))
        padding = max(1 - even * (1 - dropped) / slots, 0)
        return Capacity(factor=float(factor), dropped=dropped, padding=padding)

    slots = range(scenario.group_tokens)
    needed = bisect_left(slots, True, lo=1, key=lambda count: dropped_with(count) <= scenario.drop_rate)
    return Load(
        tokens=scenario.group_tokens,
        cv=cv,
        straggler_expert=straggler_expert,
        straggler_device=straggler_device,
        idle_share=1 - 1 / straggler_device,
        capacities=[capacity(Fraction(str(factor))) for factor in CAPACITY_FACTORS],
        capacity_factor=float(needed / even),
    )


def _dropped_at_random(tokens: int, rate: float, slots: int) -> float:
    """The share of choices that random routing drops, with C capacity slots for each expert.

    E[max(X − C, 0)]/E[X] = P(X′ ≥ C) − C·P(X > C)/E[X], for a binomial X, and X′ with one trial less.
    """
    if slots >= tokens:
        return 0.0
    beyond = betainc(slots + 1, tokens - slots, rate)
    return float(np.clip(betainc(slots, tokens - slots, rate) - slots * beyond / (tokens * rate), 0, 1))
