"""Calibration: one pass over some text, which saves the inputs of chosen modules to disk."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from turnout._progress import Advance
from turnout.compress.memory import in_chunks, release_freed_memory
from turnout.compress.records import read_records, writing_records
from turnout.model.running import device_of, language_model, logits_of
from turnout.saved.spill import spilled

_MOST_INPUTS = 3  # tokens, experts and gates


class Call(NamedTuple):
    """One recorded forward call of a module: its inputs and, if asked for, output gradient and output."""

    inputs: list[Tensor]
    gradient: Tensor | None
    output: Tensor | None


class Sites(NamedTuple):
    """Names of modules whose inputs to record. `scored` ones add the output gradient, every second batch."""

    always: Collection[str]
    scored: Collection[str] = ()
    with_output: Collection[str] = ()


@dataclass(frozen=True)
class Calibration:
    folder: Path
    batches: range
    devices: Mapping[str, torch.device]  # of each module

    @property
    def halves(self) -> tuple["Calibration", "Calibration"]:
        """Split the batches in two: one half fits candidates, the other scores them on unseen text."""
        return replace(self, batches=self.batches[::2]), replace(self, batches=self.batches[1::2])

    def calls(self, name: str) -> list[Call]:
        return list(self.each_call(name))

    def each_call(self, name: str) -> Iterator[Call]:
        """Read a module's calls a batch at a time. The output head's gradients are as large as its logits."""
        for batch in self.batches:
            kept = read_records(_file(self.folder, batch), f"{name}/")
            kept = {key: tensor.to(self.devices[name]) for key, tensor in kept.items()}
            for number in range(sum(key.endswith("/0") for key in kept)):
                inputs = [kept[key] for place in range(_MOST_INPUTS) if (key := f"{number}/{place}") in kept]
                yield Call(inputs, kept.get(f"{number}/gradient"), kept.get(f"{number}/output"))

    def rows(self, name: str) -> list[Tensor]:
        """Each input of a module over all its calls, with a row for each token. Empty if it never ran."""
        inputs = zip(*(call.inputs for call in self.each_call(name)), strict=True)
        return [torch.cat([x.reshape(-1, x.shape[-1]) for x in tensors]) for tensors in inputs]


def calibrate(
    model: nn.Module, batches: Sequence[Tensor], sites: Sites, folder: Path, advance: Advance
) -> Calibration:
    """Run the model on each batch and save the `sites`' activations in `folder`. Skip saved batches."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, tokens in enumerate(batches):
        if not _file(folder, number).exists():
            batch_sites = sites if number % 2 else Sites(sites.always)
            with writing_records(_file(folder, number)) as keep:
                _recorded(model, tokens.to(device_of(model)), batch_sites, keep, folder, seed=number)
            release_freed_memory()
        advance(tokens.numel())
    names = (*sites.always, *sites.scored)
    devices = {name: next(model.get_submodule(name).parameters()).device for name in names}
    return Calibration(folder, range(len(batches)), devices)


def recorded_bytes(model: nn.Module, batches: Sequence[Tensor], sites: Sites) -> int:
    """Estimate the bytes that `calibrate` writes. The model may be on the meta device."""
    embedding = language_model(model).embedding.weight
    every, scored = (sum(batch.numel() for batch in some) for some in (batches, batches[1::2]))
    values = 0
    for name in {*sites.always, *sites.scored}:
        module, d_model = model.get_submodule(name), embedding.shape[1]
        outputs, inputs = module.weight.shape if isinstance(module, nn.Linear) else (d_model, d_model)
        values += inputs * (every if name in sites.always else scored)
        values += outputs * scored * ((name in sites.scored) + (name in sites.with_output))
    return values * embedding.dtype.itemsize


def _file(folder: Path, batch: int) -> Path:
    return folder / f"batch-{batch}.records"


def _recorded(
    model: nn.Module,
    tokens: Tensor,
    sites: Sites,
    keep: Callable[[str, Tensor], None],
    scratch: Path,
    seed: int,
) -> None:
    calls: Counter[str] = Counter()
    is_recomputing = False

    def after(name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
        call, output = f"{name}/{calls[name]}/", first_of(result)
        if name in sites.scored and not output.requires_grad:
            output.requires_grad_()
        if not is_recomputing:
            calls[name] += 1
            given = args[:_MOST_INPUTS] or [kwargs["hidden_states"]]
            for number, tensor in enumerate(takewhile(lambda arg: isinstance(arg, Tensor), given)):
                keep(f"{call}{number}", tensor)
            if name in sites.with_output:
                keep(f"{call}output", output)
            if name in sites.scored:
                output.register_hook(partial(keep, f"{call}gradient"))
        if name not in sites.scored:
            return result
        copy = output.clone()  # the caller may change it in place
        return (copy, *result[1:]) if isinstance(result, tuple) else copy

    with ExitStack() as stack, torch.set_grad_enabled(bool(sites.scored)):
        for name in dict.fromkeys([*sites.always, *sites.scored]):
            hook = model.get_submodule(name).register_forward_hook(partial(after, name), with_kwargs=True)
            stack.callback(hook.remove)
        # transformers' own activation checkpointing needs training mode, with its dropout and router noise.
        for block in _blocks(model) if sites.scored else ():
            stack.enter_context(
                patch.object(block, "forward", partial(_checkpointed, block.forward, scratch))
            )
        if sites.scored and tokens.is_cpu:
            attention = partial(_in_float32, F.scaled_dot_product_attention)
            stack.enter_context(patch.object(F, "scaled_dot_product_attention", attention))
        heads = logits_of(model, tokens, with_mtp=True)
        if not all(chunk.isfinite().all() for logits in heads for chunk in in_chunks(logits.detach())):
            raise FloatingPointError("the logits on the calibration text are not finite: try --dtype float32")
        if sites.scored:
            is_recomputing, generator = True, torch.Generator().manual_seed(seed)
            torch.autograd.backward(heads, [_sampled_gradient(logits, generator) for logits in heads])


def _in_float32(attention: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    """Run attention in float32. Without bfloat16 units its 16-bit backward pass is many times slower."""

    def cast(value: Any) -> Any:
        return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value

    return attention(*map(cast, args), **{key: cast(value) for key, value in kwargs.items()}).to(
        args[0].dtype
    )


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield a model's layers: the entries of its outermost lists of modules."""
    for child in module.children():
        yield from child.children() if isinstance(child, nn.ModuleList) else _blocks(child)


def _checkpointed(forward: Callable[..., Any], scratch: Path, /, *args: Any, **kwargs: Any) -> Any:
    """Run a layer with activation checkpointing. Its input, all that backward needs, waits on disk."""
    with saved_tensors_hooks(lambda tensor: spilled(tensor.detach(), scratch), lambda tensor: tensor):
        return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)


@torch.no_grad()
def _sampled_gradient(logits: Float[Tensor, "*tokens vocabulary"], generator: torch.Generator) -> Tensor:
    """The loss's gradient on targets that the model draws itself. Its square is the KL's curvature."""
    gradient = torch.empty_like(logits, memory_format=torch.contiguous_format)
    for chunk, place in zip(in_chunks(logits), in_chunks(gradient), strict=True):
        probabilities = chunk.float().softmax(-1)
        drawn = torch.multinomial(probabilities.cpu(), 1, generator=generator).to(chunk.device)
        place.copy_(probabilities.scatter_(1, drawn, probabilities.gather(1, drawn) - 1))
    return gradient


def first_of(result: Any) -> Tensor:
    return result[0] if isinstance(result, tuple) else result
