"""`finetune.json`: a run's settings, and what it did to the loss and the routing."""

from statistics import fmean

from pydantic import BaseModel

from turnout._validation import FormatNumber
from turnout._version import __version__
from turnout.finetune.recipe import Recipe
from turnout.record.record import Record


class Effect(BaseModel):
    """How the model differs on one text, without the adapter and with it.

    Attributes:
        tokens: those that the loss is on, which in a chat are the answers'. Routing is of all tokens.
        changed_routes: for each MoE layer, the share of its choices that went to another expert.
    """

    tokens: int
    loss_before: float
    loss_after: float
    routing_before: Record
    routing_after: Record
    changed_routes: list[float]

    @property
    def mean_changed_routes(self) -> float | None:
        return fmean(self.changed_routes) if self.changed_routes else None


class Outcome(BaseModel):
    """The effects are missing until the last step.

    Attributes:
        base: the model's Hugging Face name or absolute path.
        trained_experts: with ESFT, those of each MoE layer that are trained.
    """

    format: FormatNumber = 1
    version: str = __version__
    base: str
    settings: Recipe
    trained_parameters: int
    training_tokens: int
    trained_experts: list[list[int]] | None = None
    validation: Effect | None = None
    general: Effect | None = None
