"""Finding a model's MoE layers: Turnout's own, and through an adapter those of another library."""

import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any, Protocol

from torch import nn

from turnout._torch_internals import COMPILED_MODULE, WRAPPER_ATTRIBUTES
from turnout.layer.moe import MoE
from turnout.layer.script import Route
from turnout.layer.tap import Tap
from turnout.routing.routing import Routing

# By library: the module whose `find_layers(model)` knows its layers. It loads once that library has.
_ADAPTERS = {"transformers": "turnout.hf.layers"}
_WRAPPERS = (*WRAPPER_ATTRIBUTES, "base_model.model")  # the last is PEFT's


class Hooks(Protocol):
    def attach(self, stack: ExitStack) -> None:
        """Register hooks on the model, which are removed when `stack` closes."""


@dataclass(frozen=True, eq=False)
class WatchedLayer:
    """One MoE layer, of Turnout's or another library's, as `watch` and `replay` see it.

    For another library, `hooks` log raw values to `tap`, and `read` converts each entry to a `Routing`.
    With `hooks_bring_mask` they also push a `ModelCall` before each pass.
    """

    name: str
    rule: str
    num_experts: int
    top_k: int
    module: nn.Module
    router: nn.Module
    tap: Tap
    follow: Callable[[Route, ExitStack], None]  # makes the layer take a route until the stack unwinds
    read: Callable[[Any], Routing] | None = None
    hooks: tuple[Hooks, ...] = ()
    hooks_bring_mask: bool = False
    bias_place: tuple[nn.Module, str] | None = None  # the owner and name of the aux-loss-free balancing bias

    @property
    def expert_ranks(self) -> list[int] | None:
        return self.module._dispatcher.expert_ranks if isinstance(self.module, MoE) else None


def find_layers(model: nn.Module, *, allow_dense: bool = False) -> list[WatchedLayer]:
    """List the MoE layers in order, named as they are without `torch.compile`, DDP or PEFT around them."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    if not (layers := _layers(model := unwrapped(model))) and not allow_dense:
        raise ValueError(f"{type(model).__name__} holds no MoE layer, of Turnout's or of transformers'")
    return layers


def has_moe_layers(model: nn.Module) -> bool:
    return bool(_layers(unwrapped(model)))


def _layers(model: nn.Module) -> list[WatchedLayer]:
    modules = dict(model.named_modules())
    found = {name: _turnout_layer(name, moe) for name, moe in modules.items() if isinstance(moe, MoE)}
    for library, adapter in _ADAPTERS.items():
        bases = (base for cls in set(map(type, modules.values())) for base in cls.__mro__)
        if library in sys.modules and any(base.__module__.startswith(f"{library}.") for base in bases):
            found |= {layer.name: layer for layer in import_module(adapter).find_layers(model)}
    return [replace(found[name], name=without_wrappers(name) or "moe") for name in modules if name in found]


def _turnout_layer(name: str, moe: MoE) -> WatchedLayer:
    router, follow = moe.router, partial(_follow, moe)
    bias_place = None if getattr(router, "selection_bias", None) is None else (router, "selection_bias")
    return WatchedLayer(
        name, moe.rule, moe.num_experts, moe.top_k, moe, router, moe._tap, follow, bias_place=bias_place
    )


def _follow(moe: MoE, route: Route, stack: ExitStack) -> None:
    if "experts" not in inspect.signature(moe.router.forward).parameters:
        raise TypeError(
            f"{type(moe.router).__name__} cannot be replayed: derive it from turnout.routers.Router, "
            "or let its forward take the `experts` to use as a third argument"
        )
    moe._script.open(route)
    stack.callback(moe._script.close)


def unwrapped(model: nn.Module) -> nn.Module:
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    inner = dict(model.named_children()).get(COMPILED_MODULE)
    return model if inner is None else unwrapped(inner)


def without_wrappers(name: str) -> str:
    path = f".{name}."
    for wrapper in _WRAPPERS:
        path = path.replace(f".{wrapper}.", ".")
    return path.strip(".")
