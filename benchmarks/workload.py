"""One cell of a benchmark: its sizes, its inputs, and the contestants that can run them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

import turnout

Contestant = Callable[[Tensor, Tensor, Tensor, nn.Parameter, nn.Parameter], Tensor]


class Shape(NamedTuple):
    d_model: int
    d_hidden: int
    num_experts: int
    top_k: int

    @classmethod
    def parse(cls, text: str) -> "Shape":
        return cls(*map(int, text.split(",")))

    def __str__(self) -> str:
        return f"{self.d_model}, {self.d_hidden}, {self.num_experts}, {self.top_k}"

    @property
    def weights_per_expert(self) -> int:
        return 3 * self.d_model * self.d_hidden


STANDARD_SHAPES = [
    Shape(512, 1792, 8, 2),
    Shape(1024, 512, 32, 8),
    Shape(512, 256, 256, 8),
    Shape(256, 128, 896, 16),
]
OTHER_SHAPES = [
    Shape(128, 128, 8, 2),  # the default model of `turnout train`
    Shape(360, 200, 60, 4),  # no size is a multiple of a vector
    Shape(768, 3072, 16, 1),  # as wide as Switch-Base
    Shape(2048, 768, 16, 4),  # as wide as Qwen3-30B-A3B
]


def random_weights(shape: Shape, dtype: torch.dtype) -> tuple[nn.Parameter, nn.Parameter]:
    d, h, n, _ = shape
    w_in, w_out = torch.randn(n, 2 * h, d) * d**-0.5, torch.randn(n, d, h) * h**-0.5
    return nn.Parameter(w_in.to(dtype)), nn.Parameter(w_out.to(dtype))


def random_routes(shape: Shape, tokens: int, routing: str) -> tuple[Tensor, Tensor]:
    """ "skewed" favours the n-th expert by 1/n; "collapsed" gives all tokens the same experts."""
    popularity = -(torch.randperm(shape.num_experts) + 1.0).log()
    tilt = {"even": 0.0, "skewed": 1.0, "collapsed": 1e6}[routing]
    gumbel = -torch.empty(tokens, shape.num_experts).exponential_().log()
    experts = (gumbel + tilt * popularity).topk(shape.top_k).indices
    return experts, torch.randn(tokens, shape.top_k).softmax(-1)


def transformers_experts(shape: Shape, implementation: str) -> Contestant:
    from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralExperts

    config = MixtralConfig(
        hidden_size=shape.d_model,
        intermediate_size=shape.d_hidden,
        num_local_experts=shape.num_experts,
        num_experts_per_tok=shape.top_k,
        experts_implementation=implementation,
    )
    modules: dict[int, nn.Module] = {}  # one for each copy of the weights, made while warming up

    def run(x: Tensor, experts: Tensor, gates: Tensor, w_in: nn.Parameter, w_out: nn.Parameter) -> Tensor:
        if id(w_in) not in modules:
            with torch.device("meta"):
                module = modules[id(w_in)] = MixtralExperts(config)
            module.gate_up_proj, module.down_proj = w_in, w_out
        return modules[id(w_in)](x, experts, gates)

    return run


@dataclass
class Workload:
    """A list of calls. Small batches rotate over routes and copies of the weights, to defeat caches."""

    calls: list[tuple[Tensor, Tensor, Tensor, nn.Parameter, nn.Parameter]]
    grad_y: Tensor | None  # None for inference

    @classmethod
    def build(
        cls,
        shape: Shape,
        copies: list[tuple[nn.Parameter, nn.Parameter]],
        tokens: int,
        training: bool,
        routing: str = "even",
    ) -> "Workload":
        dtype = copies[0][0].dtype
        calls = []
        for call in range(1 if tokens >= 256 else max(len(copies), 128 // tokens)):
            experts, gates = random_routes(shape, tokens, routing)
            x = torch.randn(tokens, shape.d_model).to(dtype).requires_grad_(training)
            calls.append((x, experts, gates.requires_grad_(training), *copies[call % len(copies)]))
        return cls(calls, torch.randn(tokens, shape.d_model).to(dtype) if training else None)

    def run(self, contestant: Contestant) -> list[Tensor]:
        """Make every call. Return the last one's output, and in training its gradients."""
        with torch.set_grad_enabled(self.grad_y is not None):
            for x, experts, gates, w_in, w_out in self.calls:
                results = [contestant(x, experts, gates, w_in, w_out)]
                if self.grad_y is not None:
                    results += torch.autograd.grad(
                        results[0], (x, gates, w_in, w_out), self.grad_y, allow_unused=True
                    )
        return results

    def check(self, contestants: dict[str, Contestant]) -> None:
        """Compare one call of each contestant with the reference, which computes in float32."""
        one_call = Workload(self.calls[:1], self.grad_y)
        expected = one_call.run(lambda *inputs: turnout.apply_experts(*inputs, backend="reference"))
        tolerance = 1e-4 if expected[0].dtype == torch.float32 else 3e-2
        for name, contestant in contestants.items():
            for actual, wanted in zip(one_call.run(contestant), expected, strict=True):
                error = _norm(actual.detach() - wanted.detach()) / _norm(wanted.detach())
                if not error < tolerance:
                    raise RuntimeError(f"{name} is wrong: its relative error is {error:.3g}")

    def touched_experts(self) -> float:
        return sum(len(experts.unique()) for _, experts, *_ in self.calls) / len(self.calls)


def _norm(tensor: Tensor) -> float:
    # Row by row first: one float32 sum over a hundred million squares stops growing.
    return float(torch.linalg.vector_norm(tensor, dim=-1, dtype=torch.float32).double().norm())
