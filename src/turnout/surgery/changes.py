"""`Changes`: how a model differs from what its config builds. They rebuild it before its weights load."""

import torch
from pydantic import Field, PositiveInt
from torch import nn

from turnout._validation import Settings
from turnout.formats.layouts import WeightFormat
from turnout.formats.quantized import QuantizedTensor, unfilled
from turnout.model.tensors import put, saved_tensors
from turnout.observe.layers import has_moe_layers
from turnout.surgery.experts import ExpertLayer, expert_layers
from turnout.surgery.mixers import is_removed, mixer_layers


class ExpertShape(Settings):
    num_experts: PositiveInt
    d_hidden: PositiveInt
    top_k: PositiveInt

    @classmethod
    def of(cls, layer: ExpertLayer) -> "ExpertShape":
        return cls(num_experts=layer.num_experts, d_hidden=layer.d_hidden, top_k=layer.top_k)

    def applied_to(self, layer: ExpertLayer) -> ExpertLayer:
        """It keeps the first experts and units, which serves where only the shapes matter."""
        if self.num_experts > layer.num_experts or self.d_hidden > layer.d_hidden:
            raise ValueError(f"{layer.name} is smaller in the config than in the list of changes")
        layer = layer.with_experts(torch.arange(self.num_experts), self.top_k)
        return layer.with_channels(torch.arange(self.d_hidden).expand(self.num_experts, -1))


class Quantization(Settings):
    format: WeightFormat
    is_transposed: bool = False


class Changes(Settings):
    """By the name of a module or a tensor. A state of None is a mixer that has been removed."""

    experts: dict[str, ExpertShape] = Field(default_factory=dict)
    states: dict[str, PositiveInt | None] = Field(default_factory=dict)
    quantized: dict[str, Quantization] = Field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.experts or self.states or self.quantized)

    @classmethod
    def between(cls, skeleton: nn.Module, model: nn.Module) -> "Changes":
        before, after = expert_shapes(skeleton), expert_shapes(model)
        states = {layer.name: layer.d_state for layer in mixer_layers(model)}
        return cls(
            experts={name: shape for name, shape in after.items() if shape != before[name]},
            states={
                layer.name: states.get(layer.name)
                for layer in mixer_layers(skeleton)
                if is_removed(model.get_submodule(layer.name)) or states[layer.name] != layer.d_state
            },
            quantized={
                names[0]: Quantization.model_validate(
                    {"format": one.format, "is_transposed": one.is_transposed}
                )
                for names, one in saved_tensors(model)
                if isinstance(one, QuantizedTensor)
            },
        )

    def apply(self, skeleton: nn.Module) -> None:
        layers = {layer.name: layer for layer in expert_layers(skeleton)} if self.experts else {}
        mixers = {layer.name: layer for layer in mixer_layers(skeleton)}
        known = {*layers, *mixers, *skeleton.state_dict()}
        if unknown := sorted({*self.experts, *self.states, *self.quantized} - known):
            raise ValueError(f"the list of changes names {unknown[0]}, which the model does not have")
        for name, shape in self.experts.items():
            shape.applied_to(layers[name]).install(skeleton)
        for name, d_state in self.states.items():
            mixer = mixers[name]
            smaller = d_state and mixer.with_state(torch.arange(d_state).expand(mixer.groups, -1))
            (smaller or mixer.removed()).install(skeleton)
        for names, tensor in saved_tensors(skeleton):
            if form := self.quantized.get(names[0]):
                rows = unfilled(tensor.mT if form.is_transposed else tensor, form.format)
                put(skeleton, names, rows.mT if form.is_transposed else rows)


def expert_shapes(model: nn.Module) -> dict[str, ExpertShape]:
    return (
        {layer.name: ExpertShape.of(layer) for layer in expert_layers(model)} if has_moe_layers(model) else {}
    )
