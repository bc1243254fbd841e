"""Put an MoE into your own model, train it with balancing, and see where the tokens went."""

import torch
import torch.nn.functional as F
from torch import nn

import turnout

torch.manual_seed(0)
D_MODEL, CLUSTERS = 32, 8

# Points in clusters, each with a linear map of its own: a task that suits experts.
centres, maps = 2 * torch.randn(CLUSTERS, D_MODEL), torch.randn(CLUSTERS, D_MODEL) / D_MODEL**0.5


def batch(size: int) -> tuple[torch.Tensor, torch.Tensor]:
    cluster, offset = torch.randint(CLUSTERS, (size,)), torch.randn(size, D_MODEL)
    return centres[cluster] + offset, (maps[cluster] * offset).sum(-1, keepdim=True)


model = nn.Sequential(
    nn.RMSNorm(D_MODEL),
    turnout.MoE(d_model=D_MODEL, d_hidden=32, num_experts=8, top_k=2),
    nn.Linear(D_MODEL, 1),
)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
balancer = turnout.Balancer(model, coefficient=0.1)

for step in range(1, 301):
    x, target = batch(512)
    with turnout.watch(model) as seen:
        task_loss = F.mse_loss(model(x), target)
    optimizer.zero_grad()
    (task_loss + balancer.loss(seen)).backward()
    optimizer.step()
    record = balancer.step()
    if step in (1, 100, 200, 300):
        layer = record.layers[0]
        print(f"step {step:3}  loss {task_loss.item():.3f}  S {layer.score:.3f}  counts {layer.counts}")
