"""Finding a model's MoE layers."""

from dataclasses import dataclass

from torch import nn

from turnout.layer.moe import MoE
from turnout.layer.tap import Tap


@dataclass(frozen=True, eq=False)
class WatchedLayer:
    name: str
    rule: str
    num_experts: int
    top_k: int
    tap: Tap


def find_layers(model: nn.Module) -> list[WatchedLayer]:
    """In the model's order, under the names they have without `torch.compile` or DDP around them."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    layers = [
        WatchedLayer(_plain_name(name), module.router.rule, module.num_experts, module.top_k, module._tap)
        for name, module in unwrapped(model).named_modules()
        if isinstance(module, MoE)
    ]
    if not layers:
        raise ValueError(f"{type(model).__name__} holds no turnout.MoE layer")
    return layers


def unwrapped(model: nn.Module) -> nn.Module:
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(inner) if (inner := model._modules.get("_orig_mod")) is not None else model


def _plain_name(name: str) -> str:
    wrappers = ("_orig_mod", "_checkpoint_wrapped_module")
    return ".".join(part for part in name.split(".") if part not in wrappers) or "moe"
