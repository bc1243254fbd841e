"""`Finding`: one routing problem detected in a record, with its severity, consequence and remedy."""

from collections.abc import Iterable, Sequence
from typing import Literal, get_args

from pydantic import BaseModel, Field, computed_field

from turnout.record.advice import ADVICE, MILD, Advice

Level = Literal["info", "warning", "critical"]
# Within a level, findings are listed in this order.
Kind = Literal[
    "diverged",
    "unrouted",
    "collapse",
    "misleading_score",
    "pooled_layers",
    "unused",
    "overloaded",
    "underused",
    "dropped",
    "pooled_domains",
    "pooled_sequences",
    "near_ties",
]
_MOST_LISTED = 5


class Finding(BaseModel, frozen=True):
    """A routing problem in one `layer`, or in several if that is None. Its `experts` come worst first."""

    level: Level
    kind: Kind
    message: str
    layer: str | None = None
    experts: list[int] = []
    size: float = Field(default=0.0, exclude=True, repr=False)  # orders the findings of one kind
    is_partial: bool = Field(default=False, exclude=True, repr=False)  # of a collapse

    @computed_field(repr=False)
    @property
    def consequence(self) -> str:
        return self._advice.consequence

    @computed_field(repr=False)
    @property
    def remedy_in_training(self) -> str:
        return self._advice.in_training

    @computed_field(repr=False)
    @property
    def remedy_when_finished(self) -> str:
        return self._advice.when_finished

    @property
    def topic(self) -> str:
        """The kind, except that a partial collapse is "shared_expert": it has other consequences."""
        return "shared_expert" if self.is_partial else self.kind

    @property
    def is_harmless(self) -> bool:
        return self.level == "info" and self.kind in MILD

    @property
    def _advice(self) -> Advice:
        return MILD[self.kind] if self.is_harmless else ADVICE[self.topic]

    def reaches(self, level: Level) -> bool:
        return get_args(Level).index(self.level) >= get_args(Level).index(level)


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    levels, kinds = get_args(Level), get_args(Kind)
    return sorted(findings, key=lambda f: (-levels.index(f.level), kinds.index(f.kind), -f.size))


def by_topic(findings: Iterable[Finding]) -> list[list[Finding]]:
    groups: dict[str, list[Finding]] = {}
    for finding in findings:
        groups.setdefault(finding.topic, []).append(finding)
    return list(groups.values())


def listed(noun: str, items: Sequence[object]) -> str:
    """List items in words: "expert 3", "experts 3 and 5", or "experts 3, 5, 6, 8, 9 and 12 more"."""
    if len(items) == 1:
        return f"{noun} {items[0]}"
    words = list(map(str, items))
    if len(words) > _MOST_LISTED + 1:
        words[_MOST_LISTED:] = [f"{len(words) - _MOST_LISTED} more"]
    return f"{noun}s {', '.join(words[:-1])} and {words[-1]}"


def percent(share: float) -> str:
    """Format a share as a percentage, without rounding it to 100% or to 0%."""
    if 0.9995 <= share < 1:
        return "over 99.9%"
    return f"{100 * share:.3g}%" if share >= 1e-4 or share == 0 else "under 0.01%"
