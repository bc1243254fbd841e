"""`Ranks`: collectives over the processes of a job, which also work in one process alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from turnout._torch_internals import collective_device
from turnout.record.record import Record

T = TypeVar("T")


class Ranks:
    def __init__(self, group: "dist.ProcessGroup | None" = None) -> None:
        """Wrap `group`, by default all the processes that have joined `torch.distributed`."""
        self.group, self._is_joined = group, dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank(group) if self._is_joined else 0
        self.size = dist.get_world_size(group) if self._is_joined else 1

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def device(self) -> torch.device:
        """The device on which the group's collectives take their tensors."""
        return collective_device(self.group) if self._is_joined else torch.device("cpu")

    def share(self, batch: Tensor) -> Tensor:
        """This rank's rows of a batch that all ranks hold. It may have none."""
        return batch.tensor_split(self.size)[self.rank]

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size == 1:
            return tensor
        total = tensor.to(self.device, copy=True)
        dist.all_reduce(total, group=self.group)
        return total.to(tensor.device)

    def any(self, flag: bool) -> bool:
        return bool(self.sum(torch.tensor(int(flag), device="cpu")))

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    @contextmanager
    def together(self) -> Iterator[None]:
        """Wait for all ranks after the block, which must run no collective. If one failed, all raise."""
        try:
            yield
        except Exception as error:
            self.gather(str(error) or type(error).__name__)
            raise
        for rank, failure in enumerate(self.gather("")):
            if failure:
                raise ChildProcessError(f"on rank {rank}: {failure}")


def pool(record: Record, *, process_group: "dist.ProcessGroup | None" = None) -> Record:
    """Sum all ranks' `seen.record()`. Each must call it. A `Balancer`'s records are pooled already."""
    first, *others = Ranks(process_group).gather(record)
    return sum(others, first)
