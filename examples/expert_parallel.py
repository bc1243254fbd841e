"""Train with the experts spread over ranks. It prints the same losses for 1, 2, 4 or 8 of them.

torchrun --nproc-per-node 2 examples/expert_parallel.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import turnout

dist.init_process_group("gloo")  # "nccl" on GPUs
rank, ranks = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
with torch.device("meta"):  # so that no rank ever holds all the experts
    model = nn.Sequential(nn.Linear(16, 64), turnout.MoE(64, 32, num_experts=8, top_k=2), nn.Linear(64, 1))
turnout.parallel.shard(model, init_device_mesh("cpu", (ranks,)))
turnout.parallel.initialize(model, "cpu")
replica = nn.parallel.DistributedDataParallel(model)

experts = turnout.parallel.expert_parameters(model)
others = [parameter for parameter in model.parameters() if parameter not in set(experts)]
optimizer = torch.optim.AdamW([{"params": experts}, {"params": others}], lr=0.01, fused=True)
balancer = turnout.Balancer(model, coefficient=0.01, scope="global")

for step in range(1, 61):
    x = torch.randn(256, 16).chunk(ranks)[rank]
    with turnout.watch(model) as seen:
        task_loss = nn.functional.mse_loss(replica(x), x[:, :1] * x[:, 1:2])
    (task_loss + balancer.loss(seen)).backward()
    turnout.parallel.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    record = balancer.step()  # of all ranks' tokens
    if step % 20 == 0:
        dist.all_reduce(total := task_loss.detach())
        if rank == 0:
            print(f"step {step}: loss {total / ranks:.3f}, choices by rank {record.layers[0].rank_counts}")
        turnout.parallel.place(model, turnout.parallel.plan_placement(record, ranks), optimizer)

turnout.parallel.save("model.safetensors", model, optimizer)
del replica  # DDP can deadlock gloo if it outlives the process group
# gloo's threads abort the process if they free a collective while Python exits. This keeps the last ones.
last_collectives = dist.barrier(async_op=True)
last_collectives.wait()
dist.destroy_process_group()
