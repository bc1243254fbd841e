"""`Layout`: which rank holds each of a layer's experts."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from jaxtyping import Int32, Int64
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from turnout.parallel.exchange import Traffic


class Layout:
    """Which experts each rank of `mesh` holds: equally many, in ascending order. `replicas` hold the same.

    The stacked weights list the experts rank by rank, which is numerical order until `place` moves them.
    """

    def __init__(self, mesh: DeviceMesh, replicas: DeviceMesh | None, num_experts: int) -> None:
        self.mesh, self.replicas, self.size = mesh, replicas, mesh.size()
        self.per_rank = num_experts // self.size
        self.in_order = [expert // self.per_rank for expert in range(num_experts)]
        self.assign(self.in_order)

    @property
    def group(self) -> dist.ProcessGroup:
        return self.mesh.get_group()

    @property
    def local_experts(self) -> list[int]:
        return _held_by(self.mesh.get_local_rank(), self.expert_ranks)

    def assign(self, expert_ranks: Sequence[int]) -> None:
        self.expert_ranks = list(expert_ranks)
        rows = torch.tensor(self.expert_ranks, device="cpu").argsort(stable=True).argsort()
        # An empty slot's -1 reads the last entry.
        homes = torch.tensor([*self.expert_ranks, self.size], device="cpu")
        numbers = torch.cat([rows % self.per_rank, rows.new_full([1], -1)]).int()
        self._homes, self._numbers = homes.to(self.mesh.device_type), numbers.to(self.mesh.device_type)

    def addresses(
        self, experts: Int64[Tensor, "tokens slots"]
    ) -> tuple[Int64[Tensor, "tokens slots"], Int32[Tensor, "tokens slots"]]:
        """Map expert indices to (rank, local index on that rank). An empty slot (-1) gets the rank `size`."""
        return self._homes[experts], self._numbers[experts]

    @torch.no_grad()
    def moved(self, stacked: Tensor, source: Sequence[int], target: Sequence[int]) -> Tensor:
        """Return a DTensor with its experts moved from the ranks `source` to `target`. A collective."""
        if list(source) == list(target):
            return stacked
        assert isinstance(stacked, DTensor)
        mesh, rank = stacked.device_mesh, self.mesh.get_local_rank()
        # FSDP may have sharded this rank's experts further.
        whole_experts = [*[Replicate()] * (mesh.ndim - 1), Shard(0)]
        local = stacked.redistribute(mesh, whole_experts).to_local()
        destinations = torch.tensor([target[i] for i in _held_by(rank, source)], device=local.device)
        origins = torch.tensor([source[i] for i in _held_by(rank, target)], device=local.device)
        sizes = (ranks.bincount(minlength=self.size).tolist() for ranks in (destinations, origins))
        outgoing = local[destinations.argsort(stable=True)].reshape(len(local), -1)
        incoming = Traffic(self.group, *sizes).send(outgoing)()
        local = incoming[origins.argsort(stable=True).argsort()].view(local.shape)
        return DTensor.from_local(local, mesh, whole_experts).redistribute(mesh, stacked.placements)


def _held_by(rank: int, expert_ranks: Sequence[int]) -> list[int]:
    return [expert for expert, home in enumerate(expert_ranks) if home == rank]
