"""A record's loss in every convention."""

import math
from typing import NamedTuple, get_args

from turnout.record.conventions import CONVENTIONS, ConventionName, convert_coefficient
from turnout.record.record import Record


class ConventionRow(NamedTuple):
    convention: str
    title: str
    loss: float | None
    even_loss: float
    coefficient: float  # it gives the record's own weighted loss at even load
    remark: str


def convention_rows(record: Record) -> list[ConventionRow]:
    layers = [layer for layer in record.layers if layer.tokens]
    if not layers:
        return []
    biased = any(layer.unbiased_counts not in (None, layer.counts) for layer in layers)
    rows = []
    for name in get_args(ConventionName):
        conversions = (
            convert_coefficient(1, record.convention, name, layers=len(layers), top_k=k, biased=biased)
            for k in sorted({layer.top_k for layer in layers})
        )
        caveats = "; ".join(dict.fromkeys(caveat for one in conversions for caveat in one.caveats))
        remark = f"Not the same loss: {caveats}" if caveats else "The same loss, up to a factor"
        loss, even_loss = record.loss_in(name), record.even_loss_in(name)
        rows.append(
            ConventionRow(
                name,
                CONVENTIONS[name].title,
                loss if math.isfinite(loss) else None,
                even_loss,
                record.coefficient * record.even_loss_in(record.convention) / even_loss,
                "This record's own" if name == record.convention else remark,
            )
        )
    return rows
