"""A run's settings, and the TOML file that holds them."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from turnout._validation import Settings, reading
from turnout.balance.biases import BiasUpdate
from turnout.kernels.backend import ProductFormat
from turnout.model.config import DecoderConfig
from turnout.parallel.exchange import ExchangeFormat
from turnout.record.conventions import ConventionName
from turnout.record.record import Scope

Overrides = Mapping[str, Mapping[str, Any]]  # by section, then by key


class TrainingConfig(Settings):
    steps: PositiveInt = 600
    batch_size: PositiveInt = 32  # sequences in a micro-batch
    accumulate: PositiveInt = 1  # micro-batches in a step
    learning_rate: float = Field(default=3e-3, gt=0, le=1e30)
    warmup_steps: NonNegativeInt = 50
    decay_share: float = Field(default=0.6, ge=0, le=1)
    beta1: float = Field(default=0.6, ge=0, lt=1)  # AdamW's; a short run gains from a short memory
    beta2: float = Field(default=0.95, ge=0, lt=1)
    weight_decay: NonNegativeFloat = 0.05
    clip_norm: PositiveFloat = 1.0
    mtp_weight: NonNegativeFloat = 0.3  # of the mean loss of the model's MTP modules
    seed: int = Field(default=0, ge=0, lt=2**63)
    tokenizer: str = "bytes"
    device: str = "auto"
    dtype: Literal["float32", "bfloat16"] = "float32"
    activation_checkpointing: bool = False
    product_format: ProductFormat | Literal["none"] = "none"
    exchange_format: ExchangeFormat | Literal["none"] = "none"
    save_every: PositiveInt = 200
    eval_every: PositiveInt = 100
    eval_tokens: PositiveInt = 1 << 14
    final_eval_tokens: PositiveInt = 1 << 20

    def learning_rate_at(self, step: int) -> float:
        """Steps count from 1. The rate rises, holds, and falls over the last `decay_share` of them."""
        warmup = max(min(self.warmup_steps, self.steps // 2), 1)  # so that a short run reaches the peak too
        rise = step / warmup
        fall = (self.steps - step + 1) / max(min(self.decay_share * self.steps, self.steps - warmup + 1), 1)
        return self.learning_rate * min(rise, 1, fall)


class BalanceConfig(Settings):
    coefficient: NonNegativeFloat = 0.05
    z_coefficient: NonNegativeFloat = 0.0
    scope: Scope = "global"
    convention: ConventionName = "turnout"
    importance_coefficient: NonNegativeFloat = 0.0
    load_coefficient: NonNegativeFloat = 0.0
    bias_update: BiasUpdate = "auto"
    bias_rate: NonNegativeFloat | None = None


class PretrainedSettings(Settings):
    """Of a run that began from a transformers model, whose own config has the rest."""

    model_type: str
    moe_layers: NonNegativeInt
    context: PositiveInt
    mtp_modules: ClassVar[int] = 0
    router: ClassVar[None] = None


def _of_its_kind(given: Any) -> Any:
    """A union would report the faults of both kinds."""
    if not isinstance(given, dict):
        return given if isinstance(given, PretrainedSettings) else DecoderConfig.model_validate(given)
    return (PretrainedSettings if "model_type" in given else DecoderConfig).model_validate(given)


class RunConfig(Settings):
    model: Annotated[DecoderConfig | PretrainedSettings, BeforeValidator(_of_its_kind)] = DecoderConfig()
    training: TrainingConfig = TrainingConfig()
    balance: BalanceConfig = BalanceConfig()

    @model_validator(mode="before")
    @classmethod
    def _add_the_bias_to_move(cls, given: Any) -> Any:
        match given:
            case {"balance": {"bias_update": "sign" | "quantile"}}:
                model = given.get("model", {})
                is_ours = isinstance(model, dict) and "model_type" not in model
                if is_ours and isinstance(options := model.get("router_options", {}), dict):
                    return {**given, "model": model | {"router_options": {"selection_bias": True} | options}}
        return given

    @model_validator(mode="after")
    def _check_that_each_setting_acts(self) -> Self:
        if self.balance.load_coefficient and self.model.router != "noisy_top_k":
            raise ValueError('load_coefficient needs router = "noisy_top_k"')
        if self.training.product_format != "none" and isinstance(self.model, PretrainedSettings):
            raise ValueError("product_format is for Turnout's own models, and this is one of transformers'")
        if self.training.product_format != "none" and not self.model.moe_layers:
            raise ValueError("product_format rounds the experts' products, and this model is dense")
        return self


# These leave the model and the order of the text as they are.
_FREE_ON_RESUME = {
    "steps",
    "learning_rate",
    "device",
    "dtype",
    "activation_checkpointing",
    "product_format",
    "exchange_format",
    "save_every",
    "eval_every",
    "eval_tokens",
    "final_eval_tokens",
}


def read_toml(path: Path) -> Overrides:
    """The keys that the file sets, once they have been checked."""
    with reading(path):
        try:
            given = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except tomllib.TOMLDecodeError as error:
            raise ValueError(f"{path} is not valid TOML: {error}") from error
        try:
            RunConfig.model_validate(given)
        except ValidationError as error:
            # Whether the values fit together shows only when the flags have been added.
            if any(fault["type"] != "value_error" for fault in error.errors()):
                raise
    return given


def merged(*layers: Overrides) -> Overrides:
    """Later ones win."""
    return {
        section: {key: value for layer in layers for key, value in layer.get(section, {}).items()}
        for section in RunConfig.model_fields
    }


def new_config(overrides: Overrides) -> RunConfig:
    with reading("settings"):
        return RunConfig.model_validate(overrides)


def resumed_config(saved: RunConfig, overrides: Overrides) -> RunConfig:
    settings = saved.model_dump()
    config = new_config(merged(settings, overrides))  # it may add to what was given, as it did at first
    for section, values in config.model_dump().items():
        for key in overrides.get(section, {}):
            if values[key] != settings[section][key] and key not in _FREE_ON_RESUME:
                raise ValueError(
                    f"cannot resume with {key} = {values[key]!r}: the run has {settings[section][key]!r}"
                )
    return config
