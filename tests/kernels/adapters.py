"""LoRA factors for a random problem, and the float64 answer of the merged weights W + scale * B @ A."""

import torch
from hypothesis import strategies as st

from tests.kernels.problems import DIFFERENTIABLE, differentiate
from turnout import apply_experts
from turnout.kernels.low_rank import LowRank

SCALE = 0.7
FACTORS = ["lora_in_a", "lora_in_b", "lora_out_a", "lora_out_b"]
ranks = st.tuples(*[st.sampled_from([0, 1, 3, 8, 21])] * 2).filter(any)


def factors_for(inputs, ranks, interleaved=True):
    """B lies as PEFT keeps it, with the experts innermost, or else column by column."""
    factors, generator = dict.fromkeys(FACTORS), torch.Generator().manual_seed(0)
    for side, rank in zip(("in", "out"), ranks, strict=True):
        experts, outputs, width = inputs[f"w_{side}"].shape
        if rank:
            a = torch.randn(experts, rank, width, generator=generator) * width**-0.5
            b = torch.randn(outputs, rank, experts, generator=generator).permute(2, 0, 1) * rank**-0.5
            factors |= {f"lora_{side}_a": a, f"lora_{side}_b": b if interleaved else b.mT.contiguous().mT}
    return factors


def adapters_in(tensors):
    pairs = ([tensors[f"lora_{side}_{factor}"] for factor in "ab"] for side in ("in", "out"))
    return tuple(None if a is None else LowRank(a, b, SCALE) for a, b in pairs)


def exact_adapted(problem, inputs, factors):
    def merged(**tensors):
        for name, adapter in zip(("w_in", "w_out"), adapters_in(tensors), strict=True):
            tensors[name] = tensors[name] + (SCALE * adapter.b @ adapter.a if adapter else 0)
        return apply_experts(*map(tensors.get, inputs), activation=problem.activation, backend="reference")

    names, given = [*DIFFERENTIABLE, *FACTORS], inputs | factors
    doubled = {name: given[name].double() for name in names if given[name] is not None}
    return differentiate(merged, given | doubled, problem.grad_y(), names)
