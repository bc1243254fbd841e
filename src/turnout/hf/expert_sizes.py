"""Finds the experts that a plan counts in a transformers model, also where their routing cannot be read."""

import re
from typing import NamedTuple

from torch import nn

from turnout.hf.layers import check_not_quantized
from turnout.observe.layers import WatchedLayer

# By the class of an MoE block: the children that hold its routed experts.
_EXPERTS = {
    "DbrxFFN": ("experts",),
    "DogeCDMoE": ("down_embed", "up_embed"),
    "JetMoeMoA": ("input_linear", "output_linear"),
    "JetMoeMoE": ("input_linear", "output_linear"),
    "Llama4TextMoe": ("experts",),
    "NllbMoeSparseMLP": ("experts",),
}
_NLLB_TOP_K = 2  # its router is written for two, and has no attribute that says so
_OTHER_MODALITY = re.compile("vision|visual|audio|talker")


class ExpertSizes(NamedTuple):
    num_experts: int
    top_k: int
    d_token: int
    parameters: int


def text_layers(layers: list[WatchedLayer]) -> list[WatchedLayer]:
    """Leave out the MoE layers that only images or speech go through, unless the model has no others."""
    return [layer for layer in layers if not _OTHER_MODALITY.search(layer.name)] or layers


def unwatched_layers(model: nn.Module) -> list[ExpertSizes]:
    """List the sizes of the MoE layers that `watch` refuses. It is empty for every other family."""
    blocks = [module for module in model.modules() if type(module).__name__ in _EXPERTS]
    if blocks:
        check_not_quantized(model.config)
    return list(map(_sizes, blocks))


def _sizes(block: nn.Module) -> ExpertSizes:
    sizes = {name: value for part in block.modules() for name, value in vars(part).items()}
    router = next(child for name, child in block.named_children() if name.startswith("router"))
    experts = [block.get_submodule(name) for name in _EXPERTS[type(block).__name__]]
    return ExpertSizes(
        sizes["num_experts"],
        sizes.get("top_k", _NLLB_TOP_K),
        next(weight.shape[1] for weight in router.parameters() if weight.dim() == 2),
        sum(weight.numel() for part in experts for weight in part.parameters()),
    )
