"""`Shape`: the parameter counts and layer sizes that a plan is computed from. None means unknown."""

from typing import NamedTuple

from pydantic import BaseModel

from turnout._sizes import CacheGrowth, check_sizes
from turnout.plan.scenario import VALUE_BYTES, Dtype

MOST_EXPERTS, MOST_LAYERS = 1 << 16, 1 << 10
_MOST_DRAWS_FOR_A_BATCH = 1 << 20


def check_routing(num_experts: int, top_k: int) -> None:
    check_sizes(num_experts=num_experts, top_k=top_k)
    if top_k > num_experts:
        raise ValueError(f"a token cannot take {top_k:,} of {num_experts:,} experts")
    if num_experts > MOST_EXPERTS or num_experts * top_k > _MOST_DRAWS_FOR_A_BATCH:
        raise ValueError(
            f"{top_k:,} of {num_experts:,} experts is too many to simulate: the limits are "
            f"{MOST_EXPERTS:,} experts, and {_MOST_DRAWS_FOR_A_BATCH:,} for the number of experts times top-k"
        )


class Split(NamedTuple):
    """An amount for the routed experts, and the same for the rest of the model."""

    experts: float
    rest: float


class ExpertLayers(BaseModel, frozen=True):
    """The sizes of a group of `count` identically shaped MoE layers.

    Attributes:
        d_token: the width of an expert's input: the latent width if there is one, or else `d_model`.
        parameters: the routed experts' parameters in all these layers.
    """

    count: int | None = None
    num_experts: int
    top_k: int
    d_token: int | None = None
    parameters: int | None = None

    @property
    def ratio(self) -> float:
        return self.top_k / self.num_experts

    @property
    def active_parameters(self) -> int:
        return (self.parameters or 0) * self.top_k // self.num_experts


class Attention(BaseModel, frozen=True):
    """The attention layers' sizes. Under MLA, `d_cached` is the width of the KV latent plus its RoPE key."""

    layers: int
    heads: int
    d_head: int
    d_cached: int | None = None


class Shape(BaseModel, frozen=True):
    """A model's parameter counts and layer sizes.

    Attributes:
        layers: the MoE layers, commonest kind first. Those of MTP modules are left out.
        cache: how the KV cache grows, with values in `dtype`, which the activations have too.
        saved_bytes: the size of the weights as they are saved, if some are quantised.
        saved_expert_bytes, saved_formats: the routed experts' part of that, and the quantised formats.
        adapter_per_rank: the parameters of a LoRA adapter of rank 1, if they were counted on the model.
        context: the trained context, for one of Turnout's own models.
    """

    name: str
    total_parameters: int | None = None
    active_parameters: int | None = None
    d_model: int | None = None
    layers: list[ExpertLayers] = []
    attention: Attention | None = None
    cache: list[CacheGrowth] | None = None
    dtype: Dtype = "bfloat16"
    saved_bytes: int | None = None
    saved_expert_bytes: int = 0
    saved_formats: list[str] = []
    adapter_per_rank: Split | None = None
    context: int | None = None
    notes: list[str] = []

    @property
    def routed_parameters(self) -> int:
        return sum(layers.parameters or 0 for layers in self.layers)

    @property
    def always_on_parameters(self) -> int | None:
        if self.active_parameters is None or any(layers.parameters is None for layers in self.layers):
            return None
        return self.active_parameters - sum(layers.active_parameters for layers in self.layers)

    @property
    def depth(self) -> int:
        """The layers with experts or those with attention, whichever are more. It is 0 if unknown."""
        return max(sum(one.count or 0 for one in self.layers), self.attention.layers if self.attention else 0)

    def value_bytes(self, weight_format: str) -> Split:
        """Return the mean bytes of a weight in this format."""
        if weight_format != "saved":
            return Split(VALUE_BYTES[weight_format], VALUE_BYTES[weight_format])
        routed, rest = self.routed_parameters, (self.saved_bytes or 0) - self.saved_expert_bytes
        others = (self.total_parameters or 0) - routed
        return Split(self.saved_expert_bytes / max(routed, 1), rest / max(others, 1))

    def cache_bytes(self, tokens: int) -> int | None:
        return None if self.cache is None else sum(growth.bytes_at(tokens) for growth in self.cache)

    def with_routing(self, num_experts: int | None, top_k: int | None) -> "Shape":
        """Change the number of experts or top-k. Experts keep their size, and routers have a row for each."""
        if (num_experts, top_k) != (None, None) and not self.layers:
            raise ValueError(f"{self.name} is dense, so it has no experts to change")
        changed, routers = [], 0
        for before in self.layers:
            count = before.num_experts if num_experts is None else num_experts
            check_routing(count, k := before.top_k if top_k is None else top_k)
            parameters = before.parameters and before.parameters * count // before.num_experts
            routing = {"num_experts": count, "top_k": k, "parameters": parameters}
            changed.append(before.model_copy(update=routing))
            routers += (count - before.num_experts) * (before.count or 0) * (self.d_model or 0)
        if changed == self.layers:
            return self
        assert self.total_parameters is not None
        assert self.always_on_parameters is not None
        routed = sum(layers.parameters or 0 for layers in changed)
        active = sum(layers.active_parameters for layers in changed)
        name = f"{self.name}, changed to {changed[0].top_k} of {changed[0].num_experts} experts"
        counts = {
            "total_parameters": self.total_parameters + routers + routed - self.routed_parameters,
            "active_parameters": self.always_on_parameters + routers + active,
        }
        if self.saved_bytes:
            size = self.value_bytes("saved")
            counts["saved_expert_bytes"] = experts = round(routed * size.experts)
            counts["saved_bytes"] = experts + round((counts["total_parameters"] - routed) * size.rest)
        return self.model_copy(update={"name": name, "layers": changed, "adapter_per_rank": None, **counts})
