"""Expert-specialised fine-tuning (ESFT, arXiv:2407.01906): train only the experts that the data uses most."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor, nn

from turnout.hf.lora import active_adapters, is_lora_layer, update_of
from turnout.observe.layers import find_layers


def most_used(gates: Float[Tensor, " num_experts"], share: float) -> list[int]:
    """Choose the fewest experts that together have this share of the gate weight, as ESFT-Gate does."""
    weights, experts = gates.double().sort(descending=True, stable=True)
    return sorted(experts[weights.cumsum(0) - weights < share * weights.sum()].tolist())


@torch.no_grad()
def freeze_others(model: nn.Module, chosen: Sequence[Sequence[int]]) -> None:
    """Zero both factors of every other expert. Each one's gradient is then zero too, so they stay so."""
    for layer, experts in zip(find_layers(model), chosen, strict=True):
        others = sorted(set(range(layer.num_experts)) - set(experts))
        for wrapper in filter(is_lora_layer, layer.module.get_submodule("experts").modules()):
            a, b, _ = update_of(wrapper, *active_adapters(wrapper))
            a[others], b[others] = 0, 0
