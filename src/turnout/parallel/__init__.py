"""Expert parallelism on `torch.distributed`."""

from turnout.parallel.checkpoint import load, save
from turnout.parallel.clipping import clip_grad_norm_
from turnout.parallel.initialization import initialize
from turnout.parallel.ranks import pool
from turnout.parallel.sharding import expert_parameters, place, shard
from turnout.record.placement import plan_placement

__all__ = [
    "clip_grad_norm_",
    "expert_parameters",
    "initialize",
    "load",
    "place",
    "plan_placement",
    "pool",
    "save",
    "shard",
]
