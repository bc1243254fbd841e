"""`Router`: the steps that every routing rule shares, and plain softmax top-k routing."""

import warnings
from typing import Any, Self, TypedDict

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int64
from torch import Tensor, nn

from turnout._sizes import check_sizes
from turnout._torch_internals import any_autocast_enabled
from turnout.formats.precision import at_least_float32, upcast
from turnout.routing.rebuilding import remembering, restore
from turnout.routing.reductions import best_experts
from turnout.routing.routing import NO_EXPERT, Routing, with_padding

SMALLEST_SUM = 1e-20  # of gates. A token with none must not divide by 0.


class RouterOptions(TypedDict, total=False):
    renormalize: bool | None
    selection_bias: bool
    device: torch.device | str | None
    dtype: torch.dtype | None


class Router(nn.Module):
    """The base class of routers: softmax top-k, in four steps: `project`, `score`, `choose` and `weigh`.

    Override any of them for a rule of your own. Padding, capacity, the selection bias, the losses and
    `replay` then work as they do here.

    Args:
        renormalize: whether a token's gates are scaled to sum to 1. By default only for `top_k` > 1:
            a single gate would be constant, and the task would give the router no gradient.
        selection_bias: for aux-loss-free balancing, give each expert a bias that helps to choose it and
            never weights it. `Balancer` moves it. It stays in at least float32 when the model is cast.

    Attributes:
        rule: the rule's name in records.
        is_causal: False if a token's route depends on later tokens.
        drop_order: the order that a capacity limit uses, unless the layer names another.
        uses_token_ids: with True, `project` gets each token's id as a second argument.
    """

    rule = "custom"
    is_causal = True
    drop_order = "position"
    uses_token_ids = False
    selection_bias: Tensor | None
    _warns_of_constant_gate = True  # until it has
    _known_tensors: tuple[str, ...] = ("weight", "selection_bias")  # those that `reset_parameters` sets

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.__init__ = remembering(cls)  # type: ignore[method-assign]

    def __init__(
        self,
        d_model: int,
        num_experts: int,
        top_k: int,
        *,
        renormalize: bool | None = None,
        selection_bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes(d_model=d_model, num_experts=num_experts, top_k=top_k)
        if top_k > num_experts:
            raise ValueError(f"top_k is {top_k}, but there are only {num_experts} experts to choose from")
        self.d_model, self.num_experts, self.top_k = d_model, num_experts, top_k
        self.renormalize = top_k > 1 if renormalize is None else renormalize
        self.weight = nn.Parameter(torch.empty(num_experts, d_model, device=device, dtype=dtype))
        bias = upcast(self.weight.new_empty(num_experts)) if selection_bias else None
        self.register_buffer("selection_bias", bias)
        Router.reset_parameters(self)  # a subclass has not yet made its parameters
        if not self.weight.is_meta:  # such a router may only be counted, or loaded for inference
            self._check_gate()

    def reset_parameters(self) -> None:
        """Draw the weight and zero the selection bias. A subclass's tensors get its constructor's values.

        A subclass that overrides this method sets its own tensors.
        """
        if not _resets_itself(self) and (failed := restore(self, self._known_tensors)):
            warnings.warn(
                f"{type(self).__name__}.{failed[0]} was not reset, because its router cannot be built again: "
                "set it in a reset_parameters() of that class",
                stacklevel=2,
            )
        nn.init.uniform_(self.weight, -(self.d_model**-0.5), self.d_model**-0.5)
        if self.selection_bias is not None:
            self.selection_bias.zero_()

    def _check_gate(self) -> None:
        is_constant = self.top_k == 1 < self.num_experts and self.renormalize
        if is_constant and self._warns_of_constant_gate and any(p.requires_grad for p in self.parameters()):
            self._warns_of_constant_gate = False
            warnings.warn(
                "with top_k=1 and renormalize=True every gate is the same constant, so the task cannot train "
                "the router: set renormalize=False, or take two experts",
                stacklevel=1,  # one place, so that Python shows it once for all of a model's layers
            )

    def project(self, x: Float[Tensor, "*tokens d_model"]) -> Float[Tensor, "*tokens num_experts"]:
        """Compute the router's logits, in at least float32."""
        return float32_linear(x, self.weight)

    def score(self, logits: Float[Tensor, "*tokens num_experts"]) -> Float[Tensor, "*tokens num_experts"]:
        """Turn logits into scores between 0 and 1. A token's scores, normalised, are its probabilities."""
        return logits.softmax(-1)

    def choose(
        self, ranking: Float[Tensor, "*tokens num_experts"], mask: Bool[Tensor, "*tokens"] | None
    ) -> Int64[Tensor, "*tokens top_k"]:
        """Pick each token's experts by `ranking`: the logits, or the scores plus the selection bias."""
        return best_experts(ranking, self.top_k)

    def weigh(self, chosen_scores: Float[Tensor, "*tokens top_k"]) -> Float[Tensor, "*tokens top_k"]:
        """Turn the chosen experts' scores into their gates. An empty slot scores 0."""
        return normalized(chosen_scores) if self.renormalize else chosen_scores

    def forward(
        self,
        x: Float[Tensor, "*tokens d_model"],
        mask: Bool[Tensor, "*tokens"] | None = None,
        experts: Int64[Tensor, "*tokens top_k"] | None = None,
        *,
        token_ids: Int64[Tensor, "*tokens"] | None = None,
    ) -> Routing:
        """Route the tokens. `mask` is True for real ones. `experts`, if given, replaces `choose`."""
        return self._route(self._logits(zero_padding(x, mask), mask, token_ids), mask, experts)

    def _logits(self, x: Tensor, mask: Tensor | None, token_ids: Tensor | None = None) -> Tensor:
        ids = () if token_ids is None else (token_ids if mask is None else token_ids * mask,)
        return self.project(x, *ids)

    def _route(self, logits: Tensor, mask: Tensor | None, experts: Tensor | None) -> Routing:
        logits = upcast(logits)  # a subclass may project in lower precision
        if self.top_k == 1 and not torch.compiler.is_compiling() and self.training and logits.requires_grad:
            self._check_gate()
        scores = self.score(logits)
        ranking = None if self.selection_bias is None else scores.detach() + self.selection_bias
        fills_every_slot = experts is None and type(self).choose is Router.choose
        if experts is None:
            experts = self.choose(logits.detach() if ranking is None else ranking, mask)
        if fills_every_slot:
            gates = self.weigh(scores.gather(-1, experts))
        else:
            is_empty = experts == NO_EXPERT
            chosen_scores = scores.gather(-1, experts.masked_fill(is_empty, 0)).masked_fill(is_empty, 0)
            gates = self.weigh(chosen_scores).masked_fill(is_empty, 0)
        probs = self._probs(logits, scores)
        routing = Routing(logits, probs, experts, gates, rule=self.rule, ranking=ranking)
        return routing if mask is None else with_padding(routing, mask)

    def _probs(self, logits: Tensor, scores: Tensor) -> Tensor:
        return scores if type(self).score is Router.score else normalized(scores)

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        """Keep the selection bias in float32 through a cast: bfloat16 would round its small steps away."""
        before = self.selection_bias
        super()._apply(fn, recurse)
        if before is not None and (after := self.selection_bias) is not None and after.itemsize < 4:
            self.selection_bias = before.to(after.device, torch.float32)
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        if (bias := self.selection_bias) is not None:  # with `assign` it takes the dtype of the file
            self.selection_bias = upcast(bias)

    def extra_repr(self) -> str:
        bias = "" if self.selection_bias is None else ", selection_bias=True"
        return f"num_experts={self.num_experts}, top_k={self.top_k}, renormalize={self.renormalize}{bias}"


def _resets_itself(router: Router) -> bool:
    return not type(router).reset_parameters.__module__.startswith("turnout.")


def reset_module(module: nn.Module) -> None:
    """Initialise a module's own tensors, including any that a router's own `reset_parameters` leaves out."""
    if isinstance(module, Router) and _resets_itself(module):
        restore(module, module._known_tensors)
    if callable(reset := getattr(module, "reset_parameters", None)):
        reset()


def normalized(values: Tensor) -> Tensor:
    return values / values.sum(-1, keepdim=True).clamp(min=SMALLEST_SUM)


def zero_padding(x: Tensor, mask: Tensor | None) -> Tensor:
    """Set the padding to 0. It may hold NaN, which would reach a weight's gradient."""
    return x if mask is None else x.masked_fill(~mask[..., None], 0)


def float32_linear(x: Tensor, weight: Tensor) -> Tensor:
    """`F.linear` in at least float32, also under autocast: bfloat16 logits tie often, which skews load."""
    dtype = at_least_float32(x.dtype)
    if not any_autocast_enabled():
        return F.linear(x.to(dtype), weight.to(dtype))
    with torch.autocast(x.device.type, enabled=False):
        return F.linear(x.to(dtype), weight.to(dtype))


class TopKRouter(Router):
    """Each token takes its `top_k` likeliest experts under p = softmax(W·x), with their p as gates."""

    @property
    def rule(self) -> str:  # type: ignore[override]
        return "softmax_top_k_renormalized" if self.renormalize else "softmax_top_k"
