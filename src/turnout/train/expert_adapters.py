"""LoRA on a transformers model's experts for the length of a distillation, and merged into them after it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from turnout.kernels.low_rank import LowRank
from turnout.model.running import language_model, use_kernels
from turnout.observe.layers import has_moe_layers
from turnout.surgery.experts import expert_layers

_ALPHA = 32


def check_adaptable(model: nn.Module, flag: str) -> None:
    if not has_moe_layers(model) or language_model(model).has_turnout_layers:
        raise ValueError(f"{flag} is for the experts of a transformers model: leave it out")
    if any(layer.is_packed for layer in expert_layers(model)):
        raise ValueError(f"{flag} changes the experts, which are quantised: leave it out")


def adapter_parameters(model: nn.Module, rank: int) -> int:
    banks = (layer.bank for layer in expert_layers(model)) if rank else ()
    return rank * sum(len(w) * (w.shape[1] + w.shape[2]) for bank in banks for w in (bank.w_in, bank.w_out))


@contextmanager
def expert_adapters(model: nn.Module, rank: int, seed: int) -> Iterator[list[Tensor]]:
    """Yield the factors to train, which with a `rank` of 0 are none."""
    if not rank:
        yield []
        return
    from turnout.saved.merging import merge  # only this needs the `gguf` package

    generator, updates = torch.Generator().manual_seed(seed), dict[str, LowRank]()
    with ExitStack() as hooks:
        for layer in expert_layers(use_kernels(model)):
            bank = layer.bank
            pair = tuple(_new_adapter(weights, rank, generator) for weights in (bank.w_in, bank.w_out))
            hooks.enter_context(bank.module.register_forward_pre_hook(partial(_pass, pair), with_kwargs=True))
            updates |= {
                f"{layer.name}.experts.{name}": one for name, one in zip(bank.names, pair, strict=False)
            }
        yield [factor for update in updates.values() for factor in (update.a, update.b)]
    with torch.no_grad():
        merge(model, updates, None)


def _new_adapter(weights: Tensor, rank: int, generator: torch.Generator) -> LowRank:
    """Initialise as PEFT does. B lies column by column, so that the kernel need not copy it."""
    experts, outputs, inputs = weights.shape
    a = torch.empty(experts, rank, inputs).uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)
    b = torch.zeros(experts, rank, outputs).mT
    return LowRank(nn.Parameter(a.to(weights.device)), nn.Parameter(b.to(weights.device)), _ALPHA / rank)


def _pass(adapters: Any, _: nn.Module, arguments: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return arguments, options | {"adapters": adapters}
