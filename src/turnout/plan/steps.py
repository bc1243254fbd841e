"""A step's time on any number of devices, and what limits it."""

from collections.abc import Sequence

from pydantic import BaseModel, computed_field

from turnout.plan import memory
from turnout.plan.scenario import VALUE_BYTES, Scenario, widest_spread
from turnout.plan.shape import ExpertLayers, Shape
from turnout.plan.simulation import Batches, Routings, by_device, straggler_factors
from turnout.plan.traffic import all_to_all, sharding_seconds
from turnout.plan.work import dense_work, expert_work

SCALES = [2**power for power in range(13)]


class Step(BaseModel):
    """
    Attributes:
        parts: the seconds of "compute", "memory", "stragglers", "all_to_all" and "sharding".
        expert_seconds: the routed experts' time in all layers, on the busiest device. It is in the parts.
        device_bytes: weights and cache, or in training weights, gradients and AdamW's state. No activations.
        fits: None if the device's memory is unknown, or the cache that would decide it.
    """

    devices: int
    expert_parallel: int
    tokens: int
    parts: dict[str, float]
    expert_seconds: float
    device_bytes: int
    fits: bool | None

    @computed_field
    @property
    def seconds(self) -> float:
        return sum(self.parts.values())

    @computed_field
    @property
    def bottleneck(self) -> str:
        return max(self.parts, key=self.parts.__getitem__)


def scaled(scenario: Scenario, most_spread: int) -> list[Scenario]:
    """On other numbers of devices, each of which has as many tokens as before."""
    others = []
    for devices in (one for one in SCALES if one != scenario.devices):
        spread = widest_spread(devices, most_spread)
        tokens = max(round(scenario.tokens * devices / scenario.devices), devices // spread)
        others.append(
            scenario.model_copy(update={"devices": devices, "expert_parallel": spread, "tokens": tokens})
        )
    return others


def steps(shape: Shape, routings: Routings, scenarios: Sequence[Scenario]) -> list[Step]:
    """Those are left out for which a size or a rate is unknown."""
    if shape.always_on_parameters is None:
        return []
    sizes = sorted({scenario.group_tokens for scenario in scenarios})
    drawn = [dict(zip(sizes, routings.batches(layers, sizes), strict=True)) for layers in shape.layers]
    found = (_step(shape, one, [own[one.group_tokens] for own in drawn]) for one in scenarios)
    return list(filter(None, found))


def _step(shape: Shape, scenario: Scenario, batches: Sequence[Batches]) -> Step | None:
    tokens, is_training = scenario.device_tokens, scenario.workload == "train"
    sequences = tokens if scenario.workload == "decode" else 0
    compute, reading = dense_work(shape, scenario, tokens, sequences)
    experts = waiting = exchanging = 0.0
    for layers, counts in zip(shape.layers, batches, strict=True):
        work = expert_work(layers, scenario)
        choices, touched = (by_device(one, scenario.expert_parallel) for one in (counts, counts.clip(max=1)))
        seconds = choices * work.compute + touched * work.memory
        compute, reading = compute + choices.mean() * work.compute, reading + touched.mean() * work.memory
        experts += seconds.max(1).mean()
        waiting += (seconds.max(1) - seconds.mean(1)).mean()
        if (exchange := _all_to_all_seconds(layers, scenario, choices)) is None:
            return None
        exchanging += exchange * (2 if is_training else 1)
    if (sharding := sharding_seconds(shape, scenario) if is_training else 0) is None:
        return None
    if is_training:
        size = memory.training(shape, scenario)["adamw"].device_bytes
    else:
        cached = max(sequences, -(-tokens // scenario.context)) * (shape.cache_bytes(scenario.context) or 0)
        size = memory.device_bytes(shape, scenario, VALUE_BYTES[scenario.weight_format]) + cached
    limit, lacks_cache = scenario.hardware.memory, not is_training and shape.cache is None
    parts = {"compute": compute, "memory": reading, "stragglers": max(waiting, 0)}
    return Step(
        **scenario.model_dump(include={"devices", "expert_parallel", "tokens"}),
        parts=parts | {"all_to_all": exchanging, "sharding": sharding},
        expert_seconds=experts,
        device_bytes=size,
        fits=None if not limit or (size <= limit and lacks_cache) else size <= limit,
    )


def _all_to_all_seconds(layers: ExpertLayers, scenario: Scenario, choices: Batches) -> float | None:
    """Of all these layers' forward passes. The busiest device has the most to receive."""
    if scenario.expert_parallel == 1:
        return 0
    format = scenario.wide_format if scenario.exchange_format == "none" else scenario.exchange_format
    seconds = all_to_all(layers, scenario, format).seconds
    if seconds is None or not (layers.count and layers.d_token):
        return None
    return layers.count * (seconds * straggler_factors(choices).mean() + 2 * scenario.hardware.latency)
