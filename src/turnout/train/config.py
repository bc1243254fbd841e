"""The settings of a training run."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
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
BUDGETS = ("steps", "tokens", "minutes")  # each sets the length of a run


class TrainingConfig(Settings):
    steps: PositiveInt = 600
    tokens: PositiveInt | None = None  # if set, `steps` follows from it
    minutes: PositiveFloat | None = None  # if set, `steps` is estimated anew at each step
    batch_size: PositiveInt = 32  # sequences in a micro-batch
    accumulate: PositiveInt = 1  # micro-batches in a step
    learning_rate: float = Field(default=3e-3, gt=0, le=1e30)
    embedding_rate_scale: PositiveFloat = 1.0  # the embedding's learning rate, over `learning_rate`
    schedule: Literal["wsd", "cosine", "linear", "constant"] = "wsd"
    warmup_steps: NonNegativeInt = 50
    decay_share: float = Field(default=0.6, ge=0, le=1)
    beta1: float = Field(default=0.6, ge=0, lt=1)  # AdamW's; a short run gains from a short memory
    beta2: float = Field(default=0.95, ge=0, lt=1)
    optimizer: Literal["adamw", "muon"] = "adamw"
    muon_rate_scale: PositiveFloat = 1.0
    muon_momentum: float = Field(default=0.95, ge=0, lt=1)
    muon_ns_steps: int = Field(default=5, ge=1, le=100)
    weight_decay: NonNegativeFloat = 0.05
    clip_norm: PositiveFloat = 1.0
    mtp_weight: NonNegativeFloat = 0.3  # of the mean loss of the model's MTP modules
    zero_init_outputs: bool = False  # the head and each layer's output projections start at 0
    seed: int = Field(default=0, ge=0, lt=2**63)
    tokenizer: str = "bytes"
    domain_weights: dict[str, NonNegativeFloat] = Field(default_factory=dict)  # by default, their sizes
    device: str = "auto"
    dtype: Literal["float32", "bfloat16"] = "float32"
    activation_checkpointing: bool = False
    compile: bool = False
    product_format: ProductFormat | Literal["none"] = "none"
    exchange_format: ExchangeFormat | Literal["none"] = "none"
    save_every: PositiveInt = 200
    keep_checkpoints: NonNegativeInt = 0  # copies of the last saves
    eval_every: PositiveInt = 100
    eval_tokens: PositiveInt = 1 << 14
    final_eval_tokens: PositiveInt = 1 << 20

    def learning_rate_at(self, step: int) -> float:
        """Return the rate at `step` (from 1). After the warm-up, "wsd" decays over the last `decay_share`."""
        warmup = max(min(self.warmup_steps, self.steps // 2), 1)  # so that a short run reaches the peak too
        rise = step / warmup
        share = {"wsd": self.decay_share, "constant": 0}.get(self.schedule, 1)
        fall = (self.steps - step + 1) / max(min(share * self.steps, self.steps - warmup + 1), 1)
        if self.schedule == "cosine":
            fall = (1 - math.cos(math.pi * min(fall, 1))) / 2
        return self.learning_rate * min(rise, 1, fall)


class BalanceConfig(Settings):
    coefficient: NonNegativeFloat = 0.05  # of the load-balancing loss
    z_coefficient: NonNegativeFloat = 0.0
    scope: Scope = "global"
    convention: ConventionName = "turnout"
    importance_coefficient: NonNegativeFloat = 0.0
    load_coefficient: NonNegativeFloat = 0.0
    bias_update: BiasUpdate = "auto"  # how aux-loss-free balancing moves the router's selection bias
    bias_rate: NonNegativeFloat | None = None
    custom_loss: str | None = Field(default=None, pattern=":")  # a "module:Class", whose loss is added
    custom_loss_options: dict[str, bool | int | float | str] = Field(default_factory=dict)


class PretrainedSettings(Settings):
    """The [model] section of a run that began from a transformers model, whose config has the rest."""

    model_type: str
    moe_layers: NonNegativeInt
    context: PositiveInt
    mtp_modules: ClassVar[int] = 0
    router: ClassVar[None] = None


def _validate_model(given: Any) -> Any:
    """Validate [model] as the one class that applies. A union would report the errors of both."""
    if not isinstance(given, dict):
        return given if isinstance(given, PretrainedSettings) else DecoderConfig.model_validate(given)
    return (PretrainedSettings if "model_type" in given else DecoderConfig).model_validate(given)


class RunConfig(Settings):
    model: Annotated[DecoderConfig | PretrainedSettings, BeforeValidator(_validate_model)] = DecoderConfig()
    training: TrainingConfig = TrainingConfig()
    balance: BalanceConfig = BalanceConfig()

    @property
    def tokens_per_step(self) -> int:
        return self.training.accumulate * self.training.batch_size * self.model.context

    def decoder(self, refusal: str) -> DecoderConfig:
        """Return the `DecoderConfig`. For a transformers model, raise an error with the message `refusal`."""
        if not isinstance(self.model, DecoderConfig):
            raise ValueError(refusal)
        return self.model

    @model_validator(mode="before")
    @classmethod
    def _enable_selection_bias(cls, given: Any) -> Any:
        match given:
            case {"balance": {"bias_update": "sign" | "quantile"}}:
                model = given.get("model", {})
                is_decoder = isinstance(model, dict) and "model_type" not in model
                if is_decoder and isinstance(options := model.get("router_options", {}), dict):
                    return {**given, "model": model | {"router_options": {"selection_bias": True} | options}}
        return given

    @model_validator(mode="after")
    def _check_that_each_setting_acts(self) -> Self:
        if self.balance.load_coefficient and self.model.router != "noisy_top_k":
            raise ValueError('load_coefficient needs router = "noisy_top_k"')
        if self.balance.custom_loss_options and not self.balance.custom_loss:
            raise ValueError("custom_loss_options needs a custom_loss")
        if self.training.domain_weights and not any(self.training.domain_weights.values()):
            raise ValueError("domain_weights are all 0, which leaves nothing to train on")
        if self.training.tokens and self.training.minutes:
            raise ValueError("tokens and minutes both set the length of the run: give one of them")
        if self.training.product_format != "none":
            decoder = self.decoder("product_format is for Turnout's own models, not for transformers models")
            if not decoder.moe_layers:
                raise ValueError("product_format quantises the experts' matmuls, and this model is dense")
        return self


# The settings that may change on --resume: they affect neither the model nor the order of the text.
_FREE_ON_RESUME = {"steps", "learning_rate", "save_every", "eval_every", "eval_tokens", "final_eval_tokens"}
_FREE_ON_RESUME |= {*BUDGETS, "compile", "keep_checkpoints"}
_FREE_ON_RESUME |= {"device", "dtype", "activation_checkpointing", "product_format", "exchange_format"}


def merged(*layers: Overrides) -> Overrides:
    """Merge settings section by section. Later ones win, and so does the last length of the run."""
    result: dict[str, dict[str, Any]] = {section: {} for section in RunConfig.model_fields}
    for layer in layers:
        if any(layer.get("training", {}).get(name) is not None for name in BUDGETS):
            result["training"] |= dict.fromkeys(BUDGETS[1:])
        for section, values in result.items():
            values |= layer.get(section, {})
    return result


def new_config(overrides: Overrides) -> RunConfig:
    with reading("settings"):
        config = RunConfig.model_validate(overrides)
    if (training := config.training).tokens is None:
        return config
    return with_training(config, steps=-(-training.tokens // config.tokens_per_step))


def with_training(config: RunConfig, **changes: Any) -> RunConfig:
    """Copy a config, with these settings of its [training] section changed."""
    return config.model_copy(update={"training": config.training.model_copy(update=changes)})


def resumed_config(saved: RunConfig, overrides: Overrides) -> RunConfig:
    settings = saved.model_dump()
    config = new_config(merged(settings, overrides))  # validation may add settings, as on the first start
    for section, values in config.model_dump().items():
        for key in overrides.get(section, {}):
            new, old = values[key], settings[section][key]
            if new != old and key not in _FREE_ON_RESUME:
                raise ValueError(f"cannot resume with {key} = {new!r}: the run has {old!r}")
    return config
