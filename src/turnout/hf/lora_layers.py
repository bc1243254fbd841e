"""PEFT's LoRA layers, with forward passes that hand the factors to Turnout's kernels."""

from typing import Any

from peft.tuners import lora
from torch import Tensor, nn

from turnout._torch_internals import has_global_hooks, has_hooks, rebind_hooked_forward
from turnout.hf.attention import use_native_attention
from turnout.hf.experts import bank_of
from turnout.hf.internals import uses_turnout_experts
from turnout.hf.lora import active_adapters, update_of, variant_of
from turnout.hf.native.norms import use_native_norms
from turnout.hf.native.routers import use_float32_router_gradients
from turnout.kernels.dense_adapter import add_adapter, can_adapt
from turnout.kernels.low_rank import NO_ADAPTERS, summed
from turnout.layer.linears import KernelLinear


class ParamWrapper(lora.ParamWrapper):  # PEFT knows its wrappers by this name
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        bank, names = self.get_base_layer(), active_adapters(self)
        if not names or kwargs.get("adapter_names") or not uses_turnout_experts(bank):
            return super().forward(x, *args, **kwargs)
        kwargs.pop("adapter_names", None)
        # The wrapper of the other matrix lies around this one, or inside it.
        adapters = list(kwargs.pop("adapters", NO_ADAPTERS))
        place = bank_of(bank).names.index(self.parameter_name)
        adapters[place] = summed([*filter(None, [adapters[place]]), *(update_of(self, n) for n in names)])
        return self.base_layer(x, *args, adapters=tuple(adapters), **kwargs)


class Linear(lora.Linear):
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        names = active_adapters(self)
        if args or kwargs or not (names and all(self._is_plain(name, x) for name in names)):
            return super().forward(x, *args, **kwargs)
        y = self.base_layer(x)
        for name in names:
            a: Any = self.lora_A[name].weight
            b: Any = self.lora_B[name].weight
            y = add_adapter(y, self.lora_dropout[name](x), a, b, self.scaling[name])
        return y

    def _is_plain(self, name: str, x: Tensor) -> bool:
        """Whether the adapter is plain LoRA, and nothing would miss a call of its two linear layers."""
        layers: Any = self.lora_A[name], self.lora_B[name]
        if variant_of(self, name) or has_global_hooks() or not all(map(_is_bare_linear, layers)):
            return False
        return can_adapt(x, *(layer.weight for layer in layers))


def _is_bare_linear(module: nn.Module) -> bool:
    return (
        type(module) in (nn.Linear, KernelLinear) and "forward" not in vars(module) and not has_hooks(module)
    )


def take_over(model: nn.Module) -> None:
    """Put a model's LoRA layers on the kernels, and if it has any, its attention, norms and routers too."""
    if any(isinstance(module, lora.LoraLayer) for module in model.modules()):
        use_native_attention(model)
        use_native_norms(model)
        use_float32_router_gradients(model)
    for module in model.modules():
        if type(module) is lora.Linear:
            module.__class__ = Linear
            rebind_hooked_forward(module)
        if type(module) is lora.ParamWrapper and _adapts_experts(module):
            module.__class__ = ParamWrapper
            rebind_hooked_forward(module)


def _adapts_experts(wrapper: Any) -> bool:
    bank = wrapper.get_base_layer()
    return hasattr(bank, "is_concatenated") and wrapper.parameter_name in bank_of(bank).names[:2]
