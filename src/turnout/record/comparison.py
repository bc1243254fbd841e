"""Explain why the load-balancing loss differs between two records. S is that loss with no coefficient."""

import math
from collections.abc import Iterator
from statistics import fmean

import numpy as np
from pydantic import BaseModel

from turnout.record.layer import LayerRecord
from turnout.record.record import Record


class Change(BaseModel):
    """A loss in records A and B, with its `change` split exactly into the four causes below.

    Attributes:
        moved_tokens: E·Σ Δf·P̄, where a bar is the mean of the two records.
        confidence: E·Σ f̄·ΔP.
        coefficient: Δα·S̄. It is 0 in a change of S.
        scope: the rest, when the loss was taken over sequences or micro-batches and not over all the tokens,
            or in a convention that counts other choices or pools the layers.
    """

    a: float
    b: float
    change: float
    moved_tokens: float
    confidence: float
    coefficient: float = 0.0
    scope: float = 0.0


class LayerChange(BaseModel):
    """How one layer changed. `changed_routes` is the share of tokens whose experts differ, if known."""

    name: str
    score: Change
    max_load: tuple[float, float]
    changed_routes: float | None = None


class Comparison(BaseModel):
    """How two records differ. `score` and `changed_routes` are means over the layers."""

    weighted_loss: Change
    score: Change
    changed_routes: float | None = None
    changed_in_any_layer: float | None = None
    compared_tokens: int | None = None
    warnings: list[str]
    layers: list[LayerChange]


def compare(a: Record, b: Record) -> Comparison:
    """Split the change in the load-balancing loss from `a` to `b` into causes. Layers match by order."""
    _check_shapes(a, b)
    pairs = [pair for pair in zip(a.layers, b.layers, strict=True) if pair[0].tokens and pair[1].tokens]
    if not pairs:
        raise ValueError("cannot compare: no layer saw tokens in both records")
    layers = [
        LayerChange(name=old.name, score=_score_change(old, new), max_load=(old.max_load, new.max_load))
        for old, new in pairs
    ]
    score = Change(**{key: fmean(getattr(row.score, key) for row in layers) for key in Change.model_fields})
    sides = zip((a, b), zip(*pairs, strict=True), strict=True)
    old, new = (record.model_copy(update={"layers": list(layers)}) for record, layers in sides)
    # The coefficients that Turnout's convention would need, and the scores that then give the same losses.
    old_weight, new_weight = (side.coefficient * side.even_loss_in(side.convention) for side in (old, new))
    old_score, new_score = _applied_score(old), _applied_score(new)
    old_loss, new_loss = old_weight * old_score, new_weight * new_score
    weight = (old_weight + new_weight) / 2
    loss = Change(
        a=old_loss,
        b=new_loss,
        change=new_loss - old_loss,
        moved_tokens=weight * score.moved_tokens,
        confidence=weight * score.confidence,
        coefficient=(new_weight - old_weight) * (old_score + new_score) / 2,
        scope=weight * ((new_score - score.b) - (old_score - score.a)),
    )
    warnings = list(_differences(a, b, len(pairs)))
    return Comparison(weighted_loss=loss, score=score, warnings=warnings, layers=layers)


def _applied_score(record: Record) -> float:
    loss = record.model_copy(update={"coefficient": 1.0}).weighted_loss
    return record.score if math.isnan(loss) else loss / record.even_loss_in(record.convention)


def _score_change(a: LayerRecord, b: LayerRecord) -> Change:
    shares = np.array([np.array(layer.counts, float) / max(sum(layer.counts), 1) for layer in (a, b)])
    probs = np.array([layer.mean_probs or [math.nan] * layer.num_experts for layer in (a, b)])
    return Change(
        a=a.score,
        b=b.score,
        change=b.score - a.score,
        moved_tokens=a.num_experts * (shares[1] - shares[0]) @ probs.mean(0),
        confidence=a.num_experts * shares.mean(0) @ (probs[1] - probs[0]),
    )


def _check_shapes(a: Record, b: Record) -> None:
    if len(a.layers) != len(b.layers):
        raise ValueError(f"cannot compare: A has {len(a.layers)} MoE layers and B has {len(b.layers)}")
    for old, new in zip(a.layers, b.layers, strict=True):
        if old.num_experts != new.num_experts:
            sizes = f"{old.num_experts} experts in A and {new.num_experts} in B"
            raise ValueError(f"cannot compare: layer {old.name!r} has {sizes}")


def _differences(a: Record, b: Record, compared_layers: int) -> Iterator[str]:
    consequences = {
        "scope": "their losses pool different sets of tokens",
        "stage": "noise, dropout and moving weights act only in training",
        "convention": "each coefficient is converted to Turnout's before they are compared",
    }
    for field, consequence in consequences.items():
        old, new = getattr(a, field), getattr(b, field)
        if old != new and None not in (old, new):
            yield f"the {field}s differ ({old} in A, {new} in B): {consequence}"
    for field, what in (("name", "names"), ("rule", "routing rules"), ("top_k", "values of k")):
        values = ((getattr(x, field), getattr(y, field)) for x, y in zip(a.layers, b.layers, strict=True))
        if difference := next((pair for pair in values if pair[0] != pair[1]), None):
            yield f"the layers' {what} differ ({difference[0]} in A, {difference[1]} in B)"
    if bool(a.coefficient) != bool(b.coefficient):
        yield f"{'B' if a.coefficient else 'A'} has no coefficient, so its loss counts as 0"
    for side, record in (("A", a), ("B", b)):
        if not record.has_probs:
            yield f"{side} has no probabilities, so its loss is unknown and only the loads can be compared"
        elif not all(abs(sum(layer.mean_probs or ()) - 1) < 0.01 for layer in record.layers if layer.tokens):
            yield f"the probabilities in {side} are NaN or do not sum to 1, so its loss means nothing"
    drops = [any(layer.dropped for layer in record.layers) for record in (a, b)]
    if drops[0] != drops[1]:
        yield f"only {'A' if drops[0] else 'B'} dropped choices: the loss counts them before any drop"
    if a.domains and b.domains and a.domains.keys() != b.domains.keys():
        yield "the domains differ: other text moves tokens even in the same model"
    if left_out := len(a.layers) - compared_layers:
        yield f"{left_out} of {len(a.layers)} layers saw no token in A or in B, and are left out"
