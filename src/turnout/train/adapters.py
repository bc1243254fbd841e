"""LoRA on a transformers model's experts and linear layers during a distillation, and merged in after it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from turnout.formats.quantized import PackedWeights
from turnout.kernels.dense_adapter import add_adapter, can_adapt
from turnout.kernels.low_rank import LowRank
from turnout.model.running import language_model, use_kernels
from turnout.observe.layers import has_moe_layers
from turnout.surgery.experts import expert_layers
from turnout.surgery.quantize import dense_weights

_ALPHA = 32


def check_adaptable(model: nn.Module, flag: str) -> None:
    if not has_moe_layers(model) or language_model(model).has_turnout_layers:
        raise ValueError(f"{flag} is for the experts of a transformers model: leave it out")
    if any(layer.is_packed for layer in expert_layers(model)):
        raise ValueError(f"{flag} changes the experts, which are quantised: leave it out")


def adapter_parameters(model: nn.Module, rank: int) -> int:
    shapes = (weights.shape for weights in adapted_weights(model, rank))
    return rank * sum(shape[:-2].numel() * (shape[-2] + shape[-1]) for shape in shapes)


def adapted_weights(model: nn.Module, rank: int) -> list[Tensor]:
    """List the weights that get an adapter, which with a `rank` of 0 are none."""
    if not rank:
        return []
    experts = (one for layer in expert_layers(model) for one in (layer.bank.w_in, layer.bank.w_out))
    return [*experts, *(linear.weight for _, linear in _linear_layers(model))]


def _linear_layers(model: Any) -> Iterator[tuple[str, nn.Linear]]:
    for weight in dense_weights(model):
        linear = model.get_submodule(weight.owners[0])
        is_plain = isinstance(linear, nn.Linear) and not isinstance(weight.tensor, PackedWeights)
        if is_plain and len(weight.names) == 1 and linear is not model.get_output_embeddings():
            yield weight.names[0], linear


@contextmanager
def merged_adapters(model: nn.Module, rank: int, seed: int) -> Iterator[list[Tensor]]:
    """Attach new adapters, yield their factors, and merge them afterwards. A `rank` of 0 does nothing."""
    if not rank:
        yield []
        return
    from turnout.saved.merging import merge  # only this needs the `gguf` package

    generator, updates = torch.Generator().manual_seed(seed), dict[str, LowRank]()
    with ExitStack() as hooks:
        for layer in expert_layers(use_kernels(model)):
            bank = layer.bank
            pair = tuple(_new_adapter(weights, rank, generator) for weights in (bank.w_in, bank.w_out))
            hooks.enter_context(
                bank.module.register_forward_pre_hook(partial(_pass_on, pair), with_kwargs=True)
            )
            updates |= {
                f"{layer.name}.experts.{name}": one for name, one in zip(bank.names, pair, strict=False)
            }
        for name, linear in _linear_layers(model):
            updates[name] = _new_adapter(linear.weight[None], rank, generator)
            hooks.enter_context(linear.register_forward_hook(partial(_add_update, updates[name])))
        yield [factor for update in updates.values() for factor in (update.a, update.b)]
    with torch.no_grad():
        merge(model, updates, None)


def _new_adapter(weights: Tensor, rank: int, generator: torch.Generator) -> LowRank:
    """Initialise as PEFT does. B lies column by column, so that the kernel need not copy it."""
    experts, outputs, inputs = weights.shape
    a = torch.empty(experts, rank, inputs).uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)
    b = torch.zeros(experts, rank, outputs).mT
    return LowRank(nn.Parameter(a.to(weights.device)), nn.Parameter(b.to(weights.device)), _ALPHA / rank)


def _add_update(adapter: LowRank, _: nn.Module, arguments: tuple[Tensor, ...], y: Tensor) -> Tensor:
    x, a, b = arguments[0], adapter.a[0], adapter.b[0]
    if can_adapt(x, a, b):
        return add_adapter(y, x, a, b, adapter.scale)
    return y + (x.to(a) @ a.T @ b.T * adapter.scale).to(y)


def _pass_on(
    adapters: Any, _: nn.Module, arguments: Any, options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    return arguments, options | {"adapters": adapters}
