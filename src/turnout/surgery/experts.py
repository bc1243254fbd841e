"""`ExpertLayer`: prune an MoE layer to fewer experts, fewer hidden units or a smaller top-k."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import chain
from typing import Any, get_args

import torch
from jaxtyping import Int64
from torch import Tensor, nn

from turnout.formats.layouts import WeightFormat, layout_of
from turnout.formats.quantized import PackedWeights, QuantizedTensor
from turnout.layer.experts import ExpertBank
from turnout.model.running import language_model
from turnout.model.tensors import copied, put
from turnout.observe.banks import Bank
from turnout.observe.layers import find_layers


@dataclass(frozen=True, eq=False)
class ExpertLayer:
    """An MoE layer of any model. Each `with_` method returns a changed copy, for `install` to swap in.

    Attributes:
        kept: after `with_experts`, each expert's number in the model in which the layer was found.
    """

    name: str
    block: nn.Module
    top_k: int
    router_name: str
    templates: Callable[[int, int], nn.Module]  # builds the model on the meta device from (experts, top_k)
    kept: Tensor | None = None

    @cached_property
    def bank(self) -> Bank:
        return bank_of(self.block.get_submodule("experts"))

    @property
    def router(self) -> nn.Module:
        return self.block.get_submodule(self.router_name)

    @property
    def num_experts(self) -> int:
        return len(self.bank.w_out)

    @property
    def d_hidden(self) -> int:
        return self.bank.w_out.shape[2]

    @property
    def is_packed(self) -> bool:
        return any(isinstance(weights, PackedWeights) for weights in (self.bank.w_in, self.bank.w_out))

    @property
    def width_block(self) -> int:
        """How many neighbouring hidden units must stay or go together, as they share a packed block."""
        if not self.is_packed:
            return 1
        gate, up, down = self._projections()
        for weights in (gate, up, down):
            if isinstance(weights, QuantizedTensor) and not block_values(weights.format):
                raise ValueError(
                    f"the experts of {self.name} are in {weights.format}, and cannot lose hidden units "
                    "without being rounded again: leave --keep-width out, or start from the unquantised model"
                )
        return block_values(down.format) if isinstance(down, QuantizedTensor) else 1

    @property
    def formats(self) -> dict[str, str | None]:
        """The format of the "gate", "up" and "down" projections. None is unquantised."""
        formats = [getattr(part, "format", None) for part in packed_parts(self.bank.w_in)] or [None]
        up_and_down = {"up": formats[-1], "down": getattr(self.bank.w_out, "format", None)}
        return (
            up_and_down if self.bank.w_in.shape[1] == self.d_hidden else {"gate": formats[0], **up_and_down}
        )

    def _projections(self) -> tuple[Tensor, Tensor, Tensor]:
        from turnout.hf.experts import projections_of

        return projections_of(self.bank.module)

    @property
    def groups(self) -> int:
        """The number of expert groups in group-limited routing. Pruning must leave them equal in size."""
        return self._setting("groups", "n_group", "num_group")

    @property
    def fewest_experts(self) -> int:
        """The fewest experts pruning may leave: two per group, to score it, and top-k in a token's groups."""
        allowed = min(self._setting("top_groups", "topk_group"), self.groups)
        return min(self.groups * max(-(-self.top_k // allowed), 2), self.num_experts)

    def _setting(self, *names: str) -> int:
        values = (getattr(holder, name, None) for holder in (self.router, self.block) for name in names)
        return next((value for value in values if isinstance(value, int) and value > 0), 1)

    def install(self, model: nn.Module) -> None:
        before = model.get_submodule(self.name)
        model.set_submodule(self.name, self.block)
        if len(bank_of(before.get_submodule("experts")).w_out) != self.num_experts:
            # transformers' load-balancing loss assumes that every layer has the config's number of experts.
            for config in (getattr(part, "config", None) for part in model.modules()):
                if getattr(config, "output_router_logits", False):
                    vars(config)["output_router_logits"] = False

    def with_experts(self, kept: Int64[Tensor, " kept"], top_k: int | None = None) -> "ExpertLayer":
        """Prune to the `kept` experts. A meta-device layer of that size shows which tensors to change."""
        top_k = top_k or self.top_k
        if (len(kept), top_k) == (self.num_experts, self.top_k):
            return self
        template, block = self.templates(len(kept), top_k).get_submodule(self.name), copied(self.block)
        if len(bank_of(template.get_submodule("experts")).w_out) != len(kept):
            raise self._refusal("the model's config has no setting for the number of experts")
        if getattr(self.router, "uses_token_ids", False) and len(kept) != self.num_experts:
            raise self._refusal("its router reads token ids, and would send them to other experts afterwards")
        stacked = {f"experts.{name}" for name in self.bank.names}
        for name, wanted in chain(template.named_parameters(), template.named_buffers()):
            path, _, attribute = name.rpartition(".")
            tensor = getattr(block.get_submodule(path), attribute)
            if not tensor.is_floating_point() and tensor.dim() > 1:
                raise self._refusal(f"{name} is a lookup table of expert indices")
            # Of stacked experts compare only axis 0: their hidden units may have been pruned already.
            sizes = list(zip(tensor.shape, wanted.shape, strict=True))[: 1 if name in stacked else None]
            for axis, (before, after) in enumerate(sizes):
                if before != after and (before, after) != (self.num_experts, len(kept)):
                    raise self._refusal(f"{name} does not have one entry per expert")
                if before != after:
                    put(block, [name], tensor := tensor.detach().index_select(axis, kept.to(tensor.device)))
        for path, part in template.named_modules():
            for name, value in vars(part).items():
                if name == "config" or (type(value) is int and name != "d_hidden"):
                    vars(block.get_submodule(path))[name] = value
        return replace(self, block=block, top_k=top_k, kept=kept if self.kept is None else self.kept[kept])

    def with_channels(self, kept: Int64[Tensor, "num_experts kept"]) -> "ExpertLayer":
        """Return the layer with each expert pruned to its `kept` hidden units, in that order.

        Of packed weights they must be whole blocks, of `width_block` units, which keep their bytes.
        """
        if torch.equal(kept.cpu(), torch.arange(self.d_hidden).expand(len(kept), -1)):
            return self
        bank, block = self.bank, copied(self.block)
        rows = kept = kept.to(bank.w_in.device)
        if bank.w_in.shape[1] != self.d_hidden:
            pairs = torch.stack([2 * kept, 2 * kept + 1], -1).flatten(1)
            rows = pairs if bank.is_interleaved else torch.cat([kept, kept + self.d_hidden], 1)
        if self.is_packed:
            from turnout.hf.experts import set_projections

            gate, up, down = self._projections()
            narrower = (_taken(gate, 1, kept), _taken(up, 1, kept), _taken(down, 2, kept))
            set_projections(block.get_submodule("experts"), *narrower)
        else:
            axes = (2, 1) if bank.is_transposed else (1, 2)
            for name, axis, index in zip(bank.names, axes, (rows, kept), strict=False):
                put(block, [f"experts.{name}"], _taken(getattr(bank.module, name), axis, index))
        if (bias := bank.biases[0]) is not None:
            put(block, [f"experts.{bank.names[2]}"], bias.detach().gather(1, rows))
        if "d_hidden" in vars(block):
            vars(block)["d_hidden"] = kept.shape[1]
        return replace(self, block=block)

    def with_matrices(self, w_in: Tensor, w_out: Tensor) -> "ExpertLayer":
        block = copied(self.block)
        for name, matrices in zip(self.bank.names, (w_in, w_out), strict=False):
            put(block, [f"experts.{name}"], self.bank.turned(matrices))
        return replace(self, block=block)

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(f"the experts of {self.name} cannot be pruned: {reason}")


def _taken(matrices: Tensor, axis: int, index: Int64[Tensor, "num_experts kept"]) -> Tensor:
    """Take each expert's own rows (axis 1) or columns (axis 2). Packed columns come in whole blocks."""
    if not isinstance(matrices, QuantizedTensor):
        shape = [index.shape[1] if number == axis else size for number, size in enumerate(matrices.shape)]
        # `take_along_dim` would copy the expanded index, at 8 bytes for each weight.
        return matrices.detach().gather(axis, index.unsqueeze(3 - axis).expand(shape))
    if axis == 1:
        return matrices.with_bytes(_taken(matrices.packed, 1, index))
    values = block_values(matrices.format)
    block_bytes = matrices.packed.shape[2] * values // matrices.width
    columns = index[:, ::values, None] // values * block_bytes + torch.arange(
        block_bytes, device=index.device
    )
    packed = _taken(matrices.packed, 2, columns.flatten(1))
    return QuantizedTensor(
        packed, matrices.format, index.shape[1], matrices.dtype, False, matrices.activations
    )


def block_values(format: str) -> int:
    """The number of weights in a block of a GGUF type, or 0 for any other format."""
    for values in () if format in (*get_args(WeightFormat), "fp8") else (1, 32, 64, 128, 256):
        with suppress(ValueError):  # a row must hold whole blocks
            layout_of(format).row_bytes(values)
            return values
    return 0


def packed_parts(weights: Any) -> list[QuantizedTensor]:
    """List the tensors of one format that weights are stored as: none if they are plain, or gate and up."""
    if isinstance(weights, QuantizedTensor):
        return [weights]
    names = weights.__tensor_flatten__()[0] if issubclass(type(weights), PackedWeights) else []
    return [getattr(weights, name) for name in names]


def expert_layers(model: nn.Module) -> list[ExpertLayer]:
    templates = cache(partial(_meta_model, model))
    layers = []
    for found in find_layers(model):
        name = next(name for name, module in model.named_modules() if module is found.module)
        router = next(name for name, child in found.module.named_children() if child is found.router)
        layers.append(ExpertLayer(name, found.module, found.top_k, router, templates))
    return layers


def bank_of(module: nn.Module) -> Bank:
    if isinstance(module, ExpertBank):
        return Bank.of_turnout(module)
    from turnout.hf.experts import bank_of

    return bank_of(module)


def _meta_model(model: nn.Module, num_experts: int, top_k: int) -> nn.Module:
    with torch.device("meta"):
        return language_model(model).rebuilt(num_experts, top_k)
