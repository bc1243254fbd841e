"""`Tally`: a layer's sums while they are still on the device."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from turnout.observe.layers import WatchedLayer
from turnout.record.layer import LayerRecord
from turnout.routing.routing import Routing
from turnout.routing.sums import count_choices, sum_probs, sum_z


@dataclass(frozen=True)
class Tally:
    """The probability sums and `z_sum` keep their graph. Counts are int64."""

    tokens: Tensor
    counts: Tensor
    kept: Tensor
    prob_sums: Tensor
    z_sum: Tensor

    @classmethod
    def of(cls, routing: Routing) -> "Tally":
        experts, mask = routing.experts, routing.mask
        counts = count_choices(experts, routing.num_experts)
        return cls(
            tokens=counts.new_full((), experts.shape[:-1].numel()) if mask is None else mask.sum(),
            counts=counts,
            kept=counts if routing.dropped is None else count_choices(routing.kept_experts, len(counts)),
            prob_sums=sum_probs(routing.probs, mask),
            z_sum=sum_z(routing.logits, mask),
        )

    @classmethod
    def total(cls, routings: Sequence[Routing], num_experts: int, device: torch.device) -> "Tally":
        """Without routings it is zeros on `device`, so that an idle layer still takes part in collectives."""
        if not routings:
            nothing = torch.empty(0, num_experts, device=device)
            routings = [Routing(nothing, nothing, nothing.long(), nothing)]
        first, *others = map(cls.of, routings)
        return sum(others, first)

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    def packed(self) -> Float[Tensor, " values"]:
        """One vector for adding up and sending. float64 holds counts exactly up to 2⁵³."""
        with torch.no_grad():
            return torch.cat([self.tokens[None], self.z_sum[None], self.counts, self.kept, self.prob_sums])


def layer_record(
    layer: WatchedLayer, packed: Sequence[float], local_score_sum: float | None = None
) -> LayerRecord:
    """The record of what `Tally.packed` gave."""
    tokens, z_sum, *per_expert = packed
    size = layer.num_experts
    return LayerRecord(
        name=layer.name,
        rule=layer.rule,
        num_experts=size,
        top_k=layer.top_k,
        tokens=int(tokens),
        counts=list(map(int, per_expert[:size])),
        kept=list(map(int, per_expert[size : 2 * size])),
        prob_sums=per_expert[2 * size :],
        z_sum=z_sum,
        local_score_sum=local_score_sum,
    )
