"""Sparse Mixture-of-Experts layers that are fast and say where the tokens went."""

from importlib import import_module
from typing import TYPE_CHECKING

from turnout._version import __version__

if TYPE_CHECKING:
    from turnout import formats, model, parallel, plan, routers
    from turnout.balance.balancer import Balancer
    from turnout.balance.losses import balance_loss, z_loss
    from turnout.experiment import train_model
    from turnout.kernels.apply import apply_experts
    from turnout.kernels.backends import choose_backend
    from turnout.layer.moe import MoE
    from turnout.loading import load, load_tokenizer
    from turnout.observe.replay import replay
    from turnout.observe.routes import Routes
    from turnout.observe.watching import watch
    from turnout.optim.groups import muon_parameter_groups
    from turnout.optim.muon import Muon
    from turnout.record.conventions import convert_coefficient
    from turnout.record.record import Record
    from turnout.routing.routing import Routing
    from turnout.surgery.quantize import quantize

# Names load on first use, so that `turnout --help` does not wait for torch.
_HOMES = {
    "Balancer": "balance.balancer",
    "MoE": "layer.moe",
    "Muon": "optim.muon",
    "Record": "record.record",
    "Routes": "observe.routes",
    "Routing": "routing.routing",
    "apply_experts": "kernels.apply",
    "balance_loss": "balance.losses",
    "choose_backend": "kernels.backends",
    "convert_coefficient": "record.conventions",
    "load": "loading",
    "load_tokenizer": "loading",
    "muon_parameter_groups": "optim.groups",
    "quantize": "surgery.quantize",
    "replay": "observe.replay",
    "train_model": "experiment",
    "watch": "observe.watching",
    "z_loss": "balance.losses",
}

__all__ = [
    "Balancer",
    "MoE",
    "Muon",
    "Record",
    "Routes",
    "Routing",
    "__version__",
    "apply_experts",
    "balance_loss",
    "choose_backend",
    "convert_coefficient",
    "formats",
    "load",
    "load_tokenizer",
    "model",
    "muon_parameter_groups",
    "parallel",
    "plan",
    "quantize",
    "replay",
    "routers",
    "train_model",
    "watch",
    "z_loss",
]


def __getattr__(name: str) -> object:
    if name in ("formats", "hf", "model", "parallel", "plan", "routers"):
        return import_module(f"turnout.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'turnout' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"turnout.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
