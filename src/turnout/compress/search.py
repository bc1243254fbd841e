"""The Puzzle search (Bercovich et al. 2024, arXiv:2411.19146): score each part's candidates, then choose."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter
from torch import nn

from turnout._files import write_text
from turnout._progress import Advance
from turnout._units import in_bytes
from turnout.compress.calibration import Calibration
from turnout.compress.candidates import Freedom, Part, Size, parts_of, size_of
from turnout.compress.memory import release_freed_memory
from turnout.compress.milp import solve
from turnout.compress.recipes import Choice, Recipe
from turnout.compress.saliency import SaliencyRule
from turnout.compress.sensitivity import score
from turnout.saved.weights import header_bytes

Budget = Mapping[str, int]  # by a field of Size
_FLAGS = {"bytes": "--budget", "active_parameters": "--active-budget", "cache_bytes": "--cache-budget"}
_FRONTIER_POINTS, _FRONTIER_GAP = 16, 0.02
_LEAST_LOSS = 1e-6  # of pruning what calibration never reached, which would otherwise be free
_SCORES = TypeAdapter(list[float])


@dataclass(frozen=True)
class Space:
    """The search space: a model's size and each part's candidates. Bytes include the safetensors header."""

    size: Size
    parts: list[Part]

    @classmethod
    def of(cls, model: nn.Module, freedom: Freedom) -> "Space":
        size = size_of(model, freedom.cache_tokens)
        return cls(size._replace(bytes=size.bytes + header_bytes(model)), parts_of(model, freedom))

    def size_with(self, recipe: Recipe) -> Size:
        growths = [part.growth[recipe[part.name]] for part in self.parts]
        return Size(*map(sum, zip(self.size, *growths, strict=True)))

    def smallest(self, field: str) -> int:
        least = (min(getattr(size, field) for size in part.growth.values()) for part in self.parts)
        return getattr(self.size, field) + sum(least)

    def check(self, budget: Budget) -> None:
        if all(limit >= getattr(self.size, field) for field, limit in budget.items()):
            has = " and ".join(f"{getattr(self.size, field):,} {field.replace('_', ' ')}" for field in budget)
            raise ValueError(f"the model is within its budget already, with {has}")
        for field, limit in budget.items():
            if limit < (smallest := self.smallest(field)):
                is_count = field == "active_parameters"
                unit = "active parameters" if is_count else f"bytes ({in_bytes(smallest)})"
                raise ValueError(
                    f"{_FLAGS[field]} is {limit:,}, but the smallest possible is {smallest:,} {unit}, "
                    f"{smallest / getattr(self.size, field):.1%} of what the model has"
                )

    def best(
        self,
        scores: Mapping[str, list[float]],
        budget: Budget,
        allowed: Callable[[str, Choice], bool] = lambda name, choice: True,
        gap: float = 0,
    ) -> Recipe:
        options = [
            [
                (choice, loss + _LEAST_LOSS * choice.reshapes)
                for choice, loss in zip(part.growth, scores[part.name], strict=True)
                if allowed(part.name, choice)
            ]
            for part in self.parts
        ]
        losses = [[loss for _, loss in candidates] for candidates in options]
        sizes = [
            [[getattr(part.growth[choice], field) for field in budget] for choice, _ in candidates]
            for part, candidates in zip(self.parts, options, strict=True)
        ]
        limits = [limit - getattr(self.size, field) for field, limit in budget.items()]
        if (chosen := solve(losses, sizes, limits, gap)) is None:
            raise ValueError(f"{' and '.join(_FLAGS[field] for field in budget)} cannot be met together")
        return {part.name: options[number][chosen[number]][0] for number, part in enumerate(self.parts)}

    def on_the_way(self, scores: Mapping[str, list[float]], budget: Budget, rounds_left: int) -> Recipe:
        """Choose one round's recipe in iterative pruning. Sizes assume the last round's quantisation."""
        final = self.best(scores, budget)
        if rounds_left == 1:
            return final

        def has_final_format(name: str, choice: Choice) -> bool:
            return choice.is_removed or final[name].is_removed or choice.format == final[name].format

        unpruned = self.size_with({part.name: _unpruned(part, final[part.name]) for part in self.parts})
        starts = {field: max(getattr(unpruned, field), limit) for field, limit in budget.items()}
        looser = {
            field: math.ceil(start * (budget[field] / start) ** (1 / rounds_left))
            for field, start in starts.items()
        }
        return self.best(scores, looser, has_final_format)

    def loss_of(self, scores: Mapping[str, list[float]], recipe: Recipe) -> float:
        return sum(scores[part.name][list(part.growth).index(recipe[part.name])] for part in self.parts)

    def frontier(self, scores: Mapping[str, list[float]], budget: Budget) -> list[tuple[int, float]]:
        """Trace the Pareto front of (bytes, loss) up to the model's own size, within the other budgets."""
        smallest = self.smallest("bytes")
        sizes = np.geomspace(smallest, max(self.size.bytes, smallest), _FRONTIER_POINTS)
        budgets = [{**budget, "bytes": math.ceil(size)} for size in sizes[1:]]
        recipes = (self.best(scores, limits, gap=_FRONTIER_GAP) for limits in budgets)
        return sorted({(self.size_with(recipe).bytes, self.loss_of(scores, recipe)) for recipe in recipes})

    def scores(
        self, model: nn.Module, calibration: Calibration, rule: SaliencyRule, folder: Path, advance: Advance
    ) -> dict[str, list[float]]:
        """Estimate each candidate's loss, by part name. Scores are cached in `folder`, a file per part."""
        scores = {}
        for number, part in enumerate(self.parts):
            if not (path := folder / f"scores-{number}.json").exists():
                losses = score(model, part, calibration, rule)
                if not all(map(math.isfinite, losses)):
                    raise FloatingPointError(f"the scores of {part.name} are not finite: try --dtype float32")
                write_text(path, _SCORES.dump_json(losses).decode())
                release_freed_memory()
            scores[part.name] = _SCORES.validate_json(path.read_bytes())
            advance(len(part.growth))
        return scores


def _unpruned(part: Part, choice: Choice) -> Choice:
    unpruned = (other for other in part.growth if not other.reshapes)
    return next(other for other in unpruned if choice.is_removed or other.format == choice.format)
