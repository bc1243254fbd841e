"""Upcycling a dense model to an MoE with the same outputs (Komatsuzaki et al. 2022, arXiv:2212.05055)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from turnout._output import Output
from turnout._sizes import check_multiples
from turnout.model.block import DenseFFN
from turnout.model.running import logit_error, use_kernels
from turnout.model.sizes import active_parameters, parameters, weight_bytes
from turnout.model.tensors import dtype_of, put, saved_tensors
from turnout.observe.layers import has_moe_layers
from turnout.saved.devices import check_fits, place_like
from turnout.saved.folders import save_checked
from turnout.saved.models import SavedModel
from turnout.surgery.experts import expert_layers

_ROUTER_DEVIATION = 0.02
_LARGEST_ERROR = {4: 1e-3, 2: 0.1}  # by the bytes of a weight. The sums round in another order.


@dataclass(frozen=True)
class Upcycling:
    """How to upcycle: each FFN's hidden units are cut into `split` slices, and an expert copies a slice.

    The slices of one copy start with the same row in the router, so a token takes whole copies.
    """

    num_experts: int
    top_k: int
    split: int = 1
    seed: int = 0

    def __post_init__(self) -> None:
        check_multiples(**{"--experts": self.num_experts, "--split": self.split})
        check_multiples(**{"--top-k": self.top_k, "--split": self.split})
        if self.top_k > self.num_experts:
            raise ValueError(f"--top-k is {self.top_k}, but there are only {self.num_experts} experts")

    def experts(
        self, w_in: Float[Tensor, "width d_model"], w_out: Float[Tensor, "d_model d_hidden"]
    ) -> tuple[
        Float[Tensor, "num_experts own_width d_model"], Float[Tensor, "num_experts d_model own_hidden"]
    ]:
        """Cut an FFN into experts. Gates sum to 1 and each slice gets only a share, so W_out is scaled up."""
        branches, copies = len(w_in) // w_out.shape[1], self.num_experts // self.split
        slices_in = w_in.unflatten(0, (branches, self.split, -1)).transpose(0, 1).flatten(1, 2)
        slices_out = (w_out * self.split).unflatten(1, (self.split, -1)).transpose(0, 1)
        return slices_in.repeat(copies, 1, 1), slices_out.repeat(copies, 1, 1)


class Upcycled(NamedTuple):
    model_type: str | None
    total_parameters: int
    active_parameters: int
    relative_error: float  # of its logits from the dense model's, once reloaded


def upcycle(source: SavedModel, settings: Upcycling, output: Output) -> Upcycled:
    """Write the MoE, and check that it gives the dense model's logits."""
    source.check_causal()
    if has_moe_layers(source.structure):
        raise ValueError(f"{source.name} has MoE layers already: only a dense model can be upcycled")
    target = source.upcycled(settings.num_experts, settings.top_k, settings.split)
    sparse = target.build(source.loading.chosen_dtype)
    check_fits(weight_bytes(sparse), source.loading.devices, "the upcycled model")
    source.check_output(output.path, weight_bytes(sparse))
    dense = source.load_for_changing().requires_grad_(False)
    fresh = dict(_new_tensors(dense, sparse, settings))
    state = {name: tensor for name, tensor in dense.state_dict().items() if not _was_replaced(name)} | fresh
    if lost := sorted(state.keys() - sparse.state_dict().keys()):
        raise ValueError(f"{source.name} cannot be upcycled: the MoE family has no place for {lost[0]}")
    for names, template in saved_tensors(sparse):
        put(sparse, names, state[names[0]].to(template.dtype))
    sparse = use_kernels(place_like(sparse, dense).eval())
    shape = (2, min(32, target.usual_context))
    probe = torch.randint(target.tokenizer.vocabulary, shape, generator=torch.Generator().manual_seed(0))
    error = logit_error(save_checked(output.draft, target, sparse, probe), dense, probe)
    if not error <= _LARGEST_ERROR[dtype_of(dense).itemsize]:
        raise ValueError(
            f"the MoE's logits differ from the dense model's by {error:.1%}, so nothing was written"
        )
    model_type = getattr(target.config, "model_type", None)
    return Upcycled(model_type, parameters(sparse), active_parameters(sparse), error)


def _ffn_name(layer: str) -> str:
    return layer if layer.endswith(".ffn") else f"{layer.rpartition('.')[0]}.mlp"


def _was_replaced(name: str) -> bool:
    """Whether the experts replace this tensor of the dense model. They have no place for an FFN's bias."""
    return (".ffn." in name or ".mlp." in name) and (not name.endswith("bias") or ".polynorm." in name)


def _new_tensors(dense: nn.Module, sparse: nn.Module, settings: Upcycling) -> Iterator[tuple[str, Tensor]]:
    generator = torch.Generator().manual_seed(settings.seed)

    def drawn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator) * _ROUTER_DEVIATION

    for layer in expert_layers(sparse):
        ffn: Any = dense.get_submodule(_ffn_name(layer.name))
        if isinstance(ffn, DenseFFN):
            matrices = (ffn.up.weight, ffn.down.weight)
        else:
            matrices = (torch.cat([ffn.gate_proj.weight, ffn.up_proj.weight]), ffn.down_proj.weight)
        stacks = zip(layer.bank.names, settings.experts(*matrices), strict=False)
        tensors = {f"experts.{name}": stack for name, stack in stacks}
        rows = drawn(settings.num_experts // settings.split, matrices[0].shape[1])
        tensors[f"{layer.router_name}.weight"] = rows.repeat_interleave(settings.split, 0)
        for name, template in layer.block.state_dict().items():
            if name.startswith("experts.polynorm."):
                parameter = ffn.get_parameter(name.removeprefix("experts."))
                tensors[name] = parameter.expand(template.shape).clone()
            elif name not in tensors:  # of a shared expert
                tensors[name] = torch.zeros(template.shape) if "down_proj" in name else drawn(*template.shape)
        yield from ((f"{layer.name}.{name}", tensor) for name, tensor in tensors.items())
