"""The routers, which choose each token's experts. Pass a name or an instance to `MoE(router=...)`."""

from turnout.routing.expert_choice import ExpertChoiceRouter
from turnout.routing.gshard import GShardRouter
from turnout.routing.noisy_top_k import NoisyTopKRouter
from turnout.routing.router import Router, TopKRouter
from turnout.routing.sigmoid import SigmoidRouter
from turnout.routing.switch import SwitchRouter

__all__ = [
    "ExpertChoiceRouter",
    "GShardRouter",
    "NoisyTopKRouter",
    "Router",
    "SigmoidRouter",
    "SwitchRouter",
    "TopKRouter",
]
