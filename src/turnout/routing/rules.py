"""The table that maps router names to router classes."""

from collections.abc import Callable

from torch import nn

from turnout._plugins import is_plugin, plugin_class
from turnout.routing.expert_choice import ExpertChoiceRouter
from turnout.routing.gshard import GShardRouter
from turnout.routing.noisy_top_k import NoisyTopKRouter
from turnout.routing.router import Router, TopKRouter
from turnout.routing.sigmoid import SigmoidRouter
from turnout.routing.switch import SwitchRouter

ROUTERS: dict[str, type[Router]] = {
    "top_k": TopKRouter,
    "switch": SwitchRouter,
    "gshard": GShardRouter,
    "noisy_top_k": NoisyTopKRouter,
    "sigmoid": SigmoidRouter,
    "expert_choice": ExpertChoiceRouter,
}


def router_named(name: str) -> Callable[..., nn.Module]:
    if is_plugin(name):
        return plugin_class(name)
    if name not in ROUTERS:
        raise ValueError(f"unknown router {name!r}: choose from {', '.join(ROUTERS)}, or name a module:Class")
    return ROUTERS[name]
