"""`apply_experts`: dispatch, experts and combine as one differentiable operation."""

from typing import Any

import torch
from jaxtyping import Float, Int64
from torch import Tensor

from turnout._torch_internals import any_autocast_enabled
from turnout.kernels.autocast import autocast_cast, autocast_dtype, cast_bank
from turnout.kernels.backend import ProductFormat, check_inputs
from turnout.kernels.backends import NATIVE, backend_for
from turnout.kernels.grouped import RowFunction, unfused_experts
from turnout.kernels.low_rank import NO_ADAPTERS, Adapters
from turnout.kernels.shortcut import usable_shortcuts

_MAY_TAKE_SHORTCUT = ("auto", NATIVE.name)


def apply_experts(
    x: Float[Tensor, "tokens d_model"],
    experts: Int64[Tensor, "tokens top_k"],
    gates: Float[Tensor, "tokens top_k"],
    w_in: Float[Tensor, "num_experts width d_model"],
    w_out: Float[Tensor, "num_experts d_model d_hidden"],
    b_in: Float[Tensor, "num_experts width"] | None = None,
    b_out: Float[Tensor, "num_experts d_model"] | None = None,
    *,
    activation: str = "swiglu",
    backend: str = "auto",
) -> Float[Tensor, "tokens d_model"]:
    """Run each token through its chosen experts, and sum their outputs weighted by the gates.

        y[t] = Σⱼ gates[t, j] · (w_out[e] · act(w_in[e] · x[t] + b_in[e]) + b_out[e]),  e = experts[t, j]

    Args:
        x: the tokens. Weights and biases share its dtype, unless autocast is on.
        experts: each token's choices. -1 marks an empty slot, whose gate is never read.
        gates: the weight of each choice, in any floating-point dtype.
        w_in: for a gated activation, `d_hidden` gate rows and then `d_hidden` up rows.
            Otherwise `d_hidden` rows. It and `w_out` may come from `turnout.formats`.
        activation: "swiglu", "geglu" or "capped_swiglu" (gated), or "gelu", "relu" or "relu2".
        backend: "reference", "torch", "native", "triton", or "auto" for what `choose_backend` names.
    """
    if backend in _MAY_TAKE_SHORTCUT and (shortcuts := usable_shortcuts()):
        y = shortcuts.experts(x, experts, gates, w_in, w_out, b_in, b_out, activation)
        if y is not None:
            return y
    if any_autocast_enabled() and (dtype := autocast_dtype(x)):
        experts, bank = cast_bank(experts, (w_in, w_out, b_in, b_out), dtype)
        operands = (autocast_cast(x, dtype), experts, gates, *bank)
        with torch.autocast(x.device.type, enabled=False):
            return apply_experts(*operands, activation=activation, backend=backend)  # type: ignore[arg-type]
    check_inputs(x, experts, gates, w_in, w_out, b_in, b_out, activation)
    return backend_for(backend, x).experts(x, experts, gates, w_in, w_out, b_in, b_out, activation)


def apply_unfused(
    x: Tensor,
    experts: Tensor,
    gates: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    b_in: Tensor | None,
    b_out: Tensor | None,
    activate: RowFunction,
    finish: RowFunction | None = None,
    *,
    backend: str = "auto",
    product_format: ProductFormat | None = None,
    adapters: Adapters = NO_ADAPTERS,
) -> Tensor:
    """`apply_experts` with callbacks `activate` and `finish` after its GEMMs. Weights may be transposed."""
    bank, renumbered, original_ids = [w_in, w_out, b_in, b_out], experts, None
    if dtype := autocast_dtype(x):
        x = autocast_cast(x, dtype)
        if any(adapters):  # their experts keep their numbers
            bank = [None if tensor is None else autocast_cast(tensor, dtype) for tensor in bank]
        else:
            (renumbered, bank), original_ids = cast_bank(experts, bank, dtype), experts
    operands: Any = (x, renumbered, gates, *bank, activate, finish)
    options: dict[str, Any] = {"original_ids": original_ids, "format": product_format, "adapters": adapters}
    return unfused_experts(*operands, backend=backend_for(backend, x), **options)
