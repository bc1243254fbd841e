"""Which of a model's weights can be quantised, and doing so in place."""

from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor, nn

from turnout.formats import quantized
from turnout.formats.fp8 import BLOCK
from turnout.formats.layouts import Activations, WeightFormat, activations_for, check_activations, packer_of
from turnout.formats.quantized import QuantizedTensor
from turnout.layer.experts import ExpertBank
from turnout.model.running import use_kernels
from turnout.model.tensors import put, saved_tensors
from turnout.surgery.experts import expert_layers

Model = TypeVar("Model", bound=nn.Module)


@dataclass(frozen=True, eq=False)
class DenseWeight:
    """A matrix that every token may use. It has several names if it is tied."""

    names: list[str]
    tensor: Tensor

    @property
    def owners(self) -> list[str]:
        return [name.rpartition(".")[0] for name in self.names]


def dense_weights(model: nn.Module) -> list[DenseWeight]:
    """Of projections, embeddings and shared experts. Routers, and gates of a few outputs, stay wide."""
    layers = expert_layers(model)
    excluded = {
        part for layer in layers for own in (layer.router, layer.bank.module) for part in own.modules()
    }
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
    """Round a model's weights to the nearest values of a format. It changes the model, and returns it.

    `turnout compress` rounds better, from calibration text, and saves the result. Routers, biases and
    norms stay as they are. Gradients pass through the quantised weights, which are frozen.

    Args:
        experts: "int8", "int4" or "mxfp8", for the routed experts.
        dense: the same for `nn.Linear`, `nn.Embedding` and shared experts. None leaves them unquantised.
        activations: with "int8" the CPU kernel also rounds the tokens that meet int8 and int4 weights, and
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
        changes += [(one.names, quantized.quantize(one.tensor, dense)) for one in dense_weights(model)]
    for names, tensor in changes:  # only now, so that a failure leaves the model whole
        put(model, names, tensor)
    set_activations(model, activations)
    return use_kernels(unsavable_by_transformers(model))


def set_activations(model: nn.Module, activations: Activations) -> None:
    """Choose whether the model's integer weights run on exact or on int8 activations."""
    for names, tensor in saved_tensors(model):
        if isinstance(tensor, QuantizedTensor):
            put(model, names, tensor.with_activations(activations_for(tensor.format, activations)))


def unsavable_by_transformers(model: Model) -> Model:
    """It would fail halfway, or write a folder that nothing can load."""
    if hasattr(model, "save_pretrained") and not hasattr(model, "peft_config"):
        vars(model)["save_pretrained"] = _refuse_to_save
    return model


def _refuse_to_save(*_: object, **__: object) -> None:
    raise ValueError(
        "transformers cannot save a quantised or unevenly pruned model: `turnout compress` writes those"
    )
