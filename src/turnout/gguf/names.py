"""Which tensors of a GGUF file hold each tensor of a transformers model."""

import re
from collections.abc import Collection
from functools import cache
from typing import Any, Literal, NamedTuple

from gguf import MODEL_ARCH_NAMES, TensorNameMap, get_tensor_name_map

from turnout.gguf.families import Family, Order

# Tensors that some files hold in one piece, with the rows of their parts one below the other.
FUSED = {"ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"), "attn_qkv": ("attn_q", "attn_k", "attn_v")}
_EXPERTS = {
    "gate_up_proj": ("ffn_gate_exps.weight", "ffn_up_exps.weight"),
    "down_proj": ("ffn_down_exps.weight",),
    "gate_up_proj_bias": ("ffn_gate_exps.bias", "ffn_up_exps.bias"),
    "down_proj_bias": ("ffn_down_exps.bias",),
}
_IN_LAYER = re.compile(r"model\.layers\.(\d+)\.(.*)")
_ALWAYS_FLOAT32 = re.compile(r"ffn_gate_inp|ssm_conv1d|\.bias$")


class Link(NamedTuple):
    """A tensor of the model, and where the file has it.

    Attributes:
        inner: its name inside its layer.
        parts: its names in the file. Gate and up are two, as are latent attention's keys and values.
        kind: "experts" and "matrix" may have any type, and "values" are small and float32.
    """

    name: str
    inner: str
    parts: tuple[str, ...]
    kind: Literal["experts", "matrix", "values"]
    order: Order | None


def link(family: Family, config: Any, name: str, axes: int, in_file: Collection[str] = ()) -> Link | None:
    """Find a model's tensor, which has that many `axes`. `in_file` are the names in a file that is read."""
    plain = name.replace("model.language_model.", "model.")
    match = _IN_LAYER.fullmatch(plain)
    prefix, inner = (f"blk.{match[1]}.", match[2]) if match else ("", plain)
    parts: tuple[str, ...]
    if ".experts." in inner and (found := _EXPERTS.get(inner.rpartition(".")[2])):
        parts = found
    elif inner == "self_attn.kv_b_proj.weight" and f"{prefix}attn_kv_b.weight" not in in_file:
        parts = ("attn_k_b.weight", "attn_v_b.weight")
    else:
        first = f"model.layers.0.{inner}" if match else inner
        mapped = family.names.get(inner) or _map(family.architecture).get_name(first, (".weight", ".bias"))
        if mapped is None:
            return None
        parts = (mapped.removeprefix("blk.0."),)
    is_small = axes < 2 or _ALWAYS_FLOAT32.search(parts[0])
    kind: Any = "values" if is_small else "experts" if axes == 3 else "matrix"
    return Link(name, inner, tuple(prefix + part for part in parts), kind, family.order(inner, config))


def file_shapes(link: Link, shape: tuple[int, ...], config: Any) -> list[tuple[int, ...]]:
    """List the shapes of a link's parts. Experts' matrices are given as [experts, outputs, inputs]."""
    if "attn_k_b" in link.parts[0]:
        heads, rank = config.num_attention_heads, shape[1]
        return [(heads, rank, config.qk_nope_head_dim), (heads, config.v_head_dim, rank)]
    if len(link.parts) == 2:
        return [(shape[0], shape[1] // 2, *shape[2:])] * 2
    return [(shape[0], shape[2]) if "conv1d" in link.inner else shape]


def parts_of_fused(name: str) -> list[str]:
    """List the tensors that one of this name could stand for."""
    stem, _, suffix = name.rpartition(".")
    layer, _, kind = stem.rpartition(".")
    return [f"{layer}.{part}.{suffix}" for part in FUSED.get(kind, ())]


@cache
def _map(architecture: str) -> TensorNameMap:
    return get_tensor_name_map(next(key for key, name in MODEL_ARCH_NAMES.items() if name == architecture), 1)
