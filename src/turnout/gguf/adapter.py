"""Plans the GGUF file of a LoRA adapter, which llama.cpp's `--lora` and Ollama's `ADAPTER` take."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from turnout.gguf.container import Planned
from turnout.gguf.encoding import FLOAT_TYPES, encoded
from turnout.gguf.families import FAMILIES, TITLES
from turnout.gguf.names import FUSED, Link, link
from turnout.gguf.saving import GGUFPlan
from turnout.hf.experts import gate_and_up_rows
from turnout.kernels.low_rank import LowRank


def planned_adapter(
    name: str,
    structure: Any,
    updates: Mapping[str, LowRank],
    in_base: Mapping[str, object],
    dtype: torch.dtype | None,
) -> GGUFPlan:
    """Plan the file, or raise a ValueError with the reason. `in_base` has a GGUF base's tensors, by name."""
    config = structure.config.get_text_config()
    if not (family := FAMILIES.get(config.model_type)):
        raise ValueError(f"it adapts a {config.model_type} model, and Turnout writes {TITLES}")
    tensors, type = [], FLOAT_TYPES[dtype or torch.float32]
    for key, update in updates.items():
        if key.split(".")[-2] in family.unadapted:
            raise ValueError(f"llama.cpp would ignore its factors for {key}")
        found = link(family, config, key, structure.get_parameter(key).dim(), in_base)
        if not found or (found.kind != "experts" and len(found.parts) > 1) or "conv1d" in key:
            raise ValueError(f"llama.cpp takes no adapter on {key}")
        owner = structure.get_submodule(key.rpartition(".")[0])
        for target, a, b in _factors(found, update, owner, in_base):
            for ending, factor in (("a", a), ("b", b)):
                produce = partial(encoded, factor.flatten(0, -2), type)
                tensors.append(Planned(f"{target}.lora_{ending}", type, tuple(factor.shape), produce))
    metadata = {
        "general.architecture": family.architecture,
        "general.type": "adapter",
        "general.name": Path(name).resolve().name or "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": 0.0,  # to llama.cpp a scale of 1. Each B has its own scale in its values.
    }
    return GGUFPlan(metadata, tensors, [], [])


def _factors(
    found: Link, update: LowRank, owner: Any, in_base: Mapping[str, object]
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yield the names of the file's matrices that an update changes, each with its A and its scaled B."""
    a, b = update.a, update.b * update.scale
    layer, _, kind = found.parts[0].removesuffix(".weight").rpartition(".")
    fused = next((f"{layer}.{name}.weight" for name, parts in FUSED.items() if kind in parts), "")
    is_fused = fused in in_base and found.parts[0] not in in_base
    if found.kind != "experts":
        if is_fused:
            raise ValueError(f"its base model holds {found.name} as a part of {fused}")
        order, axis = found.order or (slice(None), 0)
        yield found.parts[0], *((a[0][:, order], b[0]) if axis else (a[0], b[0][order]))
    elif len(found.parts) == 1:
        yield found.parts[0], a, b
    else:
        halves = [b[:, rows] for rows in gate_and_up_rows(owner, b.shape[1] // 2)]
        if is_fused:
            yield fused, a, torch.cat(halves, 1)
        else:
            yield from ((part, a, half) for part, half in zip(found.parts, halves, strict=True))
