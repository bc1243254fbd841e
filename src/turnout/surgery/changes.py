"""`Changes`: a model's pruning and quantisation, replayed on the meta device before its weights load."""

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
        """Cut a layer to this shape, keeping its first experts and hidden units. Only the sizes matter."""
        if self.num_experts > layer.num_experts or self.d_hidden > layer.d_hidden:
            raise ValueError(f"{layer.name} is smaller in the config than the saved pruning says it is")
        layer = layer.with_experts(torch.arange(self.num_experts), self.top_k)
        return layer.with_channels(torch.arange(self.d_hidden).expand(self.num_experts, -1))


class Quantization(Settings):
    format: WeightFormat
    is_transposed: bool = False


class Changes(Settings):
    """The pruning and quantisation applied to a model, by module or tensor. State None is a removed mixer."""

    experts: dict[str, ExpertShape] = Field(default_factory=dict)
    states: dict[str, PositiveInt | None] = Field(default_factory=dict)
    quantized: dict[str, Quantization] = Field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.experts or self.states or self.quantized)

    @classmethod
    def between(cls, original: nn.Module, model: nn.Module) -> "Changes":
        before, after = expert_shapes(original), expert_shapes(model)
        experts = {name: shape for name, shape in after.items() if shape != before[name]}
        quantized = {
            names[0]: Quantization.model_validate(
                {"format": tensor.format, "is_transposed": tensor.is_transposed}
            )
            for names, tensor in saved_tensors(model)
            if isinstance(tensor, QuantizedTensor)
        }
        return cls(experts=experts, states=changed_states(original, model), quantized=quantized)

    def apply(self, meta_model: nn.Module) -> None:
        layers = {layer.name: layer for layer in expert_layers(meta_model)} if self.experts else {}
        mixers = {layer.name: layer for layer in mixer_layers(meta_model)}
        known = {*layers, *mixers, *meta_model.state_dict()}
        if unknown := sorted({*self.experts, *self.states, *self.quantized} - known):
            raise ValueError(f"the saved pruning or quantisation names {unknown[0]}, which the model lacks")
        for name, shape in self.experts.items():
            shape.applied_to(layers[name]).install(meta_model)
        for name, d_state in self.states.items():
            mixer = mixers[name]
            smaller = d_state and mixer.with_state(torch.arange(d_state).expand(mixer.groups, -1))
            (smaller or mixer.removed()).install(meta_model)
        for names, tensor in saved_tensors(meta_model):
            if spec := self.quantized.get(names[0]):
                rows = unfilled(tensor.mT if spec.is_transposed else tensor, spec.format)
                put(meta_model, names, rows.mT if spec.is_transposed else rows)


def changed_states(original: nn.Module, model: nn.Module) -> dict[str, int | None]:
    """List each changed mixer's Mamba state, or None if it was removed."""
    d_states = {layer.name: layer.d_state for layer in mixer_layers(model)}
    return {
        layer.name: d_states.get(layer.name)
        for layer in mixer_layers(original)
        if is_removed(model.get_submodule(layer.name)) or d_states[layer.name] != layer.d_state
    }


def expert_shapes(model: nn.Module) -> dict[str, ExpertShape]:
    layers = expert_layers(model) if has_moe_layers(model) else []
    return {layer.name: ExpertShape.of(layer) for layer in layers}
