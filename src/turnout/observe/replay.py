"""`replay`: run a model on routes that were recorded earlier."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn

from turnout._torch_internals import side_effects_in_checkpoints
from turnout.layer.script import Route
from turnout.observe.layers import WatchedLayer, find_layers
from turnout.observe.routes import Routes
from turnout.routing.routing import NO_EXPERT


@contextmanager
def replay(model: nn.Module, routes: Routes) -> Iterator[None]:
    """During the block, every MoE layer in `model` takes its experts from `routes`.

    The gates come from the present weights, so the routers still get gradient (Ma et al. 2025,
    arXiv:2510.11370). Each pass must be over the tokens that the routes describe. With activation
    checkpointing, call backward inside the block: after it, backward raises.
    """
    if not isinstance(routes, Routes):
        raise TypeError(f"expected turnout.Routes, as from seen.routes(), got {type(routes).__name__}")
    layers = find_layers(model)
    if unknown := [name for name in routes.experts if name not in {layer.name for layer in layers}]:
        first = layers[0].name
        raise ValueError(f"the routes name the layer {unknown[0]!r}, but this model's first is {first!r}")
    with ExitStack() as stack:
        stack.enter_context(side_effects_in_checkpoints())
        for layer in layers:
            if (experts := routes.experts.get(layer.name)) is not None:
                _check(layer, experts)
            layer.follow(Route(layer.name, experts, routes.dropped.get(layer.name)), stack)
        yield


def _check(layer: WatchedLayer, experts: Tensor) -> None:
    slots = layer.top_k if getattr(layer.router, "is_causal", True) else layer.num_experts
    where, width = f"layer {layer.name!r}", experts.shape[-1]
    if width not in (layer.top_k, slots):
        raise ValueError(f"{where} has {slots} slots for each token, but its routes have {width}")
    if experts.numel() and (most := int(experts.max())) >= layer.num_experts:
        raise ValueError(f"{where} has {layer.num_experts} experts, but its routes name number {most}")
    ordered = experts.sort().values
    if ((ordered.diff() == 0) & (ordered[..., 1:] != NO_EXPERT)).any():
        raise ValueError(f"a token's route in {where} names an expert twice: mark padding with -1")
