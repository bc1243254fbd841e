"""`shard` and `place`: sharding a model's experts over ranks, and moving them."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import get_args

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from turnout._torch_internals import hide_from_ddp
from turnout.layer.moe import MoE
from turnout.observe.layers import find_layers
from turnout.parallel.bank import ShardedBank
from turnout.parallel.dispatcher import AllToAllDispatcher
from turnout.parallel.exchange import ExchangeFormat
from turnout.parallel.layout import Layout
from turnout.parallel.ranks import Ranks
from turnout.record.placement import check_divides


def shard(model: nn.Module, mesh: DeviceMesh, *, exchange_format: ExchangeFormat | None = None) -> None:
    """Spread the routed experts of every `MoE` in `model` over the ranks, in place.

    Their weights become DTensors, and their gradients the mean over all the mesh's ranks. Then wrap the
    model in DDP or FSDP2 over all those ranks, which does the same for the other parameters, and only
    then make the optimiser. Every rank must run each layer, forward and backward, even with no tokens.

    Args:
        mesh: with two dimensions, the experts are spread along the one named "ep" or "expert", or else
            the last, and repeated along the other.
        exchange_format: "mxfp8" quantises the tokens and their gradients in the all-to-all, both ways.
    """
    if exchange_format not in (None, *get_args(ExchangeFormat)):
        raise ValueError(f"unknown exchange_format {exchange_format!r}: choose 'mxfp8' or None")
    spread, replicas = _dimensions(mesh)
    layers = _layers_to_shard(model, spread.size())
    if mesh.size() < dist.get_world_size():
        warnings.warn(
            f"the mesh has {mesh.size()} of {dist.get_world_size()} ranks, and the experts' gradients are "
            "averaged over those alone: for data parallelism, pass the whole two-dimensional mesh",
            stacklevel=2,
        )
    for number, moe in enumerate(layers):
        layout = Layout(spread, replicas, moe.num_experts)
        ShardedBank.convert(moe.experts, layout)
        if layout.size > 1:
            moe._dispatcher = AllToAllDispatcher(layout, number, exchange_format)
    experts = set(expert_parameters(model))
    names = [name for name, weight in model.named_parameters(remove_duplicate=False) if weight in experts]
    hide_from_ddp(model, names)


def expert_parameters(model: nn.Module) -> list[nn.Parameter]:
    """List the sharded experts' parameters. A fused or foreach optimiser needs them in a separate group."""
    return list(layouts(model))


def layouts(model: nn.Module) -> dict[nn.Parameter, Layout]:
    banks = (module for module in model.modules() if isinstance(module, ShardedBank))
    return {parameter: bank.layout for bank in banks for parameter in bank.parameters()}


def reshard(model: nn.Module) -> None:
    """Reshard FSDP's parameters. After a forward pass with no backward, they may still be all-gathered."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


@torch.no_grad()
def place(
    model: nn.Module, placement: Mapping[str, Sequence[int]], optimizer: torch.optim.Optimizer | None = None
) -> None:
    """Move experts between the ranks, with their gradients. All ranks call it, between two steps.

    The experts keep their indices, and the model's outputs do not change.

    Args:
        placement: by the layer's name, the rank of each expert, as `plan_placement` gives it.
        optimizer: its state moves too. Always pass one that has taken a step.
    """
    banks = {
        layer.name: bank
        for layer in find_layers(model)
        if isinstance(bank := getattr(layer.module, "experts", None), ShardedBank)
    }
    if not banks:
        raise ValueError("this model is not sharded: call turnout.parallel.shard first")
    reshard(model)
    wanted = {name: [int(rank) for rank in ranks] for name, ranks in sorted(placement.items())}
    if any(other != wanted for other in _gathered(wanted, next(iter(banks.values())).layout)):
        raise ValueError("the ranks were given different placements: plan from a record of all ranks")
    for name, ranks in wanted.items():
        if name not in banks:
            raise ValueError(f"the model has no sharded layer {name!r}: it has {', '.join(banks)}")
        if Counter(ranks) != Counter((layout := banks[name].layout).in_order):
            raise ValueError(
                f"layer {name!r} needs {layout.per_rank} experts on each of ranks 0 to {layout.size - 1}, "
                f"but the placement has {dict(sorted(Counter(ranks).items()))}"
            )
    for name, ranks in wanted.items():
        layout = banks[name].layout
        for parameter in banks[name].parameters():
            state = optimizer.state.get(parameter, {}) if optimizer else {}
            for stacked in (parameter, parameter.grad, *state.values()):
                if isinstance(stacked, DTensor) and stacked.shape[:1] == parameter.shape[:1]:
                    stacked.copy_(layout.moved(stacked, layout.expert_ranks, ranks))
        layout.assign(ranks)


def _gathered(value: object, layout: Layout) -> list[object]:
    values, replicas = Ranks(layout.group).gather(value), layout.replicas
    return values if replicas is None else list(chain(*Ranks(replicas.get_group()).gather(values)))


def _dimensions(mesh: DeviceMesh) -> tuple[DeviceMesh, DeviceMesh | None]:
    """Split `mesh` into the expert-parallel dimension and, if there is one, the data-parallel replicas."""
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"expected a DeviceMesh, as init_device_mesh gives it, got {type(mesh).__name__}")
    if mesh.ndim > 2:
        raise ValueError(f"the mesh must have one dimension or two, got the shape {list(mesh.shape)}")
    if mesh.ndim == 1:
        return mesh, None
    if names := mesh.mesh_dim_names:
        order = names if names[0] in ("ep", "expert", "experts") else names[::-1]
        spread, replicas = (mesh[name] for name in order)
    else:
        spread, replicas = (DeviceMesh.from_group(mesh.get_group(dim), mesh.device_type) for dim in (1, 0))
    return spread, replicas if replicas.size() > 1 else None


def _layers_to_shard(model: nn.Module, ranks: int) -> list[MoE]:
    if any(isinstance(module, nn.parallel.DistributedDataParallel) for module in model.modules()):
        raise ValueError("shard the model first, and then wrap it in DistributedDataParallel")
    layers = []
    for layer in find_layers(model):
        if not isinstance(moe := layer.module, MoE):
            raise ValueError(f"shard spreads only turnout.MoE layers, not transformers' {layer.name!r}")
        if isinstance(moe.experts.w_in, DTensor):
            raise ValueError(f"layer {layer.name!r} is sharded already: call shard once, before fully_shard")
        check_divides(moe.num_experts, ranks)
        layers.append(moe)
    uses = Counter(parameter for moe in layers for parameter in moe.experts.parameters())
    if max(uses.values()) > 1:
        raise ValueError("layers that share their experts' weights cannot be sharded")
    return layers
