"""Calibration: one pass over some text, which saves the inputs of chosen modules to disk."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import save
from torch import Tensor, nn

from turnout._files import open_tensors, replacing
from turnout._progress import Advance
from turnout.model.running import device_of, logits_of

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
        calls: list[Call] = []
        for batch in self.batches:
            with open_tensors(_file(self.folder, batch)) as file:
                keys = [key for key in file.offset_keys() if key.startswith(f"{name}/")]
                kept = {key.removeprefix(name): file.get_tensor(key).to(self.devices[name]) for key in keys}
            for number in range(sum(key.endswith("/0") for key in kept)):
                inputs = [kept[key] for place in range(_MOST_INPUTS) if (key := f"/{number}/{place}") in kept]
                calls.append(Call(inputs, kept.get(f"/{number}/gradient"), kept.get(f"/{number}/output")))
        return calls

    def rows(self, name: str) -> list[Tensor]:
        """Each input of a module over all its calls, with a row for each token. Empty if it never ran."""
        inputs = zip(*(call.inputs for call in self.calls(name)), strict=True)
        return [torch.cat([x.reshape(-1, x.shape[-1]) for x in tensors]) for tensors in inputs]


def calibrate(
    model: nn.Module, batches: Sequence[Tensor], sites: Sites, folder: Path, advance: Advance
) -> Calibration:
    """Run the model on each batch and save the `sites`' activations in `folder`. Skip saved batches."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, tokens in enumerate(batches):
        if not _file(folder, number).exists():
            batch_sites = sites if number % 2 else Sites(sites.always)
            kept = _recorded(model, tokens.to(device_of(model)), batch_sites, seed=number)
            with replacing(_file(folder, number)) as draft:
                draft.write_bytes(save(kept))
        advance(tokens.numel())
    names = (*sites.always, *sites.scored)
    devices = {name: next(model.get_submodule(name).parameters()).device for name in names}
    return Calibration(folder, range(len(batches)), devices)


def _file(folder: Path, batch: int) -> Path:
    return folder / f"batch-{batch}.safetensors"


def _recorded(model: nn.Module, tokens: Tensor, sites: Sites, seed: int) -> dict[str, Tensor]:
    kept: dict[str, Tensor] = {}
    calls: Counter[str] = Counter()

    def keep(key: str, tensor: Tensor) -> None:
        kept[key] = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)

    def after(name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
        call, output = f"{name}/{calls[name]}/", first_of(result)
        calls[name] += 1
        given = args[:_MOST_INPUTS] or [kwargs["hidden_states"]]
        for number, tensor in enumerate(takewhile(lambda arg: isinstance(arg, Tensor), given)):
            keep(f"{call}{number}", tensor)
        if name not in sites.scored:
            return result
        if name in sites.with_output:
            keep(f"{call}output", output)
        if not output.requires_grad:
            output.requires_grad_()
        output.register_hook(partial(keep, f"{call}gradient"))
        copy = output.clone()  # the caller may change it in place
        return (copy, *result[1:]) if isinstance(result, tuple) else copy

    with ExitStack() as stack, torch.set_grad_enabled(bool(sites.scored)):
        for name in dict.fromkeys([*sites.always, *sites.scored]):
            hook = model.get_submodule(name).register_forward_hook(partial(after, name), with_kwargs=True)
            stack.callback(hook.remove)
        logits = torch.cat([head.flatten(0, 1) for head in logits_of(model, tokens, with_mtp=True)]).float()
        if not logits.isfinite().all():
            raise FloatingPointError("the logits on the calibration text are not finite: try --dtype float32")
        if sites.scored:
            # With targets that the model draws itself, the squared gradient is the curvature of the KL.
            generator = torch.Generator().manual_seed(seed)
            drawn = torch.multinomial(logits.detach().softmax(-1).cpu(), 1, generator=generator)
            F.cross_entropy(logits, drawn[:, 0].to(logits.device), reduction="sum").backward()
    return kept


def first_of(result: Any) -> Tensor:
    return result[0] if isinstance(result, tuple) else result
