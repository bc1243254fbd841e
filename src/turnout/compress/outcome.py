"""`compression.json`: what a compression did, and what it measured."""

from pathlib import Path

from pydantic import BaseModel

from turnout._files import write_text
from turnout._folder import Folder
from turnout._validation import FormatNumber, read_json
from turnout._version import __version__
from turnout.compress.metrics import Figures, Quality
from turnout.compress.saliency import SaliencyRule
from turnout.formats.layouts import WeightFormat


class LayerOutcome(BaseModel):
    """How one MoE layer was pruned and quantised. Experts are numbered as in the original (parent) model.

    Attributes:
        kept: the parent's index of each expert that the layer now has.
        unseen: the experts that no calibration token was routed to. Their `saliency` is None.
    """

    name: str
    kept: list[int]
    d_hidden: int
    top_k: int
    format: WeightFormat | None
    parent_experts: int
    unseen: list[int]
    saliency: list[float | None]


class Outcome(BaseModel):
    """The settings and results of a compression.

    Attributes:
        states: each changed mixer's Mamba state, or None if it was removed.
        dense: how many dense weights have each format.
        frontier: a search's estimates of the least KL at several sizes, as (bytes, KL).
    """

    format: FormatNumber = 1
    version: str = __version__
    parent: str
    loads_in_transformers: bool
    saliency: SaliencyRule
    calibration_tokens: int
    held_out_tokens: int
    cache_context: int
    memory: int | None
    before: Figures
    after: Figures
    unhealed: Quality | None
    layers: list[LayerOutcome]
    states: dict[str, int | None]
    dense: dict[WeightFormat, int]
    frontier: list[tuple[int, float]]

    def save(self, folder: Path) -> None:
        write_text(Folder(folder).compression, self.model_dump_json() + "\n")

    @classmethod
    def load(cls, folder: Path) -> "Outcome":
        return read_json(cls, Folder(folder).compression)
