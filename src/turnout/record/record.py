"""`Record`: the routing statistics of a model's MoE layers, and its JSON file."""

import math
from collections.abc import Iterable, Mapping
from functools import reduce
from operator import add, mul
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import BaseModel, Field, NonNegativeInt, computed_field, field_serializer, model_validator

from turnout._files import write_text
from turnout._folder import Folder
from turnout._validation import formats_up_to, read_json
from turnout._version import __version__
from turnout.record.conventions import CONVENTIONS, ConventionName, convention_named
from turnout.record.layer import RECORD_CONFIG, LayerRecord

if TYPE_CHECKING:
    from turnout.record.judgement import Judgement

Scope = Literal["sequence", "micro_batch", "global"]
Stage = Literal["training", "evaluation"]
_Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Record(BaseModel):
    """Each MoE layer's routing statistics over some tokens. `a + b` gives the record of both sets of tokens.

    Attributes:
        format: 2, or 1 if it was loaded from such a file. Format 1 lacks `unrouted_tokens`, which loads as
            unknown, and always has probabilities.
        version: the version of Turnout that made it.
        step: the training step after which it was measured, if that is known.
        stage: the mode that the model ran in, if that is known.
        convention: whose definition of the load-balancing loss `coefficient` belongs to.
        scope: the tokens that are pooled into each load-balancing loss S of `weighted_loss`.
        coefficient, z_coefficient: the weights of that loss and of the z-loss, and 0 if not applied.
        domains: the same tokens again, split by the text they came from. It may be empty.
    """

    model_config = RECORD_CONFIG

    format: Annotated[int, formats_up_to(2)] = 2
    version: str = __version__
    step: NonNegativeInt | None = None
    stage: Stage | None = None
    convention: ConventionName = "turnout"
    scope: Scope = "global"
    coefficient: _Weight = 0.0
    z_coefficient: _Weight = 0.0
    layers: list[LayerRecord]
    domains: dict[str, "Record"] = {}

    @computed_field
    @property
    def score(self) -> float:
        """The layers' mean load-balancing loss S, with no coefficient."""
        return self._layer_mean("score")

    @computed_field
    @property
    def weighted_loss(self) -> float:
        """`coefficient` times the load-balancing loss in the record's `convention` and `scope`."""
        if not self.coefficient:
            return 0.0
        layers = self._busy_layers
        if any(layer.local_score_sum is None for layer in layers):
            return self.coefficient * self.loss_in(self.convention)
        scores = [(layer.local_score_sum or 0) / layer.tokens for layer in layers]
        return self.coefficient * self._combined(self.convention, scores)

    @computed_field
    @property
    def z_loss(self) -> float:
        return self._layer_mean("z_loss")

    @computed_field
    @property
    def weighted_z_loss(self) -> float:
        layers = self._busy_layers
        weights = CONVENTIONS[self.convention].weights([layer.name for layer in layers])
        return self.z_coefficient * sum(map(mul, weights, (layer.z_loss for layer in layers)))

    @field_serializer("score", "weighted_loss", "z_loss", "weighted_z_loss")
    def _null_if_unknown(self, loss: float) -> float | None:
        return loss if self.has_probs else None

    @property
    def has_probs(self) -> bool:
        """Whether the router's probabilities are known. Without them, no loss is."""
        return all(layer.prob_sums is not None for layer in self.layers)

    @property
    def dropped_share(self) -> float:
        """The share of token-expert assignments that were dropped, over all layers."""
        chosen = sum(sum(layer.counts) for layer in self.layers)
        return sum(layer.dropped for layer in self.layers) / max(chosen, 1)

    @property
    def straggler_factors(self) -> list[float] | None:
        """Each layer's straggler factor, or None unless all have their experts spread over ranks."""
        factors = [layer.straggler_factor for layer in self.layers if layer.straggler_factor is not None]
        return factors if factors and len(factors) == len(self.layers) else None

    def loss_in(self, convention: ConventionName) -> float:
        """Compute the load-balancing loss of all these tokens as that library does, with no coefficient.

        NaN if the record lacks the counts or probabilities that it needs, or its layers cannot be pooled.
        """
        rules, layers = convention_named(convention), self._busy_layers
        counts = [getattr(layer, rules.counted(layer.top_k)) for layer in layers]
        if None in counts:
            return math.nan
        for pool in rules.pools([layer.name for layer in layers]) if rules.shares_counts else ():
            if len({(layers[index].num_experts, layers[index].top_k) for index in pool}) > 1:
                return math.nan
            shared = list(map(sum, zip(*(counts[index] for index in pool), strict=True)))
            for index in pool:
                counts[index] = shared
        return self._combined(convention, map(LayerRecord.score_with, layers, counts))

    def even_loss_in(self, convention: ConventionName) -> float:
        """What `loss_in` would be at even load."""
        return self._combined(convention, [1] * len(self._busy_layers))

    def _combined(self, convention: ConventionName, scores: Iterable[float]) -> float:
        rules, layers = convention_named(convention), self._busy_layers
        terms = zip(rules.weights([layer.name for layer in layers]), layers, scores, strict=True)
        return sum(weight * rules.scale(layer.top_k) * score for weight, layer, score in terms)

    @property
    def _busy_layers(self) -> list[LayerRecord]:
        return [layer for layer in self.layers if layer.tokens]

    def judge(self) -> "Judgement":
        """Find the routing's problems, beyond what random routing would reach with this many tokens."""
        from turnout.record.judgement import judge  # scipy is slow to load, and training does not need it

        domains = {name: part.layers for name, part in self.domains.items()}
        return judge(self.layers, domains, self.stage == "training" or self.step is not None)

    @model_validator(mode="after")
    def _check_domains(self) -> Self:
        for name, domain in self.domains.items():
            if [layer.name for layer in domain.layers] != [layer.name for layer in self.layers]:
                raise ValueError(f"the domain {name!r} has other layers than the record")
        return self

    def _layer_mean(self, figure: str) -> float:
        values = [getattr(layer, figure) for layer in self._busy_layers]
        return sum(values) / max(len(values), 1)

    def __add__(self, other: "Record") -> "Record":
        """Pool two records. If their loss settings differ, no one loss describes both, so it has none."""
        if not isinstance(other, Record):
            return NotImplemented
        names, other_names = ([layer.name for layer in record.layers] for record in (self, other))
        if names != other_names:
            raise ValueError(f"cannot pool records of different layers: {names} and {other_names}")
        layers = list(map(add, self.layers, other.layers))
        domains = dict(self.domains)
        for name, record in other.domains.items():
            domains[name] = domains[name] + record if name in domains else record
        if not (self.domains and other.domains):
            domains = {}  # they would cover only some of the tokens
        loss_settings = {"convention", "scope", "coefficient", "z_coefficient"}
        settings = self.model_dump(include=loss_settings)
        if settings != other.model_dump(include=loss_settings):
            settings, layers = {}, [layer.model_copy(update={"local_score_sum": None}) for layer in layers]
        step = self.step if self.step == other.step else None
        stage = self.stage if self.stage == other.stage else None
        return Record(step=step, stage=stage, layers=layers, domains=domains, **settings)

    def __radd__(self, zero: object) -> "Record":
        return self if zero == 0 else NotImplemented  # so that `sum(records)` works

    def save(self, path: str | PathLike[str]) -> None:
        write_text(Path(path), self.model_dump_json() + "\n")

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "Record":
        """Load a record from its file, or from the folder of a run or an audit."""
        path = Folder(Path(path)).record if Path(path).is_dir() else path
        record = read_json(cls, path)
        if "format" not in record.model_fields_set:
            raise ValueError(f"{path}: not a record, because it has no format number")
        return record


def pool(records: Iterable[Record]) -> Record:
    return reduce(add, records)


def by_domain(domains: Mapping[str, Record]) -> Record:
    """Pool the records of several texts, and keep each under its name as a domain."""
    return pool(domains.values()).model_copy(update={"domains": dict(domains)})
