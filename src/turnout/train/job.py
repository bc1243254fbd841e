"""`Job`: the training processes (torchrun's, or just this one), and how experts are sharded over them."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from turnout._sizes import check_sizes
from turnout.parallel import place, plan_placement, shard
from turnout.parallel.ranks import Ranks
from turnout.record.placement import check_divides
from turnout.record.record import Record
from turnout.saved.devices import resolve_device
from turnout.train.config import RunConfig

# gloo's threads abort the process if they free a collective while Python exits. A barrier holds on to those
# that are still in their hands, so keeping it leaves that to the main thread.
_LAST_COLLECTIVES: list[Any] = []


@dataclass(frozen=True)
class Spread:
    """The expert-parallel layout. It is not among a run's settings, so that a run resumes on any layout."""

    ranks: int = 1
    placed_by: Record | None = None

    def checked(self, config: RunConfig) -> Self:
        processes = _processes()
        check_sizes(**{"--expert-parallel": self.ranks})
        if self.ranks == 1:
            if self.placed_by is not None:
                raise ValueError("--placement needs --expert-parallel of 2 or more")
            if config.training.exchange_format != "none":
                warnings.warn("exchange_format has no effect without --expert-parallel", stacklevel=2)
            return self
        decoder = config.decoder("--expert-parallel is for Turnout's own models, not for transformers models")
        if not decoder.moe_layers:
            raise ValueError("--expert-parallel needs MoE layers, and this model is dense")
        check_divides(decoder.num_experts, self.ranks)
        if processes % self.ranks:
            raise ValueError(
                f"--expert-parallel {self.ranks} needs a multiple of {self.ranks} processes, and this job "
                f"has {processes}: start it as `torchrun --nproc-per-node {self.ranks} -m turnout train ...`"
            )
        return self


def _processes() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


@dataclass(frozen=True)
class Job:
    ranks: Ranks
    device: torch.device
    spread: Spread
    mesh: DeviceMesh | None = None

    def spread_experts(self, model: nn.Module, config: RunConfig) -> nn.Module:
        if self.mesh is not None:
            name = config.training.exchange_format
            shard(model, self.mesh, exchange_format=None if name == "none" else name)
        return model

    def place_experts(self, model: nn.Module) -> None:
        if self.spread.placed_by is not None:
            place(model, plan_placement(self.spread.placed_by, self.spread.ranks))


@contextmanager
def joined(device_name: str, spread: Spread) -> Iterator[Job]:
    processes, device = _processes(), resolve_device(device_name)
    if processes == 1:
        yield Job(Ranks(), device, spread)
        return
    if device.type != "cpu":
        if device.index is not None:
            raise ValueError(f"each rank picks its own device: pass --device {device.type} with no index")
        device = resolve_device(f"{device.type}:{os.environ.get('LOCAL_RANK', '0')}")
        torch.accelerator.set_device_index(device)
    dist.init_process_group(dist.get_default_backend_for_device(device))
    try:
        shape, names = (processes // spread.ranks, spread.ranks), ("data", "expert")
        mesh = init_device_mesh(device.type, shape, mesh_dim_names=names) if spread.ranks > 1 else None
        yield Job(Ranks(), device, spread, mesh)
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo" not in str(error):  # gloo has no error class
            raise
        raise ConnectionError(
            f"rank {dist.get_rank()} lost contact with another: once the cause is fixed, --resume continues "
            f"from the last checkpoint. The transport said: {error}"
        ) from error
    _LAST_COLLECTIVES[:] = [dist.barrier(async_op=True)]
    _LAST_COLLECTIVES[0].wait()
    dist.destroy_process_group()  # not after an error, when it could wait for ranks that are gone
