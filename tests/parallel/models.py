"""A small model, and the ways to spread it. Without `torch.distributed` the same code is the reference."""

from functools import cache

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from turnout import MoE, parallel

WIDTH, EXPERTS = 16, 8
FORMS = [
    {"top_k": 3, "bias": True},
    {"top_k": 2, "router": "sigmoid", "d_latent": 8, "latent_norm": True, "shared_experts": 1},
    {"top_k": 2, "activation": "polynorm", "shared_experts": 2},
]


class Model(nn.Module):
    def __init__(self, forms=FORMS, checkpointed=False):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList(MoE(WIDTH, 12, EXPERTS, **form) for form in forms)
        self.checkpointed = checkpointed

    def forward(self, x, mask=None):
        x = self.first(x)
        for layer in self.layers:
            x = x + (checkpoint(layer, x, mask, use_reentrant=False) if self.checkpointed else layer(x, mask))
        return x


@cache
def mesh_of(shape, names=("dp", "ep")):
    return init_device_mesh("cpu", shape, mesh_dim_names=names and names[-len(shape) :])


def spread(model, shape, wrapper="ddp", **options):
    """What to call in the model's place."""
    if shape is None:
        return model
    parallel.shard(model, mesh_of(shape), **options)
    if wrapper == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if wrapper is not None:
        ignored, everyone = (
            set(parallel.expert_parameters(model)),
            mesh_of((dist.get_world_size(),), ("all",)),
        )
        if wrapper == "fsdp with experts":
            ignored = None
            for layer in model.layers:
                fully_shard(layer.experts, mesh=mesh_of(shape)["dp"])
        for module in (*model.layers, model):
            fully_shard(module, mesh=everyone, ignored_params=ignored)
    return model


def own(rows, cuts=None):
    """This rank's share. By default they are uneven."""
    if not dist.is_initialized():
        return rows
    cuts = cuts or {1: [], 2: [3], 4: [3, 4, 11]}[dist.get_world_size()]
    return rows.tensor_split(cuts)[dist.get_rank()]


def world():
    return dist.get_world_size() if dist.is_initialized() else 1


def whole(tensors):
    return {
        name: (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()
        for name, tensor in tensors.items()
    }


def assert_close(actual, expected, limit=1e-5):
    """Relative to each tensor's own norm, so that one of zeros must be met exactly."""
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        assert actual[name].shape == wanted.shape, name
        assert torch.dist(actual[name].double(), wanted.double()) <= limit * wanted.double().norm(), name
