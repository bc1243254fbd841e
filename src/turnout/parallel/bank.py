"""A layer's stacked expert weights, sharded over the ranks as DTensors."""

import warnings
import weakref
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from turnout._torch_internals import is_managed_by_fsdp
from turnout.layer.experts import ExpertBank
from turnout.parallel.layout import Layout


class ShardedBank(ExpertBank):
    """An `ExpertBank` that runs only this rank's experts, by local index.

    Its state dict covers all the experts, as DTensors ordered by global expert index.
    """

    layout: Layout
    _replaced: "weakref.ref[nn.Parameter] | None"  # the unsharded weights, until the first pass

    @classmethod
    def convert(cls, bank: ExpertBank, layout: Layout) -> None:
        """Shard `bank` in place. As in DDP, every rank starts from the first rank's weights."""
        replaced = weakref.ref(bank.w_in)
        for module in bank.modules():
            for name, whole in list(module.named_parameters(recurse=False)):
                spread = distribute_tensor(whole.detach(), layout.mesh, [Shard(0)])
                if layout.replicas is not None and not whole.is_meta:
                    dist.broadcast(spread.to_local(), group=layout.replicas.get_group(), group_src=0)
                module.register_parameter(name, nn.Parameter(spread, whole.requires_grad))
        bank.__class__ = cls  # in place, so that its hooks and those who hold it stay as they are
        assert isinstance(bank, ShardedBank)
        bank.layout, bank._replaced = layout, replaced
        bank.register_state_dict_post_hook(_put_in_order)
        bank.register_load_state_dict_pre_hook(_take_local_experts)

    def operands(self) -> list[Any]:
        if self._replaced is not None and self._replaced() is not None:
            warnings.warn(
                "something still holds the experts' weights from before shard(). If it is the optimiser, "
                "they will not train: make it after sharding",
                stacklevel=1,
            )
        self._replaced = None
        return [None if weight is None else self._local(weight) for weight in super().operands()]

    def _local(self, weight: Tensor) -> Tensor:
        local = cast(DTensor, weight).to_local()
        replicas = self.layout.replicas
        if replicas is None or is_managed_by_fsdp(self):  # then FSDP averages
            return local
        return _AveragedGradient.apply(local, replicas.get_group())

    @torch.no_grad()
    def _draw(self, stacked: Tensor, bound: float) -> None:
        """Initialise the local experts. Each rank samples all in turn, to match an unsharded CPU model."""
        if stacked.is_meta:
            return
        local = cast(DTensor, stacked).to_local()
        if local.shape != (self.layout.per_rank, *stacked.shape[1:]):
            raise RuntimeError("initialise the experts before fully_shard shards them further")
        rows = dict(zip(self.layout.local_experts, local, strict=True))
        drawn = torch.empty_like(local[0], device="cpu")
        for expert in range(len(stacked)):
            drawn.uniform_(-bound, bound)
            if expert in rows:
                rows[expert].copy_(drawn)


class _AveragedGradient(torch.autograd.Function):
    """Averages a gradient over replicas. A hook would be lost if `to_empty` or loading replaced a weight."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        mean = gradient.contiguous() / ctx.group.size()
        dist.all_reduce(mean, group=ctx.group)
        return mean, None


def _put_in_order(bank: ShardedBank, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    layout = bank.layout
    for name, _parameter in bank.named_parameters():
        state[prefix + name] = layout.moved(state[prefix + name], layout.expert_ranks, layout.in_order)


def _take_local_experts(bank: ShardedBank, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """A load_state_dict hook: move each expert to its rank. Wrong shapes are left for torch to report."""
    layout = bank.layout
    for name, parameter in bank.named_parameters():
        if (given := state.get(prefix + name)) is None or given.shape != parameter.shape:
            continue
        if not isinstance(given, DTensor):
            like = cast(DTensor, parameter)
            given = distribute_tensor(given.detach(), like.device_mesh, like.placements, src_data_rank=None)
        state[prefix + name] = layout.moved(given, layout.in_order, layout.expert_ranks)
