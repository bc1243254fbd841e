"""Layers whose routing a test can dictate."""

import torch
from hypothesis import strategies as st
from torch import nn

from turnout import MoE, Routing, watch


def steered(num_experts=2, top_k=1, **options):
    """Its input is its router's logits."""
    layer = MoE(num_experts, 4, num_experts, top_k, **options)
    with torch.no_grad():
        layer.router.weight.copy_(torch.eye(num_experts))
    return layer


def two_way(*probs_of_a):
    """Logits that give expert A these probabilities, and expert B the rest."""
    a = torch.tensor(probs_of_a, dtype=torch.float64)
    return torch.stack([a, 1 - a], -1).log().float()


def textbook_score(logits, top_k):
    """S from its definition, sharing no code with the library."""
    tokens, num_experts = logits.shape
    chosen = logits.topk(top_k).indices
    shares = torch.stack([(chosen == expert).sum() for expert in range(num_experts)]) / (tokens * top_k)
    return num_experts * (shares * logits.softmax(-1).mean(0)).sum()


class Stack(nn.Module):
    def __init__(self, depth=2, run=lambda layer, x: layer(x)):
        super().__init__()
        self.layers = nn.ModuleList(MoE(8, 6, 4, 2) for _ in range(depth))
        self.run = run

    def forward(self, x):
        for layer in self.layers:
            x = x + self.run(layer, x)
        return x


def gradients(model):
    return {
        name: parameter.grad.clone()
        for name, parameter in model.named_parameters()
        if parameter.grad is not None
    }


def assert_same_gradients(actual, expected):
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        assert (actual[name] - wanted).norm() <= 2e-5 * wanted.norm(), name


@st.composite
def routings(draw, padding=True):
    """Routings with tied logits, and on request with dropped choices and with padding that holds NaN."""
    tokens, num_experts = draw(st.integers(0, 700)), draw(st.integers(1, 70))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    logits = torch.randn(tokens, num_experts, generator=generator) * draw(st.sampled_from([1, 1000]))
    logits = logits.round(decimals=1) + 3
    experts = logits.argsort(descending=True, stable=True)[:, : draw(st.integers(1, num_experts))]
    mask = dropped = None
    if padding and draw(st.booleans()):
        mask = torch.rand(tokens, generator=generator) < 0.7
        logits[~mask], experts[~mask] = torch.nan, -1
        dropped = torch.rand(experts.shape, generator=generator) < 0.2
    return Routing(logits, logits.softmax(-1), experts, torch.ones(experts.shape), mask, dropped)


def exact_tally(routing):
    real = slice(None) if routing.mask is None else routing.mask
    logits, probs = routing.logits[real].double(), routing.probs[real].double()
    counts = [
        e[e >= 0].bincount(minlength=routing.num_experts) for e in (routing.experts, routing.kept_experts)
    ]
    totals = torch.tensor([len(logits), logits.logsumexp(-1).square().sum()], dtype=torch.float64)
    best = logits.argsort(descending=True, stable=True)
    plain = [best[:, :k].flatten().bincount(minlength=routing.num_experts) for k in (1, routing.top_k)]
    return torch.cat([totals, *counts, probs.sum(0), *plain])


def record_of(*layer_logits, top_k=1, sequence_ids=None):
    """With its detail, through `watch`. Each layer gets its own logits."""
    layers = nn.ModuleList(steered(logits.shape[-1], top_k) for logits in layer_logits).eval()
    with torch.no_grad(), watch(layers, sequence_ids=sequence_ids) as seen:
        for layer, logits in zip(layers, layer_logits, strict=True):
            layer(logits)
    return seen.record(detail=True)


ROUTER_TOP_K = {"top_k": 3, "switch": 1, "gshard": 2, "noisy_top_k": 3, "sigmoid": 3, "expert_choice": 3}


def layer_with(router, **options):
    return MoE(12, 10, 8, ROUTER_TOP_K[router], router=router, causal=False, **options)


def dense_gates(routing):
    """[tokens, experts], with 0 where an expert did not run."""
    zeros = torch.zeros_like(routing.probs)
    return zeros.scatter_add(-1, routing.experts.clamp(min=0), routing.gates).flatten(0, -2)


def routed(layer, x, mask=None):
    """The output and the routing."""
    with watch(layer) as seen:
        y = layer(x, mask)
    return y, seen.routings["moe"][0]
