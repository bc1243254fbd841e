"""The bytes of the weights, the optimiser's state and the KV cache, and how much fits on the devices."""

import math
from typing import get_args

from pydantic import BaseModel

from turnout.plan.scenario import VALUE_BYTES, Scenario, WeightFormat
from turnout.plan.shape import Shape

_STATE_BYTES = {"adamw": 8, "momentum": 4, "adamw_8bit": 2}
_WEIGHT_AND_GRADIENT_BYTES = 8  # both in float32, or both in bfloat16 beside a float32 master
_USUAL_GROUPS, _USUAL_LATENT, _USUAL_ROTARY, _USUAL_WINDOW = 8, 512, 64, 1024


class Weights(BaseModel):
    """The weights' size in one format. `experts_alone_bytes` quantises only the routed experts.

    `sequences` is how many KV caches fit on all the devices beside the weights.
    """

    bytes: int
    experts_alone_bytes: int | None
    device_bytes: int
    sequences: int | None


class Training(BaseModel):
    """Training memory for one optimiser. `bytes` is its state, weights and gradients, over all devices."""

    state_bytes: int
    bytes: int
    device_bytes: int


class Cache(BaseModel):
    """One sequence's KV cache at the scenario's context. `sequences` of them fit beside the weights."""

    description: str
    bytes: int
    sequences: int | None


def weights(shape: Shape, scenario: Scenario) -> dict[str, Weights]:
    if (total := shape.total_parameters) is None:
        return {}
    routed, unquantized = shape.routed_parameters, VALUE_BYTES[scenario.unquantized_format]

    def weights_at(size: float, *, is_format: bool = True) -> Weights:
        mixed = round(routed * size + (total - routed) * unquantized)
        return Weights(
            bytes=round(total * size),
            experts_alone_bytes=mixed if routed and size < unquantized and is_format else None,
            device_bytes=(on_device := device_bytes(shape, scenario, size)),
            sequences=_sequences(scenario, on_device, shape.cache_bytes(scenario.context)),
        )

    saved = {"saved": weights_at(shape.saved_bytes / total, is_format=False)} if shape.saved_bytes else {}
    return {name: weights_at(VALUE_BYTES[name]) for name in get_args(WeightFormat)} | saved


def device_bytes(shape: Shape, scenario: Scenario, value_bytes: float) -> int:
    """Count the weight bytes on the fullest serving device: its share of the experts, and everything else."""
    group = scenario.expert_parallel
    held = sum(
        (layers.parameters or 0) * math.ceil(layers.num_experts / group) / layers.num_experts
        for layers in shape.layers
    )
    return round(((shape.total_parameters or 0) - shape.routed_parameters + held) * value_bytes)


def training(shape: Shape, scenario: Scenario) -> dict[str, Training]:
    if (total := shape.total_parameters) is None:
        return {}
    sizes = {}
    for name, state in _STATE_BYTES.items():
        whole = total * (state + _WEIGHT_AND_GRADIENT_BYTES)
        per_device = -(-whole // scenario.devices)
        sizes[name] = Training(state_bytes=total * state, bytes=whole, device_bytes=per_device)
    return sizes


def caches(shape: Shape, scenario: Scenario) -> dict[str, Cache]:
    """Size the model's KV cache, and what it would be with MHA, GQA, MLA or a sliding window."""
    context, on_device = scenario.context, device_bytes(shape, scenario, VALUE_BYTES[scenario.weight_format])

    def cache(description: str, size: int) -> Cache:
        return Cache(description=description, bytes=size, sequences=_sequences(scenario, on_device, size))

    actual = {} if (size := shape.cache_bytes(context)) is None else {"own": cache("its own", size)}
    if not (attention := shape.attention):
        return actual
    heads, d_head, groups = attention.heads, attention.d_head, math.gcd(attention.heads, _USUAL_GROUPS)
    value = attention.layers * int(VALUE_BYTES[scenario.unquantized_format])  # in all the layers
    grouped = 2 * groups * d_head * value
    latent = (_USUAL_LATENT + _USUAL_ROTARY) * value
    return actual | {
        "mha": cache(f"MHA, {heads} heads of {d_head}", 2 * heads * d_head * value * context),
        "gqa": cache(f"GQA, {groups} groups", grouped * context),
        "mla": cache(f"MLA, {_USUAL_LATENT} + {_USUAL_ROTARY}", latent * context),
        "window": cache(f"GQA, window of {_USUAL_WINDOW:,}", grouped * min(context, _USUAL_WINDOW)),
    }


def _sequences(scenario: Scenario, weight_bytes: int | None, cache_bytes: int | None) -> int | None:
    """Count the sequences that fit beside the weights. Each KV cache lies whole on one device."""
    if not (scenario.hardware.memory and weight_bytes and cache_bytes):
        return None
    return max(scenario.hardware.memory - weight_bytes, 0) // cache_bytes * scenario.devices
