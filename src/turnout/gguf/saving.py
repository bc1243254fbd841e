"""Writes a transformers model as a GGUF file, a few rows at a time. `planned` says first what it will be."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

import torch
from gguf import GGML_QUANT_VERSION, LlamaFileType
from torch import Tensor, nn

from turnout.gguf import container, mtp
from turnout.gguf.container import Planned, Value
from turnout.gguf.encoding import FLOAT_TYPES
from turnout.gguf.families import FAMILIES, TITLES, Family
from turnout.gguf.names import parts_of_fused
from turnout.gguf.reading import GGUFModel
from turnout.gguf.tensors import Parent, TensorPlanner
from turnout.hf.configs import resized
from turnout.surgery.changes import ExpertShape, expert_shapes


class Source(Protocol):
    @property
    def gguf_parent(self) -> Parent: ...


@dataclass(frozen=True)
class GGUFPlan:
    """A GGUF file that is yet to be written.

    Attributes:
        quantizable: the model's tensors whose rows reach the file whole, so that they may have any GGUF type.
        left_out: what the parent has, and the file will not.
    """

    metadata: dict[str, Any] = field(repr=False)
    tensors: list[Planned] = field(repr=False)
    quantizable: list[str]
    left_out: list[str]

    @cached_property
    def bytes(self) -> int:
        return container.size_of(self.metadata, self.tensors)

    @torch.no_grad()
    def write(self, path: Path) -> None:
        container.write(path, self.metadata, self.tensors)


def planned(
    source: Source,
    model: nn.Module,
    *,
    kept: Mapping[str, Tensor] | None = None,
    dtype: torch.dtype | None = None,
    mtp_type: str | None = None,
) -> GGUFPlan:
    """Plan the GGUF file of a model, or raise with the reason why there can be none. No weights are read.

    Args:
        source: the `SavedModel` that `model` was made from.
        model: its tensors may be plain or packed, and on the meta device. Packed ones keep their bytes.
        kept: by MoE layer, the parent's index of each expert that pruning has left. With it, routers that
            were loaded in 16 bits get their float32 values back.
        dtype: of the unquantised matrices. By default each keeps its own, or that in a GGUF parent.
        mtp_type: "Q4_0" or "Q8_0", to which the unquantised matrices of MTP layers are rounded.
    """
    parent = source.gguf_parent
    try:
        family, config, shape = _described(parent, model)
        settings = family.write(config)
        planner = TensorPlanner(parent, model, family, config, kept or {}, dtype)
        tensors = planner.tensors()
    except ValueError as error:
        raise ValueError(f"GGUF cannot hold {parent.name}: {error}") from error
    left_out = ["the vision tower"] if any("visual." in name for name in parent.tensors) else []
    groups = max(settings.get("expert_group_count", 1), 1)
    if parent.gguf:
        tensors += [mtp.rounded(draft, mtp_type) for draft in mtp.from_gguf(parent.gguf, shape, groups)]
        metadata, tensors = _as_in(parent.gguf, settings, tensors)
    else:
        float_type = FLOAT_TYPES[dtype or planner.embedding_dtype]
        layers, drafts = mtp.from_transformers(
            parent.tensors, family, parent.structure, shape, groups, float_type
        )
        if layers:
            tensors += [mtp.rounded(draft, mtp_type) for draft in drafts]
            settings |= {"block_count": config.num_hidden_layers + layers, "nextn_predict_layers": layers}
            settings.get("attention.recurrent_layers", []).extend([False] * layers)
        elif mtp.is_in(parent.tensors, config):
            left_out.append("the MTP layers")
        metadata = {
            "general.architecture": family.architecture,
            "general.type": "model",
            "general.name": Path(parent.name).name or "model",
            "general.file_type": _file_type(tensors),
            "general.quantization_version": GGML_QUANT_VERSION,
            **{f"{family.architecture}.{key}": value for key, value in settings.items()},
            **parent.vocabulary,
        }
    return GGUFPlan(metadata, tensors, planner.quantizable, left_out)


def _described(parent: Parent, model: nn.Module) -> tuple[Family, Any, ExpertShape]:
    """Return the model's family, and a config with its sizes."""
    config = parent.structure.config.get_text_config()
    if not (family := FAMILIES.get(config.model_type)):
        raise ValueError(f"it is a {config.model_type} model, and Turnout writes {TITLES}")
    if len(shapes := set(expert_shapes(model).values())) != 1:
        raise ValueError(
            "its layers differ in their experts' number, width or top-k, and llama.cpp needs them alike. "
            "`turnout compress --out FILE.gguf` prunes the parent evenly"
            if shapes
            else "it has no MoE layers"
        )
    (shape,) = shapes
    config = resized(config, **shape.model_dump())
    if shared := getattr(config, "n_shared_experts", 0):  # llama.cpp counts its width in routed experts
        width = shared * parent.structure.config.moe_intermediate_size
        if width % shape.d_hidden:
            raise ValueError(
                f"its experts' width, {shape.d_hidden}, must divide the shared expert's, {width}"
            )
        config.n_shared_experts = width // shape.d_hidden
    return family, config, shape


def _as_in(
    parent: GGUFModel, settings: dict[str, Any], tensors: list[Planned]
) -> tuple[dict[str, Any], list[Planned]]:
    """Edit the parent's metadata where it must change, and fuse and order the tensors as it does."""
    by_name, ordered = {tensor.name: tensor for tensor in tensors}, []
    for name in parent.file.tensors:
        parts = [by_name.pop(part) for part in ([name] if name in by_name else parts_of_fused(name))]
        ordered += [_fused(name, parts)] if len(parts) > 1 and len({p.type for p in parts}) == 1 else parts
    metadata, before = parent.file.values(), parent.family.write(parent.config)
    changes = {f"{parent.family.architecture}.{k}": v for k, v in settings.items() if v != before[k]}
    if any(t.name not in parent.file.tensors or t.type != parent.file.tensors[t.name].type for t in ordered):
        changes |= {
            "general.file_type": _file_type(ordered),
            "general.quantization_version": GGML_QUANT_VERSION,
        }
    for key, value in changes.items():
        old = metadata.get(key)
        is_per_layer = old and isinstance(old.value, list)
        metadata[key] = Value([value] * len(old.value) if is_per_layer else value, *old[1:]) if old else value
    return metadata, ordered


def _fused(name: str, parts: list[Planned]) -> Planned:
    axis, shape = int("_exps" in name), list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)

    def produce() -> Iterator[Tensor]:
        pieces = [part.produce() for part in parts]
        if axis and len(shape) == 2:  # biases come whole, and matrices an expert at a time
            return (torch.cat(pair, 1) for pair in zip(*pieces, strict=True))
        return chain.from_iterable(zip(*pieces, strict=True) if axis else pieces)

    return Planned(name, parts[0].type, tuple(shape), produce)


def _file_type(tensors: list[Planned]) -> int:
    """Name the file after the type of most of its weights. llama.cpp only prints this."""
    counts: Counter[str] = Counter()
    for tensor in tensors:
        counts[tensor.type] += torch.Size(tensor.shape).numel()
    ((type, _),) = counts.most_common(1)
    names = (f"MOSTLY_{type}{ending}" for ending in ("", "_M", "_MOE"))
    return int(next((LlamaFileType[name] for name in names if name in LlamaFileType.__members__), 0))
