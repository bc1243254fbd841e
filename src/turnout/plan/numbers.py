"""Derive a model's `Shape` from sizes that the user gives. What they do not determine stays unknown."""

from typing import Annotated, Self

from pydantic import BaseModel, Field, model_validator

from turnout._sizes import CacheGrowth, check_multiples
from turnout._units import in_count
from turnout.plan.scenario import VALUE_BYTES, Dtype
from turnout.plan.shape import MOST_LAYERS, Attention, ExpertLayers, Shape, check_routing

_Width = Annotated[int, Field(gt=0, le=1 << 24)]
_Parameters = Annotated[int, Field(gt=0, le=10**16)]
_Layers = Annotated[int, Field(ge=0, le=MOST_LAYERS)]
_ROUNDING_OF_PUBLISHED_COUNTS = 0.1
# Each size means nothing without at least one of the sizes beside it.
_NEEDS = {
    "num_experts": ("top_k",),
    "top_k": ("num_experts",),
    "dense_layers": ("depth",),
    "d_hidden": ("d_model",),
    "activation": ("d_hidden",),
    "bias": ("d_hidden",),
    "shared_experts": ("d_hidden",),
    "heads": ("depth",),
    "kv_heads": ("heads",),
    "d_head": ("heads",),
    "d_kv_latent": ("depth",),
    "d_rotary": ("d_kv_latent",),
    "window": ("heads", "d_kv_latent"),
    "global_every": ("window",),
}


def flag_of(name: str) -> str:
    return "--" + name.removeprefix("num_").replace("_", "-")


class Numbers(BaseModel, extra="forbid", frozen=True):
    """The sizes that a user gives in place of a model, named as in `DecoderConfig`."""

    total_parameters: _Parameters | None = None
    active_parameters: _Parameters | None = None
    num_experts: _Width | None = None
    top_k: _Width | None = None
    depth: Annotated[_Layers, Field(gt=0)] | None = None
    dense_layers: _Layers = 0
    d_model: _Width | None = None
    d_hidden: _Width | None = None
    d_latent: _Width | None = None
    activation: str | None = None
    bias: bool = False
    shared_experts: Annotated[int, Field(ge=0, le=1 << 10)] = 0
    heads: _Width | None = None
    kv_heads: _Width | None = None
    d_head: _Width | None = None
    d_kv_latent: _Width | None = None
    d_rotary: _Width | None = None
    window: Annotated[int, Field(gt=0, le=1 << 32)] | None = None
    global_every: _Width | None = None
    vocabulary: _Width | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.num_experts and self.top_k:
            check_routing(self.num_experts, self.top_k)
        if self.heads and self.kv_heads:
            check_multiples(heads=self.heads, kv_heads=self.kv_heads)
        if (self.active_parameters or 0) > (self.total_parameters or float("inf")):
            raise ValueError("the active parameters cannot be more than the total")
        return self

    def shape(self, name: str, dtype: Dtype) -> Shape:
        """Derive the model's shape, with a KV cache in `dtype`."""
        self._check_complete()
        layers, notes = [], []
        total, active = self.total_parameters, self.active_parameters
        if self.num_experts and self.top_k:
            count = self.depth and self.depth - self.dense_layers
            if self.d_hidden and not (total or active):
                count = count or 1
                total = count * (self.num_experts * self._expert_size() + self._unrouted_size())
                which = "one MoE layer" if count == 1 else "the MoE layers"
                notes.append(f"Only the parameters of {which} are counted. --vocabulary adds the rest.")
            routed = count * self.num_experts * self._expert_size() if count and self.d_hidden else None
            total, active, routed = _completed(total, active, routed, self.top_k, self.num_experts)
            unrouted = count * self._unrouted_size() if count and self.d_hidden else 0
            if total and routed and unrouted and unrouted > total - routed:
                raise ValueError("by their widths the MoE layers alone have more parameters than the total")
            routing = {"num_experts": self.num_experts, "top_k": self.top_k, "parameters": routed}
            layers.append(ExpertLayers(count=count, d_token=self.d_latent or self.d_model, **routing))
        elif active and total != active:
            raise ValueError("--active-parameters needs --experts and --top-k")
        return Shape(
            name=name,
            total_parameters=total,
            active_parameters=active if layers else total,
            d_model=self.d_model,
            layers=layers,
            attention=self._attention(),
            cache=self._cache(int(VALUE_BYTES[dtype])),
            dtype=dtype,
            notes=notes,
        )

    def _check_complete(self) -> None:
        for name, needed in _NEEDS.items():
            if getattr(self, name) and not any(getattr(self, other) for other in needed):
                raise ValueError(f"{flag_of(name)} needs {' or '.join(map(flag_of, needed))} as well")
        if (self.d_hidden or self.d_latent) and not self.num_experts:
            raise ValueError("the experts' widths need --experts and --top-k")
        if self.depth and self.dense_layers >= self.depth:
            raise ValueError(f"{self.dense_layers} dense layers leave none of the {self.depth} for experts")
        if not (self.num_experts or self.heads or self.d_kv_latent or self.total_parameters):
            raise ValueError("there is nothing to plan: name a model, or give --experts and --top-k")

    def _expert_size(self, d_token: int | None = None, experts: int = 1) -> int:
        """Count an expert's parameters. Several `experts` count as one with that many times `d_hidden`."""
        assert self.d_model
        assert self.d_hidden
        d_token, d_hidden = d_token or self.d_latent or self.d_model, experts * self.d_hidden
        inner = d_hidden * (2 if self._is_gated() else 1)
        return (inner + d_hidden) * d_token + self.bias * (inner + d_token)

    def _is_gated(self) -> bool:
        if self.activation in (None, "polynorm"):
            return True
        from turnout.kernels.activations import activation_named

        return activation_named(self.activation).gated

    def _unrouted_size(self) -> int:
        """Count an MoE layer's other parameters: its router, latent projections and shared experts."""
        assert self.d_model
        assert self.num_experts
        shared = self._expert_size(self.d_model, self.shared_experts) if self.shared_experts else 0
        return self.d_model * (self.num_experts + 2 * (self.d_latent or 0)) + shared

    def _d_head(self) -> int:
        assert self.heads
        if self.d_head:
            return self.d_head
        if not self.d_model or self.d_model % self.heads:
            raise ValueError("--heads needs --d-head, or a --d-model that it divides")
        return self.d_model // self.heads

    def _attention(self) -> Attention | None:
        if not (self.depth and self.heads) or (self.d_kv_latent and not self.d_head):
            return None
        d_head = self._d_head()
        return Attention(layers=self.depth, heads=self.heads, d_head=d_head, d_cached=self._d_cached())

    def _d_cached(self) -> int | None:
        return self.d_kv_latent and self.d_kv_latent + (self.d_rotary or 0)

    def _cache(self, value_bytes: int) -> list[CacheGrowth] | None:
        if not self.depth or not (self.heads or self.d_kv_latent):
            return None
        if d_cached := self._d_cached():
            size = d_cached * value_bytes
        else:
            size = 2 * (self.kv_heads or self.heads or 0) * self._d_head() * value_bytes
        unbounded = -(-self.depth // self.global_every) if self.global_every else 0
        groups = ((unbounded, None), (self.depth - unbounded, self.window))
        return [CacheGrowth(0, layers * size, window) for layers, window in groups if layers]


def _completed(
    total: int | None, active: int | None, routed: int | None, top_k: int, num_experts: int
) -> tuple[int | None, int | None, int | None]:
    """Derive the missing parameter count from the other two, as total − active = routed·(1 − k/E)."""
    if total and active and top_k == num_experts and active != total:
        raise ValueError("a token that takes every expert uses all the parameters: active must equal total")
    if total and active and top_k < num_experts:
        implied = (total - active) * num_experts // (num_experts - top_k)
        if not 0 < implied <= total:
            bounds = f"at least {in_count(total * top_k // num_experts)} and below {in_count(total)}"
            rule = f"with {top_k} of {num_experts} experts, the active parameters must be {bounds}"
            raise ValueError(f"{rule}: got {in_count(active)}")
        if routed and abs(routed / implied - 1) > _ROUNDING_OF_PUBLISHED_COUNTS:
            raise ValueError(
                f"the widths give the routed experts {in_count(routed)} parameters, but the total and "
                f"active ones imply {in_count(implied)}"
            )
        return total, active, implied
    if routed is None:
        return total, active, None
    idle = routed - routed * top_k // num_experts
    if (total := total or (active or 0) + idle) < routed:
        raise ValueError(
            f"by their widths the routed experts alone have {in_count(routed)} parameters, of which "
            f"{in_count(routed - idle)} are active: that is more than was given for the whole model"
        )
    return total, total - idle, routed
