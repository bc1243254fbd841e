"""Runs a transformers experts module on Turnout's kernels, without copying its weights."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int64
from torch import Tensor, nn
from transformers import activations
from transformers.integrations.moe import ExpertsInterface

from turnout._torch_internals import any_autocast_enabled
from turnout.formats.foreign import GateAndUp, join_gate_up
from turnout.formats.quantized import PackedWeights
from turnout.formats.rearranged import Interleaved, rows_of
from turnout.hf.internals import apply_gate, has_default_gate, implementation_name, post_expert_norm
from turnout.kernels.adapted import apply_adapted
from turnout.kernels.apply import apply_experts, apply_unfused
from turnout.kernels.backend import BACKENDS
from turnout.kernels.low_rank import NO_ADAPTERS, Adapters
from turnout.model.tensors import put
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
    adapters: Adapters = NO_ADAPTERS,
) -> Float[Tensor, "tokens d_model"]:
    """Run the experts for `experts_implementation="turnout"`. The argument names are transformers'."""
    bank = bank_of(module)
    w_in, w_out, (b_in, b_out) = bank.w_in, bank.w_out, bank.biases if module.has_bias else (None, None)
    # Expert parallelism marks the choices of other ranks with the number after the last expert.
    experts = top_k_index.masked_fill(top_k_index == len(w_in), NO_EXPERT).long()
    x = hidden_states if any_autocast_enabled() else hidden_states.to(w_in.dtype)
    operands = (x, experts, top_k_weights, w_in, w_out, b_in, b_out)

    if not (activation := fused_activation(module)):
        y = apply_unfused(*operands, bank.activate, bank.finish, backend=backend, adapters=adapters)
    elif any(adapters):
        y = apply_adapted(operands, adapters, activation=activation, backend=backend)
    else:
        y = apply_experts(*operands, activation=activation, backend=backend)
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


def projections_of(module: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Return views of gated experts' gate, up and down weights, each [experts, outputs, inputs].

    They are plain or packed as the module's are, and its layout does not matter.
    """
    bank = bank_of(module)
    w_in, w_out = bank.w_in.detach(), bank.w_out.detach()
    if isinstance(w_in, GateAndUp):
        return w_in.gate, w_in.up, w_out
    if isinstance(w_in, Interleaved):
        return w_in.first, w_in.second, w_out
    gate, up = (rows_of(w_in, rows) for rows in gate_and_up_rows(module, w_out.shape[-1]))
    return gate, up, w_out


def gate_and_up_rows(module: Any, d_hidden: int) -> tuple[slice, slice]:
    """Say which rows of `w_in` and of its bias belong to the gate, and which to the up projection."""
    if module.is_concatenated:
        return slice(d_hidden), slice(d_hidden, None)
    return slice(0, None, 2), slice(1, None, 2)


def set_projections(module: Any, gate: Tensor, up: Tensor, down: Tensor) -> None:
    """Install gate, up and down weights, each [experts, outputs, inputs], in any family's gated experts.

    Packed ones are not copied, and their formats may differ. `gate` and `up` are both packed or both plain.
    It changes `module` in place, and leaves its biases alone. `projections_of` is the inverse.
    """
    bank = bank_of(module)
    if isinstance(gate, PackedWeights) or isinstance(up, PackedWeights):
        joined: Any = join_gate_up(gate, up)
        w_in = Interleaved(joined.gate, joined.up) if bank.is_interleaved else joined
    else:
        w_in = torch.stack([gate, up], 2 if bank.is_interleaved else 1).flatten(1, 2)
    for name, matrices in zip(bank.names, (w_in, down), strict=False):
        put(module, [name], bank.turned(matrices))


def fused_activation(module: Any) -> str | None:
    """The activation's name for the fused kernel, or None if that would copy weights or change results."""
    if module.is_transposed or not module.is_concatenated or post_expert_norm(module):
        return None
    if module.has_gate and not has_default_gate(module):
        return None
    return activation_name(module.act_fn, gated=module.has_gate)


def activation_name(function: object, *, gated: bool) -> str | None:
    """The kernel's name for this activation function, or for the GLU made from it. None if it has neither."""
    names = _FUSED.get(type(function) if isinstance(function, nn.Module) else function, (None, None))
    return names[0] if gated else names[1]
