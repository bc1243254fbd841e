"""The bytes of the weights in each format, of each optimiser's state, and of each design of KV cache."""

import math
from typing import get_args

from pydantic import BaseModel

from turnout.plan.needs import ADAMW_BYTES, WEIGHT_AND_GRADIENT_BYTES, sequences_that_fit, weight_bytes
from turnout.plan.scenario import VALUE_BYTES, Scenario, WeightFormat
from turnout.plan.shape import Shape

_STATE_BYTES = {"adamw": ADAMW_BYTES, "momentum": 4, "adamw_8bit": 2}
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
    routed, unquantized = shape.routed_parameters, VALUE_BYTES[shape.dtype]

    def weights_in(format: str) -> Weights:
        size, changed = shape.value_bytes(format), scenario.model_copy(update={"weight_format": format})
        mixed = round(routed * size.experts + (total - routed) * unquantized)
        return Weights(
            bytes=round(routed * size.experts + (total - routed) * size.rest),
            experts_alone_bytes=mixed
            if routed and size.experts < unquantized and format != "saved"
            else None,
            device_bytes=weight_bytes(shape, changed)[0],
            sequences=sequences_that_fit(shape, changed, shape.cache_bytes(scenario.context)),
        )

    return {
        name: weights_in(name) for name in (*get_args(WeightFormat), *["saved"] * bool(shape.saved_bytes))
    }


def training(shape: Shape, scenario: Scenario) -> dict[str, Training]:
    if (total := shape.total_parameters) is None:
        return {}
    sizes = {}
    for name, state in _STATE_BYTES.items():
        whole = total * (state + WEIGHT_AND_GRADIENT_BYTES)
        per_device = -(-whole // scenario.devices)
        sizes[name] = Training(state_bytes=total * state, bytes=whole, device_bytes=per_device)
    return sizes


def caches(shape: Shape, scenario: Scenario) -> dict[str, Cache]:
    """Size the model's KV cache, and what it would be with MHA, GQA, MLA or a sliding window."""
    context = scenario.context

    def cache(description: str, size: int) -> Cache:
        return Cache(description=description, bytes=size, sequences=sequences_that_fit(shape, scenario, size))

    actual = {} if (size := shape.cache_bytes(context)) is None else {"own": cache("its own", size)}
    if not (attention := shape.attention):
        return actual
    heads, d_head, groups = attention.heads, attention.d_head, math.gcd(attention.heads, _USUAL_GROUPS)
    value = attention.layers * int(VALUE_BYTES[shape.dtype])  # in all the layers
    grouped = 2 * groups * d_head * value
    latent = (_USUAL_LATENT + _USUAL_ROTARY) * value
    return actual | {
        "mha": cache(f"MHA, {heads} heads of {d_head}", 2 * heads * d_head * value * context),
        "gqa": cache(f"GQA, {groups} groups", grouped * context),
        "mla": cache(f"MLA, {_USUAL_LATENT} + {_USUAL_ROTARY}", latent * context),
        "window": cache(f"GQA, window of {_USUAL_WINDOW:,}", grouped * min(context, _USUAL_WINDOW)),
    }
