"""All the findings of a record, and what it has too few tokens to show."""

from dataclasses import dataclass
from typing import Any

from turnout.record import noise
from turnout.record.finding import Finding, listed, worst_first
from turnout.record.layer import LayerRecord, short_names
from turnout.record.layer_findings import JudgedLayer, layer_findings
from turnout.record.pooling_findings import pooled_layers, pooled_tokens


@dataclass(frozen=True)
class Judgement:
    """
    Attributes:
        findings: worst first.
        notes: sentences on what could not be judged.
        enough_tokens: whether an overload that would be a warning stands out from chance in every layer
            that saw tokens.
    """

    findings: list[Finding]
    notes: list[str]
    enough_tokens: bool

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {"findings": [finding.model_dump() for finding in self.findings]}


def judge(records: list[LayerRecord], domains: dict[str, list[LayerRecord]]) -> Judgement:
    """Find the faults in a record's layers, given the same layers for each domain of its text."""
    labels = short_names([layer.name for layer in records])
    layers = {
        index: JudgedLayer(layer, labels[layer.name], len(records))
        for index, layer in enumerate(records)
        if any(layer.counts)
    }
    findings = list(pooled_layers(list(layers.values())))
    for index, layer in layers.items():
        findings += layer_findings(layer)
        findings += pooled_tokens(layer, {name: parts[index] for name, parts in domains.items()})

    notes = []
    if idle := [labels[layer.name] for layer in records if not any(layer.counts)]:
        notes.append(f"No token reached {listed('layer', idle)}, so there is nothing to judge there.")
    if noisy := [layer for layer in layers.values() if layer.chance_load > layer.serious_load]:
        where = "" if len(noisy) == len(layers) else f" {listed('layer', [layer.label for layer in noisy])}"
        worst = max(noisy, key=lambda layer: layer.chance_load / layer.serious_load)
        where = " milder imbalance" + (where and f" in{where}") if findings else where
        tokens = worst.record.tokens
        notes.append(
            f"{'1 token is' if tokens == 1 else f'{tokens:,} tokens are'} too few to judge{where}: "
            f"chance alone can give an expert {worst.chance_load:.2f}× the mean load. "
            f"It takes about {_tokens_needed(worst):,} to show {worst.serious_load:.2f}×."
        )
    return Judgement(worst_first(findings), notes, bool(layers) and not noisy)


def _tokens_needed(layer: JudgedLayer) -> int:
    tokens = layer.record.tokens
    while noise.most_by_chance(tokens, layer.rate, layer.tests) > layer.serious_load * layer.rate * tokens:
        tokens += tokens // 16 + 1
    unit = 10 ** max(len(str(tokens)) - 2, 0)
    return (tokens // unit + 1) * unit
