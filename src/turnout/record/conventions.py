"""How other libraries define the load-balancing loss, and what a coefficient becomes in each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from turnout._sizes import check_sizes

ConventionName = Literal["turnout", "megatron", "deepspeed", "transformers"]
Counted = Literal["counts", "first_counts", "unbiased_counts"]  # the fields of a layer's record


@dataclass(frozen=True)
class Convention:
    """How a library defines its load-balancing loss: S = E·Σ fᵢPᵢ, averaged in each pool of layers, summed.

    Attributes:
        sums_layers: each layer is a pool of its own.
        shares_counts: f is counted over a whole pool, so that its layers' imbalances can cancel.
        times_top_k: f sums to k, and not to 1.
        reroutes: f counts the largest logits, whatever a bias or a group limit chose.
        first_of_two: at k = 2, f counts first choices alone.
    """

    title: str
    sums_layers: bool = False
    shares_counts: bool = False
    times_top_k: bool = False
    reroutes: bool = True
    first_of_two: bool = False

    def counted(self, top_k: int) -> Counted:
        if self.first_of_two and top_k == 2:
            return "first_counts"
        return "unbiased_counts" if self.reroutes else "counts"

    def scale(self, top_k: int) -> int:
        return top_k if self.times_top_k else 1

    def pools(self, names: Sequence[str]) -> list[list[int]]:
        """Group the indices of the layers whose losses are averaged together."""
        pools: dict[object, list[int]] = {}
        for index, name in enumerate(names):
            in_encoder = self.shares_counts and "encoder" in name.split(".")  # as in transformers' Switch
            pools.setdefault(index if self.sums_layers else in_encoder, []).append(index)
        return list(pools.values())

    def weights(self, names: Sequence[str]) -> list[float]:
        """Each layer's weight in the total loss: 1 over the number of layers that it is averaged with."""
        shares = {index: 1 / len(pool) for pool in self.pools(names) for index in pool}
        return [shares[index] for index in range(len(names))]


CONVENTIONS: dict[str, Convention] = {
    "turnout": Convention("Turnout", reroutes=False),
    "megatron": Convention("Megatron-Core", sums_layers=True),
    "deepspeed": Convention("DeepSpeed", sums_layers=True, first_of_two=True),
    "transformers": Convention("transformers", shares_counts=True, times_top_k=True),
}


def convention_named(name: str) -> Convention:
    if name not in CONVENTIONS:
        raise ValueError(f"unknown convention {name!r}: choose from {', '.join(CONVENTIONS)}")
    return CONVENTIONS[name]


class Conversion(NamedTuple):
    """A converted loss coefficient. `caveats` list why the losses would still differ at uneven load."""

    coefficient: float
    caveats: tuple[str, ...]

    @property
    def exact(self) -> bool:
        return not self.caveats


def convert_coefficient(
    coefficient: float,
    source: ConventionName,
    target: ConventionName = "turnout",
    *,
    layers: int,
    top_k: int,
    biased: bool = False,
) -> Conversion:
    """Convert a load-balancing loss coefficient, so that it gives the same loss in `target` at even load.

    Args:
        layers: the number of MoE layers. For an encoder-decoder, convert each half alone.
        biased: whether the bias of aux-loss-free balancing, or a group limit, can skip the largest logits.
    """
    if not 0 <= coefficient < math.inf:
        raise ValueError(f"coefficient must be a finite number of at least 0, got {coefficient}")
    check_sizes(layers=layers, top_k=top_k)
    old, new = convention_named(source), convention_named(target)
    old_even, new_even = (side.scale(top_k) * (layers if side.sums_layers else 1) for side in (old, new))
    caveats = []
    for side, other in ((old, new), (new, old)) if coefficient else ():
        if side.shares_counts and not other.shares_counts and layers > 1:
            caveats.append(f"{side.title} pools the layers, so their imbalances can cancel")
        if side.counted(top_k) == "first_counts" != other.counted(top_k):
            caveats.append(f"at k = 2, {side.title} counts only first choices")
        if biased and side.reroutes and not other.reroutes:
            caveats.append(f"{side.title} counts the largest logits, and not the choices that ran")
    return Conversion(coefficient * old_even / new_even, tuple(caveats))
