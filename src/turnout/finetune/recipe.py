"""The settings of a fine-tuning run. Each is a flag of the command."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from turnout._validation import Settings, reading

Part = Literal["attention", "experts", "mlp", "routers"]

# These affect neither the adapter's shape nor the order of the data.
_FREE_ON_RESUME = {"steps", "learning_rate", "save_every", "eval_every", "general"}


class Recipe(Settings):
    """A setting that is None is chosen from the model and the data when the run starts.

    Attributes:
        esft: only the experts that get this share of the data's gate weight are trained. None trains all.
        validation, general: the URIs of files or folders.
    """

    modules: list[Part] = Field(default=["attention", "experts", "mlp"], min_length=1)
    rank: PositiveInt | None = None
    esft: float | None = Field(default=None, gt=0, le=1)
    context: PositiveInt | None = None
    batch_size: PositiveInt | None = None
    accumulate: PositiveInt = 1
    steps: PositiveInt | None = None
    learning_rate: float = Field(default=3e-4, gt=0, le=1e30)
    coefficient: NonNegativeFloat = 0.0  # of the load-balancing loss
    seed: int = Field(default=0, ge=0, lt=2**63)
    text_field: str | None = None
    validation: str | None = None
    general: str | None = None
    eval_tokens: PositiveInt = 8192
    eval_every: PositiveInt | None = None
    save_every: PositiveInt | None = None
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    activations: Literal["exact", "int8"] | None = None

    def with_defaults(self, **values: Any) -> "Recipe":
        unset = {key: value for key, value in values.items() if getattr(self, key) is None}
        return self.model_copy(update=unset)


def new_recipe(flags: Mapping[str, Any]) -> Recipe:
    with reading("settings"):
        return Recipe.model_validate(flags)


def resumed_recipe(saved: Recipe, flags: Mapping[str, Any]) -> Recipe:
    """Apply the flags to a run's settings. A validation file may have moved: its tokens are compared."""
    for key in flags.keys() - _FREE_ON_RESUME - {"validation"}:
        if (new := flags[key]) != (old := getattr(saved, key)):
            raise ValueError(f"cannot resume with --{key.replace('_', '-')} {new}: the run has {old}")
    return new_recipe({**saved.model_dump(), **flags})
