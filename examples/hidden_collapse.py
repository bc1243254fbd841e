"""A balancing score that looks perfect while one expert takes every token. The record shows both."""

import torch

import turnout

moe = turnout.MoE(d_model=16, d_hidden=16, num_experts=8, top_k=1)
with torch.no_grad():
    moe.router.weight.zero_()[0] = 1e-4  # the router is unsure, but always leans to expert 0

with turnout.watch(moe) as seen:
    moe(torch.rand(1000, 16))

layer = seen.record().layers[0]
print(f"S = {layer.score:.3f}, where even load gives 1")
print(f"counts = {layer.counts}: {layer.unused} experts are unused")
