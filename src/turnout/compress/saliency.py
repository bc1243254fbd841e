"""Saliency for pruning: calibration-based importance of experts, hidden units and Mamba state columns."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from jaxtyping import Float, Int64
from torch import Tensor

from turnout.compress.calibration import Calibration
from turnout.formats.quantized import PackedWeights
from turnout.kernels.backends import backend_for
from turnout.kernels.dense import linear
from turnout.observe.banks import Bank
from turnout.routing.routing import NO_EXPERT
from turnout.surgery.experts import ExpertLayer
from turnout.surgery.mixers import MixerLayer

SaliencyRule = Literal["sum", "reap", "frequency"]


class Visit(NamedTuple):
    """The gates, inputs and hidden activations of the tokens routed to one expert, in float32."""

    gates: Float[Tensor, " tokens"]
    x: Float[Tensor, "tokens d_model"]
    hidden: Float[Tensor, "tokens d_hidden"]


def visit(bank: Bank, expert: int, x: Tensor, experts: Tensor, gates: Tensor) -> Visit:
    token, slot = torch.where(experts == expert)
    rows = x[token].to(bank.w_in.dtype)
    preactivations = _projected(rows, bank.w_in, bank.biases[0], expert)
    hidden = bank.activate(preactivations, torch.full_like(token, expert))
    return Visit(gates[token, slot].float(), rows.float(), hidden.float())


def _projected(rows: Tensor, stack: Tensor, biases: Tensor | None, expert: int) -> Tensor:
    one = slice(expert, expert + 1)
    if not isinstance(stack, PackedWeights):
        return linear(rows, stack[expert].contiguous(), None if biases is None else biases[expert])
    # Unlike `linear`, this leaves a gate and an up projection that are stored apart packed.
    ends = torch.full((1,), len(rows), dtype=torch.int32, device=rows.device)
    return backend_for("auto", rows).grouped_gemm(
        rows, stack[one], None if biases is None else biases[one], ends, None
    )


@dataclass(frozen=True)
class Saliency:
    """The importance of one layer's experts, and of their hidden units.

    Attributes:
        totals: the sum of gate·‖output‖ over an expert's tokens.
        units: mean |activation| times the norm of the unit's column in W_out.
    """

    counts: Int64[Tensor, " num_experts"]
    totals: Float[Tensor, " num_experts"]
    units: Float[Tensor, "num_experts d_hidden"]

    @classmethod
    @torch.no_grad()
    def of(cls, bank: Bank, x: Tensor, experts: Tensor, gates: Tensor) -> "Saliency":
        counts, totals, units = [], [], []
        for expert in range(len(bank.w_out)):  # iterating over packed weights would dequantise them all
            seen, w_out = visit(bank, expert, x, experts, gates), bank.w_out[expert]
            outputs = _projected(seen.hidden.to(w_out.dtype), bank.w_out, bank.biases[1], expert)
            if bank.finish:
                outputs = bank.finish(outputs, torch.full((len(outputs),), expert, device=x.device))
            counts.append(len(outputs))
            totals.append((seen.gates.abs() * outputs.float().norm(dim=1)).cpu().double().sum())
            # Of an expert that calibration never reached, the weights are all that is known.
            units.append(w_out.float().norm(dim=0) * (seen.hidden.abs().mean(0) if len(outputs) else 1))
        return cls(torch.tensor(counts), torch.stack(totals), torch.stack(units).cpu())

    @property
    def unseen(self) -> list[int]:
        return torch.where(self.counts == 0)[0].tolist()

    def scores(self, rule: SaliencyRule) -> Float[Tensor, " num_experts"]:
        """Score each expert by `rule`, with NaN for one that calibration never reached."""
        scores = {"sum": self.totals, "reap": self.totals / self.counts, "frequency": self.counts.double()}
        return scores[rule].masked_fill(self.counts == 0, torch.nan)

    def best_experts(self, rule: SaliencyRule, count: int, groups: int) -> Int64[Tensor, " count"]:
        """Choose the experts to keep, equally many from each group. Unseen ones are pruned first."""
        grouped = self.scores(rule).nan_to_num(-1).view(groups, -1)
        return (best(grouped, count // groups) + grouped.shape[1] * torch.arange(groups)[:, None]).flatten()

    def best_units(self, count: int, block: int = 1) -> Int64[Tensor, "num_experts count"]:
        """Choose each expert's hidden units to keep, in whole blocks of neighbours."""
        blocks = best(self.units.unflatten(1, (-1, block)).sum(2), count // block)
        return (blocks[..., None] * block + torch.arange(block)).flatten(1)


def saliency_of(layer: ExpertLayer, calibration: Calibration) -> Saliency:
    return Saliency.of(layer.bank, *routed_rows(layer, calibration))


def routed_rows(layer: ExpertLayer, calibration: Calibration) -> list[Tensor]:
    """The (x, experts, gates) that the layer's experts were given in calibration.

    If the layer has been pruned since, experts have their new numbers, and those that are gone have none.
    """
    w_in = layer.bank.w_in
    none = torch.empty(0, w_in.shape[2], dtype=w_in.dtype, device=w_in.device)
    x, experts, gates = calibration.rows(f"{layer.name}.experts") or [none, none[:, :1].long(), none[:, :1]]
    if layer.kept is None:
        return [x, experts, gates]
    renumbered = torch.full_like(experts, NO_EXPERT)
    for new, old in enumerate(layer.kept.tolist()):
        renumbered.masked_fill_(experts == old, new)
    return [x, renumbered, gates]


@torch.no_grad()
def state_saliency(layer: MixerLayer, calibration: Calibration) -> Float[Tensor, "groups d_state"]:
    """Score each state column: the mean square of B, which writes it, times that of C, which reads it."""
    calls = calibration.calls(layer.name)
    squares = torch.cat([layer.b_and_c(call.inputs[0]).flatten(0, 1) for call in calls]).square()
    return squares.mean(0).prod(0).cpu()


def best(scores: Float[Tensor, "rows all"], count: int) -> Int64[Tensor, "rows count"]:
    """The indices of each row's `count` highest scores, in ascending order. Ties go to the lower index."""
    return scores.argsort(dim=1, descending=True, stable=True)[:, :count].sort(1).values
