"""`MoE`: a sparse Mixture-of-Experts layer that replaces a dense FFN."""

from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Bool, Float, Int64
from torch import Tensor, nn

from turnout._sizes import check_sizes
from turnout.kernels.backend import ProductFormat
from turnout.layer.dispatch import Dispatcher, LocalDispatcher
from turnout.layer.experts import POLYNORM, ExpertBank
from turnout.layer.script import Script
from turnout.layer.tap import Tap
from turnout.routing.capacity import check_capacity, renormalized_after_drops, within_capacity
from turnout.routing.router import Router, reset_module, zero_padding
from turnout.routing.routing import NO_EXPERT, Routing, check_mask, with_drops, with_padding
from turnout.routing.rules import router_named

_NORM_EPSILON = 1e-6


class MoE(nn.Module):
    """An MoE layer: y = Σ gᵢ·Eᵢ(x) over each token's `top_k` experts (Shazeer et al. 2017, arXiv:1701.06538).

    By default no token is dropped, and no token's result depends on the others. The layer returns y alone:
    `turnout.watch` shows its routing, and `turnout.Balancer` turns that into a load-balancing loss.

    Args:
        d_hidden: the hidden width of each expert.
        router: "top_k", "switch", "gshard", "noisy_top_k", "sigmoid" or "expert_choice". Or a module that
            turns (x, mask) into a `Routing`, such as those in `turnout.routers`.
        renormalize, selection_bias: as for `turnout.routers.Router`, if `router` is a name.
        causal: False allows a router that lets a token's route depend on later tokens.
        capacity_factor: each expert takes at most ceil(factor·T·k/E) choices in a call. None drops nothing.
        drop_order: which choices get capacity slots first: "position", "first_choices" or "probability".
        renormalize_after_drop: whether the gates that are left are scaled back up to their old sum.
        activation: "swiglu", "geglu", "capped_swiglu", "polynorm", "gelu", "relu" or "relu2".
        bias: whether the experts' two projections have biases.
        shared_experts: how many more experts every token takes, with a gate of 1.
        d_latent: the routed experts work in this width, between two projections (LatentMoE).
        latent_norm: whether their weighted sum gets an RMSNorm (Stable LatentMoE).
        product_format: "mxfp8" rounds the operands of the experts' GEMMs, forward and backward. It is
            emulated, so it shows what the format does to accuracy, and is slower.
        backend: as for `apply_experts`.
    """

    def __init__(
        self,
        d_model: int,
        d_hidden: int,
        num_experts: int,
        top_k: int,
        *,
        router: str | nn.Module = "top_k",
        renormalize: bool | None = None,
        selection_bias: bool | None = None,
        causal: bool = True,
        capacity_factor: float | None = None,
        drop_order: str | None = None,
        renormalize_after_drop: bool = False,
        activation: str = "swiglu",
        bias: bool = False,
        shared_experts: int = 0,
        d_latent: int | None = None,
        latent_norm: bool = False,
        product_format: ProductFormat | None = None,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes(d_model=d_model, d_hidden=d_hidden, num_experts=num_experts, top_k=top_k)
        check_sizes(shared_experts=shared_experts, least=0)
        self.d_model, self.d_hidden, self.num_experts, self._top_k = d_model, d_hidden, num_experts, top_k
        place: dict[str, Any] = {"device": device, "dtype": dtype}
        self.router = self._new_router(router, place, renormalize=renormalize, selection_bias=selection_bias)
        if causal and not getattr(self.router, "is_causal", True):
            raise ValueError(
                f"a causal model cannot use the {self.rule} router, because a token's route would depend on "
                "later tokens. An MoE takes it with causal=False, for a model such as an encoder"
            )
        if drop_order is not None and capacity_factor is None:
            raise ValueError("drop_order needs a capacity_factor: without one nothing is dropped")
        self.capacity_factor, self.renormalize_after_drop = capacity_factor, renormalize_after_drop
        self.drop_order = drop_order or getattr(self.router, "drop_order", Router.drop_order)
        if capacity_factor is not None:
            check_capacity(capacity_factor, self.drop_order)

        self.down = self.norm = self.up = None
        if d_latent is not None:
            check_sizes(d_latent=d_latent)
            self.down = nn.Linear(d_model, d_latent, bias=False, **place)
            self.norm = nn.RMSNorm(d_latent, _NORM_EPSILON, **place) if latent_norm else None
            self.up = nn.Linear(d_latent, d_model, bias=False, **place)
        elif latent_norm:
            raise ValueError("latent_norm needs a d_latent")
        form: dict[str, Any] = place | {"activation": activation, "bias": bias, "backend": backend}
        form["product_format"] = product_format
        self.experts = ExpertBank(d_latent or d_model, d_hidden, num_experts, **form)
        # Shared experts side by side are one wider expert, unless each has a norm of its own.
        is_normed = activation == POLYNORM
        count, width = (shared_experts, d_hidden) if is_normed else (1, shared_experts * d_hidden)
        self.shared = ExpertBank(d_model, width, count, is_shared=True, **form) if shared_experts else None
        self._dispatcher: Dispatcher = LocalDispatcher()
        self._tap, self._script = Tap(), Script()

    def _new_router(self, router: str | nn.Module, place: dict[str, Any], **options: Any) -> nn.Module:
        sizes: dict[str, Any]
        sizes = {"d_model": self.d_model, "num_experts": self.num_experts, "top_k": self._top_k}
        given = {name: value for name, value in options.items() if value is not None}
        if isinstance(router, str):
            return router_named(router)(**sizes, **given, **place)
        if not isinstance(router, nn.Module):
            raise TypeError(f"router must be a name or an instance of torch.nn.Module, got {router!r}")
        if given:
            names = " and ".join(given)
            raise ValueError(f"this router is already built: give {names} to it, not to the layer")
        for name, size in sizes.items():
            if (router_size := getattr(router, name, size)) != size:
                raise ValueError(f"the layer's {name} is {size}, but its router's is {router_size}")
        return router.to(**place)

    def reset_parameters(self) -> None:
        """Initialise every parameter and buffer of the layer, as after `to_empty`."""
        for part in self.modules():
            if part is not self:
                reset_module(part)

    @property
    def top_k(self) -> int:
        return getattr(self.router, "top_k", self._top_k)

    @property
    def rule(self) -> str:
        return getattr(self.router, "rule", Router.rule)

    @property
    def uses_token_ids(self) -> bool:
        return getattr(self.router, "uses_token_ids", False)

    def forward(
        self,
        x: Float[Tensor, "*tokens d_model"],
        mask: Bool[Tensor, "*tokens"] | None = None,
        *,
        token_ids: Int64[Tensor, "*tokens"] | None = None,
    ) -> Float[Tensor, "*tokens d_model"]:
        """Run the layer. `mask` is False for padding, which skips experts and statistics, and gives zeros.

        `token_ids` are for a router whose `uses_token_ids` is True. Others ignore them.
        """
        if x.dim() == 0 or x.shape[-1] != self.d_model:
            raise ValueError(f"x must be [..., {self.d_model}], got {list(x.shape)}")
        check_mask(mask, x.shape[:-1])
        if self.down is not None or not isinstance(self.router, Router):
            x = zero_padding(x, mask)
        routing = self._route(x, mask, token_ids)
        self._tap.publish(routing, self)  # during a `watch` this hands the routing to it (tap.py)
        rows = x.reshape(-1, self.d_model)
        experts, gates = (t.reshape(-1, routing.top_k) for t in (routing.kept_experts, routing.gates))
        sent = rows if self.down is None else self.down(rows)
        combined = self._dispatcher.start(self.experts, sent, experts, gates, self.top_k)
        shared = self._run_shared(rows, mask)  # while the tokens travel, if they do
        y = combined()
        if self.up is not None:
            y = self.up(y if self.norm is None else self.norm(y.to(rows.dtype)))
        if shared is not None:
            y = y + shared
        self._script.guard(y)  # during a `replay` this makes a backward after the block raise (script.py)
        return y.view_as(x)

    def _route(self, x: Tensor, mask: Tensor | None, token_ids: Tensor | None) -> Routing:
        ids = {"token_ids": token_ids} if self.uses_token_ids else {}
        if ids and (token_ids is None or token_ids.shape != x.shape[:-1]):
            found = "none" if token_ids is None else list(token_ids.shape)
            raise ValueError(
                f"{type(self.router).__name__} needs token_ids of {list(x.shape[:-1])}, got {found}"
            )
        # During a `replay` the script holds recorded experts, and the router computes only their gates.
        if (choices := self._script.choices_for(x)) is not None:
            experts, dropped = choices
            routing = replace(self._checked(self.router(x, mask, experts, **ids), x, mask), replayed=True)
            routing = routing if dropped is None else with_drops(routing, dropped)
        else:
            routing = self._checked(self.router(x, mask, **ids), x, mask)
            if self.capacity_factor is not None:
                routing = within_capacity(routing, self.top_k, self.capacity_factor, self.drop_order)
        return renormalized_after_drops(routing) if self.renormalize_after_drop else routing

    def _checked(self, routing: Routing, x: Tensor, mask: Tensor | None) -> Routing:
        """Check the shapes of a router's result, and mask the padding if a custom router has not."""
        if not isinstance(routing, Routing):
            raise TypeError(f"a router must return a turnout.Routing, got {type(routing).__name__}")
        tokens, slots = x.shape[:-1], routing.experts.shape[-1:]
        scores = (*tokens, self.num_experts)
        choices = scores if slots == (self.num_experts,) else (*tokens, self.top_k)
        for name, shape in (("logits", scores), ("probs", scores), ("experts", choices), ("gates", choices)):
            if (actual := getattr(routing, name).shape) != shape:
                raise ValueError(f"the router's {name} must be {list(shape)}, got {list(actual)}")
        return with_padding(routing, mask) if mask is not None and routing.mask is None else routing

    def _run_shared(self, rows: Tensor, mask: Tensor | None) -> Tensor | None:
        if self.shared is None:
            return None
        experts = torch.arange(len(self.shared.w_in), device=rows.device).expand(len(rows), -1)
        experts = experts if mask is None else experts.masked_fill(~mask.reshape(-1, 1), NO_EXPERT)
        return self.shared(rows, experts, rows.new_ones(experts.shape))

    def extra_repr(self) -> str:
        return "" if self.capacity_factor is None else f"capacity_factor={self.capacity_factor}"
