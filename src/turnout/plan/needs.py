"""`Needs`: the memory that a scenario takes on its fullest device, part by part, and whether it fits."""

import math

from pydantic import BaseModel

from turnout._lora_defaults import PROGRAM_BYTES, USABLE_SHARE
from turnout.plan.lora import adapter_parameters
from turnout.plan.scenario import VALUE_BYTES, Scenario
from turnout.plan.shape import Shape, Split

ADAMW_BYTES = 8  # two moments in float32
WEIGHT_AND_GRADIENT_BYTES = 8  # both in float32, or both in bfloat16 beside a float32 master
_INFERENCE_PROGRAM_BYTES = 600_000_000  # as measured on a CPU


class Needs(BaseModel, frozen=True):
    """The bytes that a scenario needs. A part that does not apply, or is unknown, is left out.

    Attributes:
        device: on the fullest device: "weights", "optimizer" or "adapter", "kv_cache", "activations" and
            "software". In training the weights include their gradients.
        host: the same in RAM, if the experts are offloaded.
        fits: None if a memory's size is unknown, or that of the KV cache which would decide it.
    """

    device: dict[str, int]
    host: dict[str, int] = {}
    activation_checkpointing: bool = False
    fits: bool | None

    @property
    def device_bytes(self) -> int:
        return sum(self.device.values())

    @property
    def host_bytes(self) -> int:
        return sum(self.host.values())

    def fullness(self, scenario: Scenario) -> float:
        """Return the share of the device's memory that it takes, or of the RAM if that is the larger."""
        ram = scenario.host.memory if scenario.host else None
        return max(
            self.device_bytes / (scenario.hardware.memory or math.inf), self.host_bytes / (ram or math.inf)
        )


def needs(shape: Shape, scenario: Scenario) -> Needs | None:
    """Add up a scenario's memory, with activation checkpointing if it would otherwise hardly fit."""
    if shape.total_parameters is None:
        return None
    found = _needs(shape, scenario, checkpointing=False)
    if scenario.learns and "activations" in found.device and found.fullness(scenario) > USABLE_SHARE:
        found = _needs(shape, scenario, checkpointing=True)
    is_known = scenario.knows_memory and (scenario.learns or shape.cache is not None)
    fits = False if found.fullness(scenario) > 1 else True if is_known else None
    return found.model_copy(update={"fits": fits})


def _needs(shape: Shape, scenario: Scenario, *, checkpointing: bool) -> Needs:
    parts = {"weights": weight_bytes(shape, scenario)}
    if scenario.workload == "train":
        share = (shape.total_parameters or 0) / scenario.devices
        parts["weights"] = math.ceil(share * WEIGHT_AND_GRADIENT_BYTES), 0
        parts["optimizer"] = math.ceil(share * ADAMW_BYTES), 0
    elif scenario.workload == "finetune":
        adapter = adapter_parameters(shape, scenario.rank)
        parts["adapter"] = _placed(adapter, scenario, WEIGHT_AND_GRADIENT_BYTES + ADAMW_BYTES)
    else:
        parts["kv_cache"] = scenario.device_sequences * (shape.cache_bytes(scenario.context) or 0), 0
    activations = _token_activations(shape, scenario, checkpointing)
    parts["activations"] = _placed(activations, scenario, scenario.device_tokens)
    parts["software"] = _software_bytes(scenario)
    device, host = ({name: sizes[side] for name, sizes in parts.items() if sizes[side]} for side in (0, 1))
    return Needs(device=device, host=host, activation_checkpointing=checkpointing, fits=None)


def weight_bytes(shape: Shape, scenario: Scenario) -> tuple[int, int]:
    """Count the weights' bytes on the fullest device and in RAM. Only the routed experts are shared out."""
    group, size = scenario.expert_parallel, shape.value_bytes(scenario.weight_format)
    held = sum(
        (layers.parameters or 0) * math.ceil(layers.num_experts / group) / layers.num_experts
        for layers in shape.layers
    )
    rest = (shape.total_parameters or 0) - shape.routed_parameters
    return _placed(Split(held * size.experts, rest * size.rest), scenario)


def sequences_that_fit(shape: Shape, scenario: Scenario, cache_bytes: int | None) -> int | None:
    """Count the sequences that can be decoded at once. Each KV cache lies whole on one device."""
    if not (scenario.hardware.memory and shape.total_parameters and cache_bytes):
        return None
    decoding = scenario.model_copy(update={"workload": "decode"})
    taken = weight_bytes(shape, decoding)[0] + _software_bytes(decoding)[0]
    return max(scenario.hardware.memory - taken, 0) // cache_bytes * scenario.devices


def _placed(amounts: Split, scenario: Scenario, factor: int = 1) -> tuple[int, int]:
    """Return the bytes on the device, and those that offloading moves to the RAM."""
    experts, rest = factor * amounts.experts, factor * amounts.rest
    return (round(rest), round(experts)) if scenario.host else (round(experts + rest), 0)


def _software_bytes(scenario: Scenario) -> tuple[int, int]:
    size = PROGRAM_BYTES if scenario.learns else _INFERENCE_PROGRAM_BYTES
    return size * scenario.hardware.uses_host_memory, size * bool(scenario.host)


def _token_activations(shape: Shape, scenario: Scenario, checkpointing: bool) -> Split:
    """Estimate the bytes of one token's activations: of every layer for a backward pass, or else of one.

    A matrix between the hidden state and n other values has n·d_model parameters. So the active parameters
    over d_model count the queries, keys, values and FFN hidden units, and through the head the logits.
    """
    depth, width, always_on = shape.depth, shape.d_model, shape.always_on_parameters
    if scenario.workload == "decode" or not (depth and width) or always_on is None:
        return Split(0, 0)
    size = VALUE_BYTES[shape.dtype]
    # Of an expert's three matrices, the outputs of two are kept. Beside packed weights they are float32.
    hidden = sum(2 / 3 * layers.active_parameters / (layers.d_token or width) for layers in shape.layers)
    experts = hidden * (size if scenario.weight_format in ("bfloat16", "float32") else 4)
    rest = (4 * depth * width + always_on / width) * size  # each layer's two norms have inputs and outputs
    if scenario.learns and not checkpointing:
        return Split(experts, rest)
    return Split(experts / depth, rest / depth + checkpointing * depth * width * size)
