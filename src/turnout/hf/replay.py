"""Routing replay for a transformers MoE block.

Its router runs as usual, but its `topk` returns the recorded experts. So each family computes its
own gates, and none of that arithmetic is repeated here.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from turnout.hf.blocks import REPLAYED, Block
from turnout.hf.internals import replaced
from turnout.layer.script import Route, Script
from turnout.routing.routing import NO_EXPERT

_SCRIPT, _BEFORE_REPLAY = "_turnout_script", "_turnout_before_replay"


def follow(block: Block, route: Route, stack: ExitStack) -> None:
    if route.experts is not None:
        empty = route.experts == NO_EXPERT
        if not torch.equal(empty.any(-1), empty.all(-1)):
            raise ValueError(f"layer {route.layer!r} needs all of a token's choices, or -1 for all of them")
    script = getattr(block.module, _SCRIPT, None) or Script()
    script.open(route)
    stack.callback(script.close)
    forward = torch.compiler.disable(partial(_replay_pass, block, script, block.module.forward))
    vars(forward)[_BEFORE_REPLAY] = block.module.forward
    stack.enter_context(replaced(block.module, _SCRIPT, script))
    stack.enter_context(replaced(block.module, "forward", forward))


def script_of(module: nn.Module) -> Script | None:
    """Return the routes that an MoE block is replaying, if any."""
    return vars(module).get(_SCRIPT)


def without_replay(forward: Any) -> Any:
    """Return the `forward` that a block had before `replay` replaced it."""
    while (earlier := getattr(forward, _BEFORE_REPLAY, None)) is not None:
        forward = earlier
    return forward


def is_replay_hook(hook: object) -> bool:
    return getattr(hook, "__module__", None) == __name__


def _replay_pass(block: Block, script: Script, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    x = args[0] if args else kwargs["hidden_states"]
    if (choices := script.choices_for(x)) is None:
        return forward(*args, **kwargs)
    experts, dropped = (None if part is None else part.reshape(-1, block.top_k) for part in choices)
    assert experts is not None
    is_empty = experts == NO_EXPERT
    stand_ins = experts.where(~is_empty, torch.arange(block.top_k, device=experts.device))
    with ExitStack() as whole_pass, ExitStack() as routing:

        def before_experts(module: nn.Module, given: tuple[Any, ...]) -> tuple[Any, ...]:
            routing.close()
            return block.replayed(given, stand_ins, is_empty if dropped is None else is_empty | dropped)

        block.keep_router_output(whole_pass)
        whole_pass.callback(block.experts.register_forward_pre_hook(before_experts, prepend=True).remove)
        whole_pass.enter_context(replaced(block.module, REPLAYED, (experts, dropped)))
        routing.enter_context(_DictatedTopK(stand_ins, block))
        output = forward(*args, **kwargs)
    script.guard(output[0] if isinstance(output, tuple) else output)
    return output


class _DictatedTopK(TorchFunctionMode):
    def __init__(self, experts: Tensor, block: Block) -> None:
        super().__init__()
        self._experts, self._num_experts = experts, block.num_experts
        self._groups = {getattr(part, "num_group", None) for part in (block.module, *block.router.modules())}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function not in (torch.topk, Tensor.topk):
            return result
        scores, indices = args[0], result.indices
        if scores.shape[-1] == self._num_experts and indices.numel() == self._experts.numel():
            indices = self._experts.to(scores.device).view(indices.shape)
        elif scores.dim() == 2 and scores.shape[-1] in self._groups:
            # Allow every group. Some families would give an expert outside their choice a gate of 0.
            indices = torch.arange(scores.shape[-1], device=scores.device).expand(scores.shape)
        else:
            return result
        return type(result)((scores.gather(-1, indices), indices))
