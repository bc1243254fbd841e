"""A transformers MoE block as one native call: the router, the routed experts and any shared expert."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from turnout.hf.blocks import REPLAYED, Captured
from turnout.hf.experts import activation_name, bank_of, fused_activation
from turnout.hf.internals import backend_named_by, is_expert_parallel, is_recording_routers
from turnout.hf.native.adapters import describe_linear, linear_parts, unwrapped
from turnout.hf.native.block_forms import FORMS, BlockForm
from turnout.hf.native.listeners import is_overridden, watchers
from turnout.native import checking, describe, structs
from turnout.native.calls import Choices, run_block
from turnout.native.describe import require
from turnout.native.fast_path import FastPath, is_plain_input

_CHECKED_TOKENS = 8
_EXPERT_MATRICES = ("gate_up_proj", "up_proj", "down_proj")


def form_of(module: nn.Module) -> BlockForm | None:
    kind = type(module)
    return FORMS.get(kind.__name__) if kind.__module__.startswith("transformers.") else None


def check_family(owner: nn.Module, part: Any, *endings: str) -> None:
    """Require `part` to be a class of `owner`'s own family, with a name that has one of these endings."""
    kind = type(part)
    is_own = kind.__module__ == type(owner).__module__ and kind.__name__.endswith(endings)
    require(is_own, f"it holds a {kind.__module__}.{kind.__name__}")


def describe_dense(mlp: Any, d_model: int) -> structs.Experts:
    (up, up_update), (down, down_update) = linear_parts(mlp.up_proj), linear_parts(mlp.down_proj)
    gate, gate_update = linear_parts(mlp.gate_proj) if hasattr(mlp, "gate_proj") else (None, None)
    require(gate is None or (gate.bias is None and up.bias is None), "a dense FFN has biases")
    activation = activation_name(mlp.act_fn, gated=gate is not None)
    require(activation, f"there is no kernel for its activation, {type(mlp.act_fn).__name__}")
    weights = (up.weight if gate is None else (gate.weight, up.weight), down.weight, up.bias, down.bias)
    update_in = up_update if gate is None else (gate_update, up_update)
    return describe.experts(
        *weights, activation=str(activation), d_model=d_model, update_in=update_in, update_out=down_update
    )


def _describe_experts(block: Any, form: BlockForm, d_model: int) -> structs.Experts:
    module, updates = unwrapped(block.experts, *_EXPERT_MATRICES)
    check_family(block, module, "Experts")
    require(backend_named_by(module) == "auto", "its experts are set to another implementation or back end")
    require(not is_expert_parallel(module), "its experts are spread over ranks")
    activation = "swiglu" if form.clamps else fused_activation(module)
    require(activation, "there is no kernel for its experts' activation")
    bank = bank_of(module)
    b_in, b_out = bank.biases if module.has_bias else (None, None)
    layout: dict[str, Any] = {"d_model": d_model, "interleaved": bank.is_interleaved}
    layout |= {"update_in": updates.get(bank.names[0]), "update_out": updates.get(bank.names[1])}
    experts = describe.experts(bank.w_in, bank.w_out, b_in, b_out, activation=str(activation), **layout)
    if form.clamps:
        require(module.limit > 0, f"its experts clamp at {module.limit}")
        experts.alpha, experts.limit = module.alpha, module.limit
    return experts


def describe_block(module: Any, d_model: int) -> structs.FeedForward:
    form = form_of(module)
    require(form, f"it holds a {type(module).__module__}.{type(module).__name__}")
    assert form is not None
    require(not (module.training and getattr(module, "jitter_noise", 0)), "it adds noise in training mode")
    router, updates = unwrapped(getattr(module, form.router), "weight")
    check_family(module, router, "Router", "Gating", "Gate")
    routed, bias = _describe_experts(module, form, d_model), getattr(router, "bias", None)
    logits = describe.projection(router.weight, bias, routed.count, d_model, updates.get("weight"))
    routing = describe.router(logits, routed.count, router.top_k, **form.routing(module, router))
    block = structs.FeedForward(routing, routed)
    if form.shared and (shared := getattr(module, form.shared)) is not None:
        check_family(module, shared, "MLP")
        block.shared = describe_dense(shared, d_model)
    if form.shared_gate:
        block.shared_gate = describe_linear(getattr(module, form.shared_gate), 1, d_model)
    return block


class _Described(NamedTuple):
    block: structs.FeedForward
    d_model: int
    dtype: torch.dtype
    returns_gates: bool


class BlockPath(FastPath[_Described]):
    def describe(self, module: Any) -> _Described:
        check_family(module, experts := unwrapped(module.experts, *_EXPERT_MATRICES).base, "Experts")
        w_out, form = bank_of(experts).w_out, form_of(module)
        d_model = w_out.shape[-2]
        return _Described(
            describe_block(module, d_model), d_model, w_out.dtype, bool(form and form.returns_gates)
        )

    def check(self, module: Any, description: _Described) -> None:
        block, bare = description.block, checking.bare_copy(module)
        x = checking.random_input(_CHECKED_TOKENS, description.d_model, description.dtype)
        chosen = checking.record_calls([bare.experts], lambda _, experts, *__: experts)
        expected = bare(x.clone())
        require(
            isinstance(expected, tuple) == description.returns_gates, "it returns other values than known"
        )
        free, dictated = (Choices.empty(1, _CHECKED_TOKENS, block, given) for given in (None, chosen[0]))
        run_block(block, x, free)
        y = expected[0] if description.returns_gates else expected
        checking.check_close(run_block(block, x, dictated), y, 0, checking.tolerance_for(module), "a block")
        checking.check_choices(free.experts, dictated.experts)

    def forward(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs or len(args) != 1 or not is_plain_input(x := args[0], 3) or is_recording_routers():
            return None
        if module.training or (prepared := self.prepare(module)) is None:
            return None
        guard, (block, d_model, dtype, returns_gates) = prepared
        dictated, dropped = vars(module).get(REPLAYED, (None, None))
        if (x.shape[-1], x.dtype) != (d_model, dtype) or dropped is not None:
            return None
        if (listening := watchers(guard.hooks)) is None or any(map(is_overridden, guard.attributes)):
            return None
        if not self.matches(module, prepared[1]):
            return None
        if not (listening or returns_gates) and dictated is None:
            return run_block(block, x, None)
        choices = Choices.empty(1, x.numel() // d_model, block, dictated)
        y = run_block(block, x, choices)
        if listening:
            captured(x, choices, dict.fromkeys(listening, 0)).publish(module)
        return (y, choices.gates[0].to(dtype)) if returns_gates else y


def captured(x: Tensor, choices: Choices, layers: dict[Any, int]) -> Captured:
    """Wrap the routing of a native call for `watch`. `layers` has each listening block's place in it."""
    replayed = None if choices.dictated is None else (choices.dictated, None)
    return Captured(tuple(x.shape[:-1]), (choices.logits,), choices.experts, choices.gates, replayed, layers)
