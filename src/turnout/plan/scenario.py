"""`Scenario`: the workload, batch size, devices and formats that a plan is made for."""

import math
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import BaseModel, Field, model_validator

from turnout.plan.hardware import Hardware

Workload = Literal["train", "prefill", "decode", "finetune"]
WeightFormat = Literal["float32", "bfloat16", "mxfp8", "int8", "int4"]
ExchangeFormat = Literal["none", "fp8", "mxfp8"]
Dtype = Literal["float32", "bfloat16"]

# These include a scale for each block of 32 values. Per-row and per-tensor scales are too few to count.
VALUE_BYTES = {"float32": 4, "bfloat16": 2, "fp8": 1, "mxfp8": 8.25 / 8, "int8": 1, "int4": 4.5 / 8}
DROP_RATE, ACCEPTANCE = 0.001, 0.85
_Devices = Annotated[int, Field(gt=0, le=1 << 20)]


class Request(NamedTuple):
    """What the user asked for that decides how a model is opened. None is left to the model."""

    workload: Workload | None
    weight_format: WeightFormat | None
    trust_remote_code: bool

    def keeps_weights(self, *, is_quantized: bool) -> bool:
        """Whether the weights are planned as they are saved, rather than in a format of the user's."""
        return not self.weight_format and (self.workload != "train" if self.workload else is_quantized)

    @property
    def dtype(self) -> Dtype:
        return unquantized_format_for(self.weight_format)


class Scenario(BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    """The workload, devices and number formats to plan for.

    Attributes:
        tokens: those of one step, over all devices. In decoding, each belongs to a sequence of its own.
        weight_format: "saved" is the mix of formats that the model's files hold.
        rank: LoRA's, in fine-tuning.
        host: the CPU and RAM that run the routed experts, if these are offloaded.
    """

    workload: Workload
    devices: _Devices
    expert_parallel: _Devices
    tokens: Annotated[int, Field(gt=0, le=1 << 40)]
    context: Annotated[int, Field(gt=0, le=1 << 32)]
    weight_format: WeightFormat | Literal["saved"]
    exchange_format: ExchangeFormat
    drop_rate: Annotated[float, Field(ge=1e-12, lt=1)]
    acceptance: Annotated[float, Field(ge=0, le=1)]
    hardware: Hardware
    rank: Annotated[int, Field(gt=0, le=1024)] | None = None
    host: Hardware | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.devices % self.expert_parallel:
            raise ValueError(f"{self.devices} devices do not make whole groups of {self.expert_parallel}")
        if self.tokens < self.groups:
            copies = f"{self.devices:,} devices hold {self.groups:,} copies of the experts"
            raise ValueError(f"{copies}, and each needs a token: there are only {self.tokens:,}")
        if self.workload == "train" and self.weight_format != self.unquantized_format:
            raise ValueError(f"weights in {self.weight_format} cannot be trained: try --workload finetune")
        if self.rank and self.workload != "finetune":
            raise ValueError("--rank is that of a LoRA adapter: it needs --workload finetune")
        if self.workload == "finetune" and self.expert_parallel > 1:
            raise ValueError("in fine-tuning each device holds the whole model: leave --expert-parallel out")
        if self.host and (self.devices > 1 or self.workload == "train"):
            raise ValueError(
                "--offload is planned on one device, with --workload decode, prefill or finetune"
            )
        if self.host and self.hardware.uses_host_memory:
            raise ValueError(
                f"--offload needs a GPU with its own memory, and {self.hardware.name} uses the RAM"
            )
        return self

    @property
    def groups(self) -> int:
        return self.devices // self.expert_parallel

    @property
    def group_tokens(self) -> int:
        """The tokens of one expert-parallel group, which are routed together."""
        return math.ceil(self.tokens / self.groups)

    @property
    def device_tokens(self) -> int:
        return math.ceil(self.tokens / self.devices)

    @property
    def sequence_tokens(self) -> int:
        """The tokens that one sequence adds to a step."""
        return 1 if self.workload == "decode" else self.context

    @property
    def device_sequences(self) -> int:
        return math.ceil(self.device_tokens / self.sequence_tokens)

    @property
    def has_real_speed(self) -> bool:
        """Whether its rates are a real machine's. With offloading, those of the CPU decide."""
        return bool(self.host) or not self.hardware.borrows_rates

    @property
    def knows_memory(self) -> bool:
        """Whether the size of the device's memory is known, and with offloading that of the RAM too."""
        return bool(self.hardware.memory and (not self.host or self.host.memory))

    @property
    def learns(self) -> bool:
        return self.workload in ("train", "finetune")

    @property
    def unquantized_format(self) -> Dtype:
        return unquantized_format_for(self.weight_format)


def usual_tokens(workload: Workload, devices: int, context: int) -> int:
    """Choose a step's tokens. One device decodes for one person, and several are taken for a server."""
    if workload == "decode":
        return 1 if devices == 1 else 64 * devices
    return devices * (context if workload == "finetune" else max(context, 8192))


def unquantized_format_for(weight_format: str | None) -> Dtype:
    """The unquantised dtype that activations and the KV cache have beside weights in this format."""
    return "float32" if weight_format == "float32" else "bfloat16"


def largest_group(devices: int, most: int) -> int:
    """Find the largest expert-parallel group size, up to `most`, that divides the devices."""
    return next(size for size in range(min(devices, most), 0, -1) if devices % size == 0)
