"""Estimate communication: the all-to-all of expert parallelism, and the collectives of sharded training."""

import math

from pydantic import BaseModel

from turnout.plan.lora import adapter_parameters
from turnout.plan.scenario import VALUE_BYTES, Scenario
from turnout.plan.shape import ExpertLayers, Shape


class AllToAll(BaseModel):
    """All-to-all bytes and seconds of one layer's forward dispatch and combine, with all devices sending.

    Bytes are totals over devices. `max_bytes` sends a token once per expert, `bytes` once per remote device.
    """

    max_bytes: int
    max_seconds: float | None
    bytes: int
    seconds: float | None


def all_to_alls(layers: ExpertLayers, scenario: Scenario) -> dict[str, AllToAll]:
    formats = (scenario.unquantized_format, "fp8", "mxfp8")
    return {format: all_to_all(layers, scenario, format) for format in formats} if layers.d_token else {}


def all_to_all(layers: ExpertLayers, scenario: Scenario, format: str) -> AllToAll:
    experts, devices = layers.num_experts, scenario.expert_parallel
    missed = math.prod(
        max(experts - experts / devices - taken, 0) / (experts - taken) for taken in range(layers.top_k)
    )
    one_copy = 2 * scenario.tokens * (layers.d_token or 0) * VALUE_BYTES[format]
    most, once = one_copy * layers.top_k, one_copy * (devices - 1) * (1 - missed)
    return AllToAll(
        max_bytes=round(most),
        max_seconds=_exchange_seconds(most / scenario.devices, scenario),
        bytes=round(once),
        seconds=_exchange_seconds(once / scenario.devices, scenario),
    )


def _exchange_seconds(size: float, scenario: Scenario) -> float | None:
    """Estimate the seconds to send `size` bytes evenly to a device's group, which fills whole nodes first."""
    hardware, others = scenario.hardware, scenario.expert_parallel - 1
    far = max(others - (hardware.node_devices - 1), 0) / max(others, 1)
    parts = [(size * (1 - far), hardware.link_bandwidth), (size * far, hardware.network_bandwidth)]
    if any(amount and not rate for amount, rate in parts):
        return None
    return sum(amount / rate for amount, rate in parts if rate)


def sharding_seconds(shape: Shape, scenario: Scenario) -> float | None:
    """Estimate the seconds of data parallelism's collectives.

    Training gathers each weight twice and reduces its gradient, as FSDP does. Fine-tuning all-reduces the
    adapter's float32 gradients.
    """
    if scenario.workload != "train":
        size = 4 * sum(adapter_parameters(shape, scenario.rank))
        return _ring_seconds(2 * size, 1, scenario) if size else 0
    routed, itemsize = shape.routed_parameters, VALUE_BYTES[scenario.unquantized_format]
    others = _ring_seconds(((shape.total_parameters or 0) - routed) * itemsize, 1, scenario)
    experts = _ring_seconds(routed * itemsize / scenario.expert_parallel, scenario.expert_parallel, scenario)
    return None if others is None or experts is None else 3 * (others + experts)


def _ring_seconds(size: float, stride: int, scenario: Scenario) -> float | None:
    """Estimate a ring collective's seconds over every `stride`-th device. A node's members pool bandwidth."""
    hardware, members = scenario.hardware, scenario.devices // stride
    if members == 1:
        return 0
    neighbours = max(hardware.node_devices // stride, 1)
    rates = [hardware.link_bandwidth] if neighbours > 1 else []
    if members > neighbours:
        rates.append(hardware.network_bandwidth and hardware.network_bandwidth * neighbours)
    return size * (1 - 1 / members) / min(filter(None, rates)) if all(rates) else None
