"""`speed_up`: turn on every fast path that applies to a model, and say what that did."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import nn

from turnout._library import load_library, missing_kernel
from turnout.hf.attention import uses_native_attention
from turnout.hf.lora import active_adapters, is_lora_layer, variant_of
from turnout.hf.native.blocks import BlockPath, form_of
from turnout.hf.native.classes import intercept
from turnout.hf.native.decoders import family_of
from turnout.hf.native.listeners import is_overridden, watchers
from turnout.hf.native.step import StepPath
from turnout.layer.linears import KernelLinear
from turnout.model.decoder import Decoder
from turnout.model.native import use_native_step
from turnout.model.running import backend_of, use_kernels
from turnout.native.fast_path import ATTRIBUTE

_STEP, _BLOCKS, _EXPERTS, _LINEARS = "decoding step", "MoE blocks", "experts", "linear layers"
_ADAPTERS = "LoRA on experts"


@dataclass(frozen=True, repr=False)
class Account:
    """What `speed_up` did. Printing it gives one line for each fast path.

    Attributes:
        applied: what each fast path that is on does, by its name.
        skipped: why each of the others is not.
    """

    applied: dict[str, str]
    skipped: dict[str, str]

    def __repr__(self) -> str:
        lines = [f"on   {name}: {text}" for name, text in self.applied.items()]
        return "\n".join(lines + [f"off  {name}: {text}" for name, text in self.skipped.items()])


def attach_fast_paths(model: nn.Module) -> None:
    """Give the model's decoders and MoE blocks their native paths. Each is checked at its first use."""
    for module in model.modules():
        if isinstance(module, Decoder):
            use_native_step(module)
        elif family_of(module):
            intercept(module, StepPath())
        elif form_of(module):
            intercept(module, BlockPath())


def speed_up(model: nn.Module) -> Account:
    """Turn on every fast path that applies to a transformers, PEFT or Turnout model, in place.

    On the CPU, in evaluation mode and without gradients, a whole decoding step or prefill then runs as one
    native call, or else each MoE block does. Both are first checked against the model's own forward pass.
    They read the weights where they lie, and step aside for any call that they could not serve exactly, such
    as one with a hook. PEFT's LoRA adapters on experts run as low-rank GEMMs, in training too.

    Returns:
        An account, which prints what was done, what was not, and why.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"speed_up takes a torch.nn.Module, got {type(model).__name__}")
    if not any(parameter.is_cpu for parameter in model.parameters()):
        reason = "these fast paths are for the CPU, and the model has no weights there"
        if not any(map(_wraps_experts, model.modules())):
            return Account({}, {"all": reason})
        _account_for_adapters(account := Account({}, {"all others": reason}), use_kernels(model))
        return account
    attach_fast_paths(use_kernels(model))
    if missing := missing_kernel():
        account = Account({_EXPERTS: "on torch's own operations"}, {"native code": missing})
        _account_for_adapters(account, model)
        return account
    account, modules = Account({}, {}), list(model.modules())
    decoders = [module for module in modules if isinstance(module, Decoder) or family_of(module)]
    obstacles = Counter(map(_obstacle, decoders))
    if decoders and obstacles[""] == len(decoders):
        account.applied[_STEP] = "one native call for all layers, which matches the model's own forward pass"
    else:
        account.skipped[_STEP] = (
            _reasons(obstacles) or f"the kernel does not know the layers of {_name(model)}"
        )
        _account_for_blocks(account, modules)
    kernel = f"on the {load_library().variant} kernel"
    if backend_of(model):
        account.applied[_EXPERTS] = f"{kernel}, also in training"
    else:
        account.skipped[_EXPERTS] = "the model has none that use transformers' experts interface"
    account.applied[_LINEARS] = f"{sum(type(module) is KernelLinear for module in modules)}, {kernel}"
    _account_for_adapters(account, model)
    return account


def _wraps_experts(module: nn.Module) -> bool:
    """Whether this is a PEFT layer of any kind around transformers' experts."""
    return hasattr(module, "base_layer") and hasattr(module.get_base_layer(), "is_concatenated")  # type: ignore[operator]


def _account_for_adapters(account: Account, model: nn.Module) -> None:
    wrappers = list(filter(_wraps_experts, model.modules()))
    others = [
        one for one in wrappers if not (is_lora_layer(one) and type(one).__module__.startswith("turnout"))
    ]
    if count := len(wrappers) - len(others):
        account.applied[_ADAPTERS] = (
            f"{count} stacks of matrices, as low-rank GEMMs beside the frozen weights"
        )
    if any(
        uses_native_attention(module.config)
        for module in model.modules()
        if hasattr(module, "layer_idx") and hasattr(module, "config")
    ):
        account.applied["attention"] = "whole sequences on the CPU kernel, forward and backward"
    layers = filter(is_lora_layer, model.modules())
    if variants := {variant_of(one, name) or "" for one in layers for name in active_adapters(one)} - {""}:
        account.skipped["LoRA on dense layers"] = (
            f"with {' or '.join(sorted(variants))} it runs on PEFT's code"
        )
    if others:
        kind, name = type(others[0]), getattr(others[0], "parameter_name", "them")
        account.skipped[f"other {_ADAPTERS}" if count else _ADAPTERS] = (
            f"{kind.__module__}.{kind.__name__} on {name} runs on its own code"
        )


def _account_for_blocks(account: Account, modules: list[nn.Module]) -> None:
    blocks = [module for module in modules if isinstance(getattr(module, "experts", None), nn.Module)]
    obstacles = Counter(map(_obstacle, blocks))
    if native := obstacles[""]:
        account.applied[_BLOCKS] = (
            f"{native} of {len(blocks)}, each one native call, checked against its own code"
        )
    if reasons := _reasons(obstacles):
        account.skipped[f"other {_BLOCKS}" if native else _BLOCKS] = reasons


def _obstacle(module: nn.Module) -> str:
    """Say why the module's fast path would decline every call as things stand, or return ""."""
    if (path := vars(module).get(ATTRIBUTE)) is None:
        return f"the kernel does not know {type(module).__name__}"
    if (prepared := path.prepare(module)) is None:
        return str(path.obstacle)
    guard, description = prepared
    if watchers(guard.hooks) is None or any(map(is_overridden, guard.attributes)):
        return "a part of it has a hook, or a forward of its own, which must run"
    return "" if path.matches(module, description) else str(path.obstacle)


def _reasons(obstacles: Counter[str]) -> str:
    return "; ".join(filter(None, obstacles))


def _name(model: Any) -> str:
    return getattr(getattr(model, "config", None), "model_type", type(model).__name__)
