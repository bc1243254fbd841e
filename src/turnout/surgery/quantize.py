"""Find the weights of a model that can be quantised, and quantise them in place."""

from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor, nn

from turnout.formats import quantized
from turnout.formats.fp8 import BLOCK
from turnout.formats.layouts import Activations, WeightFormat, activations_for, check_activations, packer_of
from turnout.formats.quantized import QuantizedTensor
from turnout.layer.experts import ExpertBank
from turnout.model.running import use_kernels
from turnout.model.tensors import put, saved_tensors
from turnout.surgery.experts import expert_layers, packed_parts

Model = TypeVar("Model", bound=nn.Module)


@dataclass(frozen=True, eq=False)
class DenseWeight:
    """A weight matrix outside the routed experts. It has several names if it is tied."""

    names: list[str]
    tensor: Tensor

    @property
    def owners(self) -> list[str]:
        return [name.rpartition(".")[0] for name in self.names]


def dense_weights(model: nn.Module) -> list[DenseWeight]:
    """List the weights of projections, embeddings and shared experts. Routers and small gates are skipped."""
    routed = [module for layer in expert_layers(model) for module in (layer.router, layer.bank.module)]
    excluded = {part for module in routed for part in module.modules()}
    weights = []
    for names, tensor in saved_tensors(model):
        weight = DenseWeight(names, tensor)
        owners = [model.get_submodule(name) for name in weight.owners]
        is_matrix = names[0].endswith(("weight", "w_in", "w_out")) and tensor.dim() > 1
        is_dense = all(isinstance(owner, nn.Linear | nn.Embedding | ExpertBank) for owner in owners)
        if is_matrix and is_dense and min(tensor.shape[-2:]) >= BLOCK // 2 and excluded.isdisjoint(owners):
            weights.append(weight)
    return weights


def quantize(
    model: Model,
    *,
    experts: WeightFormat = "int4",
    dense: WeightFormat | None = None,
    activations: Activations = "exact",
) -> Model:
    """Quantise a model's weights in place by round-to-nearest, and return the model.

    `turnout compress` is more accurate (GPTQ on calibration text) and saves the result. Routers, biases and
    norms stay as they are. Gradients pass through the quantised weights, which are frozen.

    Args:
        experts: "int8", "int4" or "mxfp8", for the routed experts.
        dense: the same for `nn.Linear`, `nn.Embedding` and shared experts. None leaves them unquantised.
        activations: with "int8" the CPU kernel also quantises the inputs of int8 and int4 weights, and
            multiplies integers (W8A8, W4A8).
    """
    formats = [experts, dense or experts]
    for format in formats:
        packer_of(format)
    check_activations(activations, formats)
    changes: list[tuple[list[str], Tensor]] = []
    for layer in expert_layers(model):
        bank = layer.bank
        for name, matrices in zip(bank.names, (bank.w_in, bank.w_out), strict=False):
            path = f"{layer.name}.experts.{name}".removeprefix(".")
            changes.append(([path], bank.turned(quantized.quantize(matrices, experts))))
    if dense:
        for weight in dense_weights(model):
            changes.append((weight.names, quantized.quantize(weight.tensor, dense)))
    for names, tensor in changes:  # only now, so that a failure leaves the model whole
        put(model, names, tensor)
    set_activations(model, activations)
    return use_kernels(unsavable_by_transformers(model))


def set_activations(model: nn.Module, activations: Activations) -> None:
    """Set whether the model's integer weights are multiplied with unquantised or with int8 activations."""
    for names, tensor in saved_tensors(model):
        if parts := packed_parts(tensor):
            # Parts that are stored apart, such as gate and up, read the same tokens.
            is_allowed = all(activations_for(part.format, activations) == activations for part in parts)
            changed = [part.with_activations(activations if is_allowed else "exact") for part in parts]
            put(model, names, _with_parts(tensor, changed))


def _with_parts(weights: Any, parts: list[QuantizedTensor]) -> Tensor:
    if isinstance(weights, QuantizedTensor):
        return parts[0]
    names, description = weights.__tensor_flatten__()
    return weights.__tensor_unflatten__(dict(zip(names, parts, strict=True)), description)


def unsavable_by_transformers(model: Model) -> Model:
    """Make `save_pretrained` raise: it would fail halfway, or write a folder that nothing can load."""
    if hasattr(model, "save_pretrained") and not hasattr(model, "peft_config"):
        vars(model)["save_pretrained"] = _refuse_to_save
    return model


def _refuse_to_save(*_: object, **__: object) -> None:
    raise ValueError(
        "transformers cannot save a quantised or unevenly pruned model: `turnout compress` writes those"
    )
