"""Runs a transformers experts module on Turnout's kernels, without copying its weights."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from jaxtyping import Float, Int64
from torch import Tensor, nn
from transformers import activations
from transformers.integrations.moe import ExpertsInterface

from turnout._torch_internals import any_autocast_enabled
from turnout.hf.internals import apply_gate, has_default_gate, implementation_name, post_expert_norm
from turnout.kernels.apply import apply_experts, apply_unfused
from turnout.kernels.backend import BACKENDS
from turnout.observe.banks import Bank
from turnout.routing.routing import NO_EXPERT

# By an activation's class or function: its fused form with a gate, and without one.
_FUSED: dict[object, tuple[str | None, str | None]] = {
    activations.SiLUActivation: ("swiglu", None),
    nn.SiLU: ("swiglu", None),
    F.silu: ("swiglu", None),
    activations.GELUActivation: ("geglu", "gelu"),
    nn.ReLU: (None, "relu"),
    activations.ReLUSquaredActivation: (None, "relu2"),
}


def experts_forward(
    module: Any,
    hidden_states: Float[Tensor, "tokens d_model"],
    top_k_index: Int64[Tensor, "tokens top_k"],
    top_k_weights: Float[Tensor, "tokens top_k"],
    *,
    backend: str = "auto",
) -> Float[Tensor, "tokens d_model"]:
    """Run the experts for `experts_implementation="turnout"`. The argument names are transformers'."""
    bank = bank_of(module)
    w_in, w_out, (b_in, b_out) = bank.w_in, bank.w_out, bank.biases if module.has_bias else (None, None)
    # Expert parallelism marks the choices of other ranks with the number after the last expert.
    experts = top_k_index.masked_fill(top_k_index == len(w_in), NO_EXPERT).long()
    x = hidden_states if any_autocast_enabled() else hidden_states.to(w_in.dtype)
    operands = (x, experts, top_k_weights, w_in, w_out, b_in, b_out)

    if activation := fused_activation(module):
        y = apply_experts(*operands, activation=activation, backend=backend)
    else:
        y = apply_unfused(*operands, bank.activate, bank.finish, backend=backend)
    return y.to(hidden_states.dtype)


def register_implementations() -> None:
    """Register "turnout", and a name such as "turnout_triton" for each back end, with transformers."""
    for backend in ("auto", *BACKENDS):
        ExpertsInterface.register(implementation_name(backend), partial(experts_forward, backend=backend))


def bank_of(module: Any) -> Bank:
    if not hasattr(module, "is_concatenated"):
        raise ValueError(f"{type(module).__name__} does not use transformers' experts interface")
    up = "gate_up_proj" if module.has_gate else "up_proj"
    return Bank(
        module,
        (up, "down_proj", f"{up}_bias", "down_proj_bias"),
        lambda rows, _: apply_gate(module, rows) if module.has_gate else module.act_fn(rows),
        post_expert_norm(module),
        module.is_transposed,
        not module.is_concatenated,
    )


def fused_activation(module: Any) -> str | None:
    """The activation's name for the fused kernel, or None if that would copy weights or change results."""
    if module.is_transposed or not module.is_concatenated or post_expert_norm(module):
        return None
    if module.has_gate and not has_default_gate(module):
        return None
    function = module.act_fn
    gated, ungated = _FUSED.get(type(function) if isinstance(function, nn.Module) else function, (None, None))
    return gated if module.has_gate else ungated
