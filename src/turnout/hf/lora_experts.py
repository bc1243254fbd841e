"""PEFT's wrapper for LoRA on experts, with a forward pass that hands the factors to Turnout's kernels."""

from typing import Any

from peft.tuners import lora
from torch import Tensor, nn

from turnout._torch_internals import rebind_hooked_forward
from turnout.hf.experts import bank_of
from turnout.hf.internals import uses_turnout_experts
from turnout.hf.lora import active_adapters, update_of
from turnout.kernels.low_rank import NO_ADAPTERS, summed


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


def take_over(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is lora.ParamWrapper and _adapts_experts(module):
            module.__class__ = ParamWrapper
            rebind_hooked_forward(module)


def _adapts_experts(wrapper: Any) -> bool:
    bank = wrapper.get_base_layer()
    return hasattr(bank, "is_concatenated") and wrapper.parameter_name in bank_of(bank).names[:2]
