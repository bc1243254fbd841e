"""Which of a model's parameters Muon trains, and which AdamW."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from turnout.kernels.activations import ACTIVATIONS
from turnout.layer.experts import ExpertBank
from turnout.layer.polynorm import PolyNorm
from turnout.model.block import DenseFFN
from turnout.model.convolution import ShortConvolution
from turnout.model.residual import HyperConnection
from turnout.observe.layers import find_layers, has_moe_layers

# Their weights have several axes, but are no linear maps between two hidden states.
_NO_LINEAR_MAPS = (nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d, ShortConvolution, PolyNorm, HyperConnection)


def muon_parameter_groups(model: nn.Module, *, exclude: Iterable[Tensor] = ()) -> list[dict[str, Any]]:
    """Split the trainable parameters of a model, Turnout's or any other, into groups for `turnout.Muon`.

    Muon gets the hidden matrices, the stacked experts among them. AdamW gets embeddings, the output head,
    routers, convolutions and all that is in `exclude`, and without weight decay the norms and biases.
    The head is any `nn.Linear` with as many outputs as an embedding has rows, if it is the last such layer.
    """
    for_adamw, gated = {*exclude, *_other_than_hidden_matrices(model)}, set(_gate_and_up_weights(model))
    groups: dict[tuple[tuple[str, Any], ...], list[Tensor]] = defaultdict(list)
    for name, parameter in model.named_parameters():
        options: dict[str, Any] = {"use_muon": True, "row_blocks": 1 + (parameter in gated)}
        if parameter.dim() < 2 or name.endswith(("bias", "b_in", "b_out")) or ".polynorm." in name:
            options = {"use_muon": False, "weight_decay": 0.0}
        elif parameter in for_adamw or 1 in parameter.shape[-2:]:
            options = {"use_muon": False}
        if parameter.requires_grad:
            groups[tuple(options.items())].append(parameter)
    return [{"params": parameters, **dict(options)} for options, parameters in groups.items()]


def _other_than_hidden_matrices(model: nn.Module) -> Iterable[Tensor]:
    modules = list(model.modules())
    vocabularies = {module.num_embeddings for module in modules if isinstance(module, nn.Embedding)}
    heads = [one for one in modules if isinstance(one, nn.Linear) and one.out_features in vocabularies]
    named_heads = [one for one in heads if one is getattr(model, "head", None)]
    routers = [layer.router for layer in find_layers(model)] if has_moe_layers(model) else []
    others = (module for module in modules if isinstance(module, _NO_LINEAR_MAPS))
    return (
        weight
        for module in (*(named_heads or heads[-1:]), *routers, *others)
        for weight in module.parameters()
    )


def _gate_and_up_weights(model: nn.Module) -> Iterable[Tensor]:
    """Find the weights that hold a gate projection above an up projection."""
    for module in model.modules():
        if isinstance(module, ExpertBank | DenseFFN):
            if (
                module.activation not in ACTIVATIONS or ACTIVATIONS[module.activation].gated
            ):  # PolyNorm is too
                yield module.w_in if isinstance(module, ExpertBank) else module.up.weight
        elif getattr(module, "is_concatenated", False) and module.has_gate and not module.is_transposed:
            yield module.get_parameter("gate_up_proj")  # transformers' experts
