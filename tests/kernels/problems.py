"""Random inputs for `apply_experts`, and an independent float64 answer to compare with."""

from dataclasses import dataclass

import torch

from turnout import apply_experts

ACTIVATIONS = ["swiglu", "geglu", "gelu", "relu", "relu2", "capped_swiglu"]
DIFFERENTIABLE = ["x", "gates", "w_in", "w_out", "b_in", "b_out"]
# A few roundings of each format, relative to the norm of the signal.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 5e-6, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
# With int8 activations, through both GEMMs of an expert. Each rounding of a token costs about 1%.
INT8_TOLERANCE = 3e-2


@dataclass
class Problem:
    tokens: int = 37
    d_model: int = 24
    d_hidden: int = 16
    num_experts: int = 5
    top_k: int = 2
    activation: str = "swiglu"
    dtype: torch.dtype = torch.float32
    biases: tuple[bool, bool] = (False, False)
    routing: str = "even"
    empty_share: float = 0.0
    scale: float = 1.0
    seed: int = 0

    def inputs(self):
        generator = torch.Generator().manual_seed(self.seed)

        def normal(*shape, scale=1.0):
            return (torch.randn(shape, generator=generator) * scale).to(self.dtype)

        n, d, h = self.num_experts, self.d_model, self.d_hidden
        width = 2 * h if self.activation.endswith("glu") else h
        slots = (self.tokens, self.top_k)
        if self.routing == "repeated":
            experts = torch.randint(n, slots, generator=generator)
        else:
            tilt = {"even": 0, "skewed": 3 / n, "collapsed": 100}[self.routing] * torch.arange(n)
            experts = (torch.randn(self.tokens, n, generator=generator) + tilt).topk(self.top_k).indices
        empty = torch.rand(slots, generator=generator) < self.empty_share
        return {
            "x": normal(self.tokens, d, scale=self.scale),
            "experts": experts.masked_fill(empty, -1),
            "gates": torch.rand(
                slots, generator=generator, dtype=torch.promote_types(self.dtype, torch.float)
            ),
            "w_in": normal(n, width, d, scale=d**-0.5),
            "w_out": normal(n, d, h, scale=h**-0.5),
            "b_in": normal(n, width) if self.biases[0] else None,
            "b_out": normal(n, d) if self.biases[1] else None,
        }

    def grad_y(self):
        generator = torch.Generator().manual_seed(self.seed + 1)
        return torch.randn(self.tokens, self.d_model, generator=generator).to(self.dtype)


# Each is past some block size of the native kernel: of a sum, a group, a wave or a streamed gradient.
LARGE_PROBLEMS = [
    Problem(tokens=9, d_model=1025, d_hidden=33, biases=(True, True)),
    Problem(tokens=29, d_model=7, d_hidden=1025, activation="gelu", biases=(True, True)),
    Problem(tokens=250, d_model=2100, d_hidden=20, num_experts=2, routing="collapsed"),
    Problem(tokens=1100, d_model=270, d_hidden=150, num_experts=3, routing="skewed", empty_share=0.1),
    Problem(tokens=1500, d_model=512, d_hidden=16, num_experts=64, top_k=4, activation="relu2"),
    Problem(tokens=600, d_model=256, d_hidden=128, num_experts=130, top_k=1, routing="collapsed"),
    Problem(tokens=200, d_model=256, d_hidden=128, num_experts=130, top_k=3, activation="geglu"),
    Problem(tokens=35, d_model=4200, d_hidden=17, num_experts=2),
    Problem(tokens=40, d_model=1, d_hidden=1, biases=(True, True)),
]


@dataclass
class LinearMap:
    sizes: list[int]  # the last rows belong to no group
    width_in: int
    width_out: int
    dtype: torch.dtype
    transposed: bool

    def inputs(self):
        torch.manual_seed(0)
        groups = len(self.sizes) - 1
        weights = torch.randn(groups, self.width_out, self.width_in).to(self.dtype)
        return (
            torch.randn(sum(self.sizes), self.width_in).to(self.dtype),
            weights.mT.contiguous().mT if self.transposed else weights,
            torch.randn(groups, self.width_out).to(self.dtype),
            torch.tensor(self.sizes[:-1]).cumsum(0).int(),
        )

    def grad_y(self):
        torch.manual_seed(1)
        return torch.randn(sum(self.sizes), self.width_out).to(self.dtype)

    def exact(self):
        leaves = x, weights, bias = [tensor.double().requires_grad_() for tensor in self.inputs()[:3]]
        parts = [rows @ w.T + b for rows, w, b in zip(x.split(self.sizes), weights, bias, strict=False)]
        y = torch.cat([*parts, x.new_zeros(self.sizes[-1], self.width_out)])
        grads = torch.autograd.grad(y, leaves, self.grad_y().double())
        return dict(zip(("y", "x", "weights", "bias"), (y.detach(), *grads), strict=True))


def differentiate(function, inputs, grad_y, names=DIFFERENTIABLE):
    """The output as "y", and the gradient of each named input."""
    leaves = {name: inputs[name].detach().requires_grad_() for name in names if inputs[name] is not None}
    y = function(**inputs | leaves)
    grads = torch.autograd.grad(y, list(leaves.values()), grad_y.to(y.dtype))
    return {"y": y.detach(), **dict(zip(leaves, grads, strict=True))}


def device_for(backend):
    """The Triton kernels run on a GPU if there is one, and otherwise in the interpreter."""
    return torch.device("cuda" if backend == "triton" and torch.cuda.is_available() else "cpu")


def solve(problem, backend, inputs=None, names=DIFFERENTIABLE, device=None):
    def function(**arguments):
        moved = {
            name: t if t is None else t.to(device or device_for(backend)) for name, t in arguments.items()
        }
        return apply_experts(**moved, activation=problem.activation, backend=backend).cpu()

    return differentiate(function, inputs or problem.inputs(), problem.grad_y(), names)


def exact(problem, inputs=None):
    inputs = inputs or problem.inputs()
    wide = {name: inputs[name].double() for name in DIFFERENTIABLE if inputs[name] is not None}
    return solve(problem, "reference", inputs | wide)


def relative_error(actual, expected):
    """Zero only for an exact match where the signal is zero, and NaN for any NaN."""
    actual, expected = actual.detach(), expected.detach()
    error = (actual.double() - expected.double()).norm()
    return 0.0 if error == 0 else float(error / expected.double().norm())


def assert_agree(actual, expected, dtype):
    for name, value in actual.items():
        assert value.shape == expected[name].shape, name
        # A handful of sums can cancel by chance, which says nothing about the kernel.
        allowance = 1 if int(expected[name].count_nonzero()) > 20 else 10
        error = relative_error(value, expected[name])
        assert error <= TOLERANCE[dtype] * allowance, f"{name} is off by {error:.3g}"
