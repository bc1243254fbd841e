"""Estimate a step's time on any number of devices. GEMMs, memory reads and communication do not overlap."""

from collections.abc import Sequence
from typing import NamedTuple

from pydantic import BaseModel, computed_field

from turnout.plan.hardware import Hardware
from turnout.plan.lora import adapter_parameters
from turnout.plan.needs import needs
from turnout.plan.scenario import Scenario, largest_group
from turnout.plan.shape import ExpertLayers, Shape
from turnout.plan.simulation import Batches, Routings, by_device, straggler_factors
from turnout.plan.traffic import all_to_all, sharding_seconds

SCALES = [2**power for power in range(13)]
_UPDATE_BYTES = 28  # AdamW reads and writes 12 for each parameter, reads its gradient and writes its value


class Work(NamedTuple):
    """The seconds that one device spends on GEMMs and on reading memory."""

    compute: float
    memory: float


def passes(scenario: Scenario) -> int:
    """A step's cost in forward passes. Backward takes the inputs' gradients, and in training the weights'."""
    return {"train": 3, "finetune": 2}.get(scenario.workload, 1)


def _matmul_work(parameters: float, value_bytes: float, scenario: Scenario, hardware: Hardware) -> Work:
    """Estimate the seconds to multiply one token by `parameters` weights, and to read them once."""
    touched = passes(scenario) * parameters
    return Work(2 * touched / hardware.flops, touched * value_bytes / hardware.memory_bandwidth)


def expert_work(shape: Shape, layers: ExpertLayers, scenario: Scenario) -> Work:
    """Estimate one expert's GEMM seconds per token and weight-read seconds, summed over these layers."""
    parameters, size = (
        (layers.parameters or 0) / layers.num_experts,
        shape.value_bytes(scenario.weight_format),
    )
    return _matmul_work(parameters, size.experts, scenario, scenario.host or scenario.hardware)


def dense_work(shape: Shape, scenario: Scenario, tokens: int, cached_sequences: int) -> Work:
    """Estimate the seconds spent outside the routed experts: dense weights, attention, LoRA and AdamW."""
    hardware, size = scenario.hardware, shape.value_bytes(scenario.weight_format).rest
    weights = _matmul_work(shape.always_on_parameters or 0, size, scenario, hardware)
    adapter = adapter_parameters(shape, scenario.rank)
    trained = (
        (shape.total_parameters or 0) / scenario.devices if scenario.workload == "train" else sum(adapter)
    )
    read = cached_sequences * (shape.cache_bytes(scenario.context) or 0) + _UPDATE_BYTES * trained
    adapted = adapter.rest + adapter.experts * (shape.layers[0].ratio if shape.layers else 0)
    flops = (3 if scenario.learns else 1) * (_attention_flops(shape, scenario) + 2 * adapted)
    compute = tokens * (weights.compute + flops / hardware.flops)
    return Work(compute, weights.memory + read / hardware.memory_bandwidth)


def _attention_flops(shape: Shape, scenario: Scenario) -> float:
    """Count one token's attention FLOPs: at full context in decoding, or else the mean over a sequence."""
    if not shape.attention or not shape.cache:
        return 0
    is_decoding, seen = scenario.workload == "decode", 0.0
    context = scenario.context if is_decoding else min(scenario.context, scenario.tokens)
    for growth in shape.cache:
        reach = min(context, growth.window or context)
        seen += growth.per_token * (reach if is_decoding else reach - reach**2 / context / 2)
    attention = shape.attention
    mean_seen = seen / sum(growth.per_token for growth in shape.cache)
    width = (is_decoding and attention.d_cached) or attention.d_head  # decoding attends to the latent itself
    return 4 * attention.layers * attention.heads * width * mean_seen


class Step(BaseModel):
    """The time and memory of one step on some number of devices.

    Attributes:
        parts: the seconds of "compute", "memory", "stragglers", "all_to_all" and "sharding", and where they
            apply of "offloaded_experts" and "recomputation".
        expert_seconds: the routed experts' time in all layers, on the busiest device. It is in the parts.
        needed_bytes, fits: as in `Needs`. `device_bytes` is the same without activations and software.
    """

    devices: int
    expert_parallel: int
    tokens: int
    parts: dict[str, float]
    expert_seconds: float
    device_bytes: int
    needed_bytes: int
    fits: bool | None

    @computed_field
    @property
    def seconds(self) -> float:
        return sum(self.parts.values())

    @computed_field
    @property
    def bottleneck(self) -> str:
        return max(self.parts, key=self.parts.__getitem__)


def scaled(scenario: Scenario, max_group: int) -> list[Scenario]:
    """Build weak-scaling scenarios: other device counts, with the same number of tokens per device."""
    others = []
    for devices in (count for count in SCALES if count != scenario.devices and not scenario.host):
        spread = largest_group(devices, max_group)
        tokens = max(round(scenario.tokens * devices / scenario.devices), devices // spread)
        changes = {"devices": devices, "expert_parallel": spread, "tokens": tokens}
        others.append(scenario.model_copy(update=changes))
    return others


def steps(shape: Shape, routings: Routings, scenarios: Sequence[Scenario]) -> list[Step]:
    """Estimate a step in each scenario, leaving out those for which a size or a rate is unknown."""
    if shape.always_on_parameters is None or not scenarios:
        return []
    sizes = sorted({scenario.group_tokens for scenario in scenarios})
    drawn = [dict(zip(sizes, routings.batches(layers, sizes), strict=True)) for layers in shape.layers]
    found = (_step(shape, case, [by_size[case.group_tokens] for by_size in drawn]) for case in scenarios)
    return list(filter(None, found))


def _step(shape: Shape, scenario: Scenario, batches: Sequence[Batches]) -> Step | None:
    tokens, directions = scenario.device_tokens, 2 if scenario.learns else 1
    compute, reading = dense_work(shape, scenario, tokens, tokens if scenario.workload == "decode" else 0)
    experts = waiting = exchanging = 0.0
    for layers, counts in zip(shape.layers, batches, strict=True):
        work = expert_work(shape, layers, scenario)
        choices = by_device(counts, scenario.expert_parallel)
        touched = by_device(counts.clip(max=1), scenario.expert_parallel)
        seconds = choices * work.compute + touched * work.memory
        if not scenario.host:
            compute += choices.mean() * work.compute
            reading += touched.mean() * work.memory
        experts += seconds.max(1).mean()
        waiting += (seconds.max(1) - seconds.mean(1)).mean()
        if (exchange := _all_to_all_seconds(layers, scenario, choices)) is None:
            return None
        exchanging += directions * exchange
    if (sharding := sharding_seconds(shape, scenario)) is None:
        return None
    parts = {"compute": compute, "memory": reading, "stragglers": max(waiting, 0)}
    parts |= {"all_to_all": exchanging, "sharding": sharding}
    if scenario.host:  # each layer's tokens go to the CPU and back
        parts["offloaded_experts"] = experts + directions * 2 * shape.depth * scenario.hardware.latency
    memory = needs(shape, scenario)
    assert memory
    if memory.activation_checkpointing:
        parts["recomputation"] = (compute + parts.get("offloaded_experts", 0)) / passes(scenario)
    transient = memory.device.get("activations", 0) + memory.device.get("software", 0)
    return Step(
        **scenario.model_dump(include={"devices", "expert_parallel", "tokens"}),
        parts=parts,
        expert_seconds=experts,
        device_bytes=memory.device_bytes - transient,
        needed_bytes=memory.device_bytes,
        fits=memory.fits,
    )


def _all_to_all_seconds(layers: ExpertLayers, scenario: Scenario, choices: Batches) -> float | None:
    """Estimate the all-to-all seconds of these layers' forward passes, on the busiest device."""
    if scenario.expert_parallel == 1:
        return 0
    format = scenario.unquantized_format if scenario.exchange_format == "none" else scenario.exchange_format
    seconds = all_to_all(layers, scenario, format).seconds
    if seconds is None or not (layers.count and layers.d_token):
        return None
    return layers.count * (seconds * straggler_factors(choices).mean() + 2 * scenario.hardware.latency)
