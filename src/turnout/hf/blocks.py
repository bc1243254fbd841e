"""Reads a transformers MoE block's routing, by hooks on its router's output and its experts' input."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from turnout.formats.precision import upcast
from turnout.hf.internals import replaced, uses_turnout_experts
from turnout.layer.tap import Tap, publish_to_all
from turnout.observe.steps import along_length
from turnout.routing.routing import NO_EXPERT, Routing

REPLAYED = "_turnout_replayed"  # a block's attribute while a replayed pass runs


@dataclass(frozen=True)
class Captured:
    """A pass's raw routing tensors. Operating on them in a hook would break activation checkpointing.

    They may be those of several blocks, stacked as [layers, tokens, ...]. `layers` then has each one's index.
    """

    shape: tuple[int, ...]
    router_output: tuple[Tensor, ...]
    experts: Tensor
    gates: Tensor
    replayed: tuple[Tensor, Tensor | None] | None  # the experts and drops that `replay` dictated
    layers: Mapping["Block", int] | None = None

    def publish(self, model: nn.Module) -> None:
        """Hand stacked tensors to all their `layers`, which is far cheaper than a slice for each."""
        publish_to_all([block.tap for block in self.layers or ()], self, model)

    def of_layer(self, block: "Block") -> "Captured":
        if (layers := self.layers) is None:
            return self
        return self._from_each_tensor(self.shape, [self], lambda tensors: tensors[0][layers[block]], None)

    def form(self) -> object:
        outputs = self.router_output
        layout = len(outputs), outputs and getattr(outputs[0], "ndim", None), self.experts.ndim
        return self.shape, layout, self.replayed and self.replayed[1] is None, self.layers

    def step_rows(self) -> int | None:
        if len(self.shape) != 2 or self.shape[1] != 1:
            return None
        rows, axis = self.shape[0], int(self.layers is not None)
        tensors = (*self.router_output, self.experts, self.gates)
        return rows if all(isinstance(t, Tensor) and t.shape[axis:-1] == (rows,) for t in tensors) else None

    def joined(self, steps: Sequence["Captured"]) -> "Captured":
        shape = (self.shape[0], len(steps))
        return self._from_each_tensor(shape, steps, lambda ts: along_length(ts).flatten(-3, -2), self.layers)

    def _from_each_tensor(
        self,
        shape: tuple[int, ...],
        captures: Sequence["Captured"],
        make: Callable[[Sequence[Any]], Tensor],
        layers: Mapping["Block", int] | None,
    ) -> "Captured":
        """Build a capture of this form. Each of its tensors is made from that tensor of all `captures`."""
        experts, gates = make([one.experts for one in captures]), make([one.gates for one in captures])
        # The logits are told from the gates by identity, where all experts are chosen.
        outputs = tuple(
            gates if output is self.gates else make([one.router_output[place] for one in captures])
            for place, output in enumerate(self.router_output)
        )
        replayed = None
        if self.replayed:
            dictated, drops = zip(*(one.replayed for one in captures), strict=True)
            replayed = make(dictated), None if drops[0] is None else make(drops)
        return Captured(shape, outputs, experts, gates, replayed, layers)


@dataclass(frozen=True)
class Scoring:
    """A model family's function from logits to scores, which need not sum to 1."""

    name: str
    function: Callable[[Tensor], Tensor]

    def probs(self, logits: Tensor) -> Tensor:
        if self.name == "softmax":
            return logits.softmax(-1)
        if self.name == "sigmoid":
            return F.logsigmoid(logits).softmax(-1)  # the scores themselves can all underflow
        return F.normalize(self.function(logits), p=1, dim=-1, eps=1e-30)


@dataclass(eq=False)
class Block:
    """Reads the routing of a block on transformers' experts interface. Unusual families subclass it."""

    module: nn.Module
    router: nn.Module
    experts: nn.Module
    scoring: Scoring
    num_experts: int
    top_k: int
    bias: tuple[nn.Module, str] | None  # the owner and name of the aux-loss-free balancing bias

    # The child of the router whose output is the logits, where the router does not return them.
    logits_from = ""
    # The router's attribute that counts its choices, where some of them are not experts.
    choices_from: ClassVar[str | None] = None

    def __post_init__(self) -> None:
        self.tap = Tap()
        self._shape: tuple[int, ...] = ()
        self._router_output: tuple[Tensor, ...] = ()
        self._final_bias: Tensor | None = None

    def keep_router_output(self, stack: ExitStack) -> None:
        # A wrapper, such as PEFT's, may hold several copies of the router, of which one runs.
        children = (getattr(part, self.logits_from, None) for part in self.router.modules())
        sources = [child for child in children if child is not None] if self.logits_from else [self.router]
        for source in dict.fromkeys(sources):
            stack.callback(source.register_forward_hook(self._after_router).remove)

    def attach(self, stack: ExitStack) -> None:
        self.keep_router_output(stack)
        stack.callback(self._keep_bias)
        # Compiled code has no guard on hooks, but has one on this: code compiled without them will not run.
        stack.enter_context(replaced(self.module, "forward", self.module.forward))
        stack.callback(self.module.register_forward_pre_hook(self._before_block).remove)
        stack.callback(self.experts.register_forward_pre_hook(self._before_experts).remove)

    def _keep_bias(self) -> None:
        """Copy the selection bias, because a balancer may move it before the passes are read."""
        if self.bias:
            self._final_bias = getattr(*self.bias).detach().clone()

    def _before_block(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        self._shape = tuple(args[0].shape[:-1]) if args else ()

    def _after_router(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        self._router_output = output if isinstance(output, tuple) else (output,)

    def _before_experts(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if len(args) != 3:
            raise self._unreadable("its experts were not called with (tokens, choices, gates)")
        replayed = getattr(self.module, REPLAYED, None)
        self.tap.publish(Captured(self._shape, self._router_output, args[1], args[2], replayed), self.module)
        self._router_output = ()

    def replayed(self, given: tuple[Any, ...], experts: Tensor, is_idle: Tensor) -> tuple[Any, ...]:
        """Rewrite the experts' arguments for a replay, once the router's `topk` has returned `experts`."""
        x, choices, gates = given
        self._router_output, output = (), self._router_output
        chosen, _ = self.choices(Captured((), output, choices, gates, None), gates)
        if ((chosen != experts) & ~is_idle).any():
            raise ValueError(f"{type(self.module).__name__} cannot be replayed: it does not choose by topk")
        # transformers' own implementations do not all skip this number, so they compute and weigh by 0.
        if self.choices_from is None and uses_turnout_experts(self.experts):
            choices = choices.masked_fill(is_idle, self.num_experts)
        return x, choices, gates.masked_fill(is_idle, 0)

    def read(self, captured: Captured) -> Routing:
        captured = captured.of_layer(self)
        logits = upcast(self._logits(captured).reshape(-1, self.num_experts))
        experts, dropped = captured.replayed or self.choices(captured, logits)
        if experts.shape != (len(logits), self.top_k):
            raise self._unreadable(f"its choices are {list(experts.shape)}, not {[len(logits), self.top_k]}")
        is_whole_input = captured.shape and torch.Size(captured.shape).numel() == len(logits)
        tokens = captured.shape if is_whole_input else (len(logits),)

        def shaped(tensor: Tensor) -> Tensor:
            return tensor.to(logits.device).reshape(*tokens, tensor.shape[-1])

        logits, gates = shaped(logits), shaped(self.gates(captured, experts))
        bias = self._final_bias if self._final_bias is not None or not self.bias else getattr(*self.bias)
        dropped = None if dropped is None else shaped(dropped)
        return Routing(
            logits,
            self.scoring.probs(logits),
            shaped(experts).long(),
            gates if dropped is None else gates.masked_fill(dropped, 0),
            dropped=dropped,
            rule=self.rule,
            replayed=captured.replayed is not None,
            ranking=None if bias is None or bias.is_meta else self.ranking(logits.detach(), bias.detach()),
        )

    @property
    def rule(self) -> str:
        return f"{self.scoring.name}_top_k"

    def choices(self, captured: Captured, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        """The experts chosen, and which of those were dropped."""
        return captured.experts.masked_fill(captured.experts == self.num_experts, NO_EXPERT), None

    def gates(self, captured: Captured, experts: Tensor) -> Tensor:
        return captured.gates

    def ranking(self, logits: Tensor, bias: Tensor) -> Tensor:
        return self.scoring.function(logits) + bias.flatten().to(logits.device)

    def _logits(self, captured: Captured) -> Tensor:
        """Find the logits among the router's outputs: only they have a column for each expert."""
        for output in captured.router_output:
            is_scores = isinstance(output, Tensor) and output.is_floating_point()
            if is_scores and output.shape[-1] == self.num_experts and output is not captured.gates:
                return output
        raise self._unreadable(f"its router gave no logits for {self.num_experts} experts")

    def _unreadable(self, reason: str) -> ValueError:
        return ValueError(f"Turnout cannot read the routing of {type(self.module).__name__}: {reason}")


class SwitchBlock(Block):
    """Switch Transformers' block. Its experts get one-hot rows, all zero for a token past the capacity."""

    logits_from = "classifier"

    def choices(self, captured: Captured, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        has_slot, ran = captured.experts.reshape(-1, self.num_experts).to(logits.device).max(-1, keepdim=True)
        # The router chooses among probabilities that it has rounded to the model's dtype.
        wanted = logits.detach().softmax(-1).to(captured.gates.dtype).argmax(-1, keepdim=True)
        return ran.where(has_slot > 0, wanted), has_slot == 0

    def replayed(self, given: tuple[Any, ...], experts: Tensor, is_idle: Tensor) -> tuple[Any, ...]:
        x, one_hot, gates = given
        logits, self._router_output = self._router_output[0], ()
        probs = logits.reshape(-1, self.num_experts).softmax(-1).to(gates.dtype)
        rows = F.one_hot(experts, self.num_experts).masked_fill(is_idle[..., None], 0)
        return x, rows.view_as(one_hot), probs.gather(-1, experts).view_as(gates)


class GemmaBlock(Block):
    """Gemma's block. Its router returns probabilities where the others return logits."""

    logits_from = "proj"


class LongcatBlock(Block):
    """LongCat's block. Its identity experts count as experts, so the indices are read from the router."""

    choices_from = "n_routed_experts"

    def choices(self, captured: Captured, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        return next(output for output in captured.router_output if not output.is_floating_point()), None

    def gates(self, captured: Captured, experts: Tensor) -> Tensor:
        """Take the router's gates, because those passed to the experts are 0 for an identity expert."""
        floats = (output for output in captured.router_output if output.is_floating_point())
        return next(t for t in floats if t.shape == experts.shape).masked_fill(experts == NO_EXPERT, 0)


class ZayaBlock(Block):
    """Zaya's block. Its last expert skips the layer, and reaches the experts module as index 0, gate 0."""

    choices_from = "num_router_classes"

    def choices(self, captured: Captured, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        skipped = (captured.experts == 0) & (captured.gates == 0)
        return captured.experts.masked_fill(skipped, self.num_experts - 1), None

    def gates(self, captured: Captured, experts: Tensor) -> Tensor:
        """Give a skip its probability. With a gate of 0, the token would count as having no expert."""
        skip = self._logits(captured).reshape(-1, self.num_experts).softmax(-1, dtype=torch.float32)[:, -1:]
        return captured.gates.where(experts != self.num_experts - 1, skip.to(captured.gates))


class KolibriBlock(Block):
    """Kolibri's block. Its selection bias is added to the logits, and not to the scores."""

    def ranking(self, logits: Tensor, bias: Tensor) -> Tensor:
        return logits + bias.to(logits.device)


# Keyed by the prefix of the router's class name.
SPECIAL_BLOCKS: dict[str, type[Block]] = {
    "SwitchTransformers": SwitchBlock,
    "Gemma4": GemmaBlock,
    "DiffusionGemma": GemmaBlock,
    "LongcatFlash": LongcatBlock,
    "Zaya": ZayaBlock,
    "Kolibri1": KolibriBlock,
}
