"""`Scenario`: the workload, batch size, devices and formats that a plan is made for."""

import math
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, model_validator

from turnout.plan.hardware import Hardware

Workload = Literal["train", "prefill", "decode"]
WeightFormat = Literal["float32", "bfloat16", "mxfp8", "int8", "int4"]
ExchangeFormat = Literal["none", "fp8", "mxfp8"]

# These include a scale for each block of 32 values. Per-row and per-tensor scales are too few to count.
VALUE_BYTES = {"float32": 4, "bfloat16": 2, "fp8": 1, "mxfp8": 8.25 / 8, "int8": 1, "int4": 4.5 / 8}
_Devices = Annotated[int, Field(gt=0, le=1 << 20)]


class Scenario(BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    """The workload, devices and number formats to plan for. `tokens` is per step, over all devices."""

    workload: Workload
    devices: _Devices
    expert_parallel: _Devices
    tokens: Annotated[int, Field(gt=0, le=1 << 40)]
    context: Annotated[int, Field(gt=0, le=1 << 32)]
    weight_format: WeightFormat
    exchange_format: ExchangeFormat
    drop_rate: Annotated[float, Field(ge=1e-12, lt=1)]
    acceptance: Annotated[float, Field(ge=0, le=1)]
    hardware: Hardware

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.devices % self.expert_parallel:
            raise ValueError(f"{self.devices} devices do not make whole groups of {self.expert_parallel}")
        if self.tokens < self.groups:
            copies = f"{self.devices:,} devices hold {self.groups:,} copies of the experts"
            raise ValueError(f"{copies}, and each needs a token: there are only {self.tokens:,}")
        if self.workload == "train" and self.weight_format != self.unquantized_format:
            raise ValueError(f"weights in {self.weight_format} cannot be trained: plan to decode or prefill")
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
    def unquantized_format(self) -> str:
        return unquantized_format_for(self.weight_format)


def unquantized_format_for(weight_format: str) -> str:
    """The unquantised dtype that activations and the KV cache have beside weights in this format."""
    return "float32" if weight_format == "float32" else "bfloat16"


def largest_group(devices: int, most: int) -> int:
    """Find the largest expert-parallel group size, up to `most`, that divides the devices."""
    return next(size for size in range(min(devices, most), 0, -1) if devices % size == 0)
