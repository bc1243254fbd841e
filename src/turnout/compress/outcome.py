"""`compression.json`: what a compression did, and what it measured."""

from pathlib import Path
from typing import Annotated

from pydantic import BaseModel

from turnout._files import write_text
from turnout._folder import Folder
from turnout._validation import formats_up_to, read_json
from turnout._version import __version__
from turnout.compress.metrics import Figures, Quality
from turnout.compress.saliency import SaliencyRule


class LayerOutcome(BaseModel):
    """How one MoE layer was pruned and quantised. Experts are numbered as in the original (parent) model.

    Attributes:
        kept: the parent's index of each expert that the layer now has.
        unseen: the experts that no calibration token was routed to. Their `saliency` is None.
        format: that of the experts, such as "int4" or "Q4_K". It is "mixed" if their `formats` differ.
        formats: by "gate", "up" and "down". Format 1 has none.
    """

    name: str
    kept: list[int]
    d_hidden: int
    top_k: int
    format: str | None
    formats: dict[str, str | None] = {}
    parent_experts: int
    unseen: list[int]
    saliency: list[float | None]


class Outcome(BaseModel):
    """The settings and results of a compression. In format 1 the figures have no `domains`.

    Attributes:
        states: each changed mixer's Mamba state, or None if it was removed.
        dense: how many dense weights have each format.
        frontier: a search's estimates of the least KL at several sizes, as (bytes, KL).
    """

    format: Annotated[int, formats_up_to(2)] = 2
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
    dense: dict[str, int]
    frontier: list[tuple[int, float]]

    def save(self, folder: Path) -> None:
        write_text(Folder(folder).compression, self.model_dump_json() + "\n")

    @classmethod
    def load(cls, folder: Path) -> "Outcome":
        return read_json(cls, Folder(folder).compression)
