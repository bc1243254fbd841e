"""The ranks over which a `Balancer` sums its statistics."""

from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Group:
    """A process group that its holder can copy and pickle. None stands for all ranks."""

    process_group: "dist.ProcessGroup | None"
    is_lost: bool = False  # it was a subgroup, which a pickle cannot hold

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[type["Group"], tuple[None, bool]]:
        is_subgroup = self.process_group is not None and self.process_group is not dist.group.WORLD
        return Group, (None, self.is_lost or is_subgroup)

    @property
    def size(self) -> int:
        if not (dist.is_available() and dist.is_initialized()):
            return 1
        if self.is_lost:
            raise RuntimeError("this Balancer lost its process_group when it was pickled: make a new one")
        return dist.get_world_size(self.process_group)

    def sum(self, vectors: list[Tensor]) -> list[Tensor]:
        """All-reduce the vectors, joined so that all layers need only one collective."""
        if self.size == 1:
            return vectors
        joined = torch.cat([vector.to(vectors[0].device) for vector in vectors])
        dist.all_reduce(joined, group=self.process_group)
        parts = joined.split([len(vector) for vector in vectors])
        return [part.to(vector.device) for part, vector in zip(parts, vectors, strict=True)]
